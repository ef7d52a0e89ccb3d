"""``opt.step()`` for bf16 weights with int8 state and clipping, beside torch and 8-bit AdamWs."""

import importlib
import math
import os
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from ..harness import Result, daemon, duration, progress, table, take_turns, timed, verdict, worker

NAME = "small state: the step"

_SPEEDUP = 2.5
_SHAPES = ("2^26", "distilgpt2")
_STATES = ("int8", "bf16", "fp32")
_LIBRARIES = ("torchao", "bitsandbytes")
# Those take seconds for a step of the larger cases, and torchao compiles for each shape.
_LIBRARY_ELEMENTS = 1 << 24


def _beside_torch(shapes_name: str) -> Result:
    import torch

    from .. import models
    from ..contenders import GRADD, TORCH, Contender

    shapes = models.shapes(shapes_name)
    peer = Contender(TORCH, shapes, torch.bfloat16, clip=True)
    peer.step()
    steps, sizes = {TORCH: peer.step}, {}
    for state in _STATES:
        own = Contender(GRADD, shapes, torch.bfloat16, clip=True, state=state)
        # Equal work: one step from the same start must reach the same weights.
        own.step()
        for ours, theirs in zip(own.weights, peer.weights, strict=True):
            torch.testing.assert_close(ours, theirs)
        steps[state], sizes[state] = own.step, own.stats()["state_bytes"]
    seconds = take_turns({name: timed(step) for name, step in steps.items()}, rounds=15)
    elements = sum(map(math.prod, shapes))
    return {
        "shapes": shapes_name,
        "parameters": elements,
        "seconds": seconds,
        "speedup": {state: seconds[TORCH] / seconds[state] for state in _STATES},
        "state_bytes_per_parameter": {state: size / elements for state, size in sizes.items()},
    }


def _library_step(library: str, weights: list[Any]) -> Callable[[], None]:
    """Neither keeps a master weight, so each has less to do than gradd."""
    import torch

    from ..contenders import MAX_NORM, SETTINGS

    optimizer = importlib.import_module(f"{library}.optim").AdamW8bit(weights, **SETTINGS)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(weights, MAX_NORM, foreach=True)
        optimizer.step()

    return step


def _beside_library(library: str) -> Result:
    import torch

    from ..contenders import GRADD, Contender

    own = Contender(GRADD, [(_LIBRARY_ELEMENTS,)], torch.bfloat16, clip=True, state="int8")
    [weight] = own.weights
    assert weight.grad is not None
    twin = weight.detach().clone().requires_grad_()
    twin.grad = weight.grad.clone()
    try:
        step = _library_step(library, [twin])
        step()
    except Exception as cause:  # it may lack a compiler, or kernels for this processor
        return {"library": library, "skipped": repr(cause)[:300]}
    own.step()
    torch.testing.assert_close(weight, twin, rtol=2**-6, atol=1e-4)  # a tenth of the update
    seconds = take_turns({GRADD: timed(own.step), library: timed(step)}, rounds=3)
    return {
        "library": library,
        "version": version(library),
        "parameters": _LIBRARY_ELEMENTS,
        "seconds": seconds,
        "speedup": seconds[library] / seconds[GRADD],
    }


def measure() -> Result:
    cpus = len(os.sched_getaffinity(0))
    cases: list[Result] = []
    libraries: list[Result] = []
    for threads in sorted({1, cpus}):
        for shapes in _SHAPES:
            progress(f"small state: {shapes}, on {threads} thread(s)")
            with daemon(threads) as socket, worker(threads, socket) as process:
                cases.append(process.submit(_beside_torch, shapes).result() | {"threads": threads})
    for library in _LIBRARIES:
        progress(f"small state: beside {library}")
        with daemon(cpus) as socket, worker(cpus, socket) as process:
            libraries.append(process.submit(_beside_library, library).result() | {"threads": cpus})
    targets = {
        f"{_SPEEDUP}x torch ({case['shapes']}, {case['threads']} thread(s))": (
            case["speedup"]["int8"] >= _SPEEDUP
        )
        for case in cases
    } | {
        f"faster than {each['library']}": each["speedup"] > 1
        for each in libraries
        if "skipped" not in each
    }
    return {"cases": cases, "libraries": libraries, "targets": targets}


def _describe_library(each: Result) -> str:
    if "skipped" in each:
        return f"{each['library']} does not run here: {each['skipped']}"
    own, other = map(duration, each["seconds"].values())
    return (
        f"{each['library']} {each['version']}, {each['parameters']:,} parameters on "
        f"{each['threads']} thread(s): {other}, against {own} with int8: {each['speedup']:.1f}x"
    )


def describe(result: Result) -> str:
    rows = [["bf16 weights, clipped", "threads", "torch fused", *(f"{s} state" for s in _STATES)]]
    for case in result["cases"]:
        peer, *own = map(duration, case["seconds"].values())
        cells = [f"{time}, {case['speedup'][s]:.2f}x" for s, time in zip(_STATES, own, strict=True)]
        rows.append([case["shapes"], str(case["threads"]), peer, *cells])
    sizes = result["cases"][0]["state_bytes_per_parameter"]
    rows.append(["bytes each, with the master", "", "", *(f"{sizes[s]:.2f}" for s in _STATES)])
    notes = map(_describe_library, result["libraries"])
    return "\n".join([table(rows), *notes, verdict(result["targets"])])
