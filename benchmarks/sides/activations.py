"""The bytes that a forward pass keeps for the backward pass, on both sides."""

import torch

from benchmarks.sides.stock import Stock, ours
from benchmarks.sides.task import TASK, batches, finish
from benchmarks.updates import WARM_UP


def kept_bytes(model: torch.nn.Module, inputs: object) -> int:
    weights, kept = {each.untyped_storage().data_ptr() for each in model.parameters()}, {}

    def keep(tensor: torch.Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
        model.train()(inputs)
    return sum(storage.nbytes() for address, storage in kept.items() if address not in weights)


stock, (scorer, pack) = Stock(TASK["model"]), ours(TASK["model"])
timed = batches()[WARM_UP:][:2]
finish(
    ours=sum(kept_bytes(scorer, pack(rows)) for rows in timed),
    baseline=sum(kept_bytes(stock, stock.inputs(rows)) for rows in timed),
)
