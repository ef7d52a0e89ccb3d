"""What a ``state_dict()`` holds, as JSON followed by raw bytes. Reading it runs no code.

None, booleans, integers, text, finite floats and lists are JSON's own. Anything else is an object
whose one key names its type. Arrays follow the JSON, in the order in which it mentions them.
"""

import collections
import ctypes
import importlib
import json
import math
import struct
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ._errors import InvalidArgumentError

_LENGTH = struct.Struct("<Q")
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

_PLAIN = frozenset({type(None), bool, int, str})
_SEQUENCES: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered": collections.OrderedDict,
    "counter": collections.Counter,
}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_SEQUENCE_TAGS = {kind: tag for tag, kind in _SEQUENCES.items()}
_MAPPING_TAGS = {kind: tag for tag, kind in _MAPPINGS.items()}
DTYPES = {str(it)[6:]: it for it in vars(torch).values() if isinstance(it, torch.dtype)}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class _UnfitError(Exception):
    def __init__(self, value: object) -> None:
        self.kind = type(value).__name__
        self.path = ""


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


class _Writer:
    def __init__(self) -> None:
        self._arrays: list[Any] = []
        self._on_devices: dict[torch.device, list[int]] = {}

    def node(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is list:
            return self._nodes(enumerate(value))
        if kind in _MAPPING_TAGS:
            return {_MAPPING_TAGS[kind]: self._pairs(value)}
        if kind in _SEQUENCE_TAGS:
            return {_SEQUENCE_TAGS[kind]: self._nodes(enumerate(value))}
        if isinstance(value, torch.Tensor):
            return {"tensor": self._tensor(value)}
        if kind is bytes or kind is bytearray:
            self._arrays.append(value)
            return {kind.__name__: len(value)}
        return self._rare(value)

    def _nodes(self, items: Iterable[tuple[Any, Any]]) -> list[Any]:
        nodes = []
        for key, value in items:
            try:
                nodes.append(value if type(value) in _PLAIN else self.node(value))
            except _UnfitError as unfit:
                unfit.path = f"[{key!r}]{unfit.path}"
                raise
        return nodes

    def _pairs(self, mapping: Any) -> list[Any]:
        return [self._nodes(enumerate(mapping)), self._nodes(mapping.items())]

    def _tensor(self, tensor: torch.Tensor) -> list[Any]:
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
        if not plain or tensor.layout is not torch.strided or tensor.is_meta or tensor.is_quantized:
            raise _UnfitError(tensor)
        device = "cpu"
        if tensor.is_cpu:
            direct = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
            dense = tensor if direct else _bytes_of(tensor)
            self._arrays.append(ctypes.string_at(dense.data_ptr(), dense.nbytes))
        else:
            device = str(tensor.device)
            self._on_devices.setdefault(tensor.device, []).append(len(self._arrays))
            self._arrays.append(_bytes_of(tensor))
        return [DTYPE_NAMES[tensor.dtype], tensor.shape, device]

    def _rare(self, value: Any) -> Any:
        kind = type(value)
        if kind is collections.deque:
            return {"deque": [value.maxlen, self._nodes(enumerate(value))]}
        if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
            return {"defaultdict": [value.default_factory.__name__, self._pairs(value)]}
        if kind is complex:
            return {"complex": [self.node(value.real), self.node(value.imag)]}
        if kind is torch.dtype:
            return {"dtype": DTYPE_NAMES[value]}
        if kind is torch.device:
            return {"device": str(value)}
        numpy = sys.modules.get("numpy")
        is_numpy = numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic))
        if is_numpy and value.dtype.kind in "biufcSUmM":
            self._arrays.append(value.tobytes())
            tag = "ndarray" if value.ndim or kind.__name__ == "ndarray" else "npscalar"
            return {tag: [value.dtype.str, value.shape]}
        raise _UnfitError(value)

    def arrays(self) -> list[Any]:
        """One copy from each device, because each waits for it."""
        for places in self._on_devices.values():
            joined = torch.cat([self._arrays[place] for place in places]).cpu()
            address = joined.data_ptr()
            for place in places:
                size = self._arrays[place].numel()
                self._arrays[place] = ctypes.string_at(address, size)
                address += size
        return self._arrays


def encode(value: object, name: str = "the state") -> bytes:
    """``name`` is what an error calls the value."""
    writer = _Writer()
    try:
        text = _dumps(writer.node(value)).encode()
    except _UnfitError as unfit:
        raise InvalidArgumentError(
            f"{name}{unfit.path} is a {unfit.kind}, which gradd cannot keep; use numbers, text, "
            "bytes, dense tensors, NumPy arrays, and Python's containers of those"
        ) from None
    except RecursionError:
        raise InvalidArgumentError(f"{name} contains itself, so gradd cannot keep it") from None
    return b"".join([_LENGTH.pack(len(text)), text, *writer.arrays()])


def _present(device: torch.device) -> torch.device:
    count = getattr(getattr(torch, device.type, None), "device_count", int)()
    if device.type == "cpu" or not count:
        return torch.device("cpu")
    return device if (device.index or 0) < count else torch.device(device.type)


class _Reader:
    def __init__(self, arrays: memoryview) -> None:
        self._rest = arrays

    def _take(self, size: int) -> bytearray:
        if not 0 <= size <= len(self._rest):
            raise ValueError("an array is cut short")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return bytearray(taken)

    def value(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.value(each) for each in node]
        if not isinstance(node, dict):
            return node
        ((tag, content),) = node.items()
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](self.value(content))
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](self._pairs(content))
        return _READERS[tag](self, content)

    def _pairs(self, content: Any) -> dict[Any, Any]:
        return dict(zip(*self.value(content), strict=True))

    def _tensor(self, name: str, shape: list[int], device: str) -> torch.Tensor:
        dtype = DTYPES[name]
        data = self._take(math.prod(shape) * dtype.itemsize)
        with torch.inference_mode(False):
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            ctypes.memmove(tensor.data_ptr(), bytes(data), len(data))
            return tensor.to(_present(torch.device(device)))

    def _ndarray(self, name: str, shape: list[int]) -> Any:
        numpy = importlib.import_module("numpy")
        dtype = numpy.dtype(name)
        if dtype.hasobject:
            raise ValueError("an array of objects")
        return numpy.ndarray(shape, dtype, self._take(math.prod(shape) * dtype.itemsize))


_READERS: dict[str, Callable[[_Reader, Any], Any]] = {
    "float": lambda _, text: float(text),
    "dtype": lambda _, name: DTYPES[name],
    "device": lambda _, name: torch.device(name),
    "complex": lambda reader, parts: complex(*reader.value(parts)),
    "bytes": lambda reader, size: bytes(reader._take(size)),
    "bytearray": lambda reader, size: reader._take(size),
    "tensor": lambda reader, content: reader._tensor(*content),
    "ndarray": lambda reader, content: reader._ndarray(*content),
    "npscalar": lambda reader, content: reader._ndarray(*content)[()],
    "deque": lambda reader, content: collections.deque(reader.value(content[1]), content[0]),
    "defaultdict": lambda reader, content: collections.defaultdict(
        _FACTORIES[content[0]], reader._pairs(content[1])
    ),
}


def decode(data: bytes) -> Any:
    """Raises ValueError unless `encode` made the data."""
    try:
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        return _Reader(memoryview(data)[end:]).value(json.loads(data[_LENGTH.size : end]))
    except (LookupError, TypeError, RuntimeError, struct.error) as cause:
        raise ValueError(repr(cause)) from None
