import math

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from core.data.balancing import fill_in_order, micro_batches
from core.data.examples import packed_length
from core.data.schedule import Schedule
from core.recipe.schema import Recipe
from trainer.batching.packing import pack_rows

sequences = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=8), min_size=1, max_size=4)
lengths = st.lists(st.integers(1, 120), min_size=1, max_size=40)


@given(st.lists(sequences, min_size=1, max_size=5))
def test_every_sequence_can_be_read_back_from_its_pack(rows):
    pack = pack_rows(rows)
    tokens = list(zip(pack.token_ids.tolist(), pack.positions.tolist(), strict=True))
    ends, start = iter(pack.last_tokens.tolist()), 0
    for row, segments in zip(rows, pack.rows, strict=True):
        prefix, start = tokens[start : start + segments.prefix], start + segments.prefix
        assert min(segments.suffixes) == 1 or len({sequence[segments.prefix] for sequence in row}) > 1
        for sequence, length in zip(row, segments.suffixes, strict=True):
            assert prefix + tokens[start : start + length] == [(token, at) for at, token in enumerate(sequence)]
            start += length
            assert next(ends) == start - 1
    assert start == len(tokens) == sum(map(packed_length, rows))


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


@given(st.lists(sequences, min_size=1, max_size=5), st.integers(1, 4))
def test_each_predictor_is_the_token_before_its_target_in_its_own_sequence(rows, start):
    flat = [sequence for row in rows for sequence in row]
    pack = pack_rows(rows, targets=[[(start, len(each))] if len(each) > start else [] for each in flat])
    found = zip(pack.token_ids[pack.predictors], pack.positions[pack.predictors], pack.predicted, strict=True)
    expected = [(each[at - 1], at - 1, each[at]) for each in flat for at in range(start, len(each))]
    assert [tuple(map(int, each)) for each in found] == expected


@given(lengths, st.integers(1, 300))
def test_evaluation_takes_each_row_once_in_order(lengths, most):
    batches = fill_in_order(lengths, most)
    assert [row for batch in batches for row in batch] == list(range(len(lengths)))
    assert all(len(batch) == 1 or sum(lengths[row] for row in batch) <= most for batch in batches)


@given(st.integers(1, 60), st.integers(1, 20), st.integers(0, 5))
def test_each_epoch_takes_each_row_once(rows, batch_rows, seed):
    schedule = Schedule(Recipe().changed("train", batch_rows=batch_rows, seed=seed), rows)
    taken = [row for step in range(1, schedule.steps + 1) for row in schedule.rows_of(step)]
    epochs = [taken[start : start + rows] for start in range(0, len(taken), rows)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(rows))] * 3
    assert rows < 12 or epochs[0] != epochs[1]


@pytest.mark.parametrize(("ours", "theirs"), [("constant", "constant_with_warmup"), ("cosine",) * 2, ("linear",) * 2])
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_the_rate_follows_transformers_scheduler(ours, theirs):
    schedule = Schedule(Recipe().changed("optimizer", schedule=ours), 29_808)
    assert schedule.steps == 5_589
    assert schedule.learning_rate(2) == pytest.approx(1.8e-7, rel=0.01)
    reference = transformers.get_scheduler(theirs, torch.optim.SGD([torch.zeros(1)], lr=3e-5), 167, 5_589)
    for step in range(1, 5_590):
        assert schedule.learning_rate(step) == pytest.approx(reference.get_last_lr()[0], rel=1e-9)
        reference.step()
