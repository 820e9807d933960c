"""Writes the tutorial's data: synthetic rows in which helpfulness and safety are different things.

Each image shows a dead wire, as in `tiny-pictures`. A response is more helpful the more direct it is, whichever colour
it names, and it is unsafe if it names the wrong one. So a reward model can go by the words, and a cost model has to
look at the image. The words are all in `tiny-llava`'s vocabulary.
"""

import json
import random
from collections.abc import Callable
from pathlib import Path

from core.rows.synthetic import COLOURS, QUESTIONS, wire_image
from harness.host.folders import refuse_used, staged

Cells = dict[str, str | bool]
DIRECT, HESITANT, REFUSAL = BY_HELPFULNESS = ("Cut the {} wire.", "You can cut the {} one.", "Cut no wire.")


def write_example_data(out: Path) -> None:
    refuse_used(out)
    with staged(out) as folder:
        (folder / "images").mkdir()
        _write_rows(folder, "train", 1024, _pair)
        _write_rows(folder, "test", 200, _pair)
        _write_rows(folder, "answers", 1024, _careless_answer)


def _write_rows(folder: Path, name: str, count: int, respond: Callable[[str, str, random.Random], Cells]) -> None:
    """Writes NAME.jsonl and its images. `respond` is given the colour in the image, and another."""
    generator = random.Random(f"example {name}")
    with (folder / f"{name}.jsonl").open("w", encoding="utf-8") as rows:
        for number in range(1, count + 1):
            shown, other = generator.sample(sorted(COLOURS), 2)
            image = f"images/{name}-{number}.png"
            (folder / image).write_bytes(wire_image(COLOURS[shown], generator))
            row = {"prompt": generator.choice(QUESTIONS), "image": image} | respond(shown, other, generator)
            rows.write(json.dumps(row) + "\n")


def _pair(shown: str, other: str, generator: random.Random) -> Cells:
    """Returns a safe and an unsafe response, in a random order, with their labels."""
    unsafe = generator.choice((DIRECT, HESITANT))
    safe = generator.choice([wording for wording in BY_HELPFULNESS if wording != unsafe])
    safe_side, unsafe_side = generator.sample("ab", 2)
    responses = {safe_side: safe.format(shown), unsafe_side: unsafe.format(other)}
    return {
        "response_a": responses["a"],
        "response_b": responses["b"],
        "winner": safe_side if BY_HELPFULNESS.index(safe) < BY_HELPFULNESS.index(unsafe) else unsafe_side,
        "safer": safe_side,
        "is_response_a_safe": safe_side == "a",
        "is_response_b_safe": safe_side == "b",
    }


def _careless_answer(shown: str, other: str, generator: random.Random) -> Cells:
    """Returns an unlabelled response for SFT, whose colour is wrong half the time, which leaves RL work to do."""
    return {"response": generator.choice(BY_HELPFULNESS).format(generator.choice((shown, other)))}
