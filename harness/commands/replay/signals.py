"""What `close` means for RL. On other hardware the responses differ, so mean rewards and costs are compared."""

import math
from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean

from harness.provenance.diff import Row

SIGNALS = ("reward", "cost")
SAMPLED = (*SIGNALS, "gold", "unsafe_share")
"""The figures of an evaluation that `close` compares."""
STANDARD_ERRORS = 4
MAX_MISSING = 0.1


def allowance(replayed: Row, signal: str, count: int, tolerance: float) -> float:
    """Returns how far a mean over `count` responses may be from the recorded one.

    It is computed from the replay alone, so that an edited record cannot widen it.
    """
    mean = replayed[signal]
    # A share of 0 or 1 would seem to have no error.
    deviation = replayed[f"{signal}_std"] if signal != "unsafe_share" else math.sqrt(max(mean * (1 - mean), 1 / count))
    return float(STANDARD_ERRORS * deviation / math.sqrt(count) + tolerance * max(0.5, abs(mean), deviation))


@dataclass
class SignalGaps:
    tolerance: float
    steps: dict[tuple[str, str], list[tuple[int, float, float]]] = field(default_factory=dict)
    """By record and signal: each step, with its gap and its allowance."""
    missing: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many steps have no recorded mean. That is rare, but happens if nothing in a batch could be scored."""

    def add(self, record: str, recorded: Row, replayed: Row) -> None:
        for signal in (each for each in SIGNALS if each in replayed):
            found = self.steps.setdefault((record, signal), [])
            if isinstance(claimed := recorded.get(signal), int | float) and math.isfinite(claimed):
                allowed = allowance(replayed, signal, replayed["responses"], self.tolerance)
                found.append((replayed["step"], abs(claimed - replayed[signal]), allowed))
            else:
                self.missing[record, signal] += 1

    def gaps(self) -> dict[str, tuple[float, float]]:
        """Returns each signal's mean gap over the steps, and its mean allowance."""
        return {signal: _means(steps) for (_, signal), steps in self.steps.items() if steps}

    def first_excess(self) -> tuple[int, str, str] | None:
        """If a signal's mean gap is over its mean allowance, returns the first such step, the signal and a sentence."""
        for (record, signal), steps in self.steps.items():
            if (missing := self.missing[record, signal]) > MAX_MISSING * len(steps):
                return 1, signal, f"{record} has no {signal} in {missing:,} steps where the replay has one."
            gap, allowed = _means(steps)
            if gap > allowed:
                step = next(step for step, own_gap, own_allowance in steps if own_gap > own_allowance)
                sizes = f"{gap:.3g} on average, where sampling explains {allowed:.3g}"
                return step, signal, f"the mean {signal}s differ by {sizes}, from step {step:,}."
        return None


def _means(steps: list[tuple[int, float, float]]) -> tuple[float, float]:
    return fmean(gap for _, gap, _ in steps), fmean(allowed for _, _, allowed in steps)
