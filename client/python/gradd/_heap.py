"""Giving the system the pages of a tensor that has moved into the job's memory.

glibc keeps what tensors of up to 32 MiB have freed, and seldom reuses it for an aligned one of the
same size. A trainer would so hold a dead copy of its weights, and then of its gradients.
"""

import ctypes
import mmap
import sys

import torch

_SIZES = range(256 << 10, (32 << 20) + 1)
_MADV_FREE = 8  # some builds of Python lack it
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def discard(storage: torch.UntypedStorage, *, now: bool) -> None:
    """For a storage that only the caller's one variable keeps alive; others are left alone.

    Unless ``now``, the kernel takes the pages only when it needs them, and reusing them is free.
    """
    size = storage.nbytes()
    if (
        size in _SIZES
        and storage.device.type == "cpu"
        and storage.resizable()  # or it is not torch's
        and torch._C._storage_Use_Count(storage._cdata) == 1
        and sys.getrefcount(storage) <= 3
        and not storage.is_pinned()
    ):
        release_pages(storage.data_ptr(), size, mmap.MADV_DONTNEED if now else _MADV_FREE)


def release_pages(address: int, size: int, advice: int) -> None:
    """Of those that lie wholly within these bytes."""
    lead = -address % mmap.PAGESIZE
    _madvise(address + lead, max(size - lead, 0) // mmap.PAGESIZE * mmap.PAGESIZE, advice)
