"""Which copy of a package is recorded, if the path has several."""

import sys
from importlib import import_module

import pytest

from core.base.package_versions import imported_versions, installed_versions


def install(site, name, version, is_egg=False):
    info = site / f"twice_over-{version}.{'egg' if is_egg else 'dist'}-info"
    info.mkdir(parents=True)
    (info / ("PKG-INFO" if is_egg else "METADATA")).write_text(f"Name: {name}\nVersion: {version}\n")
    (info / ("top_level.txt" if is_egg else "RECORD")).write_text("twice_over\n" if is_egg else "twice_over.py,,\n")
    (site / "twice_over.py").write_text(f"version = {version!r}")


@pytest.mark.parametrize(("first", "second", "is_egg"), [("1", "2", False), ("2", "1", False), ("1", "2", True)])
def test_the_copy_that_is_imported_is_the_one_recorded(tmp_path, monkeypatch, first, second, is_egg):
    install(tmp_path / "first", "twice_over", first, is_egg)
    install(tmp_path / "second", "Twice-Over", second)
    (tmp_path / "second" / "broken-1.dist-info").mkdir()
    (tmp_path / "lock").write_text("twice-over==1\n")
    for site in ("second", "first"):
        monkeypatch.syspath_prepend(tmp_path / site)
    assert "twice-over" not in imported_versions()
    try:
        version = import_module("twice_over").version
        assert imported_versions()["twice-over"] == installed_versions(tmp_path / "lock")["twice-over"] == version
    finally:
        del sys.modules["twice_over"]
