"""Loads weights into a transformers model. It never runs pickled code, and never leaves a weight uninitialized.

Reference: files > Exported models > LoRA in bf16

A LoRA update is often smaller than the last bit of a bf16 weight, and merging would round it away. So if bf16 would
hold under 98% of the update, `model/` is saved in fp32, at twice the size. The run and the card say so.

With transformers, load it in fp32 as the card does, and do not cast it to bf16. The card says if `adapter/` on a bf16
base is the same model. Scorewright runs it in bf16, as fast as any other. It rounds each weight up or down in
proportion to how near each value is, which keeps the update in the layer's outputs.
"""

import copy
import ctypes
import mmap
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers.modeling_utils import load_state_dict

from core.architectures.scorer_layouts import WEIGHT_FILES, Shapes
from core.base.documents import read_json_object
from core.base.errors import BadInput, listing
from trainer.models.accounting import TensorPlace, account_for, is_tied, refuse_other_shapes, refuse_unused
from trainer.models.stacks.current import STACK

Weights = dict[str, torch.Tensor]

Read = Callable[[], torch.Tensor]

IN_FILES = torch.device("meta")
"""As the place to load a model to: the host, but the layers' matrices have no values until `take_values` reads them."""
IN_A_LAYER = re.compile(r"\.\d+\.")
ALIGNMENT, WORTH_FORGETTING = 64, 1 << 18
KEPT_ENOUGH = 0.98
DITHER_PERIOD = 1_000_003
"""A prime, so that the pattern lines up with no matrix's rows."""


def read_weights(folder: Path) -> Weights:
    """Maps all of a model's tensors into memory. Their values are read from the disk only when they are used."""
    first = next(folder / name for name in WEIGHT_FILES if (folder / name).exists())
    files = sorted(set(read_json_object(first)["weight_map"].values())) if first.suffix == ".json" else [first.name]
    weights: Weights = {}
    for file in files:
        shard = read_file(folder / file)
        if twice := sorted(name for name in shard.keys() & weights.keys() if not shard[name].equal(weights[name])):
            raise BadInput(
                f"{file} and another of the model's shards have different values for:\n{listing(twice, 5)}",
                "They are from different saves. Fetch the model again.",
                cause="conflicting_shards",
            )
        weights |= shard
    return weights


def read_file(path: Path) -> Weights:
    try:
        found = load_file(path) if path.suffix == ".safetensors" else load_state_dict(str(path), weights_only=True)
    except (OSError, EOFError, RuntimeError, SafetensorError, UnpicklingError) as error:
        raise BadInput(
            f"the model's weights cannot be loaded from {path.name}: {error}",
            "The file is damaged, or is a .bin with pickled code, which is never run. Fetch the model again.",
            cause="unreadable_weights",
        ) from error
    entries = found if isinstance(found, dict) else {type(found).__name__: None}
    entries.pop("config", None)  # the first DeBERTas have a copy of it there
    if others := [str(name) for name, each in entries.items() if not isinstance(each, torch.Tensor)]:
        raise BadInput(
            f"{path.name} has entries that are not tensors:\n{listing(others, 5)}",
            "It may be a trainer's checkpoint. Save the model with `save_pretrained`.",
            cause="not_tensors",
        )
    return dict(found)


def shapes_of(weights: Weights) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in weights.items()}


def load_module(
    model_class: Any,
    weights: Weights,
    config: Any,
    dtype: torch.dtype,
    device: torch.device,
    is_merged_in_fp32: bool = False,
) -> tuple[Any, set[str]]:
    """Returns the model, and the names of its weights that `weights` lacks. It empties `weights`."""
    config, was_tied = copy.deepcopy(config), is_tied(config)
    places = account_for(weights, model_class, config)
    given = {name: weights[place.source] for name, place in places.items()}
    weights.clear()
    in_fp32, unread, rounds = {}, dict[str, Read](), is_merged_in_fp32 and dtype == torch.bfloat16
    joined: Weights = {}
    if device == IN_FILES:
        device, saved = torch.device("cpu"), dict(given)
        unread = _leave_unread(given, places, STACK.outline(model_class, config), dtype, rounds)
        joined = {name: saved[name] for name in saved.keys() - given.keys() if places[name].is_converted}
    if rounds:
        for name, place in places.items():
            if place.target in unread:
                continue
            if given[name].dtype == torch.float32 and not place.is_converted:  # it is rounded on the device, below
                in_fp32[place.target] = given[name]
                given[name] = torch.zeros((), dtype=dtype).expand(given[name].shape)
            elif given[name].dtype == torch.float32 and ".experts." not in name:  # LoRA skips those
                given[name] = rounded_without_bias(given[name])

    # Only the shapes of these are still unchecked. Told to report on shapes, 4.48 would first initialize every weight.
    parts = sorted(name for name, each in places.items() if each.is_converted and name in given)
    options = STACK.loading_options(config, dtype) | {
        "output_loading_info": True,
        "ignore_mismatched_sizes": bool(parts),
    }
    try:
        model, report = model_class.from_pretrained(None, state_dict=given, device_map={"": device}, **options)
    except RuntimeError as error:
        if device.type == "cuda" or not parts:
            raise
        raise _cannot_join(parts) from error
    refuse_unused(report["unexpected_keys"])
    refuse_other_shapes(report["mismatched_keys"])
    _round_into(model, in_fp32)
    for name, read in unread.items():
        vars(model.get_parameter(name))["read"] = read
    STACK.record_joins(model, joined)
    is_renamed = any(name != place.source for name, place in places.items())
    model.is_rearranged = is_renamed or is_tied(config) != was_tied  # so plain transformers would misread its files
    return model, set(report["missing_keys"])


def _cannot_join(names: Iterable[str]) -> BadInput:
    return BadInput(
        f"transformers cannot join these tensors into the model's weights:\n{listing(sorted(names), 3)}",
        "One is missing, or has another shape than the rest. Fetch the model again.",
        cause="cannot_join_tensors",
    )


def _leave_unread(
    given: Weights, places: dict[str, TensorPlace], outline: Any, dtype: torch.dtype, rounds: bool
) -> dict[str, Read]:
    """Puts placeholders among `given` for the layers' matrices, and returns how to read each, by its name in the model.

    transformers would copy any that it has to cast, or to join as it does experts, and so hold the whole model.
    """
    own, sources = dict(outline.named_parameters()), dict[str, Weights]()
    for name, place in places.items():
        is_matrix = place.target in own and own[place.target].ndim > 1 and IN_A_LAYER.search(place.target)
        if is_matrix and (not place.is_converted or (".experts." in name and name != place.target)):
            sources.setdefault(place.target, {})[name] = given[name]
    room = torch.zeros(max((own[target].numel() for target in sources), default=0), dtype=dtype)

    def read(target: str, saved: Weights) -> torch.Tensor:
        (name, values), *_ = saved.items()
        if places[name].is_converted:
            if (joined := STACK.join(outline, saved, target)) is None:
                raise _cannot_join(saved)
            values = joined
        is_rounded = rounds and values.dtype == torch.float32 and not places[name].is_converted
        values = rounded_without_bias(values) if is_rounded else values.to(dtype, copy=True)
        forget_pages(saved.values())
        return values

    for target, saved in sources.items():
        name = next(iter(saved))
        if places[name].is_converted:
            for part in saved:
                del given[part]
            name = target
        given[name] = room[: own[target].numel()].view(own[target].shape)
    return {target: partial(read, target, saved) for target, saved in sources.items()}


def is_unread(parameter: torch.Tensor) -> bool:
    return "read" in vars(parameter)


def take_values(parameter: torch.Tensor, dtype: torch.dtype, device: torch.device, reads: bool) -> None:
    """Gives a parameter memory of its own on the device. Without `reads`, its values are left to arrive there."""
    read, before = vars(parameter).pop("read", None), parameter.data
    if not reads:
        parameter.data = torch.empty(parameter.shape, dtype=dtype, device=device)
    elif read:
        parameter.data = read().contiguous().to(device)  # its memory is sent as it lies, and a .bin keeps strides
    else:
        parameter.data = before.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        forget_pages([before])


def _round_into(model: Any, weights: Weights) -> None:
    """Rounds one tensor at a time, so that no more than one is held in fp32."""
    own = model.state_dict(keep_vars=True)
    for name, tensor in weights.items():
        moved = tensor.to(own[name].device)
        own[name].data = rounded_without_bias(moved) if own[name].dtype == torch.bfloat16 and moved.numel() else moved


def refuse_missing(names: set[str]) -> None:
    if names:
        raise BadInput(
            f"the model's files lack these weights, which would be left random:\n{listing(sorted(names), 5)}",
            "Use a complete model, in the layout that transformers saves.",
            cause="missing_weights",
        )


def copy_out_of_files(*modules: torch.nn.Module) -> None:
    """Gives each tensor that is mapped from a file its own memory, so that a later write to the file cannot change it.

    Only one tensor is held twice at a time.
    """
    mapped = _file_mappings()
    copies: dict[tuple[int, int], torch.UntypedStorage] = {}
    tensors = {each: None for module in modules for each in (*module.parameters(), *module.buffers())}
    # Chosen before any is copied, since a copy may be given the addresses of a file that is no longer mapped.
    for tensor in [each for each in tensors if each.is_cpu and any(each.data_ptr() in span for span in mapped)]:
        storage = tensor.untyped_storage()
        if (place := (storage.data_ptr(), storage.nbytes())) not in copies:
            copies[place] = _copy(storage)
            _drop_pages(*place)
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        tensor.data = torch.empty(0, dtype=tensor.dtype).set_(copies[place], *layout)


def forget_pages(tensors: Iterable[torch.Tensor]) -> None:
    """Takes any of these that are mapped from a file out of this process's memory. They must not have been changed."""
    large = [each for each in tensors if each.is_cpu and each.is_contiguous() and each.nbytes >= WORTH_FORGETTING]
    mapped = _file_mappings() if large else []
    for tensor in large:
        if any(tensor.data_ptr() in span for span in mapped):
            _drop_pages(tensor.data_ptr(), tensor.nbytes)


def _file_mappings() -> list[range]:
    mappings = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, _, _, _, inode, *_ = line.split()
        if inode != b"0":
            mappings.append(range(*(int(each, 16) for each in addresses.split(b"-"))))
    return mappings


def _copy(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Returns a copy with the same alignment, because MKL's order of summation can depend on it."""
    room = torch.UntypedStorage(storage.nbytes() + ALIGNMENT)
    start = (storage.data_ptr() - room.data_ptr()) % ALIGNMENT
    copy: torch.UntypedStorage = room[start : start + storage.nbytes()]
    copy.copy_(storage)
    return copy


def _drop_pages(address: int, size: int) -> None:
    """Takes a mapping's pages out of this process now. The file stays mapped until its last tensor is copied."""
    start, end = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE, (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def rounded_without_bias(weight: torch.Tensor) -> torch.Tensor:
    """Rounds fp32 up or down, in proportion to how near each is, so that an update survives in the layer's outputs.

    bf16 has 8 significant bits, so rounding to the nearest loses any update under half of a weight's last bit. The
    noise here is that of bf16 itself. The result is the same on every device.
    """
    bits = weight.detach().flatten().view(torch.int32)
    generator = torch.Generator().manual_seed(0)
    dither = torch.randint(2**16, (min(len(bits), DITHER_PERIOD),), generator=generator, dtype=torch.int32)
    summed = dither.to(bits.device).repeat(-(-len(bits) // len(dither)))[: len(bits)].add_(bits)
    rounded = summed.bitwise_and_(-(2**16)).view(torch.float32).view(weight.shape)
    return torch.where(weight.isfinite(), rounded, weight.detach()).bfloat16()


def merged_in_bf16(base: torch.Tensor, merged: torch.Tensor) -> torch.Tensor:
    """Returns the nearest bf16 weights to the fp32 `merged`, unless those would lose part of its change from `base`."""
    kept, whole = update_kept(base, merged)
    return merged.bfloat16() if kept >= KEPT_ENOUGH * whole else rounded_without_bias(merged)


def update_kept(base: torch.Tensor, merged: torch.Tensor) -> tuple[float, float]:
    """Returns how much of the update the nearest bf16 weights hold, and how much there is, as squared norms."""
    update = merged - base.float()
    return ((merged.bfloat16().float() - base.bfloat16().float()) * update).sum().item(), update.square().sum().item()
