"""Where one of our updates spends its time, by PyTorch's profiler, and what the fingerprint costs."""

import re
import time
from collections import Counter

import torch

from benchmarks.sides.stock import engine_for, ours, ranking_loss
from benchmarks.sides.task import DEVICE, TASK, batches, finish, wait_for_device
from benchmarks.updates import WARM_UP
from trainer.engine.fingerprints import measure_gradients

KINDS = {
    "matrix products": r"::(add|b)?mm$|conv|gemm|_linear_pointwise",
    "attention": "attention|_Tiled|_Blocked",
    "Adam": "adam",
    "copies and concatenation": r"copy_|::cat|index|fill_|zero_|flatten_dense",
    "communication": "gloo|nccl|c10d",
    "norms, activations, rotations and sums": "",
}
scorer, pack = ours(TASK["model"])
engine = engine_for(scorer.train())
packed = pack(batches()[WARM_UP])
for step in range(WARM_UP):
    engine.backward(ranking_loss(scorer(packed).scores))
    engine.update(1 + step, TASK["lr"])
with torch.profiler.profile() as profile:
    started = time.perf_counter()
    engine.backward(ranking_loss(scorer(packed).scores))
    engine.update(1 + WARM_UP, TASK["lr"])
    wait_for_device()
    whole = time.perf_counter() - started
spent = Counter[str]()
for event in profile.key_averages():
    own = event.self_device_time_total if DEVICE.type == "cuda" else event.self_cpu_time_total
    spent[next(kind for kind, pattern in KINDS.items() if re.search(pattern, event.key))] += own
gradients = [[each.detach() for each in scorer.parameters() if each.requires_grad]]
started = time.perf_counter()
measure_gradients(gradients)
wait_for_device()
fingerprint = time.perf_counter() - started
finish(shares={kind: own / spent.total() for kind, own in spent.most_common()}, seconds=whole, fingerprint=fingerprint)
