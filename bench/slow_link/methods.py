"""The ways to train that are compared, with the settings that each is given."""

from dataclasses import dataclass, field
from typing import Any

DENSE = "DDP"
HOOKS = ("DDP, fp16 hook", "DDP, PowerSGD hook")
INT8 = "int8"
SPARSE_LOCAL = "7 local steps, 2-bit top-k"
BETA2 = 0.99


@dataclass(frozen=True)
class Method:
    communication: dict[str, Any] | None = None  # None for DDP
    beta1: float = 0.7
    lr: float = 3e-3
    sparse: dict[str, Any] = field(default_factory=dict)
    ends_apart: bool = False  # so that it needs a dense sync() at the end


def _coded(method: str, **settings: Any) -> dict[str, Any]:
    return {"compression": {"method": method, **settings}}


_LOCAL = {"local_steps": 7, "outer_lr": 1, "outer_momentum": 0.7}
_SPARSE_LOCAL = _LOCAL | _coded("top_k", density=0.5, dense_below=64)

# The defaults are the best that were found for DDP. A residual, or an outer optimizer, is momentum
# already, so those methods get less of AdamW's; and outer momentum lengthens each local step.
METHODS = {
    DENSE: Method(),
    HOOKS[0]: Method(),
    HOOKS[1]: Method(),
    "bf16": Method(_coded("bf16")),
    INT8: Method(_coded("int8")),
    "top-k, 2%": Method(_coded("top_k")),
    "top-k, 2%, beta1 = 0": Method(_coded("top_k"), 0),
    "threshold, beta1 = 0": Method(_coded("threshold"), 0, sparse={"sparsity_threshold": 0.01}),
    "block, beta1 = 0": Method(_coded("block"), 0, sparse={"sparsity_threshold": 0.05}),
    "7 local steps": Method(_LOCAL, 0.3, 1.5e-3),
    SPARSE_LOCAL: Method(_SPARSE_LOCAL, 0.3, 1.5e-3),
    "the same, overlapping 1 step": Method(
        _SPARSE_LOCAL | {"outer_delay": 1}, 0.3, 1.5e-3, ends_apart=True
    ),
    "gossip, every 7 steps": Method({"strategy": "gossip", "local_steps": 7}, ends_apart=True),
}
