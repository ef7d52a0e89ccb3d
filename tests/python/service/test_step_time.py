"""Each part of a step's time is made the largest, by construction, and must be named."""

import math
import os
import struct
import time

import pytest
from generated_client import ask, fill, noise, pb, tensor

from daemons import wait_until

PHASES = ["trainer", "peers", "disk", "copies", "arithmetic"]


def info(daemon, session):
    return ask(daemon, "GetJob", session.name)


def parts(split):
    return {phase: getattr(split, phase) for phase in PHASES}


def comes_to_name(phase, daemon, session, step):
    """A busy machine can stall any one step anywhere, so this goes on until the cause prevails."""

    def steps():
        for _ in range(3):
            step()
        return (job := info(daemon, session)).bottleneck == phase and job

    return wait_until(steps, f"{phase} to be the bottleneck")


def test_a_sleeping_trainer_and_the_sum(daemon, new_session):
    session = fill(new_session().open(share=True))
    assert (info(daemon, session).bottleneck, info(daemon, session).recent_steps) == ("", 0)
    before_first = time.monotonic()
    session.step()
    after_first = time.monotonic()
    for _ in range(3):
        time.sleep(0.03)
        before_last = time.monotonic()
        session.step()
    after_last = time.monotonic()
    job = info(daemon, session)
    total = parts(job.step_time)
    assert before_last - after_first <= sum(total.values()) <= after_last - before_first
    assert total["trainer"] >= 0.09
    assert total["peers"] == total["disk"] == total["copies"] == 0 < total["arithmetic"]
    assert (job.recent_steps, parts(job.recent_step_time)) == (4, pytest.approx(total))
    job = comes_to_name("trainer", daemon, session, lambda: (time.sleep(0.02), session.step()))
    assert "forward pass" in job.advice


def test_a_large_tensor(daemon, new_session):
    session = new_session().open(share=True)
    session.declare(tensor(1 << 22))
    job = comes_to_name("arithmetic", daemon, session, session.step)
    assert "more CPUs" in job.advice


def test_a_streaming_client(daemon, new_session):
    session = fill(new_session().open(rule="sgd"), 1 << 20)
    gradient = noise(1 << 20)

    def step():
        session.write(0, "gradient", gradient)
        session.step()
        session.read(0, "weights")

    assert "streams" in comes_to_name("copies", daemon, session, step).advice


def test_state_on_disk(start_daemon, new_session, scratch):
    levels = [{"capacity_mb": 40}, {"path": str(scratch / "disk"), "capacity_mb": 100}]
    daemon = start_daemon(config={"memory": {"hierarchical_memory": {"levels": levels}}})
    session = new_session().open(share=True, movable_state=True)
    session.declare(*[tensor(300_000), tensor(16)] * 10)
    small = range(1, 20, 2)  # a whole page moves for each, so even a fast disk is the slower
    job = comes_to_name("disk", daemon, session, lambda: session.step(ready=small))
    assert "state is on disk" in job.advice


def test_a_checkpoint_at_every_step(daemon, new_session, scratch):
    config = {"fault_tolerance": {"checkpoint_interval": 1, "checkpoint_dir": str(scratch)}}
    session = fill(new_session().open("saving", config=config, share=True))
    session.declare(tensor(1 << 21))  # it is saved and never updated, so even a fast disk is slower
    job = comes_to_name("disk", daemon, session, lambda: session.step(ready=[0]))
    assert "checkpoints" in job.advice
    session.close()  # before its directory is removed


def test_a_late_rank_shows_while_it_is_waited_for(daemon, new_session):
    ranks = [new_session().open(config={"strategy": "data_parallel"}, share=True) for _ in "ab"]
    early, late = ranks
    hosted = early.call(host=pb.Host(world_size=2, loopback=True))
    place = {"world_size": 2, "address": "127.0.0.1", "port": hosted.port, "secret": hosted.secret}
    for rank, session in enumerate(ranks):
        session.send(join=pb.Join(rank=rank, **place))
    for session in ranks:
        session.receive()
        fill(session).send(sync=pb.Sync())
    for session in ranks:
        session.receive()

    early.send(step=early.next_step())
    job = wait_until(lambda: (job := info(daemon, early)).waiting_for == "peers" and job, "a wait")
    assert (job.bottleneck, job.completed_steps) == ("peers", 0)
    assert 0 < job.waiting_seconds == pytest.approx(job.step_time.peers)
    late.step()
    early.receive()
    after = info(daemon, early)
    assert (after.bottleneck, after.waiting_for) == ("peers", "")
    assert after.step_time.peers >= job.step_time.peers
    assert "other ranks" in after.advice


@pytest.mark.parametrize("number", [math.nan, math.inf, 1e300, -1e300, 0.9])
def test_the_owner_cannot_falsify_the_sum(daemon, new_session, number):
    session = fill(new_session().open(share=True))
    started = time.monotonic()
    clock = os.fstat(session.control).st_size - 128  # the last thing in the control file
    for factor in [1, 2]:
        os.pwrite(session.control, struct.pack("<Q9d", 1, *[number * factor] * 9), clock)
        session.step()
    split = info(daemon, session).step_time
    assert number != 0.9 or split.peers > 0, "that was not the runner's clock"
    total = parts(split).values()
    assert all(seconds >= 0 for seconds in total)
    assert 0 < sum(total) <= time.monotonic() - started
