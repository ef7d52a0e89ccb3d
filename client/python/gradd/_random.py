"""The process's random state: torch's, each GPU's, Python's and NumPy's."""

import hashlib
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


def branch(saved: dict[str, Any], rank: int) -> dict[str, Any]:
    """For a rank that has only another's state, whose numbers it must not repeat."""
    origin = bytes(saved["torch"].tolist()) + saved["python"][1] + str(rank).encode()
    return saved | {"seed": int.from_bytes(hashlib.sha256(origin).digest()[:4], "little")}


def load(saved: dict[str, Any]) -> None:
    torch.set_rng_state(saved["torch"])
    _cuda.set_random_states(saved["cuda"])
    version, words, gauss = saved["python"]
    random.setstate((version, _TWISTER.unpack(words), gauss))
    if saved["numpy"]:
        importlib.import_module("numpy.random").set_state(saved["numpy"])
    if "seed" in saved:
        torch.manual_seed(saved["seed"])  # which seeds every GPU too
        random.seed(f"python {saved['seed']}")  # all three have the same generator
        if saved["numpy"] or "numpy.random" in sys.modules:
            importlib.import_module("numpy.random").seed([saved["seed"], 1])
