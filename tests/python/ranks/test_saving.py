"""state_dict() and checkpoints, when a rank holds a part of the state or none."""

import json
import os
import shutil
import signal
from unittest import mock

import pytest
import torch
from launcher import (
    PATIENCE,
    Ranks,
    assert_replicas,
    evaluate,
    gradient,
    noise,
    parallel,
    train,
    weights,
)
from safetensors.torch import load_file
from torch import nn

import gradd
from daemons import Daemon

SHAPES = [(7, 130), (301, 201), (), (0,), (503,)]  # the second lies across the shards
PRECISIONS = [(torch.float32, "fp32"), (torch.bfloat16, "int8"), (torch.float16, "bf16")]


def configured(sharding=True, state="fp32", **tolerance):
    return parallel(**tolerance) | {
        "memory": {"parameter_sharding": sharding},
        "precision": {"state": state},
        "communication": {"bucket_mb": 1, "load_balancing": False},
    }


def parameters(dtype=torch.float32, shapes=SHAPES):
    """Matrices lie in memory by columns."""
    made = [noise(shape, -1, i).to(dtype) for i, shape in enumerate(shapes)]
    return [(f"p{i}", nn.Parameter(p.t().contiguous().t())) for i, p in enumerate(made)]


def make(scope, dtype=torch.float32, shapes=SHAPES, **options):
    named = parameters(dtype, shapes)
    scope.params = [p for _, p in named]
    scope.optimizer = gradd.AdamW(named, **{"config": configured()} | options)
    return scope.optimizer.completed_steps


def state_of(scope):
    return scope.optimizer.state_dict()["state"]


def load(scope, saved, saved_weights):
    for p, value in zip(scope.params, saved_weights, strict=True):
        p.data.copy_(value)
    scope.optimizer.load_state_dict(saved)


def checkpoint(scope, directory=None):
    with mock.patch("gradd._checkpoints._OTHER_SHARDS_SECONDS", PATIENCE):
        path = scope.optimizer.checkpoint(directory).wait()
    assert not scope.warnings
    return path


def checkpoint_alone(scope, directory=None):
    with (
        mock.patch("gradd._checkpoints._OTHER_SHARDS_SECONDS", 0),
        pytest.warns(UserWarning, match="only this rank's shard.*on every rank"),
    ):
        scope.optimizer.checkpoint(directory).wait()


def restore(scope, directory):
    scope.optimizer.restore(directory)
    return scope.optimizer.completed_steps


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def ranks(nodes):
    """With sharding, the first two hold half of the state each. The third never holds any."""
    started = Ranks([nodes[0].socket, nodes[1].socket, nodes[1].socket])
    yield started
    started.kill()


def by_torch(steps, world_size=3, shapes=SHAPES):
    params = [p for _, p in parameters(shapes=shapes)]
    optimizer = torch.optim.AdamW(params)
    for step in range(steps):
        for i, p in enumerate(params):
            p.grad = sum(gradient(p, rank, step, i) for rank in range(world_size)) / world_size
        optimizer.step()
    return optimizer.state_dict(), [p.detach() for p in params]


# ---- state_dict() ----


def test_any_rank_reads_torchs_state_without_the_others_help(ranks):
    expected = by_torch(2)[0]["state"]
    ranks.run(make)
    ranks.run(train, 2)
    for found in ranks.run(state_of):  # all at once
        torch.testing.assert_close(found, expected)
    ranks[0].begin(train, 3)  # it waits in its step, and rank 1 in Python
    torch.testing.assert_close(ranks.run(state_of, only=[2]), [expected])
    entries = ranks.run(evaluate, "dict(optimizer.state[params[1]])", only=[1, 2])
    torch.testing.assert_close(entries, [expected[1]] * 2, check_dtype=False)
    results = [*ranks.run(train, 3, only=[1, 2]), ranks[0].outcome()]
    assert_replicas(results, by_torch(3)[1])


def write_in_place(scope):
    scope.optimizer.state[scope.params[1]]["exp_avg"].zero_()
    train(scope, scope.optimizer.completed_steps + 1)
    return [str(each.message) for each in scope.warnings]


def test_torchs_state_loads_into_shards(ranks):
    ranks.run(make)
    ranks.run(load, *by_torch(2))
    assert_replicas(ranks.run(train, 3), by_torch(3)[1])
    for [warning] in ranks.run(write_in_place):
        assert "changed in place, which does not change the optimizer" in warning
    ranks.run(evaluate, "optimizer.state[params[1]].update(exp_avg=params[1].detach() * 2)")
    assert_same(ranks.run(state_of, only=[2])[0][1]["exp_avg"], ranks.run(weights)[0][1] * 2)


@pytest.mark.parametrize(("dtype", "state"), PRECISIONS[1:])
def test_masters_and_small_state_keep_their_bits(ranks, dtype, state):
    ranks.run(make, dtype, config=configured(False, state))
    saved_weights = ranks.run(train, 2)[0]
    whole, from_none = ranks.run(evaluate, "optimizer.state_dict()", only=[0, 2])
    assert_same(from_none["state"], whole["state"])
    expected = ranks.run(train, 3)
    ranks.run(make, dtype, config=configured(True, state))
    ranks.run(load, whole, saved_weights)
    assert_same(ranks.run(state_of), [whole["state"]] * 3)
    assert_same(ranks.run(train, 3), expected)


def test_a_holders_runner_may_be_replaced(ranks):
    ranks.run(make)
    ranks.run(train, 1)
    [expected] = ranks.run(state_of, only=[2])
    for holder in 1, 0:
        [runner] = ranks.run(evaluate, "optimizer.stats()['runner_pid']", only=[holder])
        os.kill(runner, signal.SIGSTOP)
        ranks[2].begin(state_of)
        os.kill(runner, signal.SIGKILL)
        assert_same(ranks[2].outcome(), expected)


def test_a_holder_that_has_left_is_an_error_that_says_what_to_do(ranks):
    ranks.run(make)
    ranks.run(train, 1)
    ranks.run(evaluate, "optimizer.close()", only=[1])
    with pytest.raises(
        gradd.PeerLostError, match=r'holds state of "p1".*opt\.sync\(\).*rank 1 has'
    ):
        ranks.run(state_of, only=[0])


def load_and_read_back(scope):
    ramp = torch.arange(scope.params[0].numel(), dtype=torch.float32)
    entry = {"step": torch.tensor(1.0), "exp_avg": -ramp, "exp_avg_sq": ramp}
    scope.optimizer.load_state_dict(scope.optimizer.state_dict() | {"state": {0: entry}})
    found = state_of(scope)[0]
    assert all(torch.equal(found[name], value) for name, value in entry.items())


def test_state_on_a_disk_is_read_and_loaded(launch, nodes, stack, tmp_path):
    disk = {"name": "disk", "path": str(tmp_path), "latency_us": 100, "bandwidth_mb_per_s": 1000}
    levels = [{"capacity_mb": 82}, disk]
    small = Daemon("--threads", "1", config={"memory": {"hierarchical_memory": {"levels": levels}}})
    stack.callback(small.stop)
    ranks = launch([nodes[0], small])
    ranks.run(make, shapes=[(6_000_000,)])
    assert small.ask("jobs")[0]["spilled_bytes"]
    ranks.run(load_and_read_back)


# ---- Checkpoints ----


@pytest.mark.parametrize(("dtype", "state"), PRECISIONS[:2])
def test_shards_load_at_any_size_and_sharding(ranks, launch, nodes, daemon, tmp_path, dtype, state):
    ranks.run(make, dtype, config=configured(True, state))
    saved_weights = ranks.run(train, 2)[0]
    [expected] = ranks.run(state_of, only=[0])
    paths = ranks.run(checkpoint, tmp_path)
    sizes = [load_file(f"{path}/state.safetensors")["p1.exp_avg"].numel() for path in paths]
    assert sum(sizes) == 301 * 201
    assert sizes == pytest.approx([301 * 201 / 2] * 2 + [0], abs=4096)
    later = ranks.run(train, 3)

    for sharding in True, False:
        ranks.run(make, dtype, config=configured(sharding, state))
        assert ranks.run(restore, tmp_path) == [2] * 3
        assert_same(ranks.run(train, 3), later)

    for source in tmp_path, paths[2]:
        named = parameters(dtype)
        optimizer = gradd.AdamW(named, config={"precision": {"state": state}})
        optimizer.restore(source)
        assert_same(optimizer.state_dict()["state"], expected)
        assert_same([p.detach() for _, p in named], saved_weights)

    thirds = launch([*nodes, daemon, nodes[0]])
    thirds.run(make, dtype, config=configured(True, state))
    assert thirds.run(restore, tmp_path) == [2] * 4
    assert_same(thirds.run(state_of, only=[3]), [expected])


def test_one_ranks_whole_checkpoint_loads_into_shards(ranks, tmp_path):
    ranks.run(make, config=configured(False))
    ranks.run(train, 1)
    ranks.run(checkpoint, tmp_path, only=[0])
    expected = ranks.run(train, 2)
    ranks.run(make)
    ranks.run(restore, tmp_path)
    assert_same(ranks.run(train, 2), expected)


def test_a_missing_or_damaged_shard_is_named_and_changes_nothing(ranks, daemon, tmp_path):
    ranks.run(make)
    ranks.run(train, 1)
    older = ranks.run(checkpoint, tmp_path)
    ranks.run(train, 2)
    newer = ranks.run(checkpoint, tmp_path)
    ranks.run(make)  # another run's shard of that step must not stand in
    ranks.run(train, 2)
    ranks.run(checkpoint_alone, tmp_path, only=[1])
    named = parameters()
    optimizer = gradd.AdamW(named)

    with open(f"{newer[1]}/state.safetensors", "r+b") as file:
        file.seek(100_000)
        file.write(b"damage")
    with pytest.raises(
        gradd.InvalidArgumentError, match=f"{newer[1]}/state.safetensors is damaged"
    ):
        optimizer.restore(newer[0])
    shutil.rmtree(newer[1])
    with pytest.raises(gradd.InvalidArgumentError, match="no checkpoint of step 2 from rank 1;"):
        optimizer.restore(newer[0])
    assert not len(optimizer.state)
    assert_same(dict(named), dict(parameters()))

    optimizer.restore(tmp_path)
    assert optimizer.completed_steps == 1
    assert_same(named[1][1].detach().t(), load_file(f"{older[0]}/weights.safetensors")["p1"])


def steps_saved(directory, job):
    manifests = (json.loads(each.read_text()) for each in directory.glob("*/manifest.json"))
    return sorted(it["progress"]["completed_steps"] for it in manifests if it["job"] == job)


def test_pruning_spares_the_last_whole_set(ranks, tmp_path):
    config = configured(checkpoint_dir=str(tmp_path), checkpoints_kept=1)
    ranks.run(make, shapes=[(9000,)], config=config, job="pruned")
    for step in range(1, 7):
        ranks.run(train, step)
        if step <= 2:
            ranks.run(checkpoint)
        else:  # as if rank 1's disk were full
            ranks.run(checkpoint_alone, only=[0])
            ranks.run(checkpoint, only=[2])
    assert steps_saved(tmp_path, "pruned") == [2, 3, 4, 5, 6]
    assert steps_saved(tmp_path, "pruned.rank2") == [6]
    ranks.run(checkpoint, only=[1])
    ranks.run(checkpoint_alone, only=[0])
    assert steps_saved(tmp_path, "pruned") == [5, 6, 6]
    ranks.run(evaluate, "optimizer.close()")


def make_with_own_directory(scope, root, sockets):
    with mock.patch.dict(os.environ, GRADD_SOCKET=sockets[scope.rank]):
        return make(scope, config=configured(checkpoint_dir=f"{root}/{scope.rank}"), job="local")


def test_each_rank_takes_the_shard_that_is_on_its_own_disk(ranks, nodes, tmp_path):
    first, second = (node.socket for node in nodes)
    ranks.run(make_with_own_directory, tmp_path, [first, second, second])
    ranks.run(train, 2)
    ranks.run(checkpoint)
    expected = ranks.run(train, 3)
    sizes = ranks.run(evaluate, "optimizer.stats()['state_bytes']")
    ranks.run(evaluate, "optimizer.close()")
    # Placed like this, a new job's second shard would go to rank 2.
    assert ranks.run(make_with_own_directory, tmp_path, [first, first, second]) == [2] * 3
    assert ranks.run(evaluate, "optimizer.stats()['state_bytes']") == sizes
    assert_same(ranks.run(train, 3), expected)
    ranks.run(evaluate, "optimizer.close()")


def test_a_lost_shard_is_an_error_and_the_job_resumes_from_checkpoints(
    ranks, launch, start_nodes, tmp_path
):
    ranks.run(make)
    expected = ranks.run(train, 4)
    config = configured(
        checkpoint_dir=str(tmp_path / "saved"), checkpoint_interval=2, peer_timeout=4
    )
    kept, lost, new = start_nodes(3)
    doomed = launch([kept, lost, lost])
    doomed.run(make, config=config, job="run")
    doomed.run(train, 3)
    doomed.run(evaluate, "optimizer._session.checkpoints.finish()")
    lost.process.kill()
    with pytest.raises(gradd.PeerLostError, match=r"rank [12] gave no sign of life"):
        doomed.run(train, 4, only=[0])
    doomed.kill()
    again = launch([kept, new, new])
    assert again.run(make, config=config, job="run") == [2] * 3
    assert_same(again.run(train, 4), expected)
