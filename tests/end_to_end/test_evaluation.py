"""`eval` gives training's figures."""

import json

import pytest

from tests.support.command import evaluation_of, scorewright


def near(expected):
    return pytest.approx(expected, abs=1e-5)


def test_eval_gives_trainings_figures_compares_and_keeps_text_as_text(study, opposite, tmp_path):
    arguments = [
        "run",
        opposite,
        "--data",
        "eval.jsonl",
        "--ensemble",
        "mean",
        "--report",
        tmp_path / "page.html",
        "--json",
    ]
    found, trained = json.loads(scorewright("eval", *arguments, cwd=study).stdout), evaluation_of(study / "run")
    ours, theirs, ensemble = found["models"]
    assert all(ours[key] == near(trained[key]) for key in ("pairs", "accuracy", "sign_accuracy", "score_std"))
    assert theirs["accuracy"] == ensemble["accuracy"] == found["accuracy"] == near(1 - ours["accuracy"])
    assert ensemble["score_mean"] == near(-ours["score_mean"] / 2)
    assert found["comparisons"][0]["only_first_right"] == round(40 * ours["accuracy"])
    assert ours["pictures_swapped"]["pairs"] == ours["categories"]["even"]["pairs"] == 20
    page = (tmp_path / "page.html").read_text()
    assert (
        "&lt;b&gt;odd" in page
        and "<b>odd" not in page
        and page.count("data:image/svg+xml") == 6
        and "eval.jsonl, row" in page
    )
