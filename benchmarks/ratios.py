"""The ratio of two sides' times, with its interval, and whether the host was quiet enough to measure it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy

RESAMPLES = 4000
MAX_DRIFT = 0.05
"""How far two runs of the same code on the same rows may differ."""


@dataclass(frozen=True)
class Timed:
    """For each timed update."""

    seconds: Sequence[float]
    flops: Sequence[float]
    """Or another measure of its size."""


def speedup(ours: Timed, theirs: Timed, is_paired: bool) -> tuple[float, float, float]:
    """Returns their total time over ours, and its 95% interval by the bootstrap over updates.

    What is resampled is the time for a FLOP, so the interval does not grow because batches differ in size.
    `is_paired` says that both sides had the same batches.
    """
    generator, draws, totals = numpy.random.default_rng(0), None, []
    for side in (theirs, ours):
        seconds, flops = numpy.array(side.seconds), numpy.array(side.flops, dtype=float)
        if draws is None or not is_paired:
            draws = generator.integers(len(seconds), size=(RESAMPLES, len(seconds)))
        totals.append(flops.sum() * seconds[draws].sum(1) / flops[draws].sum(1))
    low, high = numpy.percentile(totals[0] / totals[1], [2.5, 97.5])
    return sum(theirs.seconds) / sum(ours.seconds), float(low), float(high)


def noise_verdict(first: Sequence[float], again: Sequence[float]) -> str:
    drift = max(sum(first), sum(again)) / min(sum(first), sum(again)) - 1
    found = f"Two runs of this checkout on the same rows differ by {drift:.1%}"
    return f"{found}." if drift <= MAX_DRIFT else f"{found}: THE HOST WAS TOO NOISY, so do not use these figures."
