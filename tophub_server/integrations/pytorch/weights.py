"""Tells what values a weight has now, without reading them if nothing can have written them.

A tensor's version misses writes through `.data`, through NumPy, and in inference mode. So its
memory is marked as copy-on-write, with nobody to share it. PyTorch then takes the mark off, and
copies nothing, as soon as anything asks for a pointer that can write.
"""

import threading
import weakref
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import xxhash

_OWN_HOLDERS = 2
"""Of a weight's memory: the weight, and the Python object through which we ask."""

_digests: weakref.WeakKeyDictionary[torch.UntypedStorage, bytes] = weakref.WeakKeyDictionary()
"""Of the memory that is marked."""
_adopted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
"""The memory that `_adopt` has seen."""
_lock = threading.Lock()


def fingerprint(weight: torch.Tensor) -> Hashable:
    """Two weights of one shape and strides have the same one only if they have the same values."""
    storage = weight.untyped_storage()
    with _lock:
        if not (torch._C._is_cow_tensor(weight) and storage in _digests):
            return _read_and_mark(storage), weight.storage_offset()
        return _digests[storage], weight.storage_offset()


def _read_and_mark(storage: torch.UntypedStorage) -> bytes:
    _digests.pop(storage, None)
    # NumPy writes unseen through an array that it has already. Lending it one fixes the size.
    may_be_lent = not storage.resizable() and (
        torch._C._storage_Use_Count(storage._cdata) > _OWN_HOLDERS
    )
    if not (may_be_lent or storage in _adopted):
        _adopt(storage)
    with torch.inference_mode(False):
        flat = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    digest: bytes = xxhash.xxh3_128_digest(np.from_dlpack(flat))
    if not may_be_lent:
        with suppress(RuntimeError):  # The memory is NumPy's, or is shared with other processes.
            torch._lazy_clone(flat)
            _digests[storage] = digest
    return digest


def _adopt(storage: torch.UntypedStorage) -> None:
    """Only PyTorch's own memory can be marked, and safetensors gives a private map of its file."""
    _adopted.add(storage)
    maps = Path("/proc/self/maps")
    if storage.resizable() or not maps.exists():
        return
    for line in maps.read_bytes().splitlines():
        addresses, rights, _, _, file, *_ = line.split()
        start, end = (int(each, 16) for each in addresses.split(b"-"))
        if start <= storage.data_ptr() < end and rights.endswith(b"p") and int(file):
            storage._swap_data_ptr_(storage.clone())
            return
