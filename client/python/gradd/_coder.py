"""libgradd's calls on payloads, for one device. The structs mirror gradd.h."""

import ctypes
import functools
import os
import weakref
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_uint32, c_uint64, c_void_p

import torch

from . import _cuda, _native

_CPU = -1


class Encoding(ctypes.Structure):
    _fields_ = (
        ("codec", c_char_p),
        ("values", c_char_p),
        ("gradient", c_void_p),
        ("count", c_uint64),
        ("dtype", c_int),
        ("plain_indices", c_bool),
        ("residual", c_void_p),
        ("new_residual", c_void_p),
        ("threshold", c_double),
        ("k", c_uint64),
        ("block_size", c_uint64),
        ("columns", c_uint64),
        ("stream", c_void_p),
        ("threads", c_uint32),
        ("reserved", c_uint64 * 8),
    )


class Decoding(ctypes.Structure):
    _fields_ = (
        ("payload", c_void_p),
        ("size", c_uint64),
        ("stream", c_void_p),
        ("threads", c_uint32),
        ("values", c_void_p),
        ("count", c_uint64),
        ("dtype", c_int),
        ("add", c_bool),
        ("reserved", c_uint64 * 4),
    )


class Info(ctypes.Structure):
    _fields_ = (
        ("size", c_uint64),
        ("count", c_uint64),
        ("kept", c_uint64),
        ("values", c_char_p),
        ("dense", c_bool),
        ("non_finite", c_bool),
        ("reserved", c_uint64 * 4),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    library, failure = _native.library(), POINTER(_native.Failure)
    encoding, decoding, info = POINTER(Encoding), POINTER(Decoding), POINTER(Info)
    library.gradd_payload_open.argtypes = (c_int, POINTER(c_void_p), failure)
    library.gradd_payload_close.argtypes = (c_void_p,)
    library.gradd_payload_close.restype = None
    library.gradd_payload_bound.argtypes = (encoding, POINTER(c_uint64), failure)
    library.gradd_payload_encode.argtypes = (c_void_p, encoding, c_void_p, c_uint64, info, failure)
    library.gradd_payload_inspect.argtypes = (c_void_p, decoding, info, failure)
    library.gradd_payload_decode.argtypes = (c_void_p, decoding, failure)
    return library


def bound(encoding: Encoding) -> int:
    size = c_uint64()
    _native.call(_library().gradd_payload_bound, encoding, size)
    return size.value


class Coder:
    def __init__(self, gpu: int | None) -> None:
        self._gpu = gpu
        self._handle = c_void_p()
        _native.call(_library().gradd_payload_open, _CPU if gpu is None else gpu, self._handle)
        # At exit, CUDA may be gone before this.
        weakref.finalize(self, _library().gradd_payload_close, self._handle).atexit = False

    @staticmethod
    def of(tensor: torch.Tensor) -> "Coder":
        return _shared(_cuda.index(tensor), os.getpid())

    def _placed(self, request: Encoding | Decoding) -> Encoding | Decoding:
        request.stream = 0 if self._gpu is None else _cuda.stream(self._gpu)
        request.threads = torch.get_num_threads()
        return request

    def encode(self, encoding: Encoding, out: torch.Tensor) -> Info:
        info, room = Info(), (out.data_ptr(), out.numel())
        request = self._placed(encoding)
        _native.call(_library().gradd_payload_encode, self._handle, request, *room, info)
        return info

    def inspect(self, decoding: Decoding) -> Info:
        info = Info()
        _native.call(_library().gradd_payload_inspect, self._handle, self._placed(decoding), info)
        return info

    def decode(self, decoding: Decoding) -> None:
        _native.call(_library().gradd_payload_decode, self._handle, self._placed(decoding))


@functools.cache
def _shared(gpu: int | None, process: int) -> Coder:
    return Coder(gpu)
