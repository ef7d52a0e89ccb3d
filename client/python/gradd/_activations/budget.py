"""How many bits each quantised tensor gets."""

import torch

from .device import encoded_size
from .tolerance import Tolerance

# A group that spans more holds a mask's minus infinity in disguise, such as float16's least value.
_WIDEST = 3e4
# In 8 bits, steps of an eighth. That keeps the error of a typical score below a half.
_WIDEST_SCORES = 32.0
# What an ordinary tensor leaves spare for the next attention, in its own shares.
_RESERVE = 2.5


def _bits_within(count: int, size: float) -> int:
    return next((bits for bits in (8, 4) if encoded_size(count, bits) <= size), 2)


class Budget:
    """Keeps one pass's quantised tensors, all together, within a share of their bytes.

    A tensor gets the most bits that fit its own share. What others have left buys it one width
    more, but an ordinary tensor only from 2 bits to 4, which gains far more than going on to 8.
    """

    def __init__(self, ratio: float) -> None:
        self._ratio = ratio
        self._given = self._taken = 0

    @property
    def share_taken(self) -> float:
        return self._taken / max(self._given, 1)

    def grant(self, count: int, dtype: torch.dtype, tolerance: Tolerance) -> tuple[int, float]:
        """The bits, and the widest range that a group may have."""
        if tolerance is Tolerance.MASK:
            return 2, 0.0
        share = self._ratio * count * dtype.itemsize
        spare = self._ratio * self._given - self._taken
        own = _bits_within(count, share + min(spare, 0))
        if tolerance is Tolerance.SCORES:
            bits = 8
        elif tolerance is Tolerance.SENSITIVE:
            bits = min(_bits_within(count, share + spare), 2 * own)
        else:
            bits = max(own, min(_bits_within(count, share + spare - _RESERVE * share), 4))
        self._given += count * dtype.itemsize
        self._taken += encoded_size(count, bits)
        return bits, _WIDEST_SCORES if tolerance is Tolerance.SCORES else _WIDEST
