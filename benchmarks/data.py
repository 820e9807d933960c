"""`check` on large data: its memory, how its time grows, and the cache."""

import io
import random

import numpy
import pyarrow
import pyarrow.parquet
from PIL import Image

from benchmarks.measuring import scorewright, write_lines

ROWS, IMAGE_BYTES, FILES = 30_000, 3.5e9, 20
WORDS = ["".join(random.Random(seed).choices("abcdefghij", k=5)) for seed in range(1000)]


def text_rows(count, prompt="prompt"):
    generator = random.Random(count)
    for _ in range(count):
        yield {
            name: " ".join(generator.choices(WORDS, k=size))
            for name, size in ((prompt, 25), ("chosen", 90), ("rejected", 90))
        }


def write_images(folder):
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


def data(settings):
    size = write_images(settings.scratch / "images")
    for which in ("first", "second"):
        done = scorewright("check", settings.scratch / "images")
        source = "the cache" if any("from the cache" in line for _, line in done.lines) else "the files"
        figures = f"{done.seconds:.0f} s, {done.peak_bytes / 1e6:.0f} MB"
        print(f"{ROWS:,} rows with {size / 1e9:.1f} GB of images, {which} time, from {source}: {figures}")
    times = []
    for count in (10_000, 100_000):
        done = scorewright("check", write_lines(settings.scratch / f"{count}.jsonl", text_rows(count)))
        times.append(done.seconds)
        print(f"{count:,} rows of text: {done.seconds:.1f} s, {done.peak_bytes / 1e6:.0f} MB")
    print(f"Ten times the rows take {times[1] / times[0]:.1f} times as long")
    misnamed = write_lines(settings.scratch / "misnamed.jsonl", text_rows(100_000, "promt"))
    print(
        f"A misnamed column in 100,000 rows is reported in {scorewright('check', misnamed, exit_code=2).seconds:.1f} s"
    )
