"""Parameter servers when a daemon stops, a request is refused, or a part of the job goes."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest
from launcher import PATIENCE, assert_replicas, make, parameters, train
from test_servers import OPT_IN, assert_all_lost, close, load, reference, save, served

import gradd
from clusters import Authority, Node, free_address
from daemons import program, wait_until, with_asan
from manager import Service


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A node that serves, whose disk has the fault named in its `fault` file, and the ranks'."""
    folder = tmp_path_factory.mktemp("servers")
    tls, address = Authority(folder, "cluster").issue(), free_address()
    config = {"listen": address, "tls": tls, "parameter_server": OPT_IN}
    (folder / "node.json").write_text(json.dumps(config))
    source, library = Path(__file__).parents[1] / "checkpoints/bad_disk.c", folder / "bad_disk.so"
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, source], check=True)
    env = {"LD_PRELOAD": str(library), "BAD_DISK": str(folder / "fault")}
    env |= with_asan("verify_asan_link_order=0")
    with Service("--config", str(folder / "node.json"), env=env) as server:
        server.address, server.fault = address, folder / "fault"
        node = Node(peers=[address], tls=tls, pooling={"borrow": False}, ram=32)
        yield server, node
        server.fault.unlink(missing_ok=True)
        node.stop()


def begin_checkpoint(scope, directory):
    scope.checkpoint = scope.optimizer.checkpoint(directory)


def end_checkpoint(scope):
    return scope.checkpoint.wait()


def test_daemons_are_replaced_while_a_server_writes_a_checkpoint(launch, cluster, tmp_path):
    server, node = cluster
    ranks = launch([node])
    ranks.run(make, job="run", **served(server, checkpoint_dir=str(tmp_path / "own")))
    ranks.run(train, 1)
    server.fault.write_text("stuck")
    server.process.terminate()
    time.sleep(0.6)  # for which its last checkpoint keeps it
    assert server.process.poll() is None
    server.fault.unlink()
    server.process.wait(PATIENCE)
    server.start()
    assert_replicas(ranks.run(train, 2), reference([range(1)] * 2))

    for directory in tmp_path / "first", tmp_path / "second":
        server.fault.write_text("stuck")
        ranks.run(begin_checkpoint, directory)
        wait_until(lambda at=directory: list(at.glob("checkpoint-*")), "rank 0's own part")
        if directory.name == "second":  # which must not pass for the failure that it knows of
            node.restart()
        server.fault.with_name("next").write_text("sync")
        server.fault.with_name("next").replace(server.fault)
        [failure] = ranks.outcomes(end_checkpoint)
        assert isinstance(failure, gradd.CheckpointError), failure
        assert f"the server {server.address}" in str(failure)
    server.fault.unlink()
    ranks.run(close)


def test_a_resumed_job_takes_only_the_state_that_its_servers_have(launch, cluster):
    server, node = cluster
    ranks = launch([node])
    for state in "fp32", "int8":
        options = served(server, precision={"state": state}) | {"job": state}
        ranks.run(make, **options)
        ranks.run(train, 1)
        [saved] = ranks.run(save)
        ranks.relaunch(0, node)
        assert ranks.run(make, **options) == [1]
        moments = saved[1]["state"][4]
        if state == "int8":  # other values with the same codes
            moments["exp_avg"] = moments["exp_avg"].float() * (1 - 2**-16)
        ranks.run(load, saved)
        moments["exp_avg"][-1] += 1
        [refusal] = ranks.outcomes(load, saved)
        assert isinstance(refusal, gradd.InvalidArgumentError), refusal
        assert "'p4' is not its own" in str(refusal)
        ranks.run(close)


def add_group(scope):
    scope.optimizer.add_param_group({"params": [("large", *parameters(0, [(5_000_000,)]))]})


def test_parameters_that_only_a_server_has_taken_are_named_as_the_cause(launch, cluster):
    server, node = cluster
    ranks = launch([node])
    ranks.run(make, rule="SGD", **served(server))
    ranks.run(train, 1)
    [refusal] = ranks.outcomes(add_group)
    assert isinstance(refusal, gradd.Error), refusal
    assert "is full" in str(refusal)
    assert server.address not in str(refusal)
    assert_all_lost(ranks.outcomes(train, 2), server.address, "that were refused elsewhere")
    ranks.run(close)


def test_a_server_stays_for_peer_timeout_after_its_team_has_ended(launch, cluster, tmp_path):
    server, node = cluster
    ranks = launch([node] * 2)
    ranks.run(make, **served(server, peer_timeout=2))
    ranks.run(train, 1)
    time.sleep(1.6)
    ranks[1].kill()
    time.sleep(0.8)
    ranks.run(begin_checkpoint, tmp_path, only=[0])
    ranks.run(end_checkpoint, only=[0])
    ranks.run(close, only=[0])


def test_what_a_killed_server_has_missed_is_reported(launch, cluster, tmp_path):
    server, node = cluster
    ranks = launch([node])
    ranks.run(make, job="left", **served(server))
    server.fault.write_text("stuck")
    ranks.run(begin_checkpoint, tmp_path)
    server.restart()
    server.fault.unlink()
    [failure] = ranks.outcomes(end_checkpoint)
    assert isinstance(failure, gradd.CheckpointError), failure
    assert f"{server.address}: its runner died" in str(failure)

    server.process.kill()
    server.process.wait()
    try:
        ranks.run(close)
    finally:
        server.start()
    assert '"left.server0", remove it there with `gradctl rm`' in node.log()


def ask(daemon, *arguments):
    command = [program("gradctl"), "--socket", daemon.socket, "--json", *arguments]
    return json.loads(subprocess.run(command, capture_output=True, timeout=PATIENCE).stdout)


def holds(server, name):
    return name in [job["name"] for job in ask(server, "jobs")]


def drain(daemon, name):
    try:
        return next(job for job in ask(daemon, "drain")["jobs"] if job["name"] == name)
    finally:
        ask(daemon, "undrain")


def enter_slurm_job(scope, number):
    os.environ["SLURM_JOB_ID"] = number


def test_ranks_that_rest_are_saved_by_a_drain_here_and_one_at_the_server(launch, cluster, tmp_path):
    server, node = cluster
    options = served(server, checkpoint_dir=str(tmp_path)) | {"job": "drained"}
    ranks = launch([node])
    ranks.run(make, **options)
    ranks.run(train, 2)
    own, guest = drain(node, "drained"), drain(server, "drained.server0")
    assert "other daemons have written nothing" in own["reason"]
    assert [(job["outcome"], job["step"]) for job in (own, guest)] == [("saved", 2)] * 2
    node.ask("rm", "drained")
    wait_until(lambda: not holds(server, "drained.server0"), "the guest to end", PATIENCE)
    ranks.relaunch(0, node)
    assert ranks.run(make, **options) == [2]
    assert_replicas(ranks.run(train, 4), reference([range(1)] * 4))
    ranks.run(close)


@pytest.mark.parametrize("trainer", ["alive", "killed"])
def test_a_release_saves_and_ends_the_server_too(launch, cluster, tmp_path, trainer):
    server, node = cluster
    options = served(server, checkpoint_dir=str(tmp_path)) | {"job": "released"}
    ranks = launch([node])
    ranks.run(enter_slurm_job, "77")
    ranks.run(make, **options)
    ranks.run(train, 2)
    if trainer == "killed":
        ranks.kill()
        wait_until(lambda: node.ask("job", "released")["state"] == "detached", "its end", PATIENCE)
    [job] = node.ask("release", "77")["jobs"]
    assert (job["outcome"], job["step"], job["state"]) == ("saved", 2, "ended")
    wait_until(lambda: not holds(server, "released.server0"), "the guest to end", PATIENCE)
    ranks.relaunch(0, node)
    assert ranks.run(make, **options) == [2]
    assert_replicas(ranks.run(train, 4), reference([range(1)] * 4))
    ranks.run(close)
