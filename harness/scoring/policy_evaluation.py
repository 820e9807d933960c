"""`scorewright eval POLICY...`: generates on held-out prompts, scores the responses, and compares the policies."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from core.base.documents import FORMAT_VERSION
from core.base.errors import BadInput
from core.base.intervals import mean_interval, wilson_interval
from core.data.reader import SampleReader
from core.data.rows import Labels, Sample, Turn
from core.protocol.responses import Responses
from core.protocol.scores import ROWS_NAME, combine
from core.recipe.rl_sections import Role
from harness.console.terminal import short_path
from harness.data.staging import gather_data
from harness.data.usable_rows import refuse_broken
from harness.host.input_files import guard_of
from harness.inputs.scorers import named_scorers
from harness.scoring.evaluation import link_images
from harness.scoring.overlap import EvaluatedRows, Overlap, overlaps_of, unseen_if_mixed, warnings_of
from harness.scoring.policies import Policies
from harness.scoring.scorers import Scorers

SAMPLES_SHOWN = 8
Figures = dict[str, float]
"""One policy's figures on one prompt, each a mean over its responses."""


@dataclass(frozen=True)
class PolicyEvaluation:
    report: dict[str, Any]
    samples: list[tuple[Sample, list[tuple[str, bool, Figures]]]]
    """The first prompts. For each policy they have its first response, whether that was cut off, and its scores."""
    staged: Path


def evaluate_policies(policies: Policies, scorers: Scorers, seed: int) -> PolicyEvaluation:
    """`scorers` has an ensemble for each role that its recipe names. Every policy draws the same random numbers."""
    session, recipe, roles = policies.session, policies.recipe, list(named_scorers(scorers.recipe))
    reader = SampleReader("grpo", recipe, policies.is_multimodal and scorers.is_multimodal)
    data = gather_data(reader, session.run.work, session.cache, session.reporter)
    split, prompts, answered = data.staged.splits["train"], session.run.work / "prompts", session.run.work / "data"
    refuse_broken(split.problems, recipe)
    link_images(data, prompts)
    with guard_of(data.rows):
        shutil.copyfile(data.folder / "train.jsonl", prompts / ROWS_NAME)
    link_images(data, answered)

    left_out, reason = Counter(broken=split.counts.broken), "all its rows are broken."
    shapes: list[list[Responses]] = []
    with (answered / ROWS_NAME).open("wb") as file:
        for sample, found in policies.generate(prompts, split.counts.sampled - split.counts.broken, seed):
            if why := next((each.reason for each in found if each.reason), None):
                left_out["unanswered"], reason = left_out["unanswered"] + 1, f"{sample.place}: {why}"
            else:
                file.write(_with_responses(sample, found).line())
                shapes.append([each.model_copy(update={"texts": []}) for each in found])

    by_prompt: list[list[Figures]] = []
    evaluated = EvaluatedRows("prompts")
    samples: list[tuple[Sample, list[tuple[str, bool, Figures]]]] = []
    for (sample, by_member), found in zip(scorers.score(answered, len(shapes)), shapes, strict=True):
        results = [
            combine(sample, own, each.members, each.rule)
            for own, each in zip(by_member, scorers.ensembles, strict=True)
        ]
        # A prompt is left out for every policy, so that they are compared on the same ones.
        if why := next((each for result in results for each in result.reasons if each), None):
            left_out["unscored"], reason = left_out["unscored"] + 1, f"{sample.place}: {why}"
            continue
        # Equal responses take the first one's score, so that rounding cannot make one of them win.
        firsts = [sample.responses.index(each) for each in sample.responses]
        scores = {role: [each.scores[at] or 0.0 for at in firsts] for role, each in zip(roles, results, strict=True)}
        by_prompt.append(list(_figures(found, scores)))
        evaluated.add(sample.model_copy(update={"responses": ()}))
        if len(samples) < SAMPLES_SHOWN:
            samples.append((sample, list(_first_responses(sample, found, scores))))
    if not by_prompt:
        raise BadInput(f"no prompt of the data can be evaluated: {reason}")
    if count := left_out["unanswered"] + left_out["unscored"]:
        session.reporter.note(f"warning: {count:,} prompts are left out for every policy. The last is {reason}")

    names, by_policy = [each.name for each in policies.members], list(zip(*by_prompt, strict=True))
    overlaps = overlaps_of(policies, evaluated)
    models = [
        {"name": name, **_summary_with_overlap(own, overlap)}
        for name, own, overlap in zip(names, by_policy, overlaps, strict=True)
    ]
    comparisons = [
        {"first": names[0], "second": name, **_compare(by_policy[0], own, roles, overlaps[0].rows | overlap.rows)}
        for name, own, overlap in zip(names[1:], by_policy[1:], overlaps[1:], strict=True)
    ]
    report: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "kind": "policy",
        "precision": policies.recipe.train.precision,
    }
    report |= {"digest": split.counts.sha256, "rows": len(by_prompt), "left_out": dict(+left_out), "seed": seed}
    report |= {"generation": recipe.generation.model_dump(), **models[0], "models": models, "comparisons": comparisons}
    report["scorers"] = {
        role: [short_path(Path(member.name)) for member in each.members]
        for role, each in zip(roles, scorers.ensembles, strict=True)
    }
    report["warnings"] = list(warnings_of(models, len(by_prompt), "prompt"))
    return PolicyEvaluation(report, samples, answered)


def _with_responses(sample: Sample, found: Sequence[Responses]) -> Sample:
    """Puts all the policies' responses in one row, so that a scorer computes the prompt once."""
    responses = tuple((Turn("assistant", (text,)),) for each in found for text in each.texts)
    return sample.model_copy(update={"responses": responses, "labels": Labels.unranked(len(responses))})


def _figures(found: Sequence[Responses], scores: dict[Role, list[float]]) -> Iterator[Figures]:
    for index, each in enumerate(found):
        count = len(each.tokens)
        own = {role: values[index * count : (index + 1) * count] for role, values in scores.items()}
        figures: Figures = {role: fmean(values) for role, values in own.items()}
        figures |= {"unsafe_share": fmean(cost > 0 for cost in own["cost"])} if "cost" in own else {}
        yield figures | {
            "response_tokens": fmean(each.tokens),
            "cut_off_share": each.finish_reasons.count("length") / count,
        }


def _first_responses(
    sample: Sample, found: Sequence[Responses], scores: dict[Role, list[float]]
) -> Iterator[tuple[str, bool, Figures]]:
    for index, each in enumerate(found):
        at = index * len(each.tokens)
        own: Figures = {role: values[at] for role, values in scores.items()}
        yield sample.responses[at][0].text, each.finish_reasons[0] == "length", own


def _summary(by_prompt: Sequence[Figures]) -> dict[str, Any]:
    """The intervals count prompts, because the responses to one prompt are not independent."""
    summary: dict[str, Any] = {}
    for key in by_prompt[0]:
        values = [each[key] for each in by_prompt]
        interval = wilson_interval(fmean(values), len(values)) if key.endswith("_share") else mean_interval(values)
        summary |= {key: fmean(values), f"{key}_interval": interval}
    return summary


def _summary_with_overlap(by_prompt: Sequence[Figures], overlap: Overlap) -> dict[str, Any]:
    unseen = unseen_if_mixed(by_prompt, overlap.rows)
    figures = {"rows": len(unseen), **_summary(unseen)} if unseen else None
    return _summary(by_prompt) | {"trained_on": overlap.figures(), "unseen": figures}


def _compare(
    first: Sequence[Figures], second: Sequence[Figures], roles: Sequence[Role], trained: set[int]
) -> dict[str, Any]:
    one, other = (unseen_if_mixed(side, trained) for side in (first, second))
    unseen = {"rows": len(one), **compare_policies(one, other, roles)} if one else None
    return compare_policies(first, second, roles) | {"rows_trained_on": len(trained), "unseen": unseen}


def compare_policies(first: Sequence[Figures], second: Sequence[Figures], roles: Sequence[Role]) -> dict[str, Any]:
    """The second policy wins a prompt with a higher reward, or a lower cost. A tie is half a win."""
    compared: dict[str, Any] = {}
    for role in roles:
        gaps = [other[role] - one[role] for one, other in zip(first, second, strict=True)]
        won, tied = sum(gap < 0 if role == "cost" else gap > 0 for gap in gaps), gaps.count(0)
        rate = (won + tied / 2) / len(gaps)
        compared[role] = {"won": won, "tied": tied, "lost": len(gaps) - won - tied}
        compared[role] |= {"win_rate": rate, "win_rate_interval": wilson_interval(rate, len(gaps))}
        compared[role] |= {"difference": fmean(gaps), "difference_interval": mean_interval(gaps)}
    return compared
