"""The whole training iteration: its time, and the memory of all processes together."""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from .harness import Result, daemon, pss, take_turns, timed, worker

GRADD, TORCH, TORCH_KEEPING = "gradd", "torch fused", "torch fused, set_to_none=False"
BATCH, LENGTH = 2, 128
_ALLOWANCE = 64 << 20

# In a worker: its one trainer's iteration.
_iterate: Callable[[], float]


def _set_up(name: str) -> tuple[list[int], int]:
    """Returns the processes that the trainer uses, and its largest tensor's bytes."""
    import torch

    from . import models

    torch.manual_seed(0)
    model = models.distilgpt2()
    tokens = torch.randint(model.config.vocab_size, (BATCH, LENGTH))
    processes = [os.getpid()]
    optimizer: torch.optim.Optimizer
    if name == GRADD:
        import gradd

        optimizer = gradd.AdamW(model.parameters(), lr=1e-5)
        runner = optimizer.stats()["runner_pid"]
        supervisor = Path(f"/proc/{runner}/stat").read_text().rpartition(")")[2].split()[1]
        processes += [runner, int(supervisor)]
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def iterate() -> None:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=name != TORCH_KEEPING)

    global _iterate
    _iterate = timed(iterate)
    return processes, max(parameter.nbytes for parameter in model.parameters())


def _iterations(count: int) -> float:
    return sum(_iterate() for _ in range(count))


def _peak_memory(name: str, threads: int) -> tuple[int, int]:
    """Runs alone, because PSS divides shared libraries among all who have them open."""
    with daemon(threads) as socket, worker(threads, socket) as trainer:
        processes, largest = trainer.submit(_set_up, name).result()
        running = trainer.submit(_iterations, 5)
        peak = 0
        while not running.done():
            peak = max(peak, sum(map(pss, processes)))
            time.sleep(0.002)
        running.result()
    return peak, largest


def _one_iteration(trainer: ProcessPoolExecutor) -> float:
    return trainer.submit(_iterations, 1).result()


def measure(threads: int) -> Result:
    names = (GRADD, TORCH, TORCH_KEEPING)
    with daemon(threads) as socket, contextlib.ExitStack() as stack:
        trainers = {name: stack.enter_context(worker(threads, socket)) for name in names}
        for name, trainer in trainers.items():
            trainer.submit(_set_up, name).result()
        turns = {name: functools.partial(_one_iteration, each) for name, each in trainers.items()}
        seconds = take_turns(turns, rounds=15)

    peaks = {}
    for name in names:
        peaks[name], largest = _peak_memory(name, threads)
    bound = peaks[TORCH_KEEPING] + largest + _ALLOWANCE
    return {
        "threads": threads,
        "tokens": BATCH * LENGTH,
        "seconds": seconds,
        "speedup": min(seconds[TORCH], seconds[TORCH_KEEPING]) / seconds[GRADD],
        "peak_pss_bytes": peaks,
        "pss_bound_bytes": bound,
        "targets": {"memory": peaks[GRADD] <= bound},
    }
