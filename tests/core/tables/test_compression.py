"""Compressed files, and long runs of blank lines."""

import lzma
import random

import pytest

from core.tables import text
from core.tables import text as compression
from tests.support.errors import refused
from tests.support.records import read
from tests.support.saving import COMPRESS

ROW, LINE = {"prompt": "Q"}, b'{"prompt": "Q"}\n'
CODECS = (".gz", ".zst", ".bz2", ".xz")


@pytest.mark.parametrize("suffix", COMPRESS)
def test_every_member_is_read_whatever_the_name_says(tmp_path, suffix):
    members = b"".join(map(COMPRESS[suffix], (LINE + LINE[:5], b"", LINE[5:])))
    for name in (f"d.jsonl{suffix.upper()}", "d.jsonl.gz", "d.jsonl"):
        assert read(tmp_path / name, members) == [ROW] * 2


def test_padding_and_skippable_frames_are_passed_over(tmp_path):
    assert read(tmp_path / "d.jsonl.xz", (COMPRESS[".xz"](LINE) + bytes(1 << 17)) * 2) == [ROW] * 2
    assert read(tmp_path / "d.jsonl.zst", b"\x50\x2a\x4d\x18\1\0\0\0x" + COMPRESS[".zst"](LINE)) == [ROW]


@pytest.mark.parametrize("suffix", CODECS)
def test_a_later_member_that_is_cut_or_damaged_is_not_taken_for_the_end(tmp_path, suffix):
    member = COMPRESS[suffix](LINE)
    for later in (*(member[:end] for end in range(1, len(member))), b"?" + member[1:]):
        with refused("damaged_file"):
            read(tmp_path / f"d.jsonl{suffix}", member + later)


@pytest.mark.parametrize("suffix", CODECS)
def test_the_limit_on_expansion_holds_for_each_compression(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(compression, "FREE_EXPANSION_BYTES", 1 << 16)
    with refused("unzips_too_large", "200"):
        read(tmp_path / f"d.csv{suffix}", COMPRESS[suffix](b"\n" * (2 << 20)))


def test_the_memory_that_xz_may_ask_for_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "MAX_XZ_MEMORY", 1 << 20)
    with refused("compression_window"):
        read(tmp_path / "d.jsonl.xz", lzma.compress(LINE, preset=3))


@pytest.mark.parametrize("blank", ["\n", "\r\n", "\r", " \t\xa0\n", ",,,\r\n"])
def test_blank_lines_come_in_one_piece(blank):
    run = blank * 1000
    pieces = list(text.lines_of([f"{run} a,b\n{run}"], ","))
    assert pieces == [(run, True), (" a,b\n", False), (run, True)] and text.count_lines(run) == 1000


def test_blank_lines_are_kept_only_inside_a_cell_wherever_the_blocks_end(tmp_path, monkeypatch):
    generator = random.Random(0)
    for size in range(30, 60):
        monkeypatch.setattr(text, "BLOCK", size)
        blank = "".join(generator.choices(["\n", "\r\n", " \n", ",,\n"], k=40))
        content = f'{blank}prompt,response\n{blank}Q,"a\n\n{blank}b"\n{blank}Q,c'
        assert [row["response"] for row in read(tmp_path / "d.csv", content)] == [f"a\n\n{blank}b", "c"]
