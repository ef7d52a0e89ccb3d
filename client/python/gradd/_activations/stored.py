"""A saved storage, and the views of it that autograd holds."""

import math
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .device import Device
from .held import Held
from .parking import Parcel
from .tolerance import Tolerance

_GROUP = 256  # elements that the codec gives one range


class Region(NamedTuple):
    """The elements that a view covers. It is the same for the view's transposes and reshapes."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def region_of(view: Region) -> tuple[Region, tuple[int, ...]] | None:
    """With the view's strides in a dense copy of the region. None if its elements may overlap."""
    sizes: list[int] = []
    strides: list[int] = []
    dense = list(view.strides)
    count = 1
    for dimension in sorted(range(len(dense)), key=view.strides.__getitem__):
        size, stride = view.sizes[dimension], view.strides[dimension]
        if size == 1 or stride == 0:
            continue
        reach = sizes[-1] * strides[-1] if sizes else 0
        if stride < reach:
            return None
        if stride == reach:
            sizes[-1] *= size
        else:
            sizes.append(size)
            strides.append(stride)
        dense[dimension] = count
        count *= size
    return Region(tuple(reversed(sizes)), tuple(reversed(strides)), view.offset), tuple(dense)


def channels_of(view: Region) -> tuple[Region, tuple[int, ...]] | None:
    """The same, a channel at a time. None if a group of the codec's would still span two.

    BatchNorm would magnify the noise that a larger channel gives a smaller one.
    """
    if len(view.sizes) < 2 or 0 in view.strides:
        return None
    rest = region_of(view._replace(sizes=(view.sizes[0], 1, *view.sizes[2:])))
    if rest is None or (count := math.prod(rest[0].sizes)) % _GROUP:
        return None
    (sizes, strides, offset), dense = rest
    region = Region((view.sizes[1], *sizes), (view.strides[1], *strides), offset)
    return region, (dense[0], count, *dense[2:])


@dataclass
class Codes:
    """A quantised region."""

    encoded: Held | Parcel
    size: int
    bits: int
    count: int
    tolerance: Tolerance


class Stored:
    """One version of one storage. Backward reads ``whole`` if there is one, and else ``codes``."""

    def __init__(self, tensor: torch.Tensor, gpu: int | None) -> None:
        storage = tensor.untyped_storage()
        self._identity = StorageWeakRef(storage)  # no other storage gets its key meanwhile
        self.size = storage.nbytes()
        self.dtype = tensor.dtype
        self.gpu = gpu
        self.whole: Held | Parcel | None = None
        self.codes: dict[Region, Codes] = {}
        self.wanted: dict[Region, Tolerance] = {}
        self.undecided = 0
        """Views of which it is not known yet what they were saved for."""
        self.is_exact = False
        self.amplified: list[weakref.ref[Stored]] = []
        """Those whose errors backward multiplies by this one. If it is refused, so are they."""
        self.may_leave = False
        """Whether parking it is likely to free it."""
        self.turn: int | None = None
        """Its place in the order of its lot, once it waits to be parked."""
        self.stream = 0
        self.counted = (0, 0, 0)

    def hold(self, tensor: torch.Tensor) -> None:
        if self.whole is None:
            self.whole = Held(tensor)

    def flat(self) -> torch.Tensor:
        assert self.whole is not None
        return self.whole.get().as_strided((self.size // self.dtype.itemsize,), (1,), 0)

    def bytes(self) -> tuple[int, int, int]:
        """Exact, quantised, and of both, parked."""
        exact = 0 if self.whole is None else self.size
        parked = sum(part.size for part in self.codes.values() if isinstance(part.encoded, Parcel))
        return (
            exact,
            sum(part.size for part in self.codes.values()),
            parked + (exact if isinstance(self.whole, Parcel) else 0),
        )


class View:
    """What autograd holds in place of a tensor."""

    __slots__ = (
        "__weakref__",
        "by_channel",
        "is_constant",
        "number",
        "own",
        "region",
        "stored",
        "strides",
    )

    def __init__(self, tensor: torch.Tensor, stored: Stored, number: int) -> None:
        self.stored = stored
        self.number = number
        self.is_constant = not tensor.requires_grad
        self.own = Region(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
        self.by_channel = False
        self.region: Region | None = None
        self.strides: tuple[int, ...] = ()

    def get(self) -> torch.Tensor:
        stored = self.stored
        if stored.whole is not None:
            return stored.whole.get().as_strided(*self.own)
        assert self.region is not None
        codes = stored.codes[self.region]
        device = Device.shared(stored.gpu)
        values = device.decode(codes.encoded.get(), codes.bits, codes.count, stored.dtype)
        values = values.as_strided(self.own.sizes, self.strides)
        if not self.by_channel:
            return values
        return values.new_empty_strided(self.own.sizes, self.own.strides).copy_(values)  # for cuDNN
