import pytest

from harness.inference.kept_results import Identity, KeptResults, ResultFile

IDENTITY = Identity(models=["a"], rows="b", settings={"train.precision": "fp32"}, devices=["cpu"], software=["c"])
LINE = b'{"scores": [1.0]}\n'


def attempt(folder, identity, added):
    """Returns what the trainer found in its file, and the notes."""
    file, notes = ResultFile(folder / "scores-0-0.jsonl", rows=10, chunk_rows=4), []
    (folder / "kept").mkdir(exist_ok=True)
    with KeptResults(folder / "kept", notes.append).continuing(identity, [[file]]):
        found = file.path.read_bytes()
        with file.path.open("ab") as results:
            results.write(added)
    file.path.unlink()
    return found, " ".join(notes)


@pytest.mark.parametrize(
    ("left", "rows"),
    [
        (LINE * 3, 0),
        (LINE * 7, 4),
        (LINE * 8, 8),
        ((LINE * 8)[:-1], 4),
        (LINE * 5 + b"\0" * 9 + LINE * 5, 4),
        (LINE * 10, 10),
    ],
)
def test_only_whole_chunks_of_whole_lines_are_used_again(tmp_path, left, rows):
    assert attempt(tmp_path, IDENTITY, left) == (b"", "")
    found, notes = attempt(tmp_path, IDENTITY, LINE * (10 - rows))
    assert found == LINE * rows and (f"Going on from {rows} of 10 rows" in notes) == bool(rows)
    assert attempt(tmp_path, IDENTITY, b"")[0] == LINE * 10


@pytest.mark.parametrize("part", ["models", "rows", "settings", "devices", "software"])
def test_another_job_neither_uses_nor_destroys_the_results(tmp_path, part):
    attempt(tmp_path, IDENTITY, LINE * 4)
    changed = {"rows": "other", "settings": {"train.precision": "bf16"}}.get(part, ["other"])
    found, notes = attempt(tmp_path, IDENTITY.model_copy(update={part: changed}), LINE * 8)
    assert found == b"" and notes.endswith("in: train.precision." if part == "settings" else f"in: the {part}.")
    assert attempt(tmp_path, IDENTITY, b"")[0] == LINE * 4
