"""16 responses to one prompt: on our shared prefix, and as one padded batch."""

import time
from collections.abc import Callable

import torch

from benchmarks.measuring import Row
from benchmarks.sides.stock import Stock, ours
from benchmarks.sides.task import TASK, batches, finish

stock, (scorer, pack) = Stock(TASK["model"]).eval(), ours(TASK["model"])
sides: dict[str, Callable[[Row], torch.Tensor]] = {
    "ours": lambda row: scorer.eval()(pack([row])).scores,
    "padded": lambda row: stock(stock.inputs([row])),
}
ratios, differences = [], []
with torch.no_grad():
    for row in batches():
        seconds, scores = {}, {}
        for name, score in sides.items():
            started = time.perf_counter()
            scores[name] = score(row).cpu()
            seconds[name] = time.perf_counter() - started
        ratios.append(seconds["padded"] / seconds["ours"])
        differences.append((scores["padded"] - scores["ours"]).abs().max().item())
finish(ratios=ratios[1:], difference=max(differences))
