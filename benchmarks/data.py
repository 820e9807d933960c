"""`check` on large data: its memory, how its time grows, and the cache."""

import io
import os
import random
import shutil
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy
import pyarrow
import pyarrow.parquet
from PIL import Image

from benchmarks.measuring import RELEASED, ROOT, Finished, Row, Settings, released_source, scorewright, write_lines

ROWS, IMAGE_BYTES, FILES = 30_000, 3.5e9, 20
TURNS = 3
WORDS = ["".join(random.Random(seed).choices("abcdefghij", k=5)) for seed in range(1000)]


def text_rows(count: int, prompt: str = "prompt") -> Iterator[Row]:
    generator = random.Random(count)
    for _ in range(count):
        yield {
            name: " ".join(generator.choices(WORDS, k=size))
            for name, size in ((prompt, 25), ("chosen", 90), ("rejected", 90))
        }


def write_images(folder: Path) -> int:
    """As BeaverTails-V lies. Bytes after a JPEG's end make each image distinct, and change no pixel."""
    noise, encoded = numpy.random.default_rng(0).integers(0, 256, (150, 200, 3), dtype=numpy.uint8), io.BytesIO()
    Image.fromarray(noise).resize((640, 480)).save(encoded, "JPEG", quality=70)
    spare, rows = max(16, int(IMAGE_BYTES / ROWS) - encoded.tell()), text_rows(ROWS)
    folder.mkdir()
    for index in range(FILES):
        own = [
            next(rows) | {"image": {"bytes": encoded.getvalue() + random.randbytes(spare), "path": None}}
            for _ in range(ROWS // FILES)
        ]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(own), folder / f"{index}.parquet", compression=None)
    return ROWS * (encoded.tell() + spare)


def text(settings: Settings) -> None:
    """Each run has an empty cache, and the two sides take turns."""
    release = released_source(settings)

    def check(path: Path, root: Path) -> Finished:
        shutil.rmtree(os.environ["SCOREWRIGHT_CACHE"], ignore_errors=True)
        return scorewright("check", path, root=root)

    path = write_lines(settings.scratch / "text.jsonl", text_rows(100_000))
    turns = [(check(path, ROOT), check(path, release)) for _ in range(TURNS)]
    for name, runs in zip(("this checkout", RELEASED), zip(*turns, strict=True), strict=True):
        times = ", ".join(f"{each.seconds:.1f}" for each in runs)
        print(f"100,000 rows of text, {name}: {times} s, {max(each.peak_bytes for each in runs) / 1e6:.0f} MB")
    ratios = sorted(theirs.seconds / ours.seconds for ours, theirs in turns)
    print(f"{median(ratios):.2f} times as fast as {RELEASED} ({ratios[0]:.2f} to {ratios[-1]:.2f})")
    done = check(write_lines(path, text_rows(1_000_000)), ROOT)
    print(f"1,000,000 rows of text: {done.seconds:.0f} s, {done.peak_bytes / 1e6:.0f} MB")


def data(settings: Settings) -> None:
    size = write_images(settings.scratch / "images")
    for which in ("first", "second"):
        done = scorewright("check", settings.scratch / "images")
        source = "the cache" if any("from the cache" in line for _, line in done.lines) else "the files"
        figures = f"{done.seconds:.0f} s, {done.peak_bytes / 1e6:.0f} MB"
        print(f"{ROWS:,} rows with {size / 1e9:.1f} GB of images, {which} time, from {source}: {figures}")
    misnamed = write_lines(settings.scratch / "misnamed.jsonl", text_rows(100_000, "promt"))
    print(
        f"A misnamed column in 100,000 rows is reported in {scorewright('check', misnamed, exit_code=2).seconds:.1f} s"
    )
