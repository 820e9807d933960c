"""Dealing rows out to ranks and micro-batches."""

import math

from hypothesis import given
from hypothesis import strategies as st

from core.rows.balancing import fill_in_order, micro_batches

lengths = st.lists(st.integers(1, 120), min_size=1, max_size=40)


@given(lengths, st.integers(1, 5), st.integers(1, 300))
def test_ranks_get_equally_many_micro_batches_that_fit_and_hold_each_row_once(lengths, ranks, most):
    dealt = micro_batches(range(len(lengths)), lengths, [each**2 for each in lengths], ranks, most)
    batches = [batch for own in dealt for batch in own]
    assert len(dealt) == ranks and len({len(own) for own in dealt}) == 1
    assert len(dealt[0]) <= math.ceil(len(lengths) / ranks)
    assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
    assert all(len(batch) == 1 or sum(lengths[row] for row in batch) <= most for batch in batches)


def test_rows_are_balanced_by_cost_and_not_by_count():
    assert micro_batches(range(4), [30] * 4, [30, 90, 30, 30], 2, 100) == [[[1]], [[0, 2, 3]]]


@given(lengths, st.integers(1, 300))
def test_evaluation_takes_each_row_once_in_order(lengths, most):
    batches = fill_in_order(lengths, most)
    assert [row for batch in batches for row in batch] == list(range(len(lengths)))
    assert all(len(batch) == 1 or sum(lengths[row] for row in batch) <= most for batch in batches)
