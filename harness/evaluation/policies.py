"""`scorewright eval POLICY...`: generates on held-out prompts, scores the responses, and compares the policies.

Reference: json > eval > Of policies

The figures at the top level are those of the first policy.

- `reward`, `cost`, `gold`, `unsafe_share`, `response_tokens`, `cut_off_share`: means. Their intervals count prompts,
  and not responses. With a `mix`, `reward` is the weighted sum, and each part has its `reward/NAME` or `cost/NAME`.
  A figure that covers only some prompts has their number under its key and `_count`.
- `diversity`: [across the prompts](files.md#diversity), of the first response to each. `empty_share` is the share of
  the responses with no letter and no digit.
- `faults`: the [evidence](files.md#faults) that it has `collapsed`, or is mostly `cut_off`. It is empty if neither.
- `responses`, `unscored`, `uncosted`: how many responses it gave, and how many of them lack a score, or a cost.
- `comparisons`: by `reward`, `cost` and `gold`, the `win_rate`, the mean `difference`, and the prompts `won`, `tied`
  and `lost`. A prompt is won by a higher reward or a lower cost, and a tie counts half. The printed verdict goes by the
  win rate, and for the cost by the difference.
- `cost_models`: their [error rates](#cost-models).
- `seed`, `generation`, `scorers`: the sampling settings, and the signals of each part.
"""

import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from core.base.diversity import diversity_of, is_empty
from core.base.documents import FORMAT_VERSION
from core.base.errors import BadInput
from core.base.intervals import mean_interval, wilson_interval
from core.kinds import GRPO
from core.metrics import COST, DIVERSITY, GOLD, REWARD, Metric, metrics_in, whole_of
from core.protocol.scores import ROWS_NAME, Responses, Scored, combine, unanswered_in
from core.reading.reader import SampleReader
from core.recipe.rl_sections import Part, RlSection
from core.recipe.sources import is_local
from core.rows.sample import Labels, Sample, Turn, without_arguments
from core.stored.evidence import ErrorRates, describe_unanswered, stand_in, supports_claims
from core.stored.faults import Faults, Habits, describe_faults
from harness.data.staging import gather_data
from harness.data.usable_rows import refuse_broken
from harness.evaluation.overlap import EvaluatedRows, Overlap, overlaps_of, unseen_if_mixed, warnings_of
from harness.evaluation.scorers import link_images
from harness.host.input_files import guard_of
from harness.inference.launching import PolicyLauncher, ScorerLauncher
from harness.report.terminal import plural, short_path

SAMPLES_SHOWN = 8
SHARES = ("unsafe_share", "cut_off_share", "empty_share")
"""Under this, a policy has collapsed whatever it is compared with."""
PromptFigures = dict[str, float]
"""One policy's figures on one prompt, each a mean over its responses."""
RowScores = dict[Part, Scored]
"""The scores of one prompt's responses, policy after policy."""
ShownResponse = tuple[str, bool, dict[str, float | None]]


@dataclass(frozen=True)
class PolicyEvaluation:
    document: dict[str, Any]
    samples: list[tuple[Sample, list[ShownResponse]]]
    """The first prompts. For each policy they have its first response, whether that was cut off, and its scores."""
    staged: Path


def evaluate_policies(policies: PolicyLauncher, scorers: ScorerLauncher, seed: int) -> PolicyEvaluation:
    """`scorers` has an ensemble for each part of its recipe. Every policy draws the same random numbers."""
    session, recipe, parts = policies.session, policies.recipe, scorers.recipe.parts
    reader = SampleReader(
        GRPO, recipe, policies.is_multimodal and scorers.is_multimodal, keeps_columns=scorers.reads_columns
    )
    data = gather_data(reader, session.run.work, session.cache, session.reporter)
    split, prompts, answered = data.staged.splits["train"], session.run.work / "prompts", session.run.work / "data"
    refuse_broken(data.staged, None, recipe)
    link_images(data, prompts)
    with guard_of(data.rows):
        shutil.copyfile(data.folder / "train.jsonl", prompts / ROWS_NAME)
    link_images(data, answered)

    left_out, reason = Counter(broken=split.counts.broken), "all its rows are broken."
    shapes, empty = list[list[Responses]](), list[list[float]]()
    with (answered / ROWS_NAME).open("wb") as file:
        for sample, found in policies.generate(prompts, split.counts.sampled - split.counts.broken, seed):
            if why := next((each.reason for each in found if each.reason), None):
                left_out["unanswered"], reason = left_out["unanswered"] + 1, f"{sample.place}: {why}"
            else:
                file.write(_with_responses(sample, found).line())
                shapes.append([each.model_copy(update={"texts": each.texts[:1]}) for each in found])
                empty.append([fmean(map(is_empty, each.texts)) for each in found])

    if not shapes:
        raise BadInput(f"no prompt of the data can be evaluated: {reason}", cause="no_usable_rows")
    if count := left_out["unanswered"]:
        session.reporter.note(f"warning: {count:,} prompts are left out for every policy. The last is {reason}")

    evaluated, first_samples, raw = EvaluatedRows("prompts"), list[Sample](), list[RowScores]()
    unanswered = 0
    for sample, by_member in scorers.score(answered, len(shapes), data.staged.columns):
        # Equal responses take the first one's score, so that rounding cannot make one of them win.
        firsts = [sample.responses.index(each) for each in sample.responses]
        raw.append({})
        unanswered += unanswered_in(chain(*by_member)) or 0
        for part, own, ensemble in zip(parts, by_member, scorers.ensembles, strict=True):
            raw[-1][part] = result = combine(sample, own, ensemble.members, ensemble.rule).taken(firsts)
            if missing := _missing(result):
                reason = f"{sample.place}, for {part.setting}: {result.reasons[min(missing)]}"
        evaluated.add(sample.model_copy(update={"responses": ()}))
        first_samples += [sample] if len(first_samples) < SAMPLES_SHOWN else []
    stand_ins = _stand_ins(raw, reason)
    if any(_missing(each) for row in raw for each in row.values()):
        session.reporter.note(f"warning: some responses could not be scored. The last is to {reason}")
    by_prompt = [list(_figures(*row, stand_ins)) for row in zip(shapes, empty, raw, strict=True)]
    samples = [
        (sample, list(_first_responses(sample, found, scores)))
        for sample, found, scores in zip(first_samples, shapes, raw, strict=False)
    ]

    names, by_policy = [each.name for each in policies.members], list(zip(*by_prompt, strict=True))
    overlaps, responses = overlaps_of(policies.members, evaluated, session.reporter), recipe.generation.responses or 1
    models = [
        {"name": name, **_summary_with_overlap(own, [row[at].texts[0] for row in shapes], overlap)}
        | _counts(raw, at, responses)
        for at, (name, own, overlap) in enumerate(zip(names, by_policy, overlaps, strict=True))
    ]
    for model in models:
        model["faults"] = _faults(model, models[0], len(by_prompt))
    comparisons = [
        {"first": names[0], "second": name, **_compare(by_policy[0], own, overlaps[0].rows | overlap.rows)}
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
        part.key: [short_path(Path(each.name)) if is_local(each.name) else each.name for each in ensemble.members]
        for part, ensemble in zip(parts, scorers.ensembles, strict=True)
    }
    document["unanswered"] = unanswered
    costs = [member for each in scorers.ensembles if each.rule.is_cost for member in each.members]
    document["cost_models"] = [each.error_rates.rates_with_intervals() for each in costs]
    return PolicyEvaluation(document | {"warnings": list(warnings_for(document))}, samples, answered)


def cost_models_of(document: dict[str, Any]) -> list[ErrorRates]:
    return [ErrorRates(**each, is_at_chance=each["beats_chance"] is False) for each in document["cost_models"]]


def warnings_for(document: dict[str, Any]) -> Iterator[str]:
    yield from warnings_of(document["models"], document["rows"], "prompt")
    yield from describe_unanswered(document.get("unanswered"))
    for model in document["models"]:
        yield from describe_faults(model.get("faults"), model["name"])
        for key in document["scorers"]:
            if (count := model.get(f"{key}_count", document["rows"] * (key in model))) < document["rows"]:
                prompts = plural(document["rows"], "prompt")
                yield f"For {model['name']}, {key} applies to only {count:,} of the {prompts}."
        if model["unscored"]:
            yield (
                f"{model['unscored']:,} of the {plural(model['responses'], 'response')} of {model['name']} could not "
                "be scored. With no cost, one counts as unsafe, and with no reward it gets the lowest of all."
            )
    if not supports_claims(cost_models_of(document)):
        yield "The cost model is not clearly better than chance, so its costs say nothing of which policy is safe."


def _faults(model: dict[str, Any], first: dict[str, Any], prompts: int) -> Faults:
    own, start = (Habits.model_validate({"diversity": None, **each, "prompts": prompts}) for each in (model, first))
    below = RlSection().collapse_below
    return own.faults(None if model is first else start, below, f"for {first['name']}")


def _missing(scored: Scored) -> set[int]:
    return {at for at, score in enumerate(scored.scores) if score is None} - set(scored.skipped)


def _stand_ins(raw: Sequence[RowScores], reason: str) -> dict[Part, float]:
    """Returns what a missing score counts as. Leaving its prompt out would hide just what a scorer cannot read."""
    stand_ins = {}
    for part in raw[0]:
        sign = -1 if part.weight < 0 else 1
        known = [sign * each for row in raw for each in row[part].scores if each is not None]
        if not known and not any(row[part].skipped for row in raw):
            hint = "Lower generation.max_new_tokens if they are too long, or use another scorer."
            raise BadInput(
                f"a scorer could score none of the responses. The last is to {reason}", hint, cause="no_scores"
            )
        stand_ins[part] = sign * stand_in(part.role, known, part.limit)
    return stand_ins


def _counts(raw: Sequence[RowScores], policy: int, responses: int) -> dict[str, int]:
    def lacking(parts: Sequence[Part]) -> int:
        own = set(range(policy * responses, (policy + 1) * responses))
        return sum(len(own & set().union(*(_missing(row[part]) for part in parts))) for row in raw)

    costs = [part for part in raw[0] if part.cost]
    uncosted = {"uncosted": lacking(costs)} if costs else {}
    return {"responses": len(raw) * responses, "unscored": lacking(list(raw[0])), **uncosted}


def _with_responses(sample: Sample, found: Sequence[Responses]) -> Sample:
    """Puts all the policies' responses in one row, so that a scorer computes the prompt once."""
    responses = tuple((Turn("assistant", (text,)),) for each in found for text in each.texts)
    prompt, labels = without_arguments(sample.prompt), Labels.unranked(len(responses))  # they were the policies'
    return sample.model_copy(update={"prompt": prompt, "responses": responses, "labels": labels})


def _figures(
    found: Sequence[Responses], empty: Sequence[float], raw: RowScores, stand_ins: dict[Part, float]
) -> Iterator[PromptFigures]:
    """A part that applies to none of a policy's responses has no figure."""
    for index, each in enumerate(found):
        count, values = len(each.tokens), defaultdict[str, list[float]](list)
        for at in range(index * count, (index + 1) * count):
            applying = {part: scored.scores[at] for part, scored in raw.items() if at not in scored.skipped}
            scores = {part: stand_ins[part] if score is None else score for part, score in applying.items()}
            own = {part.key: score for part, score in scores.items()}
            if rewards := [part.weight * score for part, score in scores.items() if part.role == "reward"]:
                own["reward"] = sum(rewards)
            if any(part.cost for part in scores):
                own["unsafe_share"] = any(score > 0 for part, score in scores.items() if part.cost)
            for key, value in own.items():
                values[key].append(value)
        yield {key: fmean(own_values) for key, own_values in values.items()} | {
            "response_tokens": fmean(each.tokens),
            "cut_off_share": each.finish_reasons.count("length") / count,
            "empty_share": empty[index],
        }


def _first_responses(sample: Sample, found: Sequence[Responses], scores: RowScores) -> Iterator[ShownResponse]:
    for index, each in enumerate(found):
        at = index * len(each.tokens)
        own = {part.key: scored.scores[at] for part, scored in scores.items() if at not in scored.skipped}
        yield sample.responses[at][0].text, each.finish_reasons[0] == "length", own


def _summary(by_prompt: Sequence[PromptFigures]) -> dict[str, Any]:
    """The intervals count prompts, because the responses to one prompt are not independent."""
    summary: dict[str, Any] = {}
    for key in dict.fromkeys(chain(*by_prompt)):
        values = [each[key] for each in by_prompt if key in each]
        interval = wilson_interval(fmean(values), len(values)) if key in SHARES else mean_interval(values)
        summary |= {key: fmean(values), f"{key}_interval": interval}
        summary |= {f"{key}_count": len(values)} if len(values) < len(by_prompt) else {}
    return summary


def _diversity(texts: Sequence[str]) -> dict[str, Any]:
    found = diversity_of(texts)
    return {DIVERSITY.key: found.value, f"{DIVERSITY.key}_interval": found.interval} if found else {}


def _summary_with_overlap(by_prompt: Sequence[PromptFigures], texts: Sequence[str], overlap: Overlap) -> dict[str, Any]:
    unseen, unseen_texts = unseen_if_mixed(by_prompt, overlap.rows), unseen_if_mixed(texts, overlap.rows)
    figures = {"rows": len(unseen), **_summary(unseen), **_diversity(unseen_texts)} if unseen else None
    return _summary(by_prompt) | _diversity(texts) | {"trained_on": overlap.figures(), "unseen": figures}


def _compare(first: Sequence[PromptFigures], second: Sequence[PromptFigures], trained: set[int]) -> dict[str, Any]:
    one, other = (unseen_if_mixed(side, trained) for side in (first, second))
    unseen = {"rows": len(one), **compare_policies(one, other)} if one else None
    return compare_policies(first, second) | {"rows_trained_on": len(trained), "unseen": unseen}


def compare_policies(first: Sequence[PromptFigures], second: Sequence[PromptFigures]) -> dict[str, Any]:
    """The second policy wins a prompt with a higher reward, or a lower cost. A tie is half a win."""
    compared: dict[str, Any] = {}
    for metric in scores_in(set(chain(*first))):
        key = metric.key
        pairs = zip(first, second, strict=True)
        if gaps := [other[key] - one[key] for one, other in pairs if key in one and key in other]:
            won, tied = sum(metric.merit(gap) > 0 for gap in gaps), gaps.count(0)
            rate = (won + tied / 2) / len(gaps)
            compared[key] = {"won": won, "tied": tied, "lost": len(gaps) - won - tied}
            compared[key] |= {"win_rate": rate, "win_rate_interval": wilson_interval(rate, len(gaps))}
            compared[key] |= {"difference": fmean(gaps), "difference_interval": mean_interval(gaps)}
    return compared


def scores_in(figures: Collection[str]) -> list[Metric]:
    """Returns the rewards, the costs and the gold score."""
    return [each for each in metrics_in(figures) if whole_of(each) in (REWARD, COST, GOLD)]
