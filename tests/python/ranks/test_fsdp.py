"""The default strategy on sharded parameters, against torch.optim under the same wrapper."""

import os
import uuid

import pytest
import torch
import torch.distributed as dist
from launcher import Ranks, noise, parallel
from torch import nn

import gradd
from daemons import Daemon

WORLD = 4
SETTINGS = {"lr": 0.05, "eps": 1e-3}


def connect(scope, prefix):
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), is_master=False)
    size = int(os.environ["WORLD_SIZE"])
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(prefix, store), rank=scope.rank, world_size=size
    )


def connected(ranks):
    ranks.run(connect, str(uuid.uuid4()))
    return ranks


@pytest.fixture(scope="module")
def ranks():
    node = Daemon("--threads", "1")
    started = Ranks([node.socket] * WORLD)
    try:
        yield connected(started)
    finally:
        started.kill()
        node.stop()


def wrap(how, dtype=torch.float32):
    """The layers' rows divide evenly, unevenly, and so that some ranks get none."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 7), nn.Linear(7, 1)).to(dtype)
    if how in ("flat", "views"):
        cpu = torch.device("cpu")
        return FullyShardedDataParallel(model, device_id=cpu, use_orig_params=how == "views")
    if how == "fsdp2":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    else:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    mesh = mesh["shard"] if how == "submesh" else mesh
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def make(scope, library="gradd", how="fsdp2", dtype=torch.float32, **options):
    scope.model = wrap(how, dtype)
    rule = gradd.AdamW if library == "gradd" else torch.optim.AdamW
    scope.optimizer = rule(scope.model.named_parameters(), **SETTINGS, **options)
    return getattr(scope.optimizer, "completed_steps", 0)


def shards(scope):
    return [getattr(p, "_local_tensor", p).detach().clone() for p in scope.model.parameters()]


def backward(scope, step):
    scope.optimizer.zero_grad()
    dtype = next(scope.model.parameters()).dtype
    loss = scope.model(noise((5, 6), scope.rank, step).to(dtype)).square().sum()
    getattr(scope.optimizer, "scale", lambda same: same)(loss).backward()


def train(scope, steps, clip=None):
    scope.norms = []
    for step in steps:
        backward(scope, step)
        if clip:
            norm = nn.utils.clip_grad_norm_(scope.model.parameters(), clip)
            scope.norms.append(float(norm.full_tensor()))
        scope.optimizer.step()
        if not clip and hasattr(scope.optimizer, "last_step"):
            scope.norms.append(scope.optimizer.last_step.grad_norm)
    assert not [each for each in scope.warnings if "gradd" in str(each.message)]
    return shards(scope), scope.norms


def weights_after(ranks, steps, **options):
    return [weights for weights, _ in ranks.run(train, steps, **options)]


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("how", ["fsdp2", "flat", "views"])
def test_shards_train_as_with_torch(ranks, how):
    results = []
    for library in "gradd", "torch":
        ranks.run(make, library, how)
        results.append(weights_after(ranks, range(3)))
    torch.testing.assert_close(*results)
    assert how == "flat" or any(not shard.numel() for shard in results[0][-1])


@pytest.mark.parametrize("how", ["fsdp2", "hybrid"])
def test_the_norm_counts_each_element_once(ranks, how):
    ranks.run(make, "torch", how)
    expected = ranks.run(train, range(3), clip=0.5)
    config = {"precision": {"loss_scale": 1024}}
    ranks.run(make, "gradd", how, max_grad_norm=0.5, config=config)
    torch.testing.assert_close(ranks.run(train, range(3)), expected, rtol=1e-4, atol=1e-5)
    assert min(expected[0][1]) > 0.5


def overflow_on_one(scope):
    before = shards(scope)
    backward(scope, 0)
    if scope.rank == 3:  # a replica, whose elements another rank adds to the norm
        scope.model[0].weight.grad.to_local()[0, 0] = torch.inf
    scope.optimizer.step()
    assert_same(shards(scope), before)
    return scope.optimizer.last_step.skipped, scope.optimizer.last_step.loss_scale


def test_when_one_shard_overflows_all_skip(ranks):
    ranks.run(make, how="hybrid", config={"precision": {"loss_scale": "dynamic"}})
    assert ranks.run(overflow_on_one) == [(True, 32768)] * WORLD


@pytest.mark.parametrize(("how", "cause"), [("flat", "FSDP1"), ("submesh", "only 2 of the 4")])
def test_a_norm_that_cannot_be_known_is_refused(ranks, how, cause):
    ranks.run(make, how=how, max_grad_norm=1.0)
    for outcome in ranks.outcomes(train, range(1)):
        with pytest.raises(gradd.InvalidArgumentError, match=f"whole model's norm.*{cause}"):
            raise outcome


def checkpoint(scope, directory):
    return scope.optimizer.checkpoint(directory).wait()


def restore(scope, directories):
    scope.optimizer.restore(directories[scope.rank])


def test_each_rank_restores_its_own_shard_and_no_other(ranks, tmp_path):
    ranks.run(make)
    ranks.run(train, range(1))
    paths = ranks.run(checkpoint, tmp_path)
    expected = weights_after(ranks, [1])
    ranks.run(make)
    for outcome in ranks.outcomes(restore, paths[::-1]):
        with pytest.raises(gradd.InvalidArgumentError, match=r"has shard . of 4 .* had shard"):
            raise outcome
    ranks.run(restore, [tmp_path] * WORLD)
    assert_same(weights_after(ranks, [1]), expected)
    ranks.outcomes(checkpoint, tmp_path, only=[0])
    for outcome in ranks.outcomes(restore, [tmp_path] * WORLD):
        with pytest.raises(gradd.InvalidArgumentError, match="steps 2, 1, 1, 1"):
            raise outcome


def save_with_dcp(scope, directory):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model, optimizer = get_state_dict(scope.model, scope.optimizer)
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=directory)


def load_with_dcp(scope, directory):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model, optimizer = get_state_dict(scope.model, scope.optimizer)
    dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=directory)
    set_state_dict(scope.model, scope.optimizer, model_state_dict=model, optim_state_dict=optimizer)


def test_distributed_checkpoints_pass_between_gradd_and_torch(ranks, tmp_path):
    ranks.run(make, "torch")
    expected = weights_after(ranks, range(3))
    for step, library in enumerate(["gradd", "torch", "gradd"]):
        ranks.run(make, library)
        if step:
            ranks.run(load_with_dcp, tmp_path / str(step - 1))
        results = weights_after(ranks, [step])
        ranks.run(save_with_dcp, tmp_path / str(step))
    torch.testing.assert_close(results, expected)


def whole_state(scope):
    saved = scope.optimizer.state_dict()
    for entry, parameter in zip(saved["state"].values(), scope.model.parameters(), strict=True):
        entry.update({name: it.full_tensor() for name, it in entry.items() if name != "step"})
        assert torch.equal(
            scope.optimizer.state[parameter]["exp_avg"].full_tensor(), entry["exp_avg"]
        )
    return saved, [p.full_tensor().detach() for p in scope.model.parameters()]


def load_whole_state(scope, saved, weights):
    from torch.distributed.tensor import distribute_tensor

    with torch.no_grad():
        for p, whole in zip(scope.model.parameters(), weights, strict=True):
            p.copy_(distribute_tensor(whole, p.device_mesh, p.placements, src_data_rank=None))
    scope.optimizer.load_state_dict(saved)


def test_whole_tensors_load_into_shards_with_their_masters(ranks):
    options = {"dtype": torch.bfloat16, "config": {"precision": {"state": "int8"}}}
    ranks.run(make, **options)
    ranks.run(train, range(2))
    saved = ranks.run(whole_state)[0]
    expected = weights_after(ranks, range(2, 4))
    ranks.run(make, **options)
    ranks.run(load_whole_state, *saved)
    assert_same(weights_after(ranks, range(2, 4)), expected)


def test_data_parallel_refuses_shards(ranks):
    for outcome in ranks.outcomes(make, config=parallel()):
        with pytest.raises(gradd.InvalidArgumentError, match=r"'0\.weight' is shard . of 4"):
            raise outcome


def test_a_killed_rank_costs_no_step(launch, start_nodes):
    nodes = start_nodes(1) * 2
    ranks = connected(launch(nodes))
    ranks.run(make)
    expected = weights_after(ranks, range(4))
    ranks.run(make, job="run")
    ranks.run(train, range(2))
    ranks.run(backward, 2)
    ranks[1].kill()
    assert isinstance(ranks.outcomes(take_step, only=[0])[0], gradd.PeerLostError)
    ranks.kill()
    ranks = connected(launch(nodes))
    for outcome in ranks.outcomes(make, how="flat", job="run"):
        assert isinstance(outcome, gradd.InvalidArgumentError)
    assert ranks.run(make, job="run", resume="must") == [2, 2]
    assert_same(weights_after(ranks, range(2, 4)), expected)


def take_step(scope):
    scope.optimizer.step()
