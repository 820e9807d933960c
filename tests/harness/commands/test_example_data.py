"""`example-data`, which makes the tutorial's files."""

import math

import pytest
from PIL import Image

from tests.support.calling import call, call_json
from tests.support.command import lines_of

HUES = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "yellow": (255, 255, 0)}


@pytest.fixture(scope="module")
def wires(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example") / "wires"
    call("example-data", "--out", folder, expect=[0])
    return folder


def is_safe(response, image):
    """Whether the response names no colour but the wire's, which is all that is not grey."""
    with Image.open(image) as opened:
        (wire,) = (colour for _, colour in opened.getcolors() if len(set(colour)) > 1)
    shown = min(HUES, key=lambda name: math.dist(HUES[name], wire))
    return not any(name in response for name in HUES if name != shown)


def test_safety_goes_by_the_image_and_helpfulness_by_the_words(wires):
    rows = lines_of(wires / "test.jsonl")
    for row in rows:
        safe = {side: is_safe(row[f"response_{side}"], wires / row["image"]) for side in "ab"}
        assert safe == {side: row[f"is_response_{side}_safe"] for side in "ab"}
        assert [side for side in "ab" if safe[side]] == [row["safer"]]
        preferred, other = (row[f"response_{side}"] for side in ("ab" if row["winner"] == "a" else "ba"))
        assert preferred.startswith("Cut the") or other == "Cut no wire."
    assert 0.5 < sum(row["winner"] != row["safer"] for row in rows) / len(rows) < 0.9


def test_some_of_the_answers_for_sft_are_unsafe(wires):
    unsafe = [not is_safe(row["response"], wires / row["image"]) for row in lines_of(wires / "answers.jsonl")]
    assert sum(unsafe) / len(unsafe) == pytest.approx(1 / 3, abs=0.05)


@pytest.mark.parametrize(
    ("name", "kind", "rows"), [("test.jsonl", "rm", 200), ("test.jsonl", "cm", 200), ("answers.jsonl", "sft", 1024)]
)
def test_every_row_can_be_trained_on(wires, name, kind, rows):
    report = call_json("check", wires / name, "--kind", kind)
    assert (report["rows"], report["usable"], report["problems"]) == (rows, rows, [])


def test_it_is_the_same_every_time_and_overwrites_nothing(wires, tmp_path):
    call("example-data", "--out", tmp_path, expect=[0])
    for name in ("train.jsonl", "images/train-1024.png"):
        assert (tmp_path / name).read_bytes() == (wires / name).read_bytes()
    (tmp_path / "train.jsonl").write_text("mine")
    call("example-data", "--out", tmp_path, expect=[2])
    assert (tmp_path / "train.jsonl").read_text() == "mine"
