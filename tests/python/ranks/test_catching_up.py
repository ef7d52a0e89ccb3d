"""A relaunched or new rank gets the state from a live peer."""

import logging
import random
import shutil
import signal
import zlib

import numpy
import pytest
import torch
from launcher import (
    PATIENCE,
    alone,
    assert_replicas,
    evaluate,
    make,
    parallel,
    train,
    weights,
)
from torch import nn

import gradd
from daemons import Daemon, wait_until

SGD = {"rule": "SGD", "lr": 0.1, "momentum": 0.9}
SMALL = [(70, 130), (33,), (), (0,), (9001,)]
NAMED = SGD | {"job": "run", "shapes": SMALL}


def expected(members, **options):
    return alone(members, shapes=SMALL, **SGD | options)


def sharded(**fault_tolerance):
    return parallel(**fault_tolerance) | {"memory": {"parameter_sharding": True}}


def names(node):
    return sorted(job["name"] for job in node.ask("jobs"))


def assert_same(results, wanted):
    torch.testing.assert_close(results, wanted, rtol=0, atol=0)


def assert_all_raise(outcomes, message, kind=gradd.Error):
    for outcome in outcomes:
        with pytest.raises(kind, match=message):
            raise outcome


@pytest.fixture
def cluster(launch, start_nodes):
    """Launches on the nodes of these numbers, after killing the last launch."""

    class Cluster:
        def __init__(self):
            self.nodes, self.ranks = [], None

        def launch(self, *numbers):
            self.nodes += start_nodes(max(numbers) + 1 - len(self.nodes))
            if self.ranks:
                self.ranks.kill()
                wait_until(self._all_are_detached, "the trainers to be missed")
            self.ranks = launch([self.nodes[number] for number in numbers])
            return self.ranks

        def _all_are_detached(self):
            return all(job["state"] != "attached" for n in self.nodes for job in n.ask("jobs"))

    return Cluster()


def make_and_log(scope, **options):
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("gradd").addHandler(handler)
    try:
        return make(scope, **options), scope.optimizer.resumed, lines
    finally:
        logging.getLogger("gradd").removeHandler(handler)


def test_nodes_are_replaced_added_renumbered_and_dropped(cluster):
    members = []
    for numbers in (0, 1), (2, 1), (1, 1, 2, 3), (2, 0, 1), (1,):
        ranks = cluster.launch(*numbers)
        outcomes = ranks.run(make_and_log, **NAMED)
        assert [outcome[:2] for outcome in outcomes] == [(len(members), bool(members))] * len(ranks)
        if numbers == (2, 1):
            assert outcomes[0][2] == [
                'gradd: resumed job "run" after step 2, from the memory of rank 1'
            ]
        members += [range(len(numbers))] * 2
        assert_replicas(ranks.run(train, len(members)), expected(members))
        for number in set(numbers):
            own = [f"run.rank{r}" if r else "run" for r, n in enumerate(numbers) if n == number]
            assert names(cluster.nodes[number]) == own


def test_every_bit_of_the_state_is_sent(cluster):
    precision = {"state": "int8"}
    options = {
        "dtype": torch.bfloat16,
        "amsgrad": True,
        "config": parallel() | {"precision": precision},
    }
    missing = {(0, 0, 1), (1, 0, 1)}  # so the tensors' counts differ
    ranks = cluster.launch(0, 1)
    ranks.run(make, **options)
    undisturbed = ranks.run(train, 4, missing)
    ranks.run(make, job="run", **options)
    ranks.run(train, 2, missing)
    ranks = cluster.launch(2, 1)
    ranks.run(make, job="run", resume="must", **options)
    assert_same(*ranks.run(evaluate, "optimizer.state_dict()['state']"))
    assert_same(ranks.run(train, 4), undisturbed)


def make_tracked(scope, job="run", **fault_tolerance):
    for seed in torch.manual_seed, random.seed, numpy.random.seed:
        seed(scope.rank)
    scope.model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    scope.params = list(scope.model.parameters())
    config = parallel(**fault_tolerance)
    scope.optimizer = gradd.AdamW(scope.model.named_parameters(), 0.1, job=job, config=config)
    scope.scheduler = torch.optim.lr_scheduler.StepLR(scope.optimizer, 1, 0.9)
    scope.optimizer.track(scope.model, scope.scheduler)
    return scope.scheduler.last_epoch, scope.model[1].running_mean.clone()


def train_tracked(scope, until):
    while scope.optimizer.completed_steps < until:
        scope.optimizer.zero_grad()
        scope.model(torch.randn(6, 4)).square().mean().backward()
        scope.optimizer.step()
        scope.scheduler.step()
    return scope.model.state_dict()


def draw(scope):
    return torch.rand(()).item(), random.random(), numpy.random.rand()


def test_tracked_state_follows_the_rank_to_another_node(cluster):
    ranks = cluster.launch(0, 1)
    ranks.run(make_tracked, job=None)
    undisturbed = ranks.run(train_tracked, 4)
    ranks.run(make_tracked)
    ranks.run(train_tracked, 2)
    ranks = cluster.launch(1, 0)
    ranks.run(make_tracked)
    assert_same(ranks.run(train_tracked, 4), undisturbed)

    draws = ranks.run(draw)
    ranks = cluster.launch(1, 0, 2, 2)
    resumed = ranks.run(make_tracked)
    assert_same(resumed, [(4, undisturbed[rank]["1.running_mean"]) for rank in (0, 1, 0, 0)])
    again = ranks.run(draw)
    assert again[:2] == draws
    assert len({number for each in again for number in each}) == 3 * 4
    ranks.run(train_tracked, 5)
    assert_replicas(ranks.run(weights))


def test_a_transfer_that_is_cut_off_is_not_a_job(cluster):
    options = SGD | {"job": "run", "config": parallel(peer_timeout="1h", max_retries=0)}
    for steps, numbers in enumerate([(0, 1, 2), (0, 2)], 1):
        cluster.launch(*numbers).run(make, **options)
        cluster.ranks.run(train, steps)
    ranks = cluster.launch(1, 0)
    cluster.nodes[0].crash.write_text("delivered 1")  # the record, and then a part of the state
    ranks[0].begin(make, **options)
    assert_all_raise(ranks.outcomes(make, only=[1], **options), "failed", gradd.JobLostError)

    assert_all_raise(cluster.launch(1).outcomes(make, resume="must", **options), "is not there")
    assert cluster.launch(1, 2).run(make, **options) == [2, 2]
    assert_replicas(cluster.ranks.run(train, 3), alone([range(3), range(2), range(2)], **SGD))


def lose_job(ranks, loser):
    """The processes stay, and make their optimizers again."""
    ranks.run(evaluate, f"optimizer.close() if rank == {loser} else optimizer._leave()")


def test_a_runner_that_dies_in_a_transfer_is_replaced(cluster):
    ranks = cluster.launch(0, 1)
    ranks.run(make, **NAMED)
    crashes = [(0, "delivered 0"), (0, "delivered 1"), (0, "caught-up 0"), (1, "filled 0")]
    for steps, (victim, point) in enumerate(crashes, 1):
        ranks.run(train, steps)
        lose_job(ranks, 0)
        cluster.nodes[victim].crash.write_text(point)
        assert ranks.run(make, **NAMED) == [steps] * 2
        assert not cluster.nodes[victim].crash.exists()
    assert_replicas(ranks.run(train, 5), expected([range(2)] * 5))


def test_a_job_of_another_run_is_not_overwritten(cluster):
    for number, steps in (0, 1), (1, 2):
        cluster.launch(number).run(make, **NAMED)
        cluster.ranks.run(train, steps)
    message = "rank 0 has step 1 of its job, but rank 1 has step 2 of another run"
    assert_all_raise(cluster.launch(0, 1).outcomes(make, **NAMED), message)
    assert cluster.launch(0).run(make, **NAMED) == [1]


def test_a_new_rank_takes_over_a_window_with_anothers_sums(cluster):
    window = {"memory": {"gradient_accumulation": {"accumulation_steps": 2}}}
    options = NAMED | {"config": parallel() | window}
    cluster.launch(0, 1).run(make, **options)
    cluster.ranks.run(train, 1)
    assert cluster.launch(0, 2).run(make, **options) == [1, 1]
    assert_replicas(cluster.ranks.run(train, 2), expected([[0, 0], [0, 1]], window=2))


def step(scope):
    train(scope, scope.optimizer.completed_steps + 1)
    return scope.optimizer.world_size


def state_sums(scope):
    [entry] = scope.optimizer.state_dict()["state"].values()
    return {name: zlib.crc32(value.numpy().tobytes()) for name, value in entry.items()}


def test_state_is_sent_from_a_disk_to_a_disk(launch, stack, tmp_path):
    disk = {"name": "disk", "path": str(tmp_path), "latency_us": 100, "bandwidth_mb_per_s": 1000}
    config = {"memory": {"hierarchical_memory": {"levels": [{"capacity_mb": 82}, disk]}}}
    nodes = [Daemon("--threads", "1", config=config) for _ in range(2)]
    for node in nodes:
        stack.callback(node.stop)
    ranks, options = launch(nodes), {"job": "run", "shapes": [(4_500_000,)]}
    ranks.run(make, **options)
    ranks.run(step)
    before = ranks.run(state_sums)
    lose_job(ranks, 0)
    assert ranks.run(make, **options) == [1, 1]
    assert all(node.ask("jobs")[0]["spilled_bytes"] for node in nodes)
    assert ranks.run(state_sums) == before


# ---- Shards and checkpoints ----


def test_shards_stay_with_their_nodes_and_a_new_rank_holds_none(cluster):
    options = NAMED | {"config": sharded()}
    cluster.launch(0, 1).run(make, **options)
    cluster.ranks.run(train, 2)
    assert_all_raise(cluster.launch(0, 2).outcomes(make, **options), "step 2 is on none")
    ranks = cluster.launch(2, 1, 0)
    assert ranks.run(make, **options) == [2] * 3
    assert [bool(it) for it in ranks.run(evaluate, "optimizer.stats()['state_bytes']")] == [0, 1, 1]
    assert_replicas(ranks.run(train, 4), expected([range(2)] * 2 + [range(3)] * 2))


def saving(directory, config=parallel):
    return config(checkpoint_dir=str(directory), checkpoint_interval=2)


def train_and_save(ranks, until):
    ranks.run(train, until)
    ranks.run(evaluate, "optimizer._session.checkpoints.finish()")


def test_without_a_shard_all_go_back_to_a_checkpoint(cluster, tmp_path):
    options = NAMED | {"config": saving(tmp_path / "shared", sharded)}
    cluster.launch(0, 1).run(make, **options)
    train_and_save(cluster.ranks, 3)
    assert cluster.launch(2, 1, 1).run(make, **options) == [2] * 3
    assert_replicas(cluster.ranks.run(train, 4), expected([range(2)] * 2 + [range(3)] * 2))


def make_with_directory(scope, directories, config=parallel, **options):
    """As if each node had a disk of its own."""
    return make(scope, **NAMED | options | {"config": saving(directories[scope.rank], config)})


def test_jobs_are_kept_if_the_checkpoints_lack_a_shard_too(cluster, tmp_path):
    directories = [tmp_path / "first", tmp_path / "second"]
    cluster.launch(0, 1).run(make_with_directory, directories, sharded)
    train_and_save(cluster.ranks, 3)
    outcomes = cluster.launch(0).outcomes(make_with_directory, directories, sharded)
    assert_all_raise(outcomes, "no checkpoint in common")
    assert cluster.launch(0, 1).run(make_with_directory, directories, sharded) == [3, 3]


def single(**fault_tolerance):
    return {"fault_tolerance": fault_tolerance}


@pytest.mark.parametrize(("config", "steps"), [(parallel, 4), (sharded, 2), (single, 2)])
def test_ranks_settle_on_the_newest_checkpoint_that_can_be_had(cluster, tmp_path, config, steps):
    directories = [tmp_path / "first", tmp_path / "second"]
    ranks = cluster.launch(0, 1)
    ranks.run(make_with_directory, directories, config)
    train_and_save(ranks, 4)
    undisturbed = ranks.run(train, 5)
    ranks.run(evaluate, "optimizer.close()")
    shutil.rmtree(next(directories[0].glob("*-step-*4")))
    assert ranks.run(make_with_directory, directories, config) == [steps] * 2
    assert_same(ranks.run(train, 5), undisturbed)


def test_a_checkpoint_is_read_only_if_it_is_ahead_of_the_jobs(cluster, tmp_path):
    options = NAMED | {"config": saving(tmp_path / "shared")}
    for steps, numbers in (1, (0, 1)), (3, (0,)):
        cluster.launch(*numbers).run(make, **options)
        train_and_save(cluster.ranks, steps)
    assert cluster.launch(2, 1).run(make, **options) == [2, 2]  # not that of the node left out
    train_and_save(cluster.ranks, 3)
    for file in (tmp_path / "shared").glob("*/*"):
        file.write_text("damaged")
    [(_, _, lines), _] = cluster.launch(3, 1).run(make_and_log, **options)
    assert lines == ['gradd: resumed job "run" after step 3, from the memory of rank 1']


def test_saving_within_a_window_is_refused(launch, tmp_path):
    window = {"memory": {"gradient_accumulation": {"accumulation_steps": 2}}}
    ranks = launch(2)
    ranks.run(make, shapes=SMALL, config=parallel() | window)
    ranks.run(train, 1)
    for save in "state_dict()", f"checkpoint({str(tmp_path)!r})":
        assert_all_raise(ranks.outcomes(evaluate, f"optimizer.{save}"), "only its own sums")
    ranks.run(train, 2)
    ranks.run(evaluate, f"optimizer.checkpoint({str(tmp_path)!r}).wait() and None")
    config = parallel(checkpoint_dir=str(tmp_path), checkpoint_interval=3) | window
    assert_all_raise(ranks.outcomes(make, config=config), "a multiple of accumulation_steps")


# ---- While the others train ----


def test_jobs_that_the_run_has_left_behind_never_take_it_back(cluster, tmp_path):
    options = NAMED | {"config": saving(tmp_path / "shared")}
    for steps, numbers in (3, (0, 1)), (6, (2, 3)):
        cluster.launch(*numbers).run(make, **options)
        train_and_save(cluster.ranks, steps)
    assert cluster.launch(0, 1).run(make, **options) == [6, 6]
    cluster.ranks.run(train, 7)
    assert cluster.launch(2, 3).run(make, **options) == [6, 6]
    train_and_save(cluster.ranks, 8)
    cluster.nodes[0].restart(signal.SIGTERM)  # which saves a job that has steps to lose
    assert not list((tmp_path / "shared").glob("*-step-*7"))


def test_a_checkpoint_that_the_ranks_went_back_from_does_not_replace_them(cluster, tmp_path):
    options = NAMED | {"config": saving(tmp_path / "shared")}
    cluster.launch(0, 1).run(make, **options)
    train_and_save(cluster.ranks, 4)
    earlier = next((tmp_path / "shared").glob("*-step-*2"))
    cluster.ranks.run(evaluate, f"optimizer.restore({str(earlier)!r})")
    cluster.ranks.run(train, 3)
    assert cluster.launch(0, 2).run(make, **options) == [3, 3]


def test_checkpoints_of_a_step_that_was_taken_twice_are_not_mixed(cluster, tmp_path):
    directories = [tmp_path / "first", tmp_path / "second"]
    ranks = cluster.launch(0, 1)
    for attempt in "earlier", "later":
        assert ranks.run(make_with_directory, directories, single) == [2 * (attempt == "later")] * 2
        train_and_save(ranks, 4)
        ranks.run(evaluate, "optimizer.close()")
        newest = next(directories[0].glob("*-step-*4"))
        shutil.move(newest, tmp_path / attempt)
    shutil.move(tmp_path / "earlier", newest)
    assert ranks.run(make_with_directory, directories, single) == [2, 2]


def let_in(ranks, late, take_step=step):
    """Steps the others until the late rank has its optimizer, which it has begun to make.

    Returns its outcome, and the steps without it. If it is in, the others wait in the next one.
    """
    others = [rank for rank in ranks if rank is not ranks[late]]
    steps = 0
    while True:
        for rank in others:
            rank.begin(take_step)
        wait_until(
            lambda: ranks[late].has_outcome() or all(it.has_outcome() for it in others),
            "a step or the late rank",
            PATIENCE,
        )
        if ranks[late].has_outcome():
            return ranks[late].outcome(), steps
        assert [rank.outcome() for rank in others] == [len(others)] * len(others)
        steps += 1
        assert steps < 100 * PATIENCE


def finish_step(ranks, late, take_step=step):
    ranks[late].begin(take_step)
    return [rank.outcome() for rank in ranks]


@pytest.mark.parametrize(("job", "node"), [("run", 1), ("run", 0), (None, 1)])
def test_a_lost_rank_comes_back_at_a_windows_end(cluster, job, node):
    window = {"memory": {"gradient_accumulation": {"accumulation_steps": 3}}}
    options = NAMED | {"job": job, "config": parallel(min_ranks=2) | window}
    ranks = cluster.launch(0, 1, 0)
    ranks.run(make, **options)
    ranks.run(train, 3)
    ranks.relaunch(1, cluster.nodes[node])
    ranks.run(train, 4, only=[0, 2])
    ranks[1].begin(make_and_log, **options)
    (steps, resumed, lines), without = let_in(ranks, 1)
    assert (steps, steps % 3, resumed) == (4 + without, 0, True)
    assert f"after step {steps}, from the memory of rank 0" in lines[0]
    assert finish_step(ranks, 1) == [3] * 3
    members = [range(3)] * 3 + [[0, 2]] * (steps - 3) + [range(3)] * 3
    assert_replicas(ranks.run(train, steps + 3), expected(members, window=3))
    assert ranks.run(evaluate, "optimizer.rank") == [0, 1, 2]


def test_a_latecomer_that_has_missed_no_step_is_let_in_too(cluster):
    options = NAMED | {"config": parallel(min_ranks=1)}
    ranks = cluster.launch(0, 1, 2)
    ranks.run(make, **options)
    ranks[2].kill()
    ranks.run(train, 1, only=[0, 1])
    ranks.relaunch(1, cluster.nodes[1])
    wait_until(lambda: cluster.nodes[1].ask("jobs")[0]["state"] == "detached", "its trainer's end")
    ranks[1].begin(make, **options)
    wait_until(lambda: cluster.nodes[1].ask("jobs")[0]["state"] == "attached", "its next trainer")
    del ranks[2]
    steps, without = let_in(ranks, 1)
    assert finish_step(ranks, 1) == [2, 2]
    members = [[0, 1]] + [[0]] * without + [[0, 1]] * 2
    assert_replicas(ranks.run(train, steps + 2), expected(members))


def step_tracked(scope):
    train_tracked(scope, scope.optimizer.completed_steps + 1)
    return scope.optimizer.world_size


def test_a_latecomer_gets_the_schedule_and_a_misfit_harms_nobody(cluster):
    ranks = cluster.launch(0, 0)
    ranks.run(make_tracked, min_ranks=1)
    ranks.run(train_tracked, 1)
    ranks.run(evaluate, "optimizer.close()", only=[1])
    ranks.run(train_tracked, 2, only=[0])
    for options, message in [
        ({"config": parallel(min_ranks=1, peer_timeout=29)}, r"disagree on .*peer_timeout"),
        ({"config": parallel(min_ranks=1)}, "'p0' is new"),
    ]:
        ranks[1].begin(make, job="run", **options)
        assert_all_raise(let_in(ranks, 1, step_tracked)[:1], message)
        assert ranks[0].outcome() == 1
    ranks[1].begin(make_tracked, min_ranks=1)
    let_in(ranks, 1, step_tracked)
    assert finish_step(ranks, 1, step_tracked) == [2, 2]
    assert (
        len(set(ranks.run(evaluate, "scheduler.last_epoch, optimizer.param_groups[0]['lr']"))) == 1
    )
    assert_replicas(ranks.run(weights))


def test_exchanges_that_fail_for_a_latecomer_cost_the_others_nothing(cluster):
    window = {"memory": {"gradient_accumulation": {"accumulation_steps": 2}}}
    options = NAMED | {"config": parallel(min_ranks=1, max_retries=0) | window}
    ranks = cluster.launch(0, 1)
    ranks.run(make, **options)
    ranks.run(evaluate, "optimizer.close()", only=[1])
    ranks.run(train, 2, only=[0])
    ranks[1].begin(make, **options)
    steps, fault = 2, cluster.nodes[0].fault
    while not ranks[1].has_outcome():
        fault.write_text("exchange 0 100".ljust(64))  # a window's first step has no other exchange
        assert ranks.run(step, only=[0]) == [1]
        fault.unlink()
        ranks.run(train, steps := steps + 2, only=[0])
        assert steps < 100 * PATIENCE
    assert_all_raise([ranks[1].outcome()], "rank 1 could not .* gone on", gradd.PeerLostError)
    members = [[0]] * steps
    assert_replicas(ranks.run(weights, only=[0]), expected(members, window=2))


def make_two(scope):
    make(scope, **NAMED | {"job": "first", "config": parallel(min_ranks=1)})
    scope.first = scope.optimizer
    make(scope, **NAMED | {"job": "second", "config": parallel(min_ranks=1)})


def step_both(scope):
    scope.first.step()
    return step(scope)


def test_no_rank_comes_back_to_two_optimizers(cluster):
    ranks = cluster.launch(0, 0)
    ranks.run(make_two)
    ranks.relaunch(1, cluster.nodes[0])
    ranks.run(step_both, only=[0])
    ranks[1].begin(make_two)
    assert_all_raise(let_in(ranks, 1, step_both)[:1], "several optimizers", gradd.PeerLostError)
    assert ranks[0].outcome() == 1
