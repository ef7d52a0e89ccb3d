"""A small language model, split among ranks on the CPU. See docs/parallel.md.

torchrun --nproc-per-node 2 examples/parallel.py pipeline_parallel
torchrun --nproc-per-node 2 examples/parallel.py tensor_parallel
torchrun --nproc-per-node 4 examples/parallel.py hybrid

Ranks beyond those are data-parallel replicas. With --checkpoints, a run goes on from the last one,
whatever strategy that had.
"""

import argparse
from collections import OrderedDict
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gradd

WORDS, WIDTH, BATCH = 64, 32, 64
# The stages, and the ranks that share each layer.
SPLITS = {"pipeline_parallel": (2, 1), "tensor_parallel": (1, 2), "hybrid": (2, 2)}


def whole_model() -> nn.Sequential:
    def block() -> nn.Module:
        return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    embed, head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
    head.weight = embed.weight
    return nn.Sequential(OrderedDict(embed=embed, first=block(), second=block(), head=head))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("strategy", choices=SPLITS)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--checkpoints", type=Path)
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    stages, shards = SPLITS[arguments.strategy]
    replicas, spare = divmod(dist.get_world_size(), stages * shards)
    if spare:
        parser.error(f"{arguments.strategy} needs a multiple of {stages * shards} ranks")
    names = ("data", "stage", "tensor")
    mesh = init_device_mesh("cpu", (replicas, stages, shards), mesh_dim_names=names)
    replica, stage = mesh.get_local_rank("data"), mesh.get_local_rank("stage")

    torch.manual_seed(0)
    model = whole_model()
    if stages > 1:  # a slice keeps its layers' names, by which gradd knows the parameters
        model = model[2 * stage : 2 * stage + 2]
    for layer in model:
        if shards > 1 and isinstance(layer, nn.Sequential):
            styles = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(layer, mesh["tensor"], styles)
    own = PipelineStage(model, stage, stages, torch.device("cpu"), group=mesh.get_group("stage"))
    pipeline = ScheduleGPipe(own, n_microbatches=4, loss_fn=nn.functional.cross_entropy)

    opt = gradd.AdamW(
        model.named_parameters(),
        lr=0.01,
        max_grad_norm=1.0,
        tied=[("embed.weight", "head.weight")] if stages > 1 else None,
        config={"strategy": arguments.strategy},
    )
    if arguments.checkpoints and arguments.checkpoints.exists():
        opt.restore(arguments.checkpoints)

    for step in range(opt.completed_steps, opt.completed_steps + arguments.steps):
        data = torch.Generator().manual_seed(step * replicas + replica)
        words = torch.randint(WORDS, (BATCH,), generator=data)
        inputs = [words] if own.is_first else []
        losses: list[torch.Tensor] = []
        pipeline.step(*inputs, target=(7 * words + 3) % WORDS, losses=losses)
        opt.step()
        opt.zero_grad()
        if dist.get_rank() == dist.get_world_size() - 1 and step % 10 == 9:
            loss = float(torch.stack(losses).detach().mean())
            print(f"step {step + 1}: loss {loss:.3f}, norm {opt.last_step.grad_norm:.3f}")

    if arguments.checkpoints:
        opt.checkpoint(arguments.checkpoints).wait()
    dist.barrier()
    opt.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
