"""A daemon or runner that dies or stalls, and Ctrl-C while a call waits for it."""

import contextlib
import os
import signal
import threading
import time

import pytest
import torch
from twins import assert_same, assert_same_state, clones, drive, feed, network, parameters, train

import gradd


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def raises_promptly(kind, match=None):
    start = time.monotonic()
    with pytest.raises(kind, match=match):
        yield
    assert time.monotonic() - start < 15


@contextlib.contextmanager
def ctrl_c():
    """Interrupts a call that is still waiting after half a second."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        with raises_promptly(KeyboardInterrupt):
            yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)


def test_a_dead_runner_costs_nothing():
    model, twin = network(), network()
    optimizer = gradd.AdamW(model.parameters())
    for step in range(2):
        os.kill(optimizer.stats()["runner_pid"], signal.SIGKILL)
        train(model, optimizer, [step])
    train(twin, gradd.AdamW(twin.parameters()), range(2))
    assert_same(model, twin)


@pytest.mark.parametrize("victim", ["daemon", "job"])
def test_a_lost_job_is_an_error_and_the_weights_survive(start_daemon, monkeypatch, victim):
    daemon = start_daemon()
    monkeypatch.setenv("GRADD_TIMEOUT", "2")  # for which it waits for another daemon
    model = network()
    optimizer = gradd.AdamW(model.parameters(), job="doomed")
    train(model, optimizer, range(2))
    weights = clones(model.parameters())
    if victim == "daemon":
        daemon.process.kill()
        daemon.process.wait()
    else:
        assert daemon.gradctl("rm", "doomed").returncode == 0
    for _ in range(2):
        with raises_promptly(gradd.UnavailableError if victim == "daemon" else gradd.JobLostError):
            train(model, optimizer, [2])
    optimizer.close()
    assert_same(model, weights)


def test_a_stopped_daemon_is_an_error(start_daemon, monkeypatch):
    daemon = start_daemon()
    monkeypatch.setenv("GRADD_TIMEOUT", "1")
    optimizer = gradd.AdamW(parameters())
    with stopped(daemon.process.pid):
        with raises_promptly(gradd.UnavailableError, "no sign of life"):
            drive(optimizer, [0])
        optimizer.close()
        with raises_promptly(gradd.UnavailableError, "no sign of life"):
            gradd.AdamW(parameters())


@pytest.mark.filterwarnings("ignore:gradd. parameter .* is copied in and out")
@pytest.mark.parametrize("then", ["zero_grad", "state_dict", "close"])
def test_an_interrupted_step_is_applied_exactly_once(then):
    def build():
        params = parameters(dtype=torch.bfloat16)
        params[0].share_memory_()  # so that it must be copied back
        optimizer = gradd.SGD(params, lr=0.1)
        optimizer.param_groups[0]["momentum"] = 0.9
        return params, optimizer

    (params, optimizer), (twins, reference) = build(), build()
    feed(params, 0)
    with stopped(optimizer.stats()["runner_pid"]), ctrl_c():
        optimizer.step()
    getattr(optimizer, then)()
    drive(reference, [0])
    assert_same(params, twins)
    assert optimizer.completed_steps == 1
    if then != "close":
        assert_same_state(optimizer.state_dict(), reference.state_dict())
        drive(optimizer, [1])
        drive(reference, [1])
        assert_same(params, twins)


def test_a_refused_group_that_was_interrupted(start_daemon):
    daemon = start_daemon()
    params, twins = parameters(), parameters()
    optimizer = gradd.AdamW(params[:1])
    with stopped(daemon.process.pid), ctrl_c():
        optimizer.add_param_group({"params": params[1:], "lr": -1})
    with pytest.raises(gradd.InvalidArgumentError, match="lr"):
        optimizer.step()
    optimizer.param_groups[1]["lr"] = 1e-3
    drive(optimizer, range(2))
    drive(gradd.AdamW(twins), range(2))
    assert_same(params, twins)
