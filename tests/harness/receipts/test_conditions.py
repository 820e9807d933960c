"""Which differences between two attempts count as a changed environment."""

from dataclasses import replace

import pytest

from harness.receipts.record import Environment

RECORDED = Environment("1.0", "source", "training", "packages", "3.11.7", "venv", None)


@pytest.mark.parametrize(
    ("before", "differences", "changed"),
    [
        (RECORDED, {"version": "2.0", "source_sha256": "other"}, []),
        (RECORDED, {"source_sha256": "other", "training_sha256": "other"}, ["training_sha256"]),
        (RECORDED, {"packages_sha256": "other", "python": "3.12.1"}, ["packages_sha256", "python"]),
        (RECORDED, {"runtime": "docker", "base_image": "base"}, ["runtime", "base_image"]),
    ],
)
def test_only_what_can_change_a_result_counts(before, differences, changed):
    assert [change.key for change in replace(RECORDED, **differences).changes_since(before)] == changed
