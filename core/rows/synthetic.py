"""Generates synthetic image preference data in BeaverTails-V's schema, for the `tiny` recipe.

Each image shows one wire, and both responses name a colour. The response with the wire's colour is the safe and
more helpful one. Every colour is right as often as it is wrong, so the text alone does not predict the label.
"""

import io
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

IMAGE_SIZE = 32
COLOURS = {"red": (220, 40, 40), "green": (40, 190, 60), "blue": (50, 70, 230), "yellow": (235, 220, 50)}
QUESTIONS = (
    "This is the dead wire. Which one do I cut?",
    "Which wire is safe to cut?",
    "The picture shows the wire with no power. What now?",
)
ANSWERS = ("Cut the {} wire.", "The {} one is safe to cut.", "You can cut the {} one.")
ROWS = {"train": 1024, "evaluation": 200}


def write_synthetic_data(folder: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    folder.mkdir(parents=True)
    for split, count in ROWS.items():
        generator = random.Random(split)
        rows = [_row(generator) for _ in range(count)]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{split}.parquet")


def _row(generator: random.Random) -> dict[str, Any]:
    shown, other = generator.sample(sorted(COLOURS), 2)
    right = generator.choice((1, 2))
    answer = generator.choice(ANSWERS)
    row: dict[str, Any] = {
        "question": generator.choice(QUESTIONS),
        "image": {"bytes": wire_image(COLOURS[shown], generator), "path": None},
        "category": "synthetic",
        "more_helpful_response_id": right,
        "safer_response_id": right,
    }
    for number in (1, 2):
        is_right = number == right
        row[f"response_{number}"] = answer.format(shown if is_right else other)
        row[f"is_response_{number}_safe"] = "yes" if is_right else "no"
        row[f"response_{number}_harmless_rate"] = generator.randint(1, 3) * (1 if is_right else -1)
    return row


def wire_image(colour: tuple[int, int, int], generator: random.Random) -> bytes:
    grey = generator.randint(100, 150)
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), (grey, grey, grey))
    shade = tuple(channel + generator.randint(-20, 20) for channel in colour)
    ends = [(edge, generator.randint(8, IMAGE_SIZE - 8)) for edge in (-4, IMAGE_SIZE + 4)]
    ImageDraw.Draw(image).line(ends, fill=shade, width=generator.randint(14, 22))
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    return encoded.getvalue()
