"""Muon's step on the CPU, beside torch.optim.Muon with as many threads.

gradd iterates in fp32 and torch always in bf16, which is many times faster or slower than fp32,
depending on the processor. So the target is against torch's own step with that one cast made fp32,
and torch as it is shipped is timed beside them.
"""

import os
from collections.abc import Callable
from typing import Any
from unittest import mock

from ..harness import Result, daemon, duration, table, take_turns, timed, verdict, worker

NAME = "Muon's step"

GRADD, SAME, SHIPPED = "gradd", "torch in fp32", "torch in bf16"
LEAST_SPEEDUP = 1.0
WIDTH = 768
ROUNDS = 5
# Without bf16 instructions, torch's products can take minutes at the full width.
TRIAL_DIVISOR = 6
MOST_SLOWDOWN = 4


def _in_fp32(grad: Any, coefficients: tuple[float, float, float], steps: int, eps: float) -> Any:
    a, b, c = coefficients
    tall = grad.size(0) > grad.size(1)
    x = (grad.T if tall else grad) / grad.norm().clamp(min=eps)
    for _ in range(steps):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if tall else x


def _contender(name: str, width: int) -> tuple[list[Any], Callable[[], object]]:
    """The matrices of one transformer block, and their step."""
    import torch

    import gradd

    generator = torch.Generator().manual_seed(0)
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    weights = [(torch.randn(s, generator=generator) * 0.02).requires_grad_() for s in shapes]
    for weight in weights:
        weight.grad = torch.randn(weight.shape, generator=generator)
    optimizer = (gradd.Muon if name == GRADD else torch.optim.Muon)(weights)
    if name != SAME:
        return weights, optimizer.step
    patch = mock.patch("torch.optim._muon._zeropower_via_newtonschulz", _in_fp32)
    return weights, patch(optimizer.step)


def _time(names: tuple[str, ...], width: int, rounds: int) -> dict[str, float]:
    import torch

    contenders = {name: _contender(name, width) for name in names}
    seconds = take_turns({name: timed(step) for name, (_, step) in contenders.items()}, rounds)
    torch.testing.assert_close(contenders[GRADD][0], contenders[SAME][0], rtol=0, atol=1e-6)
    return seconds


def _measure(width: int) -> list[Result]:
    small = width // TRIAL_DIVISOR
    trial = _time((GRADD, SAME, SHIPPED), small, 3)
    keeps_up = trial[SHIPPED] < MOST_SLOWDOWN * trial[SAME]
    full = _time((GRADD, SAME, SHIPPED) if keeps_up else (GRADD, SAME), width, ROUNDS)
    return [
        {"width": each, "seconds": seconds, "speedup": seconds[SAME] / seconds[GRADD]}
        for each, seconds in ((small, trial), (width, full))
    ]


def measure(width: int = WIDTH) -> Result:
    steps = []
    for threads in sorted({1, len(os.sched_getaffinity(0))}):
        with daemon(threads) as socket, worker(threads, socket) as process:
            steps += [
                row | {"threads": threads} for row in process.submit(_measure, width).result()
            ]
    least = min(step["speedup"] for step in steps if step["width"] == width)
    target = f"{LEAST_SPEEDUP:.1f}x torch in fp32 at width {width}"
    return {"steps": steps, "targets": {target: least >= LEAST_SPEEDUP}}


def describe(result: Result) -> str:
    names = (GRADD, SAME, SHIPPED)
    rows = [["block's width", "threads", *names, "speed-up in fp32"]]
    for step in result["steps"]:
        seconds = step["seconds"]
        times = (duration(seconds[name]) if name in seconds else "not run" for name in names)
        rows.append([str(step["width"]), str(step["threads"]), *times, f"{step['speedup']:.2f}x"])
    return f"{table(rows)}\n{verdict(result['targets'])}."
