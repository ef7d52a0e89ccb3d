"""Ranks on GPUs that die, resume, or whose NCCL fails."""

import contextlib
import os
import signal

import pytest
import torch
from gpu_ranks import (
    Node,
    close,
    expected,
    make,
    parallel,
    relaunch,
    simulated_only,
    start_ranks,
    stat,
    train,
    weights,
    with_faults,
)
from launcher import PATIENCE, assert_replicas, evaluate
from resuming import new_name

import gradd
from daemons import wait_until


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


@pytest.mark.parametrize("arrangement", [["split", "offloaded"], ["offloaded", "split"]], ids=str)
def test_a_rank_that_has_lost_its_job_gets_the_state_from_the_other(launch, nodes, arrangement):
    places, job = [(0, 0), (1, 0)], new_name()
    ranks = launch(*places)
    ranks.run(make, arrangement, job=job)
    ranks.run(train, 2)
    ranks.kill()
    wait_until(lambda: nodes[1].gradctl("rm", f"{job}.rank1").returncode == 0, "its removal")
    ranks = launch(*places)
    ranks.run(make, arrangement, job=job)
    assert ranks.run(evaluate, "optimizer.completed_steps") == [2, 2]
    assert_replicas(ranks.run(train, 3), expected([range(2)] * 3))
    ranks.run(close)


def test_a_rank_that_steps_alone_gets_the_anchor_too(launch, nodes):
    places, job, config = [(0, 0), (0, 0)], new_name(), parallel()
    config["communication"]["local_steps"] = 2
    ranks = launch(*places)
    ranks.run(make, "split", config, momentum=0)
    undisturbed = ranks.run(train, 4)
    ranks.run(make, "split", config, momentum=0, job=job)
    ranks.run(train, 2)
    ranks.kill()
    wait_until(lambda: nodes[0].gradctl("rm", f"{job}.rank1").returncode == 0, "its removal")
    ranks = launch(*places)
    ranks.run(make, "split", config, momentum=0, job=job)
    assert_replicas([*ranks.run(train, 4), *undisturbed])
    ranks.run(close)


def step(scope):
    train(scope, scope.optimizer.completed_steps + 1)
    return scope.optimizer.world_size


def test_a_lost_rank_comes_back_to_nccl(launch, nodes):
    ranks, config = launch((0, 0), (0, 1)), parallel("async_overlapped", min_ranks=1)
    ranks.run(make, "split", config)
    ranks.run(train, 1)
    relaunch(ranks, 1, nodes[0], 1)
    ranks.run(train, 2, only=[0])
    ranks[1].begin(make, "resident", config)
    while True:  # rank 0 waits in the first step for which the other has come
        ranks[0].begin(step)
        wait_until(lambda: any(rank.has_outcome() for rank in ranks), "either rank", PATIENCE)
        if ranks[1].has_outcome():
            break
        assert ranks[0].outcome() == 1
    assert ranks[1].outcome() == []
    [steps] = ranks.run(evaluate, "optimizer.completed_steps", only=[1])
    assert [*ranks.run(step, only=[1]), ranks[0].outcome()] == [2, 2]
    members = [range(2)] + [[0]] * (steps - 1) + [range(2)] * 2
    assert_replicas(ranks.run(train, steps + 2), expected(members))
    assert ranks.run(stat, "gpu_exchange") == ["nccl"] * 2


def miss_the_verdict(ranks, node):
    """Rank 0 takes step 2, while rank 1 waits to hear whether the team has."""
    meetings = 2 if ranks.run(evaluate, "optimizer._session.job.progress.replica")[1] else 1
    node.fault.write_text(f"verdict {meetings - 1} 1".ljust(64))
    ranks[1].begin(train, 2)
    ranks.run(train, 2, only=[0])


@with_faults
@pytest.mark.parametrize("config", [{}, parallel("staged")], ids=["single", "data_parallel"])
@pytest.mark.parametrize("told_by", ["the coordinator", "a new team"])
def test_a_step_in_doubt_is_finished_on_the_gpu(launch, nodes, config, told_by):
    places, arrangement, job = [(0, 0), (1, 0)], ["offloaded", "split"], new_name()
    ranks = launch(*places)
    ranks.run(make, arrangement, config)
    undisturbed = ranks.run(train, 3)
    ranks.run(make, arrangement, config, job=job)
    ranks.run(train, 1)
    miss_the_verdict(ranks, nodes[1])
    if told_by == "the coordinator":
        os.kill(*ranks.run(stat, "runner_pid", only=[0]), signal.SIGKILL)
        assert isinstance(ranks[1].outcome(), list)
    else:
        ranks[0].kill()
        assert isinstance(ranks[1].outcome(), gradd.PeerLostError)
        assert isinstance(*ranks.outcomes(train, 2, only=[1]), gradd.PeerLostError)
        ranks.kill()
        ranks = launch(*places, store=ranks.store)
        ranks.run(make, arrangement, config, job=job)
    assert ranks.run(evaluate, "optimizer.completed_steps") == [2, 2]
    torch.testing.assert_close(ranks.run(train, 3), undisturbed, rtol=0, atol=0)
    ranks.run(close)


@with_faults
def test_a_step_in_doubt_is_not_taken_with_other_gradients(launch, nodes):
    places, job = [(0, 0), (1, 0)], new_name()
    ranks = launch(*places)
    ranks.run(make, "resident", {}, job=job)
    ranks.run(train, 1)
    miss_the_verdict(ranks, nodes[1])
    ranks[0].kill()
    assert isinstance(ranks[1].outcome(), gradd.PeerLostError)
    ranks.run(evaluate, "params[0].grad.zero_().sum().item()", only=[1])
    ranks.kill()
    for outcome in launch(*places).outcomes(make, "resident", {}, job=job):
        with pytest.raises(gradd.Error, match=r"rank 0 has step 2 .* rank 1 has step 1"):
            raise outcome


@simulated_only
def test_weights_are_sent_again_when_a_broadcast_fails(launch, nodes):
    ranks = launch((0, 0), (0, 1))
    ranks.run(make, "split", parallel(sharding=True, peer_timeout=3))
    [runner] = ranks.run(stat, "runner_pid", only=[1])
    nodes[0].fail(runner, "ncclBroadcast 2 1")
    assert_replicas(ranks.run(train, 2), expected([range(2)] * 2))
    assert not (nodes[0].files / f"fail.{runner}").exists()


@simulated_only
@with_faults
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
@with_faults
def test_a_node_leaves_both_of_its_communicators_when_another_is_lost(launch, nodes):
    ranks = launch((0, 0), (1, 0), (0, 1))
    ranks.run(make, "resident", parallel("hierarchical", min_ranks=2, peer_timeout="1h"))
    nodes[1].crash.write_text("exchanging 0")
    first, lost, last = ranks.outcomes(train, 1)
    assert isinstance(lost, gradd.JobLostError)
    assert_replicas([first, last], expected([[0, 2]]))


@pytest.mark.parametrize("dead", [0, 1])
def test_nobody_waits_for_a_runner_that_cannot_be_replaced(launch, dead):
    ranks = launch((0, 0), (1, 0))
    ranks.run(make, "resident", parallel(peer_timeout="1h"))
    ranks.run(train, 1)
    os.kill(*ranks.run(stat, "runner_pid", only=[dead]), signal.SIGKILL)
    [outcome] = ranks.outcomes(train, 2, only=[1 - dead])
    with pytest.raises(gradd.PeerLostError, match=f"rank {dead}.* has lost its runner"):
        raise outcome


@simulated_only
def test_a_failed_send_of_payloads_is_tried_again(launch, nodes):
    ranks, config, results = launch((0, 0), (0, 1)), parallel(max_retries=1), []
    config["communication"]["compression"] = {"method": "bf16"}
    for order in None, "ncclSend 2 2":
        ranks.run(make, "resident", config)
        [runner] = ranks.run(stat, "runner_pid", only=[1])
        if order:
            nodes[0].fail(runner, order)
        results += ranks.run(train, 1)
    assert not (nodes[0].files / f"fail.{runner}").exists()
    assert_replicas(results)


@with_faults
def test_ranks_that_end_inside_a_merge_finish_it_when_they_resume(launch, nodes):
    places, arrangement, job = [(0, 0), (1, 0)], ["offloaded", "split"], new_name()
    ranks, config = launch(*places), parallel(max_retries=0)
    config["communication"]["local_steps"] = 2
    ranks.run(make, arrangement, config, torch.bfloat16)
    undisturbed = ranks.run(train, 3)
    ranks.run(make, arrangement, config, torch.bfloat16, job=job)
    ranks.run(train, 1)
    nodes[1].fault.write_text("exchange 0 1".ljust(64))
    assert all(isinstance(it, gradd.PeerLostError) for it in ranks.outcomes(train, 2))
    ranks.kill()
    ranks = launch(*places)
    ranks.run(make, arrangement, config, torch.bfloat16, job=job)
    assert ranks.run(evaluate, "optimizer.completed_steps") == [2, 2]
    assert_replicas(ranks.run(weights))
    torch.testing.assert_close(ranks.run(train, 3), undisturbed, rtol=0, atol=0)
    ranks.run(close)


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
    if error is gradd.JobLostError:  # its network is not at fault
        assert "rank 1 could not exchange" not in str(other)
    with pytest.raises(error, match=message):
        raise own
    assert_replicas([*before, *ranks.run(weights)])


def test_a_rank_that_has_failed_can_be_listed(launch, nodes):
    ranks = launch((0, 0))
    ranks.run(make, "resident", job=(job := new_name()))
    ranks.run(train, 1)
    os.kill(*ranks.run(stat, "runner_pid"), signal.SIGKILL)
    assert isinstance(*ranks.outcomes(train, 2), gradd.JobLostError)
    wait_until(lambda: not any(nodes[0].ask("job", job)["bytes_by_level"].values()), "its memory")
    assert nodes[0].ask("job", job)["state"] == "failed"
    nodes[0].ask("rm", job)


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
