"""What `close` means for RL. On other hardware the responses differ, so mean rewards and costs are compared."""

import math
from dataclasses import dataclass, field
from statistics import fmean

from harness.provenance.diff import Row

SIGNALS = ("reward", "cost")
STANDARD_ERRORS = 4


def allowance(replayed: Row, signal: str, count: int, tolerance: float) -> float:
    """Returns how far a mean over `count` responses may be from the recorded one.

    It is computed from the replay alone, so that an edited record cannot widen it.
    """
    deviation = replayed[f"{signal}_std"]
    return float(
        STANDARD_ERRORS * deviation / math.sqrt(count) + tolerance * max(0.5, abs(replayed[signal]), deviation)
    )


@dataclass
class SignalGaps:
    tolerance: float
    steps: dict[tuple[str, str], list[tuple[int, float, float]]] = field(default_factory=dict)
    """By record and signal: each step, with its gap and its allowance."""

    def add(self, record: str, recorded: Row, replayed: Row) -> None:
        for signal in (each for each in SIGNALS if each in replayed):
            found = self.steps.setdefault((record, signal), [])
            if isinstance(claimed := recorded.get(signal), int | float) and math.isfinite(claimed):
                allowed = allowance(replayed, signal, replayed["responses"], self.tolerance)
                found.append((replayed["step"], abs(claimed - replayed[signal]), allowed))

    def gaps(self) -> dict[str, tuple[float, float]]:
        """Returns each signal's mean gap over the steps, and its mean allowance."""
        return {signal: _means(steps) for (_, signal), steps in self.steps.items() if steps}

    def first_excess(self) -> tuple[int, str, str] | None:
        """If a signal's mean gap is over its mean allowance, returns the first such step, the signal and a sentence."""
        for (record, signal), steps in self.steps.items():
            if not steps:
                return 1, signal, f"{record} has no {signal}."
            gap, allowed = _means(steps)
            if gap > allowed:
                step = next(step for step, own_gap, own_allowance in steps if own_gap > own_allowance)
                sizes = f"{gap:.3g} on average, where sampling explains {allowed:.3g}"
                return step, signal, f"the mean {signal}s differ by {sizes}, from step {step:,}."
        return None


def _means(steps: list[tuple[int, float, float]]) -> tuple[float, float]:
    return fmean(gap for _, gap, _ in steps), fmean(allowed for _, _, allowed in steps)
