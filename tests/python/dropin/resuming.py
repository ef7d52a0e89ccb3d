"""Training runs that can be stopped anywhere and started again."""

import contextlib
import gc
import itertools
import random

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler
from twins import STATEFUL, noise, ours

_numbers = itertools.count()


def new_name():
    return f"resumed-{next(_numbers)}"


class CrashError(Exception):
    pass


def seed(value):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


def noisy_network():
    layers = nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Tanh(), nn.Dropout(0.3), nn.Linear(9, 3)
    return nn.Sequential(*layers)


class Run:
    """A script with dropout, BatchNorm, a scheduler and every source of randomness.

    Subclasses change its parts. `life` counts its starts, each of which has other seeds.
    """

    rule = "AdamW"
    dtype = torch.float32
    total = 9

    def __init__(self, job=None, life=0, **options):
        seed(life)
        self.model = self.network().to(self.dtype)
        self.optimizer = self.make(job=job, **options)
        self.scheduler = self.schedule()
        self.optimizer.track(*self.tracked())

    def network(self):
        return noisy_network()

    def make(self, **options):
        return ours(self.rule)(self.model.named_parameters(), **STATEFUL[self.rule] | options)

    def schedule(self):
        return lr_scheduler.ExponentialLR(self.optimizer, 0.8)

    def tracked(self):
        return self.model, self.scheduler

    def loss(self, step):
        inputs = noise((8, 6), step) * random.uniform(1, 2) + np.random.normal()
        return self.model(inputs.to(self.dtype)).float().square().mean()

    def backward(self, loss):
        self.optimizer.scale(loss).backward()

    def step(self):
        self.optimizer.step()

    def epilogue(self, step):
        self.scheduler.step()

    def train(self, crash=None, stop=None):
        """`crash` is a step, and the part of it after which to raise CrashError."""
        for step in range(self.optimizer.completed_steps, self.total if stop is None else stop):

            def passed(part, step=step):
                if crash == (step, part):
                    raise CrashError

            self.optimizer.zero_grad()
            loss = self.loss(step)
            passed("forward")
            self.backward(loss)
            passed("backward")
            self.step()
            passed("step")
            self.epilogue(step)
            passed("epilogue")
        return self

    def finish(self):
        """Train to the end, close the job, and return all that should not depend on crashes."""
        self.train()
        saved = self.optimizer.state_dict()
        result = {
            "model": self.model.state_dict(),
            "state": saved["state"],
            "rates": [group["lr"] for group in saved["param_groups"]],
            "progress": saved["gradd"],
            "random": [torch.rand(1), random.random(), np.random.rand()],
        }
        self.optimizer.close()
        return result


PARTS = ["forward", "backward", "step", "epilogue"]


def crash(script, job, at, life=0, **options):
    """Leaves the job as a killed trainer would."""
    with contextlib.suppress(CrashError):
        script(job, life, **options).train(at)
        raise AssertionError(f"the run never came to {at}")
    gc.collect(1)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_survives(script, *crashes, **options):
    expected = script(**options).finish()
    job = new_name()
    for life, at in enumerate(crashes):
        crash(script, job, at, life, **options)
    resumed = script(job, len(crashes), **options)
    assert resumed.optimizer.resumed
    assert_identical(resumed.finish(), expected)
