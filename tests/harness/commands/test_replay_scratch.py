import pytest

from core.base.errors import RunFailed
from harness.replay.replay import IN_USE, _scratch_folder


def test_a_replay_deletes_the_scratch_of_a_killed_one_and_nothing_else(tmp_path):
    killed, users = tmp_path / "replay-killed", tmp_path / "replay-notes"
    with pytest.raises(RunFailed), _scratch_folder(tmp_path) as failed:
        raise RunFailed("its log is needed.", cause="crash")
    with _scratch_folder(tmp_path) as live:
        for path in (killed / IN_USE, users / "notes.txt"):
            path.parent.mkdir()
            path.touch()
        with _scratch_folder(tmp_path) as newest:
            assert set(tmp_path.iterdir()) == {failed, users, live, newest}
    assert set(tmp_path.iterdir()) == {failed, users}
