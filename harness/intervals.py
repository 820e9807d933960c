"""The 95% intervals that summaries and reports give."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

Z = NormalDist().inv_cdf(0.975)


def wilson_interval(proportion: float, count: int) -> tuple[float, float]:
    """The 95% Wilson interval. SciPy's needs an integer success count, but a ranked group can be partly right."""
    centre = proportion + Z**2 / (2 * count)
    spread = Z * math.sqrt(proportion * (1 - proportion) / count + Z**2 / (4 * count**2))
    scale = 1 + Z**2 / count
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """The 95% interval of the mean, by the normal approximation."""
    spread = Z * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0
    return fmean(values) - spread, fmean(values) + spread
