"""A file that changes between its hash and its last use is named, however the change was made."""

import mmap
import os
import time

import pytest

from core.base.hashing import FileGuard
from harness.host.input_files import copy_of, hash_files, refuse_if_changed
from tests.support.command import sha256
from tests.support.errors import refused


@pytest.fixture
def path(tmp_path):
    (tmp_path / "weights").write_bytes(b"one")
    time.sleep(0.02)  # a file's times advance in ticks
    return tmp_path / "weights"


def overwrite_keeping_its_times(path, content=b"two"):
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path):
    path.with_name("new").write_bytes(b"two")
    path.with_name("new").rename(path)


CHANGES = [overwrite_keeping_its_times, replace, lambda path: path.write_bytes(b""), lambda path: path.unlink()]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_before_the_reading_or_during_it(path, change, tmp_path):
    (file,), during = hash_files({"weights": path}), FileGuard({path: sha256(path)})
    with FileGuard({path: file.sha256}):
        refuse_if_changed([file])
    with refused("changed_file", "weights"), during:
        change(path)
    with refused("changed_file", "weights"), FileGuard({path: file.sha256}):
        pass
    with refused("changed_file", "weights"):
        refuse_if_changed([file])
    if path.exists():
        with refused("changed_file", "weights"):
            copy_of(file, tmp_path / "copy")


def test_a_change_that_is_undone_before_the_reading_ends(path):
    with refused("written_to", "weights"), FileGuard({path: sha256(path)}):
        overwrite_keeping_its_times(path)
        overwrite_keeping_its_times(path, b"one")


def test_a_write_through_a_mapping_which_need_not_change_the_files_times(path):
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:] = b"one"
        with refused("changed_file", "weights"), FileGuard({path: sha256(path)}):
            mapped[:] = b"two"


def test_the_change_is_reported_in_place_of_the_loaders_error(path):
    with pytest.raises(KeyError), FileGuard({path: sha256(path)}):
        raise KeyError
    with refused("changed_file", "weights"), FileGuard({path: sha256(path)}):
        replace(path)
        raise KeyError


def test_touching_a_file_while_a_run_waits_or_trains_is_no_change(path):
    files, mapped = hash_files({"weights": path}), FileGuard({path: sha256(path)})
    path.touch()
    path.chmod(0o600)
    refuse_if_changed(files)
    mapped.refuse_if_changed()
    time.sleep(0.02)
    overwrite_keeping_its_times(path)
    with refused("changed_file", "weights"):
        mapped.refuse_if_changed()
