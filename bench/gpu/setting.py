"""What the cases share: where they run, and how they wait for the GPU."""

import os
from collections.abc import Callable
from typing import Any

import torch

from ..harness import timed
from . import is_simulated

SIMULATED = is_simulated()
DEVICE = "cpu" if SIMULATED else "cuda"
THREADS = 1 if SIMULATED else len(os.sched_getaffinity(0))


def stated_ram() -> int:
    """For a virtual machine whose RAM grows on demand, beyond what the kernel reports; else 0."""
    return int(float(os.environ.get("GRADD_BENCH_RAM_GB", 0)) * 1e9)


def synchronize() -> None:
    if not SIMULATED:
        torch.cuda.synchronize()


def timed_to_the_end(action: Callable[[], object], repeats: int = 1) -> Callable[[], float]:
    """Like `timed`, but each call lasts until the GPU has finished its work."""

    def finish() -> None:
        action()
        synchronize()

    synchronize()
    return timed(finish, repeats)


class Training:
    """Iterations on one batch of random tokens, which is the same for every model of a size."""

    def __init__(self, model: Any, optimizer: torch.optim.Optimizer, rows: int) -> None:
        shape = (1, 16) if SIMULATED else (rows, 1024)
        generator = torch.Generator().manual_seed(0)
        self.tokens = torch.randint(model.config.vocab_size, shape, generator=generator).to(DEVICE)
        self.losses: list[float] = []
        self._model = model
        self._optimizer = optimizer

    def iterate(self) -> None:
        loss = self._model(input_ids=self.tokens, labels=self.tokens).loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.losses.append(loss.item())


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB"
