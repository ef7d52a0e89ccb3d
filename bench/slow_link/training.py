"""One rank's training of the small language model, by any of the methods."""

import time
from pathlib import Path
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import gradd

from ..cluster.nodes import Tell
from ..memory import language
from .methods import BETA2, HOOKS, METHODS

_WIDTH = 128
_CHECK_EVERY = 28  # steps; a multiple of every method's local steps
_POWER_SGD_RANK = 4
_WARM_UP = 7


def _bytes_sent() -> int:
    """By this node, with all headers."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[8]) for line in lines if "eth0:" in line)


class Training:
    def __init__(self, name: str, seed: int, rank: int, steps: int) -> None:
        method = METHODS[name]
        torch.manual_seed(seed)
        self.model = language.Model(_WIDTH)
        self._forward: torch.nn.Module = self.model
        settings: dict[str, Any] = language.SETTINGS | {"lr": method.lr}
        settings["betas"] = method.beta1, BETA2
        self.optimizer: torch.optim.Optimizer
        if method.communication is None:
            self._forward = self._wrap(name)
            self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True, **settings)
        else:
            config = {"communication": method.communication, "sparse": method.sparse}
            self.optimizer = gradd.AdamW(
                self.model.parameters(),
                max_grad_norm=language.MAX_NORM,
                config=config | {"strategy": "data_parallel"},
                **settings,
            )
        self._scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: language.schedule(step, steps)
        )
        order = torch.Generator().manual_seed(seed)
        shape = (steps, 2, language.BATCH)
        self._batches = iter(
            torch.randint(len(language.windows()[0]), shape, generator=order)[:, rank]
        )

    def _wrap(self, name: str) -> torch.nn.Module:
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo")
        # In one bucket, PowerSGD's chained collectives cannot cross each other on Gloo.
        wrapper = torch.nn.parallel.DistributedDataParallel(
            self.model,
            gradient_as_bucket_view=True,
            bucket_cap_mb=100 if name == HOOKS[1] else None,
        )
        if name == HOOKS[0]:
            wrapper.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif name == HOOKS[1]:
            state = powerSGD_hook.PowerSGDState(None, _POWER_SGD_RANK, start_powerSGD_iter=2)
            wrapper.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return wrapper

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self.optimizer.zero_grad()
            self._forward(language.windows()[0][next(self._batches)]).backward()
            if not isinstance(self.optimizer, gradd.Optimizer):
                torch.nn.utils.clip_grad_norm_(
                    self.model.parameters(), language.MAX_NORM, foreach=True
                )
            self.optimizer.step()
            self._scheduler.step()

    def loss(self) -> float:
        with torch.no_grad():
            return float(self.model(language.windows()[1]))


def learn(name: str, seed: int, steps: int, rank: int, tell: Tell) -> None:
    """Tells the validation loss at steps of the second half, and the bytes sent for each step."""
    training = Training(name, seed, rank, steps)
    before, losses = _bytes_sent(), {}
    for done in range(_CHECK_EVERY, steps + 1, _CHECK_EVERY):
        training.run(_CHECK_EVERY)
        if done == steps and METHODS[name].ends_apart:
            assert isinstance(training.optimizer, gradd.Optimizer)
            training.optimizer.sync()
        if rank == 0 and 2 * done > steps:
            losses[done] = training.loss()
    tell((losses, (_bytes_sent() - before) / steps))
    time.sleep(600)  # until the other has all that it needs, and this rank is ended


def race(name: str, rank: int, tell: Tell) -> None:
    """Tells the seconds that a step takes."""
    training = Training(name, 0, rank, _WARM_UP + _CHECK_EVERY)
    training.run(_WARM_UP)
    started = time.perf_counter()
    training.run(_CHECK_EVERY)
    tell((time.perf_counter() - started) / _CHECK_EVERY)
    time.sleep(600)
