"""Loads weights into a transformers model. It never runs pickled code, and never leaves a weight uninitialized."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.modeling_utils import load_state_dict

from core.architectures.scorer_layouts import WEIGHT_FILES
from core.base.documents import read_json_object
from core.base.errors import BadInput, listing
from trainer.models.stacks.current import STACK

Weights = dict[str, torch.Tensor]


@contextmanager
def reading_weights() -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, UnpicklingError) as error:
        raise BadInput(
            f"the model's weights cannot be loaded: {error}",
            "A file is damaged, or is a .bin with pickled code, which is never run. Fetch the model again.",
        ) from error


def _first_file(folder: Path) -> Path:
    return next(folder / name for name in WEIGHT_FILES if (folder / name).exists())


def weight_names(folder: Path) -> list[str]:
    first = _first_file(folder)
    if first.suffix == ".json":
        return list(read_json_object(first)["weight_map"])
    with reading_weights():
        return list(safe_open(first, "pt").keys() if first.suffix == ".safetensors" else read_weights(folder))


def read_weights(folder: Path) -> Weights:
    """Reads all the weights into memory, for layouts whose keys must be renamed before transformers loads them."""
    first = _first_file(folder)
    files = sorted(set(read_json_object(first)["weight_map"].values())) if first.suffix == ".json" else [first.name]
    return {name: tensor for file in files for name, tensor in read_file(folder / file).items()}


def read_file(path: Path) -> Weights:
    with reading_weights():
        return dict(load_state_dict(str(path), weights_only=True))


def load_module(
    model_class: Any,
    source: Path | Weights,
    config: Any,
    dtype: torch.dtype,
    device: torch.device,
    optional: re.Pattern[str] | None = None,
) -> tuple[Any, set[str]]:
    """Returns the model, and the weights that its files lack. It is an error if `optional` does not match them all."""
    options = STACK.loading_options(config, dtype) | {"output_loading_info": True}
    with reading_weights():
        if isinstance(source, Path):
            model, report = model_class.from_pretrained(source, device_map={"": device}, weights_only=True, **options)
        else:
            for name, tensor in source.items():
                source[name] = tensor.to(dtype) if tensor.is_floating_point() else tensor
            model, report = model_class.from_pretrained(None, state_dict=source, **options)
            model.to(device)
    missing = set(report["missing_keys"])
    if needed := sorted(name for name in missing if not (optional and optional.match(name))):
        raise BadInput(
            f"the model's files lack these weights, which would be left random:\n{listing(needed, 5)}",
            "Use a complete model, in the layout that transformers saves.",
        )
    return model, missing
