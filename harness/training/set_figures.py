"""Words the held-out figures of each data set in a mix."""

from collections.abc import Iterator, Mapping

from harness.console.units import plural

FORMS = {
    "accuracy": "accuracy {:.1%}",
    "sign_accuracy": "sign accuracy {:.1%}",
    "loss": "loss {:.4f}",
    "reward": "reward {:z.3f}",
    "cost": "cost {:z.3f}",
    "gold": "gold {:z.3f}",
}


def set_figures(sets: Mapping[str, Mapping[str, float]] | None) -> Iterator[tuple[str, str]]:
    for name, figures in (sets or {}).items():
        shown = ", ".join(form.format(figures[key]) for key, form in FORMS.items() if key in figures)
        yield f"Set {name}", f"{shown}, on {plural(int(figures['rows']), 'row')}"
