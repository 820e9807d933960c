"""Loads weights into a transformers model. It never runs pickled code, and never leaves a weight uninitialized."""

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

LOCAL_ONLY = {"local_files_only": True, "trust_remote_code": False}
Weights = dict[str, torch.Tensor]


@contextmanager
def _reading() -> Iterator[None]:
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
    with _reading():
        return list(safe_open(first, "pt").keys() if first.suffix == ".safetensors" else read_weights(folder))


def read_weights(folder: Path) -> Weights:
    """Reads all the weights into memory, for layouts whose keys must be renamed before transformers loads them."""
    first = _first_file(folder)
    files = sorted(set(read_json_object(first)["weight_map"].values())) if first.suffix == ".json" else [first.name]
    with _reading():
        shards = (load_state_dict(str(folder / name), weights_only=True) for name in files)
        return {name: tensor for shard in shards for name, tensor in shard.items()}


def load_module(
    model_class: Any,
    source: Path | Weights,
    config: Any,
    dtype: torch.dtype,
    device: torch.device,
    optional_weight: str = "",
) -> tuple[Any, bool]:
    """Returns the model, and whether its files had `optional_weight`. Any other missing weight is an error."""
    for each in (config, *(getattr(config, name) for name in config.sub_configs)):
        each.torch_dtype = dtype
    options = {"config": config, "torch_dtype": dtype, "output_loading_info": True, **LOCAL_ONLY}
    with _reading():
        if isinstance(source, Path):
            model, report = model_class.from_pretrained(source, device_map={"": device}, weights_only=True, **options)
        else:
            for name, tensor in source.items():
                source[name] = tensor.to(dtype) if tensor.is_floating_point() else tensor
            model, report = model_class.from_pretrained(None, state_dict=source, **options)
            model.to(device)
    if missing := [name for name in report["missing_keys"] if name != optional_weight]:
        raise BadInput(
            f"the model's files lack these weights, which would be left random:\n{listing(missing, 5)}",
            "Use a complete model, in the layout that transformers 4.48 saves.",
        )
    return model, optional_weight not in report["missing_keys"]
