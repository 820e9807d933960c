"""The benchmark's interval and its verdict on noise."""

import numpy
import pytest

from benchmarks.ratios import Timed, noise_verdict, speedup


@pytest.mark.parametrize("is_paired", [True, False])
def test_the_interval_holds_the_true_ratio_about_95_times_in_100(is_paired):
    generator, held = numpy.random.default_rng(0), 0
    for _ in range(200):
        flops = generator.uniform(1, 4, 20)
        others = 1.5 * (flops if is_paired else generator.permutation(flops))
        ours, theirs = (Timed(each * generator.normal(1, 0.05, 20), each) for each in (flops, others))
        ratio, low, high = speedup(ours, theirs, is_paired)
        held += low < 1.5 < high
        assert low < ratio < high < 1.15 * low
    assert 178 <= held <= 198


def test_two_runs_over_5_percent_apart_mean_a_noisy_host():
    assert "NOISY" not in noise_verdict([1, 1], [1.05, 1.04])
    assert "NOISY" in noise_verdict([1, 1], [1.06, 1.05]) and "NOISY" in noise_verdict([1.06, 1.05], [1, 1])
