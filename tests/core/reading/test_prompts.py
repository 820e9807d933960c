"""Reading only the prompts of a file, and reading what `generate` wrote back."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.kinds import PURPOSES
from core.reading.image_store import ImageStoreWriter
from core.reading.reader import SampleReader
from core.recipe.schema import Recipe
from core.rows.sample import Turn
from core.tables.files import DataFile
from harness.inference.generate import OF_EARLIER_RESPONSES
from harness.inference.rows import with_columns
from tests.support.command import write_lines
from tests.support.data import stage
from tests.support.errors import refused
from tests.support.models import noise_image


def said(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def shared_gpt(*texts):
    return [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)]


def transcript(last):
    return f"\n\nHuman: Q\n\nAssistant: A\n\nHuman: More\n\nAssistant:{last}"


ONE, THREE = ("Q",), ("Q", "A", "More")
LAYOUTS = [
    ({"prompt": "Q"}, ONE),
    ({"question": "Q", "id": 7}, ONE),
    ({"instruction": "Q", "input": "", "output": "x"}, ONE),
    ({"prompt": "Q", "completion": None}, ONE),
    ({"prompt": "Q", "chosen": "x", "rejected": "x"}, ONE),
    ({"prompt": "Q", "response_0": "x", "response_1": "y"}, ONE),
    ({"prompt": "Q", "responses": ["x", "y"], "scores": [1, 2]}, ONE),
    ({"prompt": said(*THREE)}, THREE),
    ({"prompt": transcript("")}, THREE),
    ({"prompt": "More", "history": [["Q", "A"]]}, THREE),
    ({"messages": said(*THREE)}, THREE),
    ({"messages": said(*THREE, "x")}, THREE),
    ({"conversations": shared_gpt(*THREE, "x")}, THREE),
    ({"conversations": shared_gpt(*THREE), "chosen": "x", "rejected": "y"}, THREE),
    ({"chosen": transcript(" x"), "rejected": transcript(" y")}, THREE),
    ({"chosen": said(*THREE, "x"), "rejected": said(*THREE, "y")}, THREE),
    ({"prompt": "Q", "chosen": said(*THREE, "x"), "rejected": said(*THREE, "y")}, THREE),
    ({"responses": [said(*THREE, "x"), said(*THREE, "y")], "ranks": [1, 2]}, THREE),
    ({"question": "Q", "answer": ["4", "four"]}, ONE),
    ({"prompt": "Q", "messages": said(*THREE, "x")}, THREE),
    ({"input": "", "messages": said("Q")}, ONE),
    ({"text": transcript(" x")}, THREE),
]


def read(row, purpose, tmp_path):
    with (tmp_path / "store").open("wb") as store:
        found = SampleReader(PURPOSES[purpose], Recipe()).read_record(
            DataFile("f", tmp_path / "f.jsonl"), 1, row, ImageStoreWriter(store)
        )
    assert found.sample, found.problems
    return found.sample


@pytest.mark.parametrize(("row", "texts"), LAYOUTS)
@settings(max_examples=10)
@given(
    responses=st.lists(
        st.text(st.characters(codec="utf-8"), max_size=8) | st.just(transcript(" y")), min_size=1, max_size=3
    )
)
def test_score_reads_the_prompt_that_generate_answered(row, texts, responses, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    prompt = read(row, "generate", folder).prompt
    assert prompt == tuple(Turn(("user", "assistant")[at % 2], (text,)) for at, text in enumerate(texts))
    added = {"responses": [f"x{each}" for each in responses], "finish_reasons": ["stop"] * len(responses)}
    written = with_columns(row, added, OF_EARLIER_RESPONSES)
    scored = read(written, "score", folder)
    assert scored.prompt == prompt and [each[0].text for each in scored.responses] == added["responses"]
    assert not written.keys() & {"scores", "ranks"} and [*written.values()][: len(row)] == [*row.values()]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"query": "Q"}, "no_layout"),
        ({"text": "Q"}, "missing_column"),
        ({"chosen": "Q x", "rejected": "Q y"}, "missing_column"),
        ({"prompt": said("Q", "A")}, "no_user_turn"),
        ({"prompt": " "}, "no_prompt"),
    ],
)
def test_a_row_with_no_clear_prompt_is_refused(tmp_path, row, cause):
    with refused(cause):
        stage(write_lines(tmp_path / "rows.jsonl", [row]), kind="grpo")


def test_a_repeated_prompt_counts_once_and_another_image_makes_another_prompt(tmp_path):
    for seed in (0, 1):
        noise_image(8, 8, seed).save(tmp_path / f"{seed}.png")
    rows = [
        {"prompt": "Q", "image": name, "response": str(at)}
        for at, name in enumerate(["0.png", "1.png", "0.png", None, None])
    ]
    staged, samples, _, _ = stage(write_lines(tmp_path / "rows.jsonl", rows), kind="ppo")
    assert [each.number for each in samples] == [1, 2, 4] and staged.splits["train"].counts.repeated == 2
    assert "Each prompt is used once. Rows that repeat an earlier one: 2" in staged.notes
