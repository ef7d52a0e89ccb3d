"""A whole iteration with the optimizer's state on the host, beside FSDP2's CPU offload.

Both compute in bf16, and update an fp32 master with AdamW on as many threads.
"""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

import gradd

from .. import models
from ..contenders import GRADD, SETTINGS
from ..harness import Result, duration, progress, take_turns, verdict
from .setting import DEVICE, SIMULATED, Training, timed_to_the_end

FSDP = "FSDP2"
_MODEL = "tiny" if SIMULATED else "1B"
_ROWS = 4
_SETTINGS: dict[str, Any] = SETTINGS | {"lr": 1e-4}
_SPEEDUP = 1.5


def _with_fsdp() -> Training:
    model = models.llama(_MODEL, DEVICE).float()
    options: dict[str, Any] = {
        "mesh": init_device_mesh(DEVICE, (1,)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=torch.bfloat16),
        "offload_policy": CPUOffloadPolicy(pin_memory=not SIMULATED),
        "reshard_after_forward": False,  # weights go up once in an iteration, as gradd's do
    }
    for module in (*model.model.layers, model):
        fully_shard(module, **options)
    return Training(model, torch.optim.AdamW(model.parameters(), fused=True, **_SETTINGS), _ROWS)


def _agree(own: list[float], theirs: list[float]) -> bool:
    """Attention's backward pass is not repeatable, so only the first losses are, and roughly."""
    change = max(theirs[:3]) - min(theirs[:3])
    return all(abs(own[i] - theirs[i]) <= 0.15 * change for i in range(3))


def _measure() -> Result:
    model = models.llama(_MODEL, DEVICE)
    optimizer = gradd.AdamW(model.named_parameters(), offload=True, **_SETTINGS)
    trainings = {GRADD: Training(model, optimizer, _ROWS), FSDP: _with_fsdp()}
    for name, training in trainings.items():
        progress(f"the first iteration with {name}")
        training.iterate()
    turns = {name: timed_to_the_end(training.iterate) for name, training in trainings.items()}
    seconds = take_turns(turns, rounds=1 if SIMULATED else 9)

    stats = optimizer.stats()
    losses = {name: training.losses for name, training in trainings.items()}
    speedup = seconds[FSDP] / seconds[GRADD]
    result: Result = {
        "parameters": stats["parameters"],
        "tokens": trainings[GRADD].tokens.numel(),
        "seconds": seconds,
        "speedup": speedup,
        "losses": losses,
        "targets": {f"{_SPEEDUP}x": speedup >= _SPEEDUP},
        "stats": stats,
    }
    if not _agree(losses[GRADD], losses[FSDP]):
        result["failed"] = f"the work is not equal; the losses are {losses}"
    elif not stats["gpu"] or stats["gpu_share"]:
        result["failed"] = f"gradd did not offload: {stats}"
    return result


def measure() -> Result:
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    if not SIMULATED:
        torch.cuda.set_device(0)
    backend = "gloo" if SIMULATED else "nccl"
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        return _measure()
    finally:
        dist.destroy_process_group()


def describe(result: Result) -> str:
    times = "; ".join(f"{name} {duration(seconds)}" for name, seconds in result["seconds"].items())
    return (
        f"{result['parameters'] / 1e9:.2f}B parameters in bf16, {result['tokens']} tokens\n"
        f"{times}: {result['speedup']:.2f}x; {verdict(result['targets'])}"
    )
