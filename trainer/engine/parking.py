"""Keeps a network's frozen weights in host memory between uses."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


class Parking:
    def __init__(self, parameters: list[nn.Parameter], device: torch.device) -> None:
        self._device, self._on_host = device, {each: each.data.cpu() for each in parameters}
        self._park()

    @contextmanager
    def on_device(self) -> Iterator[None]:
        for parameter, data in self._on_host.items():
            parameter.data = data.to(self._device)
        try:
            yield
        finally:
            self._park()

    def _park(self) -> None:
        """Frees the device's copies. They never change, so nothing is copied back."""
        for parameter, data in self._on_host.items():
            parameter.data = data


def parkable(network: nn.Module) -> list[nn.Parameter]:
    """Returns the frozen weights, but for quantized ones, whose scales live outside their data."""
    return [each for each in network.parameters() if not each.requires_grad and each.is_floating_point()]
