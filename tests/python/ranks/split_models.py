"""One small language model, and the ways in which four ranks split it."""

import functools
from collections import OrderedDict

import torch
import torch.distributed as dist
from launcher import noise
from torch import nn

import gradd

WORLD = 4
WORDS, WIDTH, BATCH = 13, 6, 8
SETTINGS = {"lr": 0.05, "eps": 1e-3}
CLIP = 0.1
TIED = [("embed.weight", "head.weight")]

# The strategy, and the mesh. gradd averages across "data"; FSDP2 across "copy" and "shard".
LAYOUTS = {
    "pipeline": ("pipeline_parallel", {"stage": 4}),
    "pipeline_data": ("pipeline_parallel", {"stage": 2, "data": 2}),
    "tensor": ("tensor_parallel", {"tensor": 4}),
    "tensor_data": ("tensor_parallel", {"data": 2, "tensor": 2}),
    "fsdp_data": ("hybrid", {"data": 2, "shard": 2}),
    "hsdp": ("hybrid", {"copy": 2, "shard": 2}),
    "fsdp_tensor": ("hybrid", {"shard": 2, "tensor": 2}),
    "pipeline_tensor": ("hybrid", {"stage": 2, "tensor": 2}),
    "data": ("data_parallel", {"data": 4}),
}


def whole_model(dtype=torch.float32):
    """Its head is tied to its embedding, and its rows do not divide evenly."""

    def block():
        return nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, WIDTH))

    torch.manual_seed(0)
    layers = OrderedDict(embed=nn.Embedding(WORDS, WIDTH), a=block(), norm=nn.LayerNorm(WIDTH))
    layers |= OrderedDict(b=block(), head=nn.Linear(WIDTH, WORDS))
    layers["head"].weight = layers["embed"].weight
    for name in "embed", "head":
        layers[name].register_buffer("seen", torch.zeros(()))
    return nn.Sequential(layers).to(dtype)


def batch(step, index=0, count=1):
    words = noise((2, BATCH, WORDS), step).argmax(-1)
    return words[0].chunk(count)[index], words[1].chunk(count)[index]


def loss_of(logits, targets):
    return nn.functional.cross_entropy(logits.float(), targets)


@functools.cache
def reference(steps, window=1):
    """torch.optim in one process: the weights, by every name, and the norms."""
    model, norms = whole_model(), []
    optimizer = torch.optim.AdamW(model.parameters(), **SETTINGS)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for step in range(steps):
        words, targets = batch(step)
        (loss_of(model(words), targets) / window).backward()
        if (step + 1) % window == 0:
            norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), CLIP)))
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return {name: p.detach() for name, p in model.named_parameters(remove_duplicate=False)}, norms


# ---- What the ranks do ----


def _mesh(scope, sizes):
    from torch.distributed.device_mesh import init_device_mesh

    meshes = vars(scope).setdefault("meshes", {})
    if (key := tuple(sizes.items())) not in meshes:
        meshes[key] = init_device_mesh("cpu", (*sizes.values(),), mesh_dim_names=(*sizes,))
    return meshes[key]


def split(scope, layout, dtype=torch.float32, rename=False):
    """With `rename`, each stage numbers its layers from 0."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
    from torch.distributed.tensor import parallel

    sizes = LAYOUTS[layout][1] if layout else {}
    mesh, model = _mesh(scope, sizes) if layout else None, whole_model(dtype)
    scope.data, scope.pipeline, scope.stages = (0, 1), None, (0, 1)
    for name in (name for name in sizes if name in ("data", "copy", "shard")):
        index, count = scope.data
        scope.data = index * sizes[name] + mesh.get_local_rank(name), count * sizes[name]
    if "stage" in sizes:
        scope.stages = index, count = mesh.get_local_rank("stage"), sizes["stage"]
        cuts = {2: (0, 2, 5), 4: (0, 1, 3, 4, 5)}[count]
        model = model[cuts[index] : cuts[index + 1]]
        model = nn.Sequential(*model) if rename else model
    for block in (each for each in model if isinstance(each, nn.Sequential) and "tensor" in sizes):
        styles = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, mesh["tensor"], styles)
    if "shard" in sizes:
        own = mesh["copy", "shard"] if "copy" in sizes else mesh["shard"]
        fully_shard(model, mesh=own, ignored_params=set(model.norm.parameters()))
    if "stage" in sizes:
        stage = PipelineStage(model, *scope.stages, "cpu", group=mesh.get_group("stage"))
        scope.pipeline = ScheduleGPipe(stage, 2, loss_fn=functools.partial(_scaled_loss, scope))
    scope.model = model


def _scaled_loss(scope, logits, targets):
    return scope.optimizer.scale(loss_of(logits, targets))


def make(scope, layout, dtype=torch.float32, config=None, **options):
    """Without a layout, it is one process's."""
    close(scope)
    split(scope, layout, dtype)
    strategy, sizes = LAYOUTS.get(layout, ("single", {}))
    options = {"tied": TIED if "stage" in sizes else None, "max_grad_norm": CLIP} | options
    config = {"strategy": strategy} | (config or {})
    named = scope.model.named_parameters()
    scope.optimizer = gradd.AdamW(named, **SETTINGS, **options, config=config)
    scope.schedule = torch.optim.lr_scheduler.ExponentialLR(scope.optimizer, 0.8)
    scope.optimizer.track(scope.model, scope.schedule)
    return scope.optimizer.completed_steps


def close(scope):
    if optimizer := vars(scope).pop("optimizer", None):
        if dist.is_initialized():
            dist.barrier()
        optimizer.close()


def backward(scope, step):
    scope.optimizer.zero_grad()
    words, targets = batch(step, *scope.data)
    index, count = scope.stages
    if scope.pipeline is None:
        _scaled_loss(scope, scope.model(words), targets).backward()
    else:
        scope.pipeline.step(*[words] * (index == 0), target=targets if index == count - 1 else None)


def train(scope, until):
    """The whole weights of this rank's parameters, and the norms."""
    norms = []
    for step in range(scope.optimizer.completed_steps, until):
        backward(scope, step)
        for buffer in scope.model.buffers():
            buffer += 1
        scope.optimizer.step()
        if scope.optimizer.last_step.updated:
            norms.append(scope.optimizer.last_step.grad_norm)
            scope.schedule.step()
    counts = [float(buffer) for buffer in scope.model.buffers()]
    assert counts == [until] * len(counts), counts
    warned = [str(each.message) for each in getattr(scope, "warnings", ())]
    assert not any("gradd:" in each for each in warned), warned
    return weights(scope), norms


def weights(scope):
    named = scope.model.named_parameters(remove_duplicate=False)
    return {name: getattr(p, "full_tensor", p.clone)().detach() for name, p in named}


def assemble(results):
    """The model, whose replicas and ties must have the same bits."""
    whole = {}
    for own, _ in results:
        for name, weight in own.items():
            assert torch.equal(whole.setdefault(name, weight), weight), name
    assert torch.equal(whole["embed.weight"], whole["head.weight"])
    return whole


def assert_trained(results, steps, window=1):
    expected, norms = reference(steps, window)
    torch.testing.assert_close(assemble(results), expected, rtol=1e-4, atol=1e-5)
    for _, own in results:
        assert own == results[0][1]
        torch.testing.assert_close(own, norms[-len(own) :], rtol=1e-4, atol=0)
    assert min(norms) > CLIP
