"""The statistics that `eval` and `best-of-n` report. Tests hold them to scikit-learn and to brute force."""

import math
from collections.abc import Sequence
from itertools import groupby
from statistics import StatisticsError, correlation, fmean, stdev

Z = 1.959964
BINS = 10


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    centre = share + Z**2 / (2 * count)
    spread = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
    scale = 1 + Z**2 / count
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def sigmoid(gap: float) -> float:
    return 0.5 * (1 + math.tanh(gap / 2))


def log_loss(gap: float) -> float:
    return max(-gap, 0) + math.log1p(math.exp(-abs(gap)))


def reliability(gaps: Sequence[float]) -> list[dict[str, float]]:
    """Each pair's confidence in the response that scores higher, in equal bins from 0.5 to 1, against how often
    that response is the preferred one. `gaps` are the preferred score less the other."""

    def bin_of(gap: float) -> int:
        return min(BINS - 1, max(0, math.ceil((sigmoid(abs(gap)) - 0.5) * 2 * BINS) - 1))

    bins = [list(members) for _, members in groupby(sorted(gaps, key=abs), bin_of)]
    return [
        {
            "pairs": len(members),
            "confidence": fmean(sigmoid(abs(gap)) for gap in members),
            "accuracy": fmean(gap > 0 for gap in members),
        }
        for members in bins
    ]


def area_under_curve(labels: Sequence[bool], scores: Sequence[float]) -> float | None:
    positives = sum(labels)
    if positives in (0, len(labels)):
        return None
    wins = negatives_below = 0.0
    for _, tied in groupby(sorted(zip(scores, labels, strict=True)), lambda each: each[0]):
        own = [label for _, label in tied]
        negatives = len(own) - sum(own)
        wins += sum(own) * (negatives_below + negatives / 2)
        negatives_below += negatives
    return wins / (positives * negatives_below)


def balanced_accuracy(labels: Sequence[bool], guesses: Sequence[bool]) -> float:
    pairs = list(zip(labels, guesses, strict=True))
    return fmean(fmean(guess == label for label, guess in pairs if label == wanted) for wanted in set(labels))


def pearson(first: Sequence[float], second: Sequence[float]) -> float | None:
    try:
        return correlation(first, second)
    except StatisticsError:  # too few, or all the same
        return None


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    spread = Z * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0
    return fmean(values) - spread, fmean(values) + spread


def mcnemar(only_first: int, only_second: int) -> float:
    """The exact two-sided p-value, from the pairs that just one of two models gets right."""
    count = only_first + only_second
    ways = math.lgamma(count + 1) - count * math.log(2)
    tail = (
        math.exp(ways - math.lgamma(k + 1) - math.lgamma(count - k + 1))
        for k in range(min(only_first, only_second) + 1)
    )
    return min(1.0, 2 * math.fsum(tail))


def expected_best(proxy: Sequence[float], values: Sequence[float], n: int) -> float:
    """The mean, over all subsets of n, of the value of the one with the highest proxy score (Nakano et al.'s
    unbiased estimator). Equal proxy scores share their chance."""
    expected, below, subsets = 0.0, 0, math.comb(len(proxy), n)
    for _, tied in groupby(sorted(zip(proxy, values, strict=True)), lambda each: each[0]):
        own = [value for _, value in tied]
        expected += (math.comb(below + len(own), n) - math.comb(below, n)) / subsets * fmean(own)
        below += len(own)
    return expected


def best_of_n_kl(n: int) -> float:
    """An upper bound, in nats, on the divergence from the policy that was sampled."""
    return math.log(n) - (n - 1) / n
