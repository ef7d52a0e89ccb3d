"""A training script that may be killed at any moment, forked once for each of its lives.

Each line "JOB STEPS" on standard input kills the last life and starts a new one. A life prints a
line after each step, and the digest of everything that it has learnt when it is done. The
argument is more of the job's config.
"""

import hashlib
import json
import logging
import os
import random
import signal
import sys
import time
import traceback

import torch
from torch import nn

import gradd

CONFIG = {"fault_tolerance": {"max_retries": 1000}} | json.loads(sys.argv[1])


def build():
    torch.manual_seed(0)
    random.seed(0)
    # The wide layer makes the update long enough for kills to land inside it.
    layers = [nn.Linear(16, 768), nn.BatchNorm1d(768), nn.ReLU(), nn.Dropout(0.3)]
    return nn.Sequential(*layers, nn.Linear(768, 768), nn.Tanh(), nn.Linear(768, 4))


def connect(model, job):
    """Starting without a daemon is an error, after which a launcher would try again."""
    while True:
        try:
            parameters = model.named_parameters()
            return gradd.AdamW(parameters, lr=1e-3, max_grad_norm=1.0, job=job, config=CONFIG)
        except gradd.UnavailableError:
            time.sleep(0.01)


def train(job, total):
    model = build()
    optimizer = connect(model, job)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 500, eta_min=1e-5)
    optimizer.track(model, scheduler)
    for step in range(optimizer.completed_steps, total):
        inputs = torch.randn(4, 16) * random.uniform(0.5, 2)
        (model(inputs) - inputs[:, :4]).square().mean().backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        os.write(1, f"step {step + 1}\n".encode())

    digest = hashlib.sha256(repr((scheduler.state_dict(), random.random())).encode())
    state = [
        value for entry in optimizer.state_dict()["state"].values() for value in entry.values()
    ]
    for tensor in (*model.state_dict().values(), *state, torch.rand(1)):
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def serve():
    torch.set_num_threads(1)
    logging.getLogger("gradd").setLevel(logging.ERROR)
    torch.optim.AdamW(build().parameters()).step()  # so that each life finds its imports done
    life = None
    for line in sys.stdin:
        if life is not None:  # until it has been waited for, its pid is nobody else's
            os.kill(life, signal.SIGKILL)
            os.waitpid(life, 0)
        job, total = line.split()
        os.write(1, b"born\n")
        if (life := os.fork()) == 0:
            try:
                os.write(1, f"done {train(job, int(total))}\n".encode())
            except BaseException:
                os.write(1, f"failed {traceback.format_exc()!r}\n".encode())
            os._exit(0)
    if life is not None:
        os.kill(life, signal.SIGKILL)


if __name__ == "__main__":
    serve()
