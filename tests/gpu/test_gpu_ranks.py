"""Replicas on GPUs, against each other's bits, a team on the CPU, and torch.optim."""

import math

import pytest
import torch
from arrangements import ARRANGEMENTS
from gpu_ranks import (
    SHAPES,
    backward,
    expected,
    make,
    parallel,
    reused,
    simulated_only,
    stat,
    train,
    weights,
)
from launcher import assert_replicas, evaluate, noise, parameters
from posing import DEVICE, SIMULATED
from torch import nn

import gradd
from gradd import _cuda

GRANULE = 2 << 20  # of a GPU's memory: one for each resident segment, here
ELEMENTS = sum(map(math.prod, SHAPES))
# Nobody has any gradient of the first segment at step 1, or of the second tensor at step 2.
MISSING = {(rank, 1, 0) for rank in range(4)} | {(rank, 2, 1) for rank in range(4)}
MISSING |= {(0, 0, 4), (1, 0, 1), (1, 2, 4), (1, 3, 4), (0, 3, 0), (0, 1, 2)}


one_gpu = reused((0, 0), (0, 0))
two_gpus = reused((0, 0), (0, 1))
two_nodes = reused((0, 0), (1, 0), (0, 1), (1, 1))
lone = reused((0, 0))


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize(("dtype", "window"), [(torch.float32, 1), (torch.bfloat16, 2)], ids=str)
def test_a_staged_exchange_has_the_bits_of_the_cpu(use, arrangement, dtype, window):
    ranks, results = use("one_gpu"), []
    for where in arrangement, "cpu":
        config = parallel("staged", window)
        assert ranks.run(make, where, config, dtype, max_grad_norm=1.0) == [[], []]
        assert_replicas([parameters(0, SHAPES, dtype), *ranks.run(weights)])
        results += ranks.run(train, 4, MISSING)
    reference = expected([range(2)] * 4, missing=MISSING, window=window, clip=1.0)
    assert_replicas(results, reference if dtype is torch.float32 else None)


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("arrangement", ["resident", ["split", "resident"]], ids=str)
def test_nccl_averages_wherever_each_rank_has_its_state(use, arrangement, window):
    ranks = use("two_gpus")
    assert ranks.run(make, arrangement, parallel(window=window), max_grad_norm=1.0) == [[], []]
    reference = expected([range(2)] * 4, missing=MISSING, window=window, clip=1.0)
    assert_replicas(ranks.run(train, 4, MISSING), reference)
    assert ranks.run(stat, "gpu_exchange") == ["nccl"] * 2
    shares = ranks.run(stat, "gpu_share")
    assert (0 < shares[0] < shares[1]) if "split" in arrangement else shares == [1, 1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_nccl_sums_16_bit_gradients_in_fp32(use, dtype):
    """The sum of two has no order, so it has the CPU's bits."""
    ranks, results = use("two_gpus"), []
    for where in ["resident", "split"], "cpu":
        ranks.run(make, where, dtype=dtype, rule="AdamW")
        results += ranks.run(train, 2)
    assert_replicas(results)


def test_a_lone_rank_goes_through_nccl_too(use):
    ranks = use("lone")
    assert ranks.run(make, "split") == [[]]
    assert_replicas(ranks.run(train, 2), expected([[0]] * 2))
    assert ranks.run(stat, "gpu_exchange") == ["nccl"]


def overflow_on_rank_1(scope):
    backward(scope, 0, scale=scope.optimizer.scale(1.0))
    if scope.rank == 1:
        scope.params[0].grad[0, 0] = math.inf
    scope.optimizer.step()
    return scope.optimizer.last_step.skipped, scope.optimizer.last_step.loss_scale


@pytest.mark.parametrize(
    ("where", "arrangement"), [("two_gpus", "split"), ("one_gpu", "offloaded")]
)
def test_when_one_rank_overflows_every_rank_skips(use, where, arrangement):
    ranks = use(where)
    ranks.run(make, arrangement, parallel() | {"precision": {"loss_scale": "dynamic"}})
    assert ranks.run(overflow_on_rank_1) == [(True, 32768)] * 2
    assert_replicas([parameters(0, SHAPES), *ranks.run(weights)])
    nothing = {(rank, 0, i) for rank in range(2) for i in range(len(SHAPES))}
    assert_replicas(ranks.run(train, 2), expected([range(2)] * 2, missing=nothing))


@pytest.mark.parametrize("arrangement", ["split", "offloaded"])
def test_an_edit_on_one_rank_is_found_and_sync_mends_it(use, arrangement):
    ranks = use("one_gpu")
    ranks.run(make, arrangement, parallel("staged"))
    ranks.run(train, 1)
    ranks.run(evaluate, "params[4].data.add_(1) is None", only=[1])
    for outcome in ranks.outcomes(train, 2):
        with pytest.raises(gradd.InvalidArgumentError, match='the weights of "p4"'):
            raise outcome
    ranks.run(evaluate, "optimizer.sync()")
    assert_replicas(ranks.run(train, 2), expected([range(2)] * 2))


def grow(scope, device):
    late = nn.Parameter(noise(5000, scope.rank).to(device))
    scope.optimizer.add_param_group({"params": [("late", late)], "weight_decay": 0})
    scope.optimizer.zero_grad()
    late.backward(torch.full_like(late, 2 * scope.rank))
    scope.optimizer.step()
    return late.detach().to("cpu", copy=True)


def test_a_group_that_comes_later_starts_from_rank_0_too(use):
    ranks = use("two_gpus")
    ranks.run(make, "resident")
    ranks.run(train, 1)
    assert_replicas(ranks.run(grow, DEVICE), noise(5000, 0) - 0.1)
    assert ranks.run(stat, "gpu_exchange") == ["nccl"] * 2


# ---- The strategies ----


@simulated_only
def test_each_strategy_and_algorithm_takes_its_own_way(use, nodes):
    ranks, reference = use("two_nodes"), expected([range(4)])
    ways, results = {}, {}
    for strategy, algorithm in [
        ("direct", "ring"),
        ("direct", "tree"),
        ("hierarchical", "tree"),
        ("staged", "auto"),
    ]:
        ranks.run(make, "resident", parallel(strategy, algorithm=algorithm))
        nodes[1].collectives()
        assert_replicas(trained := ranks.run(train, 1), reference)
        results[strategy, algorithm] = trained[0][0]
        found = nodes[1].collectives()
        assert {key[-1] for key in found} <= {"=lo"}
        ways[strategy, algorithm] = {key[:-1]: round(n / 4 / ELEMENTS) for key, n in found.items()}
    assert ways == {
        ("direct", "ring"): {("ncclAllReduce", 4, "ring"): 2},
        ("direct", "tree"): {("ncclAllReduce", 4, "tree"): 2},
        ("hierarchical", "tree"): {
            ("ncclReduce", 2, "tree"): 2,
            ("ncclAllReduce", 2, "tree"): 1,
            ("ncclBroadcast", 2, "tree"): 2,
        },
        ("staged", "auto"): {},
    }
    assert not torch.equal(results["direct", "ring"], results["direct", "tree"])


def test_hierarchical_averages_across_nodes(use):
    ranks = use("two_nodes")
    ranks.run(make, ["resident", "split"] * 2, parallel("hierarchical"))
    assert_replicas(ranks.run(train, 2, MISSING), expected([range(4)] * 2, missing=MISSING))
    assert ranks.run(stat, "gpu_exchange") == ["nccl"] * 4


def make_without_nccl(scope, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        if scope.rank == 1:
            patch.setattr(_cuda, "nccl_library", lambda: b"/nowhere/libnccl.so.2")
        return make(scope, *arguments)


@pytest.mark.parametrize(
    ("where", "making", "arrangement", "reason"),
    [
        ("one_gpu", make, "resident", "ranks 0 and 1 share a GPU"),
        ("one_gpu", make, ["split", "offloaded"], "on rank 1, it has parameters outside"),
        ("one_gpu", make, ["resident", "cpu"], "on rank 1, it has parameters outside"),
        ("two_gpus", make_without_nccl, "resident", "on rank 1, NCCL cannot be loaded (/nowhere"),
    ],
)
def test_without_nccl_it_is_staged_and_says_why(use, nodes, where, making, arrangement, reason):
    ranks, logged = use(where), len(nodes[0].log())
    [warning], _ = ranks.run(making, arrangement)
    assert reason in warning
    assert reason in nodes[0].log()[logged:]
    assert_replicas(ranks.run(train, 2), expected([range(2)] * 2))
    assert ranks.run(stat, "gpu_exchange", only=[0]) == ["staged"]


def test_a_relative_path_to_nccl_is_refused(monkeypatch):
    monkeypatch.setattr(_cuda, "nccl_library", lambda: b"libnccl.so.2")
    with pytest.raises(gradd.InvalidArgumentError, match="give an absolute path"):
        gradd.SGD([nn.Parameter(torch.ones(3, device=DEVICE))], config=parallel())


def test_torchs_own_nccl_is_found(monkeypatch):
    monkeypatch.undo()
    if not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        pytest.skip("this torch has no NCCL")
    assert b"/libnccl.so.2" in _cuda.nccl_library()


# ---- Holdings ----


def test_offloaded_ranks_of_one_node_share_one_state(use):
    ranks = use("one_gpu")
    ranks.run(make, "offloaded")
    ranks.run(train, 1)
    assert ranks.run(stat, "state_bytes") == [4 * ELEMENTS, 0]


@pytest.mark.parametrize(
    "arrangement",
    ["offloaded", "resident", ["split", "offloaded", "resident", "offloaded"]],
    ids=str,
)
def test_a_sharded_job_has_a_part_of_the_state_on_each(use, arrangement):
    ranks, shapes = use("two_nodes"), [*SHAPES, (3, 5000)]
    config = parallel("staged", sharding=True)
    config["communication"]["load_balancing"] = False
    results = []
    for where in arrangement, "cpu":
        ranks.run(make, where, config, torch.bfloat16, shapes, rule="AdamW", max_grad_norm=1.0)
        results += ranks.run(train, 3, MISSING)
        state = ranks.run(stat, "state_bytes")
        assert sum(state) == 10 * (ELEMENTS + 15000)
        assert max(state) < 0.6 * sum(state)
    assert_replicas(results)


@pytest.mark.parametrize("window", [1, 2])
def test_nccl_sums_each_shard_for_its_holder_and_returns_the_weights(use, nodes, window):
    ranks, shapes = use("two_nodes"), [*SHAPES, (3, 5000)]
    config = parallel(window=window, sharding=True)
    config["communication"]["load_balancing"] = False
    arrangement = ["split", "resident", "split", "split"]
    assert ranks.run(make, arrangement, config, shapes=shapes, max_grad_norm=1.0) == [[]] * 4
    nodes[0].collectives()
    ranks.run(train, 2, MISSING)
    ranks.run(evaluate, "optimizer.state[params[4]] and None")  # which moves the state out and in
    reference = expected([range(4)] * 4, missing=MISSING, window=window, clip=1.0, shapes=shapes)
    assert_replicas(ranks.run(train, 4, MISSING), reference)
    assert ranks.run(stat, "gpu_exchange") == ["nccl"] * 4
    if SIMULATED:
        assert {call for call, *_ in nodes[0].collectives()} == {"ncclReduce", "ncclBroadcast"}


def pool_bytes(scope):
    return sum(n for level, n in stat(scope, "bytes_by_level").items() if level != "ram")


def test_a_shard_takes_less_of_the_gpu(use):
    ranks, taken = use("one_gpu"), []
    for sharding in False, True:
        config = parallel("staged", sharding=sharding)
        config["communication"]["load_balancing"] = False
        ranks.run(make, "resident", config, shapes=[(8, 4096)])
        ranks.run(train, 1)
        taken += ranks.run(pool_bytes, only=[1])
    assert taken[0] - taken[1] == 4 * GRANULE


def save(scope, directory):
    scope.optimizer.checkpoint(directory).wait()


def load(scope, saved):
    scope.optimizer.load_state_dict(saved)


def test_state_is_read_from_another_ranks_gpu_and_loaded_there(use):
    ranks, saved = use("two_gpus"), []
    for arrangement, sharding in ("cpu", False), (["resident", "split"], True):
        ranks.run(make, arrangement, parallel(sharding=sharding), torch.bfloat16, rule="AdamW")
        ranks.run(train, 2)
        for rank in 1, 0:
            saved += ranks.run(evaluate, "optimizer.state_dict()", only=[rank])
    for entry in saved[0]["state"].values():
        entry["exp_avg"] *= 2
    ranks.run(load, saved[0])
    for each in saved[2:]:
        torch.testing.assert_close(each["state"], saved[1]["state"], rtol=0, atol=0)
    [loaded] = ranks.run(evaluate, "optimizer.state_dict()['state']", only=[1])
    torch.testing.assert_close(loaded, saved[0]["state"], rtol=0, atol=0)


def test_a_sharded_checkpoint_loads_on_one_cpu(use, tmp_path):
    ranks = use("one_gpu")
    ranks.run(make, ["resident", "split"], parallel("staged", sharding=True))
    ranks.run(train, 2)
    ranks.run(save, tmp_path)
    ranks.run(make, "cpu", {}, only=[0])
    ranks.run(evaluate, f"optimizer.restore({str(tmp_path)!r})", only=[0])
    assert_replicas(ranks.run(train, 3, only=[0]), expected([range(2), range(2), [0]]))
