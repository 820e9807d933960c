"""Checks that programs written against a release keep working: names may be added, and never removed or changed.

The stored surfaces were recorded from the releases themselves. Never edit one to make a test pass.
"""

import json

import pytest

from tests.support.command import ROOT
from tests.support.surface import QUICK, SLOW, collect
from tests.support.surface.lines import breaking_changes, keys

RELEASES = {path.stem: json.loads(path.read_text()) for path in ROOT.glob("tests/stored/surface-*.json")}


@pytest.mark.parametrize("section", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_all_that_was_released_is_still_there(section, study, tmp_path, request):
    if section in ("gpus", "failed_run"):
        request.getfixturevalue("compile_c")  # skips where the stand-in for NVML cannot be built
    found = collect(section, study, tmp_path, [line for each in RELEASES.values() for line in each.get(section, [])])
    for release, surface in RELEASES.items():
        broken = breaking_changes(surface.get(section, []), found)
        assert not broken, "\n".join([release, *broken])


def test_every_stored_section_is_checked():
    assert "surface-7212ec3" in RELEASES
    assert {name for surface in RELEASES.values() for name, lines in surface.items() if lines} == {*QUICK, *SLOW}


def test_additions_pass_and_changes_do_not():
    released = [*keys("go", {"a": [{"b": 1}], "c": None}), "go: --in is required"]

    def broken(document, *lines):
        return breaking_changes(released, {*keys("go", document), *lines})

    assert broken({"a": [{"b": 0.5, "new": 1}], "c": {"d": 1}}, "new: --out is required") == []
    assert broken({"a": [{"bb": 1}], "cc": 1}) == ["lost: go: a[].b = number", "lost: go: c"]
    assert broken({"a": [{"b": "1"}], "c": None}) == ["lost: go: a[].b = number"]
    assert broken({"a": [{"b": 1}], "c": None}, "go: --out is required") == ["new: go: --out is required"]
