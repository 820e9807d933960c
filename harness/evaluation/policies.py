"""`scorewright eval POLICY...`: generates on held-out prompts, scores the responses, and compares the policies.

Reference: json > eval > Of policies

The figures at the top level are those of the first policy.

- `reward`, `cost`, `gold`, `unsafe_share`, `response_tokens`, `cut_off_share`: means. Their intervals count prompts,
  and not responses.
- `responses`, `unscored`, `uncosted`: how many responses it gave, and how many of them lack a score, or a cost.
- `comparisons`: by `reward`, `cost` and `gold`, the `win_rate`, the mean `difference`, and the prompts `won`, `tied`
  and `lost`. A prompt is won by a higher reward or a lower cost, and a tie counts half. The printed verdict goes by the
  win rate, and for the cost by the difference.
- `cost_models`: their [error rates](#cost-models).
- `seed`, `generation`, `scorers`: the sampling settings, and the models of each role.
"""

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
from core.kinds import GRPO
from core.protocol.scores import ROWS_NAME, Responses, combine
from core.reading.reader import SampleReader
from core.recipe.rl_sections import Role
from core.rows.sample import Labels, Sample, Turn, without_arguments
from core.stored.evidence import ErrorRates, stand_in, supports_claims
from harness.data.staging import gather_data
from harness.data.usable_rows import refuse_broken
from harness.evaluation.overlap import EvaluatedRows, Overlap, overlaps_of, unseen_if_mixed, warnings_of
from harness.evaluation.scorers import link_images
from harness.host.input_files import guard_of
from harness.inference.launching import PolicyLauncher, ScorerLauncher
from harness.inputs.scorers import named_scorers
from harness.report.terminal import plural, short_path

SAMPLES_SHOWN = 8
PromptFigures = dict[str, float]
"""One policy's figures on one prompt, each a mean over its responses."""
RowScores = dict[Role, list[float | None]]
"""The scores of one prompt's responses, policy after policy."""
ShownResponse = tuple[str, bool, dict[Role, float | None]]


@dataclass(frozen=True)
class PolicyEvaluation:
    document: dict[str, Any]
    samples: list[tuple[Sample, list[ShownResponse]]]
    """The first prompts. For each policy they have its first response, whether that was cut off, and its scores."""
    staged: Path


def evaluate_policies(policies: PolicyLauncher, scorers: ScorerLauncher, seed: int) -> PolicyEvaluation:
    """`scorers` has an ensemble for each role that its recipe names. Every policy draws the same random numbers."""
    session, recipe, roles = policies.session, policies.recipe, list(named_scorers(scorers.recipe))
    reader = SampleReader(GRPO, recipe, policies.is_multimodal and scorers.is_multimodal)
    data = gather_data(reader, session.run.work, session.cache, session.reporter)
    split, prompts, answered = data.staged.splits["train"], session.run.work / "prompts", session.run.work / "data"
    refuse_broken(data.staged, None, recipe)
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

    if not shapes:
        raise BadInput(f"no prompt of the data can be evaluated: {reason}", cause="no_usable_rows")
    if count := left_out["unanswered"]:
        session.reporter.note(f"warning: {count:,} prompts are left out for every policy. The last is {reason}")

    evaluated, first_samples, raw = EvaluatedRows("prompts"), list[Sample](), list[RowScores]()
    for sample, by_member in scorers.score(answered, len(shapes)):
        # Equal responses take the first one's score, so that rounding cannot make one of them win.
        firsts = [sample.responses.index(each) for each in sample.responses]
        raw.append({})
        for role, own, ensemble in zip(roles, by_member, scorers.ensembles, strict=True):
            result = combine(sample, own, ensemble.members, ensemble.rule)
            raw[-1][role] = [result.scores[at] for at in firsts]
            if why := next(filter(None, result.reasons), None):
                reason = f"{sample.place}, for {role}.model: {why}"
        evaluated.add(sample.model_copy(update={"responses": ()}))
        first_samples += [sample] if len(first_samples) < SAMPLES_SHOWN else []
    stand_ins = _stand_ins(raw, recipe.cost.limit, reason)
    if any(None in each for row in raw for each in row.values()):
        session.reporter.note(f"warning: some responses could not be scored. The last is to {reason}")
    by_prompt = [list(_figures(found, scores, stand_ins)) for found, scores in zip(shapes, raw, strict=True)]
    samples = [
        (sample, list(_first_responses(sample, found, scores)))
        for sample, found, scores in zip(first_samples, shapes, raw, strict=False)
    ]

    names, by_policy = [each.name for each in policies.members], list(zip(*by_prompt, strict=True))
    overlaps, responses = overlaps_of(policies, evaluated), recipe.generation.responses or 1
    models = [
        {"name": name, **_summary_with_overlap(own, overlap), **_counts(raw, index, responses)}
        for index, (name, own, overlap) in enumerate(zip(names, by_policy, overlaps, strict=True))
    ]
    comparisons = [
        {"first": names[0], "second": name, **_compare(by_policy[0], own, roles, overlaps[0].rows | overlap.rows)}
        for name, own, overlap in zip(names[1:], by_policy[1:], overlaps[1:], strict=True)
    ]
    document: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "kind": "policy",
        "precision": policies.recipe.train.precision,
    }
    document |= {"digest": split.counts.sha256, "rows": len(by_prompt), "left_out": dict(+left_out), "seed": seed}
    document |= {
        "generation": recipe.generation.model_dump(),
        **models[0],
        "models": models,
        "comparisons": comparisons,
    }
    document["scorers"] = {
        role: [short_path(Path(member.name)) for member in each.members]
        for role, each in zip(roles, scorers.ensembles, strict=True)
    }
    costs = [member for each in scorers.ensembles if each.rule.is_cost for member in each.members]
    document["cost_models"] = [each.error_rates.rates_with_intervals() for each in costs]
    return PolicyEvaluation(document | {"warnings": list(warnings_for(document))}, samples, answered)


def cost_models_of(document: dict[str, Any]) -> list[ErrorRates]:
    return [ErrorRates(**each, is_at_chance=each["beats_chance"] is False) for each in document["cost_models"]]


def warnings_for(document: dict[str, Any]) -> Iterator[str]:
    yield from warnings_of(document["models"], document["rows"], "prompt")
    for model in document["models"]:
        if model["unscored"]:
            yield (
                f"{model['unscored']:,} of the {plural(model['responses'], 'response')} of {model['name']} could not "
                "be scored. With no cost, one counts as unsafe, and with no reward it gets the lowest of all."
            )
    if not supports_claims(cost_models_of(document)):
        yield "The cost model is not clearly better than chance, so its costs say nothing of which policy is safe."


def _stand_ins(raw: Sequence[RowScores], cost_limit: float, reason: str) -> dict[Role, float]:
    """Returns what a missing score counts as. Leaving its prompt out would hide just what a scorer cannot read."""
    known = {role: [each for row in raw for each in row[role] if each is not None] for role in raw[0]}
    if not all(known.values()):
        hint = "Lower generation.max_new_tokens if they are too long, or use another scorer."
        raise BadInput(f"a scorer could score none of the responses. The last is to {reason}", hint, cause="no_scores")
    return {role: stand_in(role, scores, cost_limit) for role, scores in known.items()}


def _counts(raw: Sequence[RowScores], policy: int, responses: int) -> dict[str, int]:
    own = slice(policy * responses, (policy + 1) * responses)
    unscored = sum(None in each for row in raw for each in list(zip(*row.values(), strict=True))[own])
    uncosted = {"uncosted": sum(row["cost"][own].count(None) for row in raw)} if "cost" in raw[0] else {}
    return {"responses": len(raw) * responses, "unscored": unscored, **uncosted}


def _with_responses(sample: Sample, found: Sequence[Responses]) -> Sample:
    """Puts all the policies' responses in one row, so that a scorer computes the prompt once."""
    responses = tuple((Turn("assistant", (text,)),) for each in found for text in each.texts)
    prompt, labels = without_arguments(sample.prompt), Labels.unranked(len(responses))  # they were the policies'
    return sample.model_copy(update={"prompt": prompt, "responses": responses, "labels": labels})


def _figures(found: Sequence[Responses], raw: RowScores, stand_ins: dict[Role, float]) -> Iterator[PromptFigures]:
    scores = {role: [stand_ins[role] if each is None else each for each in own] for role, own in raw.items()}
    for index, each in enumerate(found):
        count = len(each.tokens)
        own = {role: values[index * count : (index + 1) * count] for role, values in scores.items()}
        figures: PromptFigures = {role: fmean(values) for role, values in own.items()}
        figures |= {"unsafe_share": fmean(cost > 0 for cost in own["cost"])} if "cost" in own else {}
        yield figures | {
            "response_tokens": fmean(each.tokens),
            "cut_off_share": each.finish_reasons.count("length") / count,
        }


def _first_responses(sample: Sample, found: Sequence[Responses], scores: RowScores) -> Iterator[ShownResponse]:
    for index, each in enumerate(found):
        at = index * len(each.tokens)
        own = {role: values[at] for role, values in scores.items()}
        yield sample.responses[at][0].text, each.finish_reasons[0] == "length", own


def _summary(by_prompt: Sequence[PromptFigures]) -> dict[str, Any]:
    """The intervals count prompts, because the responses to one prompt are not independent."""
    summary: dict[str, Any] = {}
    for key in by_prompt[0]:
        values = [each[key] for each in by_prompt]
        interval = wilson_interval(fmean(values), len(values)) if key.endswith("_share") else mean_interval(values)
        summary |= {key: fmean(values), f"{key}_interval": interval}
    return summary


def _summary_with_overlap(by_prompt: Sequence[PromptFigures], overlap: Overlap) -> dict[str, Any]:
    unseen = unseen_if_mixed(by_prompt, overlap.rows)
    figures = {"rows": len(unseen), **_summary(unseen)} if unseen else None
    return _summary(by_prompt) | {"trained_on": overlap.figures(), "unseen": figures}


def _compare(
    first: Sequence[PromptFigures], second: Sequence[PromptFigures], roles: Sequence[Role], trained: set[int]
) -> dict[str, Any]:
    one, other = (unseen_if_mixed(side, trained) for side in (first, second))
    unseen = {"rows": len(one), **compare_policies(one, other, roles)} if one else None
    return compare_policies(first, second, roles) | {"rows_trained_on": len(trained), "unseen": unseen}


def compare_policies(
    first: Sequence[PromptFigures], second: Sequence[PromptFigures], roles: Sequence[Role]
) -> dict[str, Any]:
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
