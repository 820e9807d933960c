import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer.engine.fingerprints import measure_gradients

SIZES = [[3, 2050], [1024], [1, 4097]]


def gradients(dtype):
    flat = torch.randn(sum(map(sum, SIZES)), generator=torch.Generator().manual_seed(0)).to(dtype)
    return flat, [
        list(group.split(sizes)) for group, sizes in zip(flat.split(list(map(sum, SIZES))), SIZES, strict=True)
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_norms_are_those_of_float64(dtype):
    _, groups = gradients(dtype)
    expected = torch.stack([torch.cat(group).double().square().sum() for group in groups])
    torch.testing.assert_close(measure_gradients(groups)[0], expected, rtol=1e-6, atol=0)


@given(st.integers(0, sum(map(sum, SIZES)) - 1), st.integers(0, 14), st.sampled_from([torch.float32, torch.bfloat16]))
def test_any_one_bit_changes_the_checksum(position, bit, dtype):
    flat, groups = gradients(dtype)
    before = measure_gradients(groups)[1]
    flat[position : position + 1].view(torch.int16)[-1] ^= 1 << bit
    assert measure_gradients(groups)[1] != before


def test_gradients_that_change_places_change_the_checksum():
    first, second = torch.randn(2, 1024)
    assert measure_gradients([[first, second]])[1] != measure_gradients([[second, first]])[1]
