"""Tensors that wait for backward in the daemon's pools."""

import contextlib
import itertools
import threading
import weakref
from ctypes import c_void_p

import torch

from .. import _native
from .._errors import FullError, JobLostError, UnavailableError
from .._job import Job
from .device import Device
from .held import Held, changed_in_place

SMALLEST = _native.PARCEL_BLOCK
_LEAST_GROWTH = 8 << 20
# The parcels that are fetched ahead of backward, and those that may be in both places at once. A
# copy out of a GPU has until that many more are parked before it holds the forward pass up.
_AHEAD = 3
_RESIDENT = 2 * _AHEAD + 2


class Lot:
    """One device's scratch. It grows to the most that was ever parked, and is used again."""

    def __init__(self, gpu: int | None) -> None:
        self._jobs: list[Job] = []
        self.device = Device(gpu)
        self.size = 0
        self.lock = threading.RLock()
        self._numbers = itertools.count()
        self._parcels: weakref.WeakValueDictionary[int, Parcel] = weakref.WeakValueDictionary()
        self._resident: weakref.WeakValueDictionary[int, Parcel] = weakref.WeakValueDictionary()

    def _scratch(self, size: int) -> _native.Buffer:
        on_disk = self.device.gpu is None
        if self._jobs:
            # What a lost job gave stays mapped and open, so it is kept.
            with contextlib.suppress(JobLostError, UnavailableError):
                return self._jobs[-1].scratch(size, on_disk=on_disk)
        self._jobs.append(Job("sgd", None, b"", "auto", False))
        return self._jobs[-1].scratch(size, on_disk=on_disk)

    def _make_room(self, size: int) -> None:
        library, handle = self.device.library, self.device.handle
        lacking = size - library.gradd_activations_room(handle)
        if lacking <= 0:
            return
        least, ample = (
            -(-wanted // SMALLEST) * SMALLEST
            for wanted in (lacking, max(lacking, _LEAST_GROWTH, self.size // 8))
        )
        try:
            try:
                scratch = self._scratch(ample)
            except FullError:
                scratch = self._scratch(least)
        except FullError as cause:
            raise FullError(
                f"cannot park more than {self.size >> 20} MiB of activations; lower "
                f"compression_ratio or raise checkpoint_ratio, or else: {cause}"
            ) from None
        _native.call(library.gradd_activations_add_scratch, handle, scratch)
        self.size += scratch.size

    def take_turn(self) -> int:
        return next(self._numbers)

    def park(self, flat: torch.Tensor, turn: int | None) -> "Parcel":
        with self.lock:
            self._make_room(flat.nbytes)
            parcel = Parcel(self, self.take_turn() if turn is None else turn, flat)
            self._parcels[parcel.number] = parcel
            if self.device.gpu is None:
                parcel.leave()
            else:
                self._touch(parcel)
            return parcel

    def _touch(self, parcel: "Parcel") -> None:
        self._resident.pop(parcel.number, None)
        self._resident[parcel.number] = parcel
        for oldest in list(self._resident.values())[:-_RESIDENT]:
            del self._resident[oldest.number]
            oldest.leave()

    def fetch(self, parcel: "Parcel") -> torch.Tensor:
        """Backward needs parcels in about the reverse of the order of their turns."""
        with self.lock:
            parcel.come_back()
            if self.device.gpu is not None:
                self._touch(parcel)
            for number in range(parcel.number - 1, parcel.number - 1 - _AHEAD, -1):
                if (ahead := self._parcels.get(number)) is not None and ahead.expect():
                    self._touch(ahead)
            flat = parcel.arrival()
            if self.device.gpu is None:
                parcel.leave()
            return flat


class Parcel:
    """A flat tensor's bytes in a lot. Only ``get`` is for others than the lot."""

    _handle: c_void_p | None = None
    _here: Held | None = None  # a copy may be reading or writing it

    def __init__(self, lot: Lot, number: int, flat: torch.Tensor) -> None:
        self.number = number
        self._lot = lot
        self._library = lot.device.library
        self._count, self._dtype = flat.numel(), flat.dtype
        self._stream = lot.device.stream()  # whose allocator owns `_here`
        self._spoiled = self._expected = False
        handle = c_void_p()
        park = self._library.gradd_activations_park
        _native.call(park, lot.device.handle, flat.data_ptr(), flat.nbytes, self._stream, handle)
        self._handle, self._here = handle, Held(flat)

    def get(self) -> torch.Tensor:
        return self._lot.fetch(self)

    def leave(self) -> None:
        if self._here is not None:
            _native.call(self._library.gradd_parcel_wait, self._handle, self._stream)
            self._spoiled |= not self._here.is_intact
            self._here = None

    def come_back(self) -> None:
        if self._spoiled:
            raise changed_in_place()
        self._expected = False
        if self._here is None:
            flat = self._lot.device.empty(self._count, self._dtype)
            self._stream = self._lot.device.stream()
            fetch = self._library.gradd_parcel_fetch
            _native.call(fetch, self._handle, flat.data_ptr(), self._stream)
            self._here = Held(flat)

    def expect(self) -> bool:
        """Whether it is now on its way to the GPU. A disk only reads it ahead."""
        if self._lot.device.gpu is None:
            if not self._expected:
                self._library.gradd_parcel_expect(self._handle)
            self._expected = True
            return False
        if self._spoiled or self._stream != self._lot.device.stream():
            return False
        self.come_back()
        return True

    def arrival(self) -> torch.Tensor:
        assert self._here is not None
        _native.call(self._library.gradd_parcel_wait, self._handle, self._lot.device.stream())
        return self._here.get()

    def __del__(self) -> None:
        if self._here is not None:
            self._library.gradd_parcel_wait(self._handle, self._stream, None)
        self._library.gradd_parcel_free(self._handle)
