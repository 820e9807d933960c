"""Copies weights out of the files that the loader mapped, so that a later write to a file cannot change a model."""

import ctypes
import mmap
from pathlib import Path

import torch

ALIGNMENT = 64


def copy_out_of_files(*modules: torch.nn.Module) -> None:
    """Gives each tensor that is mapped from a file its own memory. Only one tensor is held twice at a time."""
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
