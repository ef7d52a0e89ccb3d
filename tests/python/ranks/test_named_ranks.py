"""The ranks of a named job commit together, and resume at one step."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from launcher import PATIENCE, alone, assert_replicas, evaluate, make, parallel, train

import gradd
from daemons import wait_until

SGD = {"rule": "SGD", "lr": 0.1, "momentum": 0.9}
STRATEGIES = {"single": {}, "data_parallel": parallel()}
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


def undisturbed(launch, steps, **options):
    ranks = launch(2)
    ranks.run(make, **options)
    return ranks.run(train, steps)


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@every_strategy
def test_a_relaunch_resumes_whoever_was_ahead(launch, start_nodes, strategy):
    options = SGD | {"config": STRATEGIES[strategy]}
    nodes = start_nodes(1) * 2
    ranks = launch(nodes)
    ranks.run(make, job="run", **options)
    ranks.run(train, 2)
    ranks[0].begin(train, 3)
    ranks.kill()
    assert {job["name"]: job["rank"] for job in nodes[0].ask("jobs")} == {"run": 0, "run.rank1": 1}
    ranks = launch(nodes, ranks.store)
    assert ranks.run(make, job="run", resume="must", **options) == [2, 2]
    assert_same(ranks.run(train, 4), undisturbed(launch, 4, **options))


def is_busy(runner):
    """Whether it waits for anything but a command, for which it reads fd 3, or polls 3 fds."""
    arguments = (runner / "syscall").read_text().split()[1:3]
    return bool(arguments) and "0x3" not in arguments


def threads_of(node):
    [job] = node.ask("jobs")
    return len(os.listdir(f"/proc/{job['runner_pid']}/task"))


def leave_in_doubt(ranks, nodes, point, step=2):
    """Rank 1's runner dies in that step, and its daemon starts no other until rank 0 has gone."""
    [job] = nodes[1].ask("jobs")
    runner = Path(f"/proc/{job['runner_pid']}")
    nodes[1].crash.write_text(f"{point} 0")
    ranks[1].begin(train, step)
    wait_until(lambda: is_busy(runner), "the step to reach the runner")
    nodes[1].process.send_signal(signal.SIGSTOP)
    try:
        ranks[0].begin(train, step)
        wait_until(lambda: not nodes[1].crash.exists(), "the crash")
        if point == "voted":
            assert isinstance(ranks[0].outcome(), list)
        threads = threads_of(nodes[0])
        ranks[0].kill()
        wait_until(lambda: nodes[0].ask("jobs")[0]["state"] == "detached", "rank 0 to be missed")
        if point == "voted":  # or else its coordinator could yet tell rank 1 of the verdict
            wait_until(lambda: threads_of(nodes[0]) < threads, "rank 0 to give up its seat")
    finally:
        nodes[1].process.send_signal(signal.SIGCONT)
    assert isinstance(ranks[1].outcome(), gradd.PeerLostError)


@pytest.mark.parametrize(
    ("strategy", "point", "step", "steps"),
    [
        ("data_parallel", "prepared", 2, 1),
        ("data_parallel", "voted", 2, 2),
        ("data_parallel", "prepared", 1, 0),
        ("single", "voted", 2, 2),
        ("single", "voted", 1, 1),
    ],
)
def test_a_step_in_doubt_is_taken_everywhere_or_nowhere(
    launch, start_nodes, strategy, point, step, steps
):
    options = SGD | {"config": STRATEGIES[strategy]}
    nodes = start_nodes(2)
    ranks = launch(nodes)
    ranks.run(make, job="run", **options)
    ranks.run(train, step - 1)
    leave_in_doubt(ranks, nodes, point, step)
    ranks.kill()
    ranks = launch(nodes, ranks.store)
    assert ranks.run(make, job="run", **options) == [steps] * 2
    assert_same(ranks.run(train, 3), undisturbed(launch, 3, **options))


def test_a_step_in_doubt_is_not_taken_with_other_gradients(launch, start_nodes):
    nodes = start_nodes(2)
    ranks = launch(nodes)
    ranks.run(make, job="run", config={})
    ranks.run(train, 1)
    leave_in_doubt(ranks, nodes, "voted")
    ranks.run(evaluate, "optimizer.zero_grad(set_to_none=False)", only=[1])
    ranks.kill()
    for outcome in launch(nodes).outcomes(make, job="run", config={}):
        with pytest.raises(gradd.Error, match=r"rank 0 has step 2 .* rank 1 has step 1"):
            raise outcome


def test_a_rank_that_has_lost_its_job_and_cannot_catch_up_harms_no_other(launch, start_nodes):
    options = SGD | {"config": {}, "job": "run"}
    nodes = start_nodes(3)
    ranks = launch(nodes[:2])
    ranks.run(make, **options)
    ranks.run(train, 2)
    ranks.kill()
    ranks = launch(nodes[::2])
    for outcome in ranks.outcomes(make, **options):
        with pytest.raises(
            gradd.Error, match="a part of the state of step 2 is on none of the ranks"
        ):
            raise outcome
    assert launch(nodes[:2]).run(make, **options) == [2, 2]


def test_ranks_of_different_runs_are_told_apart(launch, start_nodes):
    nodes = start_nodes(4)
    for pair in nodes[:2], nodes[2:]:
        ranks = launch(pair)
        ranks.run(make, job="run")
        ranks.run(train, 1)
        ranks.kill()
    for outcome in launch(nodes[::3]).outcomes(make, job="run"):
        with pytest.raises(gradd.Error, match="rank 1 has step 1 of another run"):
            raise outcome


def test_ranks_resume_from_their_checkpoints(launch, start_nodes, tmp_path):
    config = parallel(checkpoint_dir=str(tmp_path / "saved"), checkpoint_interval=2)
    options = SGD | {"config": config, "job": "run"}
    ranks = launch(start_nodes(1) * 2)
    ranks.run(make, **options)
    ranks.run(train, 2)
    ranks.run(evaluate, "optimizer.close()")
    assert ranks.run(make, **options) == [2, 2]
    assert_replicas(ranks.run(train, 4), alone([range(2)] * 4, **SGD))


def test_torchrun_restarts_cost_no_step(tmp_path):
    script = Path(__file__).with_name("torchrun_script.py")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*command, "--max-restarts=1", script, tmp_path],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=4 * PATIENCE,
    )
    assert result.returncode == 0, result.stderr
    for rank in range(2):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found["resumed at"] == {"ddp": 4, "parallel": 3}
        assert found["ddp"] == found["ddp, undisturbed"]
        assert found["parallel"] == found["parallel, undisturbed"]
        torch.testing.assert_close(found["parallel"], found["ddp"], rtol=1e-4, atol=1e-5)
