"""``opt.step()`` alone, as Python sees it, with everything on the GPU."""

import math

import torch

from .. import models
from ..contenders import GRADD, TORCH, Contender
from ..harness import Result, take_turns, verdict
from .setting import DEVICE, SIMULATED, timed_to_the_end

_WIDTH = 16 if SIMULATED else 1024
_ELEMENTS = 256 * _WIDTH**2
# The automatic balance gives the CPU a trial within these.
_WARM_UP_STEPS = 20
_COPY_SHARE = 0.85
_STATE_BYTES = {"fp32": 8, "int8": 2 + 2 / 64}


def measure(*, half: bool, whole: bool, state: str = "fp32") -> Result:
    shapes: models.Shapes = [(_ELEMENTS,)] if whole else models.transformer_shapes(_WIDTH)
    dtype = torch.bfloat16 if half else torch.float32
    own, peer = (Contender(name, shapes, dtype, half, DEVICE, state) for name in (GRADD, TORCH))

    # Equal work: one step from the same start must reach the same weights.
    own.step()
    peer.step()
    for ours, theirs in zip(own.weights, peer.weights, strict=True):
        torch.testing.assert_close(ours.detach(), theirs.detach())

    source = torch.randn(2 * _ELEMENTS, device=DEVICE)
    target = torch.empty_like(source)
    torch.cuda.empty_cache()  # or the comparison's scratch could push state off a small GPU
    for _ in range(_WARM_UP_STEPS):
        own.step()

    before = own.stats()
    actions = {GRADD: own.step, TORCH: peer.step, "copy": lambda: target.copy_(source)}
    repeats, rounds = (1, 1) if SIMULATED else (10, 9)
    times = take_turns({k: timed_to_the_end(v, repeats) for k, v in actions.items()}, rounds)
    after = own.stats()

    # The update reads the gradient, and reads and writes the master and both moments. Clipping
    # reads the gradient once more.
    elements = sum(map(math.prod, shapes))
    rate = elements * (dtype.itemsize * (1 + half) + 2 * (4 + _STATE_BYTES[state])) / times[GRADD]
    copy_rate = 2 * source.nbytes / times.pop("copy")
    speedup, least = times[TORCH] / times[GRADD], 2.5 if state == "int8" else 1.8 if half else 1.0
    steps = after["completed_steps"] - before["completed_steps"]
    result: Result = {
        "parameters": elements,
        "seconds": times,
        "runner_seconds": (after["total_step_seconds"] - before["total_step_seconds"]) / steps,
        "speedup": speedup,
        "gb_per_s": rate / 1e9,
        "copy_gb_per_s": copy_rate / 1e9,
        "copy_share": rate / copy_rate,
        "targets": {
            f"{least}x": speedup >= least,
            f"{_COPY_SHARE:.0%} of copy": rate >= _COPY_SHARE * copy_rate,
        },
        "stats": after,
    }
    if (share := min(before["gpu_share"], after["gpu_share"])) < 1:
        result["failed"] = f"only {share:.1%} was resident. {after['offload_reason']}".strip()
    return result


def describe(result: Result) -> str:
    own, peer = (result["seconds"][name] * 1e3 for name in (GRADD, TORCH))
    return (
        f"{GRADD} {own:.2f} ms, {result['runner_seconds'] * 1e3:.2f} of them in its runner; "
        f"{TORCH} {peer:.2f} ms: {result['speedup']:.2f}x\n"
        f"{result['gb_per_s']:.0f} GB/s, {result['copy_share']:.0%} of a copy's "
        f"{result['copy_gb_per_s']:.0f}; {verdict(result['targets'])}"
    )
