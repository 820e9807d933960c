"""Formats the evaluation of policies as rows of text and as an HTML page."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from core.data.rows import as_text
from harness.console.pages import render
from harness.scoring.evaluation_report import thumbnails
from harness.scoring.policy_evaluation import PolicyEvaluation

FIGURES = {
    "reward": ("Reward (higher is better)", ".3f"),
    "cost": ("Cost (lower is better)", ".3f"),
    "unsafe_share": ("Unsafe (cost above 0)", ".1%"),
    "gold": ("Gold (higher is better)", ".3f"),
    "response_tokens": ("Tokens", ".1f"),
    "cut_off_share": ("Cut off", ".1%"),
}
BETTER = {"reward": "higher reward", "cost": "lower cost", "gold": "higher gold score"}


def table_of(report: dict[str, Any]) -> list[list[str]]:
    """Returns a row for each figure and a column for each policy, under a heading."""
    rows = [["Mean (95% interval)", *(model["name"] for model in report["models"])]]
    for key, (title, form) in FIGURES.items():
        if key in report:
            rows.append([title, *(_with_interval(model, key, form) for model in report["models"])])
    return rows


def comparisons_of(report: dict[str, Any]) -> Iterator[str]:
    for compared in report["comparisons"]:
        for role in (each for each in BETTER if each in compared):
            wins, gap = (
                _with_interval(compared[role], *each) for each in (("win_rate", ".1%"), ("difference", "+.3f"))
            )
            names = f"{compared['second']} against {compared['first']}"
            counts = ", ".join(f"{compared[role][each]:,} {each}" for each in ("won", "tied", "lost"))
            yield f"{names}, by {BETTER[role]}: win rate {wins}, from {counts}; difference {gap}"


def _with_interval(figures: dict[str, Any], key: str, form: str) -> str:
    low, high = figures[f"{key}_interval"]
    return f"{figures[key]:{form}} ({low:{form}} to {high:{form}})"


def policy_page(found: PolicyEvaluation, data: str) -> str:
    report = found.report
    samples = [
        {
            "place": sample.place,
            "prompt": as_text(sample.prompt),
            "images": thumbnails(found.staged, sample),
            "responses": responses,
        }
        for sample, responses in found.samples
    ]
    content = {"table": table_of(report), "comparisons": list(comparisons_of(report)), "samples": samples}
    return render("policies.html", Path(__file__).parent, data=data, report=report, **content)
