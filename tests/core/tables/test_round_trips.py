"""Random rows come back from every format, and a damaged file gives those rows or a refusal."""

import csv
import io
import json
import random

import pytest

from core.base.errors import BadInput
from core.rows.problems import RowProblem
from tests.support.errors import refused
from tests.support.records import read
from tests.support.saving import SAVED_AS, save

NAMES = ("prompt", "chosen", "rejected")
PIECES = (
    *('"', '""', "'", ",", ", ", ";", "\t", "|", "\n", "\n\n", "\r", " ", "\\", "\ufeff", "\u2028", "\x85", "\xa0"),
    *("007", "1.0", "NA", "null", "TRUE", "=1+1", "#N/A", "_x000D_", "<a>&amp;", "[1]", "{}", "猫", "😀", "word"),
    *("\nquestion,answer,text,input\n", "\nprompt\tchosen\trejected\n", "\na,b,c\n"),
)


def random_rows(generator):
    def text():
        # A table whose every line ends in CRLF is documented to lose the CRs inside its cells.
        return "".join(generator.choices(PIECES, k=generator.randint(0, 5))).replace("\r\n", "\r \n")

    return [
        {"prompt": f"{text()}Q{text()}", "chosen": text(), "rejected": text()} for _ in range(generator.randint(2, 6))
    ]


def outcome(path, content):
    """The records, or None if there are none or the layouts would refuse them, for a missing column or cell."""
    try:
        records = read(path, content)
    except (BadInput, RowProblem):
        return None
    is_whole = all(isinstance(record.get(name), str) for record in records for name in NAMES)
    return records if records and is_whole else None


@pytest.mark.parametrize("suffix", SAVED_AS)
def test_any_rows_come_back(tmp_path, suffix):
    generator = random.Random(suffix)
    for _ in range(10 if suffix == ".xlsx" else 40):
        rows = random_rows(generator)
        assert read(save(tmp_path / f"d{suffix}", rows)) == rows


# A plain table or JSON Lines may end anywhere, and is covered below. pyarrow writes zstd and Parquet with no checksum.
@pytest.mark.parametrize("suffix", [each for each in SAVED_AS if each not in (".jsonl", ".csv", ".tsv")])
def test_a_cut_or_a_flipped_bit_gives_the_same_rows_or_a_refusal(tmp_path, suffix):
    generator = random.Random(suffix)
    for _ in range(3):
        rows = random_rows(generator)
        path = save(tmp_path / f"d{suffix}", rows)
        content = path.read_bytes()
        for at in generator.sample(range(len(content)), 25):
            assert outcome(path, content[:at]) in (rows, None)
            if suffix.endswith((".gz", ".bz2", ".xz", ".xlsx")):
                flipped = content[at] ^ 1 << generator.randrange(8)
                assert outcome(path, content[:at] + bytes([flipped]) + content[at + 1 :]) in (rows, None)


def damaged(text, generator):
    at, quotes = generator.randrange(len(text)), [at for at, each in enumerate(text) if each == '"']
    yield text[:at]
    yield text[:at] + '"' + text[at:]
    for at in generator.sample(quotes, min(2, len(quotes))):
        yield text[:at] + text[at + 1 :]


@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_damaged_json_gives_the_same_rows_or_a_refusal(tmp_path, suffix):
    """What no reader can detect: JSON that is still valid, after a cut at a line's end or a change to a \\" in it."""
    generator = random.Random(suffix)
    for _ in range(60):
        rows = random_rows(generator)
        path = save(tmp_path / f"d{suffix}", rows)
        text = path.read_bytes().decode()
        for each in damaged(text, generator):
            found = outcome(path, each)
            if found not in (rows, None):
                assert text.startswith(each) or each.count('\\"') != text.count('\\"')
                lines = each.rstrip("\n").split("\n")
                assert found == (json.loads(each) if suffix == ".json" else list(map(json.loads, lines)))


def sound_readings(text, delimiter):
    """The rows of a text that is itself a sound table, with quoting or, for a TSV, with none."""
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE)[: 2 if delimiter == "\t" else 1]:
        try:
            header, *rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, quoting=quoting, strict=True)
        except (csv.Error, ValueError):
            continue
        # As documented, blank rows and repeated headers are skipped, and so are empty cells after the last column.
        rows = [row for row in rows if "".join(row).strip() and row != header]
        if all(len(row) >= len(header) and not "".join(row[len(header) :]).strip() for row in rows):
            yield [dict(zip(header, row, strict=False)) for row in rows]


@pytest.mark.parametrize(("suffix", "delimiter"), [(".csv", ","), (".tsv", "\t")])
def test_a_damaged_table_gives_the_same_rows_or_a_refusal(tmp_path, suffix, delimiter):
    """What no reader can detect: damage that leaves a sound table, such as a cut in a last cell that has no quotes."""
    generator, refusals = random.Random(suffix), 0
    for _ in range(100):
        rows = random_rows(generator)
        path = save(tmp_path / f"d{suffix}", rows)
        for each in damaged(path.read_bytes().decode(), generator):
            found = outcome(path, each)
            assert found in (rows, None, *sound_readings(each, delimiter)), each
            refusals += found is None
    assert refusals > 200


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".csv.bz2", ".tsv.xz"])
def test_joined_tables_give_the_rows_of_both(tmp_path, suffix):
    generator, path = random.Random(suffix), tmp_path / f"d{suffix}"
    for _ in range(20):
        first, second, order = random_rows(generator), random_rows(generator), generator.sample(NAMES, 3)
        spell = generator.choice([str, str.upper, "\ufeff{}".format, " {} ".format])
        later = [{spell(name): row[name] for name in order} for row in second]
        assert read(path, save(path, first).read_bytes() + save(path, later).read_bytes()) == first + second


@pytest.mark.parametrize("delimiter", ",\t")
def test_two_stray_quotes_never_join_rows(tmp_path, delimiter):
    generator = random.Random(delimiter)
    for _ in range(60):
        cells = [[f"{name} {row}" for name in NAMES] for row in range(6)]
        top, bottom = sorted(generator.sample(range(6), 2))
        opening, closing = generator.choices(range(3), k=2)
        cells[top][opening], cells[bottom][closing] = f'"{cells[top][opening]}', f'{cells[bottom][closing]}"'
        with refused("quote_joins_rows", f"lines {top + 2} to {bottom + 2}"):
            read(tmp_path / "d.csv", "\n".join(map(delimiter.join, [NAMES, *cells])))
