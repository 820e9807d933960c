"""The order of the rows, and the learning rate."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from core.recipe.schema import Recipe
from core.rows.schedule import Schedule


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
