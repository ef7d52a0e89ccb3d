"""The private daemon that the package starts when none runs."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from trainers import launched
from twins import assert_same, drive, parameters

import gradd
from daemons import answers, program, wait_until


@pytest.fixture
def own_socket(monkeypatch):
    """Leaves clients to find the user's own socket, in an empty directory."""
    if os.path.lexists("/run/gradd/gradd.sock"):
        pytest.skip("clients would reach the system's daemon")
    with tempfile.TemporaryDirectory(prefix="gradd-test-") as directory:
        monkeypatch.setenv("XDG_RUNTIME_DIR", directory)
        for name in "GRADD_SOCKET", "GRADD_AUTOSTART", "SLURM_JOB_ID":
            monkeypatch.delenv(name, raising=False)
        yield Path(directory, "gradd", "gradd.sock")


def ask(socket, what):
    command = [program("gradctl"), "--socket", socket, "--json", what]
    return json.loads(subprocess.check_output(command, timeout=60))


def has_exited(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


def test_racing_trainers_share_one_daemon_which_exits_when_idle(own_socket):
    with contextlib.ExitStack() as stack:
        trainers = [stack.enter_context(launched("autostart")) for _ in range(2)]
        assert [trainer.stdout.readline() for trainer in trainers] == ["ready\n"] * 2
        for trainer in trainers:
            print(file=trainer.stdin, flush=True)
        names = [trainer.stdout.readline().strip() for trainer in trainers]
        assert sorted(job["name"] for job in ask(own_socket, "jobs")) == sorted(names)
        pid = ask(own_socket, "status")["pid"]
        assert os.getsid(pid) == pid
        for trainer in trainers:
            trainer.communicate("\n", timeout=60)  # which a daemon that held the pipe would delay
            assert trainer.returncode == 0
    wait_until(lambda: has_exited(pid), "the idle daemon to exit")
    assert not answers(own_socket)


def test_a_private_daemon_is_restarted_by_any_of_its_trainers(own_socket, monkeypatch):
    monkeypatch.setattr(gradd._daemon, "IDLE_EXIT_SECONDS", 1.0)
    first = gradd.AdamW(parameters())
    params, twins = parameters(), parameters()
    optimizer = gradd.AdamW(params)  # which finds the daemon running
    first.close()
    for step, call in enumerate([lambda: None, optimizer.stats]):
        pid = ask(own_socket, "status")["pid"]
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda pid=pid: has_exited(pid), "the daemon to die")
        call()
        drive(optimizer, [step])
    assert optimizer.stats() == ask(own_socket, "jobs")[0]
    reference = gradd.AdamW(twins)
    drive(reference, range(2))
    assert_same(params, twins)
    pid = ask(own_socket, "status")["pid"]
    optimizer.close()
    reference.close()
    wait_until(lambda: has_exited(pid), "the idle daemon to exit")


def test_autostart_can_be_forbidden(own_socket, monkeypatch):
    monkeypatch.setenv("GRADD_AUTOSTART", "0")
    with pytest.raises(gradd.UnavailableError, match="no daemon answers"):
        gradd.AdamW(parameters())
    assert not own_socket.parent.exists()


def test_a_chosen_socket_that_is_dead_is_an_error(own_socket, monkeypatch):
    monkeypatch.setenv("GRADD_SOCKET", str(own_socket.parent.with_name("dead.sock")))
    with pytest.raises(gradd.UnavailableError, match=r"dead\.sock"):
        gradd.AdamW(parameters())
    assert not own_socket.parent.exists()


@pytest.mark.parametrize(
    ("script", "message"), [(None, "no `gradd` on PATH"), ("echo no luck; exit 1", "no luck")]
)
def test_a_daemon_that_cannot_start(own_socket, monkeypatch, tmp_path, script, message):
    gradd._native.library()  # which is found beside the real gradd
    if script:
        (tmp_path / "gradd").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "gradd").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(gradd.UnavailableError, match=message):
        gradd.AdamW(parameters())
    assert not answers(own_socket)
