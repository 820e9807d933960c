"""16 responses to one prompt: on our shared prefix, and as one padded batch."""

import time

import torch

from benchmarks.sides.stock import Stock, ours
from benchmarks.sides.task import TASK, batches, finish

stock, (scorer, pack) = Stock(TASK["model"]).eval(), ours(TASK["model"])
sides = {
    "ours": lambda row: scorer.eval()(pack([row], lambda each: each["responses"])).scores,
    "padded": lambda row: stock(stock.inputs([row], lambda each: each["responses"])),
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
