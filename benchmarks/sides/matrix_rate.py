"""The FLOPs a second of a product of large square matrices: the best of ten."""

import time

import torch

from benchmarks.sides.task import DEVICE, DTYPE, finish, wait_for_device

size = 8192 if DEVICE.type == "cuda" else 2048
matrix, times = torch.randn(size, size, dtype=DTYPE, device=DEVICE), []
for _ in range(10):
    started = time.perf_counter()
    matrix @ matrix
    wait_for_device()
    times.append(time.perf_counter() - started)
finish(rate=2 * size**3 / min(times))
