"""Two named jobs under torchrun, one with DDP and one without. Rank 1 dies once, between them."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn

import gradd

STEPS = 6


class Run:
    def __init__(self, name, job):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
        self.forward = self.model
        if name == "ddp":
            self.forward = nn.parallel.DistributedDataParallel(self.model)
        config = {"strategy": "single" if name == "ddp" else "data_parallel"}
        self.optimizer = gradd.AdamW(self.model.named_parameters(), 0.01, job=job, config=config)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, STEPS)
        self.optimizer.track(self.model, self.scheduler)

    def train(self, until):
        while self.optimizer.completed_steps < until:
            seed = 2 * self.optimizer.completed_steps + torch.distributed.get_rank()
            inputs = torch.randn(4, 8, generator=torch.Generator().manual_seed(seed))
            self.optimizer.zero_grad()
            (self.forward(inputs) - inputs[:, :1]).square().mean().backward()
            self.optimizer.step()
            self.scheduler.step()
        return nn.utils.parameters_to_vector(self.model.parameters()).tolist()


def init_process_group():
    """torchrun's store outlives a restart, and torch's Gloo would dial the dead ranks' ports."""
    store, rank, world_size = next(torch.distributed.rendezvous("env://"))
    store = torch.distributed.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=world_size)


def main(directory):
    init_process_group()
    rank = torch.distributed.get_rank()
    runs = {name: Run(name, f"torchrun {name}") for name in ("ddp", "parallel")}
    found = {"resumed at": {name: run.optimizer.completed_steps for name, run in runs.items()}}
    runs["parallel"].train(3)
    runs["ddp"].train(4)
    if rank == 1 and not runs["ddp"].optimizer.resumed:
        os.kill(os.getpid(), signal.SIGKILL)
    for name in "parallel", "ddp":
        found[name] = runs[name].train(STEPS)
        runs[name].optimizer.close()
        found[f"{name}, undisturbed"] = Run(name, None).train(STEPS)
    (directory / f"{rank}.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
