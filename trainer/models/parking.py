"""Keeps a network's frozen weights in host memory between uses."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


class Parking:
    def __init__(self, network: nn.Module, device: torch.device, is_wanted: bool) -> None:
        """Quantized weights stay on the device, since their scales live outside their data."""
        self._device = device
        frozen = (each for each in network.parameters() if not each.requires_grad and each.is_floating_point())
        self._on_host = {each: each.data.cpu() for each in frozen} if is_wanted else {}
        self.park()

    def park(self) -> None:
        """Frees the device's copies. They never change, so nothing is copied back."""
        for parameter, data in self._on_host.items():
            parameter.data = data

    @contextmanager
    def on_device(self) -> Iterator[None]:
        for parameter, data in self._on_host.items():
            parameter.data = data.to(self._device)
        try:
            yield
        finally:
            self.park()
