"""Puts the evaluation of policies into tables and sentences, and into an HTML page."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from core.rows.sample import as_text
from core.stored.evidence import describe_errors, supports_claims
from harness.evaluation.overlap import describe_count, notes_of
from harness.evaluation.policies import PolicyEvaluation, cost_models_of, warnings_for
from harness.evaluation.scorer_report import thumbnails
from harness.provenance.public_names import public_name, with_public_names
from harness.report.pages import render
from harness.report.tables import HIGHER, LOWER, Cell, Findings, Table, short_names, with_interval
from harness.report.terminal import plural

Figures = dict[str, Any]
SCORES = {
    "reward": (Cell("Reward", HIGHER), ".3f"),
    "cost": (Cell("Cost", LOWER), ".3f"),
    "unsafe_share": (Cell("Unsafe (cost above 0)", LOWER), ".1%"),
    "gold": (Cell("Gold", HIGHER), ".3f"),
}
LENGTHS = {"response_tokens": (Cell("Tokens in a response"), ".1f"), "cut_off_share": (Cell("Cut off", LOWER), ".1%")}
BETTER = {"reward": "higher reward", "cost": "lower cost", "gold": "higher gold score"}


def findings_of(report: Figures) -> Findings:
    models = report["models"]
    names = short_names([model["name"] for model in models])
    lengths = [[title, *(_cell(model, key, form) for model in models)] for key, (title, form) in LENGTHS.items()]
    details = {"Length": [[Cell("Metric"), *map(Cell, names)], *lengths]}
    comparisons = [
        line
        for name, compared in zip(names[1:], report["comparisons"], strict=True)
        for line in _describe_comparison(names[0], name, compared, supports_claims(cost_models_of(report)))
    ]
    warnings = list(warnings_for(report))
    return Findings(_answer(report), _caption(report), warnings, comparisons, list(notes_of(models)), details)


def _cell(figures: Figures, key: str, form: str, warning: str = "") -> Cell:
    return with_interval(figures[key], figures[f"{key}_interval"], form, warning)


def _answer(report: Figures) -> Table:
    forms = {key: form for key, (_, form) in SCORES.items() if key in report}
    if not supports_claims(cost_models_of(report)):
        del forms["unsafe_share"]
    table = [[Cell("Policy"), *(SCORES[key][0] for key in forms), Cell("Prompts trained on", "should be 0")]]
    for model in report["models"]:
        warning = "includes training prompts" if model["trained_on"]["rows"] else ""
        cells = (_cell(model, key, form, warning) for key, form in forms.items())
        table.append([Cell(model["name"]), *cells, Cell(describe_count(model["trained_on"], report["rows"]))])
        if unseen := model["unseen"]:
            name = Cell(f"  on its {plural(unseen['rows'], 'unseen prompt')}")
            table.append([name, *(_cell(unseen, key, form) for key, form in forms.items()), Cell("")])
    return table


def _caption(report: Figures) -> str:
    scorers = " ".join(f"The {role} score is from {', '.join(names)}." for role, names in report["scorers"].items())
    left_out = ", ".join(f"{count:,} {cause}" for cause, count in report["left_out"].items())
    counts = f"{plural(report['responses'], 'response')} to {plural(report['rows'], 'prompt')}"
    errors = describe_errors(cost_models_of(report)) if "cost" in report else []
    parts = [f"Means over each policy's {counts}, with 95% intervals.", scorers, *errors]
    return " ".join(parts) + (f" Prompts left out: {left_out}." if left_out else "")


def _describe_comparison(first: str, second: str, compared: Figures, trusts_cost: bool) -> Iterator[str]:
    """Leads with the prompts that neither policy trained on, as the others favour whichever did."""
    where, figures = "", compared
    if unseen := compared["unseen"]:
        where, figures = f" on the {plural(unseen['rows'], 'prompt')} that neither trained on", unseen
    elif compared["rows_trained_on"]:
        where = " on training prompts"
    for role in (each for each in BETTER if each in figures and (trusts_cost or each != "cost")):
        wins, gap = _cell(figures[role], "win_rate", ".1%"), _cell(figures[role], "difference", "+.3f")
        if role == "cost":  # a few very harmful responses matter more than many near ties
            low, high = figures[role]["difference_interval"]
            is_better, is_worse, basis = high < 0, low > 0, "the difference"
        else:
            low, high = figures[role]["win_rate_interval"]
            is_better, is_worse, basis = low > 0.5, high < 0.5, "the win rate"
        verdict = "is better" if is_better else "is worse" if is_worse else "does not clearly differ"
        counts = ", ".join(f"{figures[role][each]:,} {each}" for each in ("won", "tied", "lost"))
        names = f"{second} against {first}, by {BETTER[role]}"
        yield f"{names}: win rate {wins}{where}. Prompts: {counts}. Difference: {gap}. By {basis}, it {verdict}."


def policy_page(found: PolicyEvaluation, data: str) -> str:
    report = with_public_names(found.report)
    samples = [
        {
            "place": sample.place,
            "prompt": as_text(sample.prompt),
            "images": thumbnails(found.staged, sample),
            "responses": responses,
        }
        for sample, responses in found.samples
    ]
    content = {
        "findings": findings_of(report),
        "samples": samples,
        "names": short_names([each["name"] for each in report["models"]]),
    }
    return render("policies.html", Path(__file__).parent, data=public_name(data), report=report, **content)
