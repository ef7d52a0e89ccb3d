"""Ranks and nodes that die, stop or come late."""

import os
import re
import signal

import pytest
import torch
from launcher import alone, assert_replicas, checked, evaluate, make, parallel, train, weights

import gradd
from daemons import wait_until

SGD = {"rule": "SGD", "lr": 0.1, "momentum": 0.9}
TIMED_OUT = re.compile("no sign of life|could not exchange")


def runner_of(node):
    [job] = node.ask("jobs")
    return job["runner_pid"]


def assert_lost(outcomes, message):
    for outcome in outcomes:
        assert isinstance(outcome, gradd.PeerLostError), outcome
        if not re.search(message, str(outcome)):
            raise outcome


def with_a_short_timeout(scenario):
    """peer_timeout is also how long a live rank may be kept from running, and a busy machine may
    need more. Only a rank that times out where none should is a reason to try again."""
    for seconds in 3, 10:
        try:
            return scenario(seconds)
        except gradd.PeerLostError as error:
            if not TIMED_OUT.search(str(error)):
                raise
    return scenario(30)


@pytest.mark.parametrize(
    ("victim", "message"),
    [(2, "rank 2 has lost its trainer"), (0, "rank 0, which coordinates the job, has lost")],
)
def test_a_dead_trainer_ends_the_job_at_once(launch, victim, message):
    ranks = launch(3)
    ranks.run(make, config=parallel(peer_timeout="1h"), **SGD)
    before = ranks.run(train, 2)
    ranks[victim].kill()
    others = [rank for rank in range(3) if rank != victim]
    for _ in range(2):
        assert_lost(ranks.outcomes(train, 3, only=others), message)
    assert_replicas([*before, *ranks.run(weights, only=others)])
    assert ranks.run(evaluate, "optimizer.completed_steps", only=others) == [2, 2]


def test_a_runner_that_hears_late_of_its_trainers_death_says_so_too(launch, start_nodes):
    nodes = start_nodes(2)
    ranks = launch(nodes)
    ranks.run(make, config=parallel(peer_timeout="1h"))
    os.kill(runner := runner_of(nodes[1]), signal.SIGSTOP)
    try:
        ranks[1].kill()
        wait_until(lambda: not nodes[1].ask("jobs"), "the job's end")
    finally:
        os.kill(runner, signal.SIGCONT)
    assert_lost(ranks.outcomes(train, 1, only=[0]), "rank 1 has lost its trainer")


def test_the_last_rank_can_still_save(launch, tmp_path):
    ranks = launch(2)
    ranks.run(make, **SGD)
    ranks.run(train, 2)
    ranks.run(evaluate, "optimizer.close()", only=[1])
    assert_lost(ranks.outcomes(train, 3, only=[0]), "rank 1 has left")
    ranks.run(evaluate, "optimizer.load_state_dict(optimizer.state_dict())", only=[0])
    ranks.run(evaluate, f"optimizer.checkpoint({str(tmp_path)!r}).wait() and None", only=[0])
    ranks.run(make, only=[1], config={}, **SGD)
    ranks.run(evaluate, f"optimizer.restore({str(tmp_path)!r})", only=[1])
    assert_replicas(ranks.run(weights), alone([range(2)] * 2, **SGD))


def test_survivors_go_on_down_to_min_ranks(launch):
    ranks = launch(4)
    ranks.run(make, config=parallel(min_ranks=2), **SGD)
    ranks.run(train, 1)
    ranks[1].kill()
    ranks.run(train, 3, only=[0, 2, 3])
    assert ranks.run(evaluate, "optimizer.rank, optimizer.world_size", only=[3]) == [(2, 3)]
    ranks.run(evaluate, "optimizer.close()", only=[2])
    members = [range(4), [0, 2, 3], [0, 2, 3], [0, 3]]
    assert_replicas(ranks.run(train, 4, only=[0, 3]), alone(members, **SGD))
    ranks[3].kill()
    assert_lost(ranks.outcomes(train, 5, only=[0]), r"fewer than fault_tolerance\.min_ranks")


@pytest.mark.parametrize("min_ranks", [2, "all"])
def test_a_rank_that_dies_inside_a_collective_holds_nobody(launch, start_nodes, min_ranks):
    def scenario(seconds):
        nodes = start_nodes(3)
        ranks = launch(nodes)
        for rank, retries in zip(ranks, [3, 0, 3], strict=True):  # so its runner is not replaced
            config = parallel(min_ranks=min_ranks, peer_timeout=seconds, max_retries=retries)
            rank.begin(make, config=config, **SGD)
        assert checked([rank.outcome() for rank in ranks]) == [0] * 3
        before = ranks.run(train, 1)
        nodes[1].crash.write_text("exchanging 2")
        first, lost, last = ranks.outcomes(train, 3)
        nodes[1].crash.unlink(missing_ok=True)
        if not isinstance(lost, gradd.JobLostError):
            raise lost
        if min_ranks == 2:
            assert_replicas(checked([first, last]), alone([range(3), [0, 2], [0, 2]], **SGD))
            return
        assert_lost([first, last], "rank 1 gave no sign of life")
        ranks.run(evaluate, "optimizer.close()", only=[0, 2])
        assert_replicas([*before, *ranks.run(weights, only=[0, 2])])

    with_a_short_timeout(scenario)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_stopped_node_holds_nobody_for_good(launch, start_nodes, victim):
    def scenario(seconds):
        nodes = start_nodes(3)
        ranks = launch(nodes)
        ranks.run(make, config=parallel(min_ranks=2, peer_timeout=seconds), **SGD)
        ranks.run(train, 1)
        runner, others = runner_of(nodes[victim]), [rank for rank in range(3) if rank != victim]
        os.kill(runner, signal.SIGSTOP)
        try:
            outcomes = ranks.outcomes(train, 2, only=others)
        finally:
            os.kill(runner, signal.SIGCONT)
        if victim == 0:
            message = rf"rank 0, which coordinates .* no sign of life .* \({seconds} s\)"
            assert_lost(outcomes, message)
        else:
            assert_replicas(checked(outcomes), alone([range(3), others], **SGD))
        assert_lost(ranks.outcomes(train, 2, only=[victim]), "gone on without it|min_ranks")

    with_a_short_timeout(scenario)


def test_a_slow_rank_is_not_a_dead_one(launch):
    def scenario(seconds):
        ranks = launch(2)
        ranks.run(make, config=parallel(peer_timeout=seconds), **SGD)
        ranks[0].begin(train, 1)
        ranks.run(evaluate, f"__import__('time').sleep({seconds + 1})", only=[1])
        results = checked([*ranks.run(train, 1, only=[1]), ranks[0].outcome()])
        assert_replicas(results, alone([[0, 1]], **SGD))

    with_a_short_timeout(scenario)


def meet_impatiently(launch):
    """The step_timeout also bounds the first meeting, for which a busy machine may need more."""
    for seconds in 1, 4, 16:
        ranks = launch(2)
        ranks.run(make)  # so that what follows is quick
        if ranks.outcomes(make, config=parallel(step_timeout=seconds)) == [0, 0]:
            return ranks, seconds
        ranks.kill()
    pytest.fail("the ranks never met")


def test_a_rank_that_never_comes_is_named(launch):
    ranks, seconds = meet_impatiently(launch)
    message = rf"rank 1 did not come within fault_tolerance\.step_timeout \({seconds} s\)"
    assert_lost(ranks.outcomes(train, 1, only=[0]), message)
    assert_lost(ranks.outcomes(train, 1, only=[1]), message)
    assert_lost(ranks.outcomes(make, config=parallel(step_timeout=1), only=[0]), "rank 1 made no")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_replaced_runner_costs_nothing(launch, start_nodes, victim):
    nodes = start_nodes(2)
    ranks = launch(nodes)
    ranks.run(make, **SGD)
    points = ["exchanging 0", "exchanging 3", "decided 0", "prepared 0", "voted 0", "applying 1"]
    for step, point in enumerate(points, 1):
        nodes[victim].crash.write_text(point)
        ranks.run(train, step)
        assert not nodes[victim].crash.exists()
    os.kill(runner := runner_of(nodes[victim]), signal.SIGKILL)
    wait_until(lambda: runner_of(nodes[victim]) not in (0, runner), "the next runner")
    results = ranks.run(train, len(points) + 1)
    assert_replicas(results, alone([range(2)] * (len(points) + 1), **SGD))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_restarted_daemon_costs_nothing(launch, start_nodes, how):
    nodes = start_nodes(2)
    ranks = launch(nodes)
    ranks.run(make, **SGD)
    for step, node in enumerate(nodes, 1):
        ranks.run(train, step)
        node.restart(how)
    assert_replicas(ranks.run(train, 4), alone([range(2)] * 4, **SGD))


def test_a_failed_exchange_is_tried_max_retries_times_more(launch, start_nodes):
    nodes = start_nodes(2)
    ranks = launch(nodes)
    ranks.run(make, config=parallel(max_retries=2), **SGD)
    nodes[1].fault.write_text("exchange 0 2".ljust(64))
    assert_replicas(ranks.run(train, 1), alone([range(2)], **SGD))
    nodes[1].fault.write_text("exchange 0 3".ljust(64))
    assert_lost(ranks.outcomes(train, 2), "rank 1 could not exchange with the others in 3 attempts")


@pytest.mark.parametrize("config", [parallel(peer_timeout="1h"), {}])
def test_a_runner_may_die_at_the_end_of_a_join_or_a_sync(launch, start_nodes, config):
    nodes = start_nodes(2)
    ranks = launch(nodes)
    options = SGD | {"config": config, "job": "run", "shapes": [(5000,)]}
    ranks.run(make, **options)
    undisturbed = ranks.run(train, 1)
    # A point's first pass is the Join's, and its second the Sync's.
    points = ["pledging 0", "pledged 0", "fulfilled 0", "pledging 1", "pledged 1", "fulfilled 1"]
    for turn, point in enumerate(points if config else points[3:5]):  # only the Sync differs
        ranks.run(evaluate, "optimizer.close()")
        nodes[turn % 2].crash.write_text(point)
        ranks.run(make, **options)  # which returns on one rank before the other goes on
        assert not nodes[turn % 2].crash.exists()
        torch.testing.assert_close(ranks.run(train, 1), undisturbed, rtol=0, atol=0)


def test_a_death_while_connecting_is_not_waited_out(launch, start_nodes):
    nodes = start_nodes(2)
    ranks = launch(nodes)
    for turn in range(5):  # it is chance which end of a connection waits for the other
        nodes[turn % 2].crash.write_text("connecting 0")
        ranks.run(make, config=parallel(peer_timeout="1h"), shapes=[(5,)])
        assert not nodes[turn % 2].crash.exists()
    assert_replicas(ranks.run(train, 1), alone([range(2)], shapes=[(5,)]))
