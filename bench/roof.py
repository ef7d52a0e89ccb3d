"""The memory roof, measured by roof.c on huge pages."""

import ctypes
import functools
import mmap
from collections.abc import Callable, Mapping

from .harness import built, timed

_LINE = 64
_LINES = 1 << 22  # per array: 2^26 floats
_STRIDE = _LINES + 9 * 64  # arrays a power of two apart evict each other from the caches
_PREFETCH = (0, 16, 64)


class Roof:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pass = ctypes.CDLL(str(built("libroof.so"))).roof_pass
        size = ctypes.c_size_t
        self._pass.argtypes = (ctypes.c_void_p, size, size, ctypes.c_int, size, size)
        self._memory = mmap.mmap(-1, 4 * _STRIDE * _LINE, flags=mmap.MAP_PRIVATE)
        self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        ctypes.memset(self._address, 0, len(self._memory))

    def _run(self, updating: bool, ahead: int) -> None:
        if self._pass(self._address, _LINES, _STRIDE, updating, ahead, self._threads):
            raise RuntimeError(f"cannot start {self._threads} threads")

    def measurements(self, *, reads: bool) -> dict[str, Callable[[], float]]:
        """To be timed in turn with the contenders, and then given to `seconds`."""
        return {
            f"roof {kind} {ahead}": timed(functools.partial(self._run, kind == "update", ahead))
            for kind in (("update", "read") if reads else ("update",))
            for ahead in _PREFETCH
        }

    @staticmethod
    def seconds(times: Mapping[str, float], read_bytes: int, update_bytes: int) -> float:
        """The least time for a pass that only reads, and one that reads and writes."""

        def per_byte(kind: str, streams: int) -> float:
            best = min(times[f"roof {kind} {ahead}"] for ahead in _PREFETCH)
            return best / (streams * _LINES * _LINE)

        reading = read_bytes * per_byte("read", 4) if read_bytes else 0
        return reading + update_bytes * per_byte("update", 7)
