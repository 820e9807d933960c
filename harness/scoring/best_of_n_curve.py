"""The curve of proxy and gold score against n, which shows over-optimization."""

from collections import defaultdict
from dataclasses import dataclass, field

from harness.scoring.statistics import best_of_n_kl, expected_best

MAX_DENSE_N = 16


@dataclass
class Curve:
    """Accumulates the expected proxy and gold scores of the best of n responses, summed over prompts.

    n goes up to the fewest responses that any prompt has, so that every point covers the same prompts.
    """

    prompts: int = 0
    fewest: int | None = None
    sums: dict[int, list[float]] = field(default_factory=lambda: defaultdict(lambda: [0.0, 0.0]))

    def add(self, merits: list[float], proxy: list[float], gold: list[float]) -> None:
        self.prompts += 1
        self.fewest = min(self.fewest or len(proxy), len(proxy))
        for n in range(1, self.fewest + 1):
            # Above MAX_DENSE_N, keep only n = 2^k, n = 3 * 2^k, and the first prompt's number of responses.
            if (
                n <= MAX_DENSE_N
                or (n // (n & -n)) in (1, 3)
                or (n == self.fewest and (self.prompts == 1 or n in self.sums))
            ):
                for index, values in enumerate((proxy, gold)):
                    self.sums[n][index] += expected_best(merits, values, n)

    def points(self) -> list[dict[str, float]]:
        return [
            {"n": n, "kl": best_of_n_kl(n), "proxy": proxy / self.prompts, "gold": gold / self.prompts}
            for n, (proxy, gold) in sorted(self.sums.items())
            if n <= (self.fewest or 0)
        ]
