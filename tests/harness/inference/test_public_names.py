import pytest

from harness.provenance.public_names import public_name, public_names
from tests.support.command import STORED


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("/home/someone/client/rm", "rm"),
        ("/home/someone/client/rm/", "rm"),
        ("/home/someone/model", "model"),
        (f"{STORED}/run/checkpoints/step-2", "run/checkpoints/step-2"),
        ("/data/runs/20270102-083028-5b7e/grpo", "20270102-083028-5b7e/grpo"),
        ("/data/client/*.jsonl", "*.jsonl"),
        ("owner/name", "owner/name"),
    ],
)
def test_a_page_shows_no_folder_that_a_user_named(source, name):
    assert public_name(source) == name


def test_a_folder_that_looks_like_a_hub_id_is_a_folder_and_namesakes_are_numbered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for client in ("one", "other"):
        (tmp_path / client / "rm").mkdir(parents=True)
    assert list(public_names(["one/rm", "other/rm", "one"]).values()) == ["rm (1)", "rm (2)", "one"]
