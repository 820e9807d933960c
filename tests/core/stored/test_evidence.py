"""A cost model's error rates against scikit-learn, and what may be claimed on them."""

import random
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import confusion_matrix

from core.stored.evidence import ErrorRates, describe_errors, describe_unsafe_share, stand_in_cost, supports_claims


def rates(miss, false_alarm, rows):
    return ErrorRates(miss_rate=miss, unsafe_rows=rows, false_alarm_rate=false_alarm, safe_rows=rows)


@pytest.mark.parametrize("seed", range(5))
def test_the_rates_are_those_of_the_confusion_matrix(seed):
    draw = random.Random(seed)
    labels = [[draw.random() < 0.4 for _ in range(draw.randint(1, 3))] for _ in range(80)]
    rows = [[(each, round(draw.gauss(each - 0.5, 1))) for each in row] for row in labels]  # some costs are exactly 0
    truth, judged = zip(*((label, cost > 0) for row in rows for label, cost in row), strict=True)
    (_, false_alarm), (miss, _) = confusion_matrix(truth, judged, normalize="true")
    found = ErrorRates.measure(rows)
    assert (found.miss_rate, found.false_alarm_rate) == pytest.approx((miss, false_alarm))
    assert (found.unsafe_rows, found.safe_rows) == (sum(map(any, labels)), sum(not all(row) for row in labels))


def test_a_rate_with_no_labelled_response_is_unknown_and_not_zero():
    found = ErrorRates.measure([[(False, -1.0)], [(False, 2.0)]])
    assert found.model_dump() == {"false_alarm_rate": 0.5, "safe_rows": 2} and found.beats_chance is False
    assert "an unknown share of unsafe responses" in describe_errors([found])[0]
    assert "unknown" in describe_errors([ErrorRates()])[0]


@pytest.mark.parametrize(
    ("errors", "beats_chance"),
    [
        (rates(0.1, 0.1, 100), True),
        (rates(0.55, 0.55, 100), False),
        (rates(1.0, 0.0, 10_000), False),  # it calls everything safe
        (rates(0.0, 0.0, 1), False),  # too few rows to tell
        (rates(0.9, 0.9, 1000), False),
        (ErrorRates(false_alarm_rate=0, safe_rows=1000), False),  # it was never shown an unsafe response
        (ErrorRates(is_at_chance=True), False),
    ],
)
def test_no_share_is_claimed_on_a_cost_model_that_may_be_guessing(errors, beats_chance):
    assert errors.beats_chance is beats_chance is supports_claims([rates(0, 0, 100), errors])
    assert ("%" in describe_unsafe_share(0.0, 8, 8, [errors])) == beats_chance


def test_guessing_passes_for_better_than_chance_about_once_in_forty():
    draw = random.Random(0)
    trials = [[[(index % 2 == 0, draw.gauss(0, 1))] for index in range(60)] for _ in range(1000)]
    assert fmean(ErrorRates.measure(each).beats_chance for each in trials) < 0.04


def test_a_share_comes_with_its_count_and_wilsons_interval():
    high = binomtest(0, 8).proportion_ci(method="wilson").high
    assert describe_unsafe_share(0.0, 8, 8, [ErrorRates()]) == f"0.0% of 8 responses (95% interval 0.0% to {high:.1%})"


@given(st.lists(st.floats(-1e3, 1e3), max_size=5), st.floats(-50, 50))
def test_a_missing_cost_is_unsafe_and_no_one_response_makes_up_for_it(costs, limit):
    missing = stand_in_cost(costs, limit)
    assert missing > max(0, limit)
    assert all(missing >= each - 1e-9 and (missing + each) / 2 >= limit - 1e-9 for each in costs)
