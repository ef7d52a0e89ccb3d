"""PyTorch optimizers that run in gradd, the per-node optimizer daemon.

Replace ``torch.optim.AdamW(...)`` with ``gradd.AdamW(...)``; the rest of the script stays.
"""

import importlib
from types import ModuleType

from ._activations import Activations, activations
from ._checkpoints import Checkpoint
from ._errors import (
    CheckpointError,
    Error,
    FullError,
    InvalidArgumentError,
    JobLostError,
    NotFoundError,
    PeerLostError,
    TakenError,
    UnavailableError,
    UnsupportedError,
)
from ._manager import SparseUpdateManager
from ._muon import Muon
from ._muon_groups import muon_groups
from ._optimizer import Optimizer, StepResult
from ._payload import Payload, decode, encode
from ._pipeline import PipelinePart, split_pipeline
from ._placing import split_model
from ._plan import Plan, plan
from ._rules import SGD, Adagrad, Adam, AdamW, Lion, SparseAdam

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "Activations",
    "Adagrad",
    "Adam",
    "AdamW",
    "Checkpoint",
    "CheckpointError",
    "Error",
    "FullError",
    "InvalidArgumentError",
    "JobLostError",
    "Lion",
    "Muon",
    "NotFoundError",
    "Optimizer",
    "Payload",
    "PeerLostError",
    "PipelinePart",
    "Plan",
    "SparseAdam",
    "SparseUpdateManager",
    "StepResult",
    "TakenError",
    "UnavailableError",
    "UnsupportedError",
    "activations",
    "decode",
    "encode",
    "muon_groups",
    "plan",
    "split_model",
    "split_pipeline",
]


def __getattr__(name: str) -> ModuleType:
    """Load ``gradd.hf`` and ``gradd.lightning`` on first use, because they need their framework."""
    if name in ("hf", "lightning"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
