"""The FLOPs a second of a product of large square matrices. Each "update" is the same number of products."""

import time

import torch

from benchmarks.sides.task import DEVICE, DTYPE, TASK, end_update, finish, wait_for_device
from trainer.attention.linear import onednn_linear

PRODUCTS = 10
size = 8192 if DEVICE.type == "cuda" else 2048
matrix, times = torch.randn(size, size, dtype=DTYPE, device=DEVICE), []
for _ in range(TASK.get("updates", 1)):
    for _ in range(PRODUCTS):
        started = time.perf_counter()
        onednn_linear(matrix, None, matrix) if TASK.get("onednn") else matrix @ matrix
        wait_for_device()
        times.append(time.perf_counter() - started)
    end_update()
seconds = [sum(times[start : start + PRODUCTS]) for start in range(0, len(times), PRODUCTS)]
finish(rate=2 * size**3 / min(times), seconds=seconds, flops=[PRODUCTS * 2 * size**3] * len(seconds))
