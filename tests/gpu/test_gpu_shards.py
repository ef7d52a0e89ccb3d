"""FSDP2's shards on GPUs, against their bits on the CPU."""

import os

import torch
import torch.distributed as dist
from arrangements import ARRANGEMENTS, options
from gpu_ranks import simulated_only, start_ranks
from launcher import noise
from posing import on_the_host
from torch import nn

import gradd


def train_shards(scope, arrangement):
    from torch.distributed.fsdp import fully_shard

    if not dist.is_initialized():
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), is_master=False)
        dist.init_process_group("gloo", store=store, rank=scope.rank, world_size=2)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(90, 100), nn.Linear(100, 7), nn.Linear(7, 1))
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    with on_the_host(arrangement == "cpu"):
        settings = {} if arrangement == "cpu" else options(arrangement)
        optimizer = gradd.AdamW(model.parameters(), max_grad_norm=0.5, **settings)
        for step in range(3):
            optimizer.zero_grad()
            model(noise((5, 90), scope.rank, step)).square().sum().backward()
            optimizer.step()
        state = [each["exp_avg"].full_tensor() for each in optimizer.state_dict()["state"].values()]
        dist.barrier()
        optimizer.close()
    return [p.full_tensor().detach() for p in model.parameters()], state


@simulated_only  # where a CPU mesh's tensors pose as a GPU's
def test_shards_have_the_same_bits_in_every_arrangement(nodes):
    ranks = start_ranks([(nodes[0], 0), (nodes[0], 1)])
    try:
        expected = ranks.run(train_shards, "cpu")
        for arrangement in ARRANGEMENTS:
            found = ranks.run(train_shards, arrangement)
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
    finally:
        ranks.kill()
