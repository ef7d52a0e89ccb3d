"""The process's random state: torch's, each GPU's, Python's and NumPy's."""

import importlib
import random
import struct
import sys
from typing import Any

import torch

from . import _cuda

_TWISTER = struct.Struct("<625I")


def save() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    numpy = sys.modules.get("numpy.random")
    return {
        "torch": torch.get_rng_state(),
        "cuda": _cuda.random_states(),
        "python": [version, _TWISTER.pack(*words), gauss],
        "numpy": numpy and numpy.get_state(legacy=False),
    }


def load(saved: dict[str, Any]) -> None:
    torch.set_rng_state(saved["torch"])
    _cuda.set_random_states(saved["cuda"])
    version, words, gauss = saved["python"]
    random.setstate((version, _TWISTER.unpack(words), gauss))
    if saved["numpy"]:
        importlib.import_module("numpy.random").set_state(saved["numpy"])
