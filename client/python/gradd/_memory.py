"""A job's shared memory, seen as tensors."""

import ctypes
import fcntl
import math
import mmap
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from . import _cuda, _heap, _native
from ._errors import Error

DTYPES = {1: torch.float32, 2: torch.bfloat16, 3: torch.float16, 4: torch.int16, 5: torch.float64}
DTYPES |= dict.fromkeys((6, 7, 8), torch.uint8)  # int8 state: scales, and two kinds of code
TRAINABLE = {dtype: code for code, dtype in DTYPES.items() if code <= 3}

_MAP_NORESERVE = 0x4000
_F_GET_SEALS, _F_SEAL_SHRINK = 1034, 2  # some builds of Python lack them

# Moves a storage, and so every tensor on it, to other memory. New in torch 2.12.
_swap = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)


def is_on(tensor: torch.Tensor, gpu: int | None) -> bool:
    """Whether the tensor is on that GPU, or for None in host memory."""
    return tensor.is_cpu if gpu is None else _cuda.index(tensor) == gpu


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[a.itemsize]
    return a.dtype == b.dtype and a.device == b.device and torch.equal(a.view(bits), b.view(bits))


@dataclass(frozen=True)
class Layout:
    """How elements lie in a buffer. All of a parameter's buffers share one."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @staticmethod
    def like(tensor: torch.Tensor) -> "Layout":
        """The tensor's own, such as channels-last, unless it has gaps or overlaps."""
        return Layout(tuple(tensor.shape), torch.empty_like(tensor, device="meta").stride())

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> list[int]:
        """The dimensions as they lie in memory, outermost first. One of size 1 keeps its place."""
        wide = [i for i, size in enumerate(self.shape) if size > 1 and 0 not in self.shape]
        by_stride = iter(sorted(wide, key=lambda i: -self.stride[i]))
        return [next(by_stride) if i in wide else i for i in range(len(self.shape))]

    def describes(self, tensor: torch.Tensor) -> bool:
        stride = tensor.stride()
        return stride == self.stride or all(
            size <= 1 or own == wanted
            for size, own, wanted in zip(self.shape, stride, self.stride, strict=True)
        )

    def view(self, memory: Any, dtype: torch.dtype, offset: int = 0) -> torch.Tensor:
        """A tensor on ``memory`` with a storage of its own, which torch.save needs."""
        if torch.is_inference_mode_enabled():  # it would have no version, and could not train
            with torch.inference_mode(False):
                return self.view(memory, dtype, offset)
        count = self.count
        if count == 0:
            return torch.empty_strided(self.shape, self.stride, dtype=dtype, device="cpu")
        flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=offset)
        return flat.as_strided_(self.shape, self.stride)


SCALAR = Layout((), ())


class _DeviceMemory:
    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


class Buffer:
    """One of a tensor's arrays. It stays mapped for as long as it, or any view of it, lives."""

    def __init__(self, found: _native.Buffer, layout: Layout, gpu: int | None) -> None:
        """``gpu`` is the job's."""
        self.layout = layout
        self.kind: int = found.dtype
        self.dtype = DTYPES[found.dtype]
        self.gpu = gpu if found.device_data else None
        self.address: int = (found.device_data or found.data) if found.size else 0
        self.size: int = found.size
        self.fd: int = found.fd
        self.offset: int = found.offset
        self.held = slice(found.held_first, found.held_first + found.held_count)
        self.memory = (
            _DeviceMemory(found.device_data, found.size)
            if found.device_data
            else (ctypes.c_char * found.size).from_address(found.data)
        )
        library = _native.library()
        library.gradd_mapping_retain(found.mapping)
        weakref.finalize(self.memory, library.gradd_mapping_release, found.mapping).atexit = False

    @property
    def is_coded(self) -> bool:
        return self.dtype is torch.uint8

    @property
    def is_in_file(self) -> bool:
        """Whether it is memory-mapped: gradd seals only what is in RAM."""
        try:
            return not fcntl.fcntl(self.fd, _F_GET_SEALS) & _F_SEAL_SHRINK
        except OSError:
            return True

    def view(self) -> torch.Tensor:
        if self.gpu is None:
            return self.layout.view(self.memory, self.dtype)
        with torch.inference_mode(False):
            view = torch.empty(0, dtype=self.dtype, device=_cuda.device(self.gpu))
            flat = _cuda.as_bytes(self.memory, self.gpu) if self.size else view
            if flat.data_ptr() != self.address:
                raise Error("torch copies the GPU's pool instead of using it; pass offload=True")
            flat.untyped_storage().__dict__["_gradd_pooled"] = True
            return view.set_(flat.untyped_storage(), 0, self.layout.shape, self.layout.stride)


def map_privately(buffers: list[Buffer]) -> list[torch.Tensor]:
    """Copy-on-write views of buffers in one file. Until it is written, a page follows the job's."""
    if not buffers:
        return []
    size = max(buffer.offset + buffer.size for buffer in buffers)
    private = mmap.mmap(buffers[0].fd, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return [buffer.layout.view(private, buffer.dtype, buffer.offset) for buffer in buffers]


def _has_no_alias(storage: torch.UntypedStorage) -> bool:
    # One use is the tensor's, and one the Python object's.
    return bool(torch._C._storage_Use_Count(storage._cdata) == 2)


def _move(tensor: torch.Tensor, view: torch.Tensor, *, thrifty: bool) -> torch.UntypedStorage:
    """Put the tensor, and any that share its storage, on the view's memory."""
    storage = tensor.untyped_storage()
    if _swap is None or _has_no_alias(storage):
        tensor.data = view
        _heap.discard(storage, now=thrifty)
        return view.untyped_storage()
    _swap(storage, view.untyped_storage())
    storage.__dict__.pop("_gradd_private", None)
    return storage


class Loan:
    """A buffer that one of the user's tensors, a weight or a gradient, is moved into.

    No tensor can tell: one that shares memory with others moves only together with them, and one
    that is still held when the buffer is needed again moves back out first.
    """

    def __init__(self, buffer: Buffer, name: str) -> None:
        self.buffer = buffer
        self._name = name
        self._stays = buffer.gpu is None and buffer.is_in_file
        self._borrower: weakref.ref[torch.UntypedStorage] | None = None
        self._tensor: weakref.ref[torch.Tensor] | None = None

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.data_ptr() == self.buffer.address and self.buffer.layout.describes(tensor)

    def fill(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy the tensor's values in, and return a view of them."""
        self._reclaim()
        return self.buffer.view().copy_(tensor.detach())

    def take(
        self,
        tensor: torch.Tensor,
        *,
        foreign: bool = False,
        copy: bool = True,
        thrifty: bool = True,
    ) -> bool:
        """Move the tensor in, unless that would part it from memory that it shares.

        Memory that torch did not allocate may have other owners, such as a NumPy array, so it is
        left unless ``foreign`` is set. Without ``copy``, the tensor gets the buffer's values.
        Unless ``thrifty``, its old memory stays at hand for the next tensor.
        """
        if not self._can_move(tensor, foreign=foreign):
            return False
        storage = _move(tensor, self.fill(tensor) if copy else self.buffer.view(), thrifty=thrifty)
        self._borrower = weakref.ref(storage)
        if self.buffer.gpu is not None and _swap is None:
            self._tensor = weakref.ref(tensor)
        return True

    def stand_in(self, tensor: torch.Tensor, view: torch.Tensor) -> bool:
        """Move the tensor to a private view of the buffer, from which `take` can move it on."""
        if tensor.dtype is not view.dtype or not self._can_move(tensor, foreign=True):
            return False
        _move(tensor, view, thrifty=True).__dict__["_gradd_private"] = True
        return True

    def _can_move(self, tensor: torch.Tensor, *, foreign: bool) -> bool:
        storage = tensor.untyped_storage()
        buffer = self.buffer
        fits = storage.nbytes() == buffer.size and buffer.layout.describes(tensor)
        if not (fits and is_on(tensor, buffer.gpu)):
            return False
        own = storage.resizable() or "_gradd_private" in storage.__dict__
        if buffer.gpu is None:
            shared = storage.is_shared()
        else:  # what torch did not allocate on a GPU is most likely another process's
            shared = not (own or "_gradd_pooled" in storage.__dict__)
        if shared or not (own or foreign):
            return False
        return _has_no_alias(storage) or (own and _swap is not None)

    def give_back(self, tensor: torch.Tensor | None) -> None:
        """Move the tensor out to private memory, if it is here and alone, and not in a file."""
        if (
            not self._stays
            and tensor is not None
            and tensor.layout is torch.strided
            and tensor.data_ptr() == self.buffer.address
            and _has_no_alias(tensor.untyped_storage())
        ):
            tensor.data = tensor.detach().clone()

    def discard(self) -> None:
        """Give the system the pages of a buffer in RAM. They come back when it is next written."""
        if not self._stays:
            self._reclaim()
            _heap.release_pages(self.buffer.address, self.buffer.size, mmap.MADV_REMOVE)

    def _reclaim(self) -> None:
        storage = self._borrower() if self._borrower else None
        self._borrower = None
        if storage is None or storage.data_ptr() != self.buffer.address or not self.buffer.size:
            return
        if _swap is not None:
            _swap(storage, storage.clone())
        elif self.buffer.gpu is None:
            storage.share_memory_()  # the only other move in place
        else:
            self._evict_without_swap(storage)
        # A NumPy view keeps the storage alive, but still points here.
        storage.__dict__["_gradd_memory"] = self.buffer.memory

    def _evict_without_swap(self, storage: torch.UntypedStorage) -> None:
        """The tensor itself can move. Its other views cannot, so any use of them must fail."""
        tensor = self._tensor() if self._tensor else None
        if tensor is not None and tensor.data_ptr() == self.buffer.address:
            tensor.data = tensor.detach().clone()
        torch._C._set_storage_data_ptr_access_error_msg(
            storage._cdata,
            f"gradd has reused the memory of this earlier value of {self._name}; keep a clone() "
            "of it, or use torch 2.12 or newer",
        )
