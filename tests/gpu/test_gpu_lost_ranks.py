"""Ranks on GPUs that die, resume, or whose NCCL fails."""

import contextlib

import pytest
import torch
from gpu_ranks import (
    Node,
    close,
    expected,
    make,
    parallel,
    simulated_only,
    start_ranks,
    stat,
    train,
    weights,
)
from launcher import assert_replicas, evaluate
from resuming import new_name

import gradd


@pytest.fixture
def stack():
    with contextlib.ExitStack() as exits:
        yield exits


@pytest.fixture
def launch(nodes, stack):
    def start(*places, store=None):
        ranks = start_ranks([(nodes[node], gpu) for node, gpu in places], store)
        stack.callback(ranks.kill)
        return ranks

    return start


@pytest.mark.parametrize(
    ("arrangement", "config"),
    [
        (["split", "offloaded"], {}),
        ("split", parallel()),
        (["split", "offloaded"], parallel(sharding=True)),
    ],
    ids=["single", "data_parallel", "sharded"],
)
def test_a_relaunch_resumes_at_one_step(launch, arrangement, config):
    job = new_name()
    ranks = launch((0, 0), (0, 0))
    ranks.run(make, arrangement, config)
    undisturbed = ranks.run(train, 3)
    ranks.run(make, arrangement, config, job=job)
    ranks.run(train, 2)
    ranks[0].begin(train, 3)
    ranks.kill()
    ranks = launch((0, 0), (0, 0), store=ranks.store)
    ranks.run(make, arrangement, config, job=job, resume="must")
    assert ranks.run(evaluate, "optimizer.completed_steps") == [2, 2]
    torch.testing.assert_close(ranks.run(train, 3), undisturbed, rtol=0, atol=0)
    ranks.run(close)


@simulated_only
def test_survivors_leave_a_collective_that_a_dead_rank_holds_up(launch, nodes):
    ranks = launch((0, 0), (1, 0), (0, 1))
    ranks.run(make, "split", parallel(min_ranks=2, peer_timeout=3))
    ranks.run(train, 1)
    nodes[1].crash.write_text("exchanging 1")
    first, lost, last = ranks.outcomes(train, 3)
    assert isinstance(lost, gradd.JobLostError)
    assert_replicas([first, last], expected([range(3), [0, 2], [0, 2]]))
    assert ranks.run(stat, "gpu_exchange", only=[0, 2]) == ["nccl"] * 2


@simulated_only
def test_a_failed_collective_is_tried_again(launch, nodes):
    ranks = launch((0, 0), (0, 1))
    ranks.run(make, ["resident", "split"], parallel(window=2, max_retries=1, peer_timeout=3))
    [runner] = ranks.run(stat, "runner_pid", only=[1])
    orders = ["ncclAllReduce 2 2", "ncclCommGetAsyncError 6 3", "ncclAllReduce 7 1"]
    for window, order in enumerate(orders, 1):
        nodes[0].fail(runner, order)
        assert_replicas(ranks.run(train, 2 * window), expected([range(2)] * 2 * window, window=2))
        assert not (nodes[0].files / f"fail.{runner}").exists()
    assert ranks.run(stat, "gpu_exchange") == ["nccl"] * 2


@simulated_only
@pytest.mark.parametrize(
    ("order", "error", "message"),
    [
        ("ncclAllReduce 2 1", gradd.PeerLostError, "ncclAllReduce failed: unhandled system error"),
        ("cuLaunchKernel 700 1", gradd.JobLostError, "cuLaunchKernel failed"),
    ],
)
def test_a_failure_for_good_changes_no_weights(launch, nodes, order, error, message):
    ranks = launch((0, 0), (0, 1))
    ranks.run(make, "resident", parallel(max_retries=0, peer_timeout=3))
    before = ranks.run(train, 1)
    nodes[0].fail(*ranks.run(stat, "runner_pid", only=[1]), order)
    other, own = ranks.outcomes(train, 2)
    assert isinstance(other, gradd.PeerLostError)
    with pytest.raises(error, match=message):
        raise own
    assert_replicas([*before, *ranks.run(weights)])


@simulated_only
@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"NCCL_ALGO": "bush"}, "on rank 1, NCCL does not work (ncclCommInitRankConfig failed"),
        ({"GRADD_SIM_NCCL_VERSION": "22105"}, "is not NCCL 2.24 or a later 2.x"),
        ({"GRADD_SIM_NCCL_VERSION": "22500"}, "ranks 0 and 1 have different versions of NCCL"),
    ],
)
def test_an_nccl_that_cannot_start_is_done_without(nodes, driver, stack, variables, reason):
    stack.callback((other := Node(1, driver, **variables)).stop)
    stack.callback((ranks := start_ranks([(nodes[0], 0), (other, 0)])).kill)
    for [warning] in ranks.run(make, "resident", parallel(max_retries=0, peer_timeout="1h")):
        assert reason in warning
    assert_replicas(ranks.run(train, 1), expected([range(2)]))
