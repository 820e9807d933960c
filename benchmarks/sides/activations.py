"""The bytes that a forward pass keeps for the backward pass, on both sides, and the rate of a matrix product."""

import time

import torch

from benchmarks.sides.stock import Stock, ours
from benchmarks.sides.task import DEVICE, DTYPE, TASK, batches, finish, wait_for_device


def kept_bytes(model, inputs):
    weights, kept = {each.untyped_storage().data_ptr() for each in model.parameters()}, {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
        model.train()(inputs)
    return sum(storage.nbytes() for address, storage in kept.items() if address not in weights)


def matrix_rate():
    """The best of ten, on large square matrices."""
    size = 8192 if DEVICE.type == "cuda" else 2048
    matrix, times = torch.randn(size, size, dtype=DTYPE, device=DEVICE), []
    for _ in range(10):
        started = time.perf_counter()
        matrix @ matrix
        wait_for_device()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


rate, stock, (scorer, pack) = matrix_rate(), Stock(TASK["model"]), ours(TASK["model"])
timed = batches()[1:]
finish(
    matrix_rate=rate,
    ours=sum(kept_bytes(scorer, pack(rows)) for rows in timed),
    baseline=sum(kept_bytes(stock, stock.inputs(rows)) for rows in timed),
)
