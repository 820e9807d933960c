"""A checkpoint's shards, written and read by different numbers of ranks."""

import tempfile
from itertools import pairwise
from pathlib import Path

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.command import sha256
from tests.support.errors import refused
from tests.support.faults import flip_a_byte
from trainer.engine.shards import ParameterShard, read_shards, write_shards


def split_among(state, ranks):
    """Each rank's shards: every parameter is cut at different places for each number of ranks."""
    cuts = {
        name: list(pairwise(len(each[0]) * rank // ranks for rank in range(ranks + 1))) for name, each in state.items()
    }
    return [
        [
            ParameterShard(name, cuts[name][rank][0], tuple(each[:, slice(*cuts[name][rank])]))
            for name, each in state.items()
        ]
        for rank in range(ranks)
    ]


@given(
    st.lists(st.integers(1, 400), min_size=1, max_size=4), st.integers(1, 4), st.integers(1, 4), st.integers(1024, 4000)
)
def test_any_number_of_ranks_reads_what_any_other_wrote(sizes, writers, readers, max_bytes):
    state = {f"layers.{index}.weight": torch.randn(3, size) for index, size in enumerate(sizes)}
    restored = {name: torch.zeros_like(each) for name, each in state.items()}
    with tempfile.TemporaryDirectory() as scratch:
        folder, hashes = Path(scratch), {}
        for rank, shards in enumerate(split_among(state, writers)):
            hashes |= (written := write_shards(shards, folder, rank, max_bytes))
            assert write_shards(shards, None, rank, max_bytes) == written
        for name, digest in hashes.items():
            assert sha256(folder / name) == digest and (folder / name).stat().st_size <= max_bytes
        for shards in split_among(restored, readers):
            read_shards(shards, folder, hashes)
    torch.testing.assert_close(restored, state, atol=0, rtol=0)


def test_a_shard_that_changed_after_it_was_verified_is_named_by_the_rank_that_needs_it(tmp_path):
    first, second = split_among({"weight": torch.randn(3, 200)}, 2)
    hashes = write_shards(first, tmp_path, 0, 10_000) | write_shards(second, tmp_path, 1, 10_000)
    flip_a_byte(tmp_path / "rank-1-00000.safetensors")
    read_shards(first, tmp_path, hashes)
    with refused("changed_file", "rank-1-00000.safetensors"):
        read_shards(second, tmp_path, hashes)
