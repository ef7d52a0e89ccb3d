"""Disk levels, scratch and quotas as a client of the protocol meets them."""

import json
import mmap
import os

import numpy as np
import pytest
from generated_client import Code, Refused, ask, fill, noise, pb, tensor

from daemons import wait_until
from manager import Service

MIB = 1 << 20
COUNT = 3_000_000  # 23 MiB of weights and gradients, and as much state


def node(directory, ram=40, **more):
    levels = [{"capacity_mb": ram}, {"path": str(directory / "disk"), "capacity_mb": 100}]
    return {"memory": {"hierarchical_memory": {"levels": levels}}} | more


def train(session):
    fill(session, COUNT).step()
    session.write(0, "exp_avg_sq", noise(COUNT, 3) ** 2)
    session.write(0, "gradient", noise(COUNT, 4))
    session.step()
    return session


def used(daemon):
    return [level.used_bytes for level in ask(daemon, "Status").levels]


def test_a_streamed_job_reads_and_writes_state_on_disk(start_daemon, new_session, scratch):
    expected = train(new_session().open()).contents()
    daemon = start_daemon(config=node(scratch))
    assert train(new_session().open()).contents() == expected
    assert used(daemon)[1] > 12 * MIB


def test_shared_state_moves_only_for_a_client_that_expects_it(start_daemon, new_session, scratch):
    start_daemon(config=node(scratch))
    with pytest.raises(Refused, match="open the job with movable_state"):
        fill(new_session().open(share=True), COUNT)
    session = fill(new_session().open(share=True, movable_state=True), COUNT)
    session.step()
    buffer, runs = session.buffers[0]["exp_avg"], session.call(lend=pb.Lend()).runs
    state = bytearray(session.maps[buffer.region])
    for run in runs:
        state[run.offset : run.offset + run.size] = os.pread(
            session.disks[run.file], run.size, run.offset
        )
    found = np.frombuffer(state, np.float32, COUNT, buffer.offset)
    assert np.array_equal(found, noise(COUNT, 2) * np.float32(1 - 0.9))


def test_all_comes_back_for_a_client_that_does_not(start_daemon, new_session, scratch):
    daemon = start_daemon(config=node(scratch, 100))
    session = train(new_session().open("run", share=True))
    expected = session.contents()
    assert daemon.ask("gc")["freed_bytes"] == 0
    session.cut()
    wait_until(lambda: daemon.ask("gc") and used(daemon)[1] > 30 * MIB, "the collection")
    session = new_session().open("run", share=True)
    session.declare(tensor(COUNT, name="w"))
    assert used(daemon)[1] == 0
    found = session.contents()
    assert [key for key in expected if found[key] != expected[key]] == [(0, "gradient")]


def test_the_store_keeps_a_job_that_is_on_disk(new_session, monkeypatch, scratch):
    expected = train(new_session().open()).contents()
    del expected[0, "gradient"]
    config = scratch / "node.json"
    config.write_text(json.dumps(node(scratch)))
    with Service("--config", config) as service:
        monkeypatch.setenv("GRADD_SOCKET", service.socket)
        train(new_session().open("run")).cut()
        wait_until(lambda: used(service)[0] <= 0.8 * 40 * MIB, "the collector to move the idle job")
        before = used(service)
        config.write_text(json.dumps(node(scratch / "elsewhere")))
        service.restart(kill=False)
        wait_until(lambda: "on a disk level that this daemon lacks" in service.log(), "the refusal")
        config.write_text(json.dumps(node(scratch)))
        service.restart()
        assert used(service) == before
        session = new_session().open("run")
        session.declare(tensor(COUNT, name="w"))
        assert session.contents().items() >= expected.items()
        session.close()
        wait_until(lambda: not service.stored(), "the store to empty")
    assert not list((scratch / "disk").iterdir())


@pytest.mark.parametrize("on_disk", [False, True])
def test_scratch_is_charged_and_refunded(start_daemon, new_session, scratch, on_disk):
    daemon = start_daemon(config=node(scratch))
    session = new_session().open(share=True)
    spans = [session.call(scratch=pb.Scratch(size=size, on_disk=on_disk)) for size in (1, 5 * MIB)]
    assert [(span.offset, span.size) for span in spans] == [(0, 2 * MIB), (2 * MIB, 6 * MIB)]
    fd = session.disks[0] if on_disk else session.fds[pb.REGION_GRADIENTS]
    assert os.fstat(fd).st_blocks * 512 >= 8 * MIB
    with mmap.mmap(fd, 8 * MIB) as memory:
        memory[-1] = 1
    for size, code in (0, Code.INVALID_ARGUMENT), (93 * MIB, Code.RESOURCE_EXHAUSTED):
        with pytest.raises(Refused) as refusal:
            session.call(scratch=pb.Scratch(size=size, on_disk=on_disk))
        assert refusal.value.code == code
    with pytest.raises(Refused, match="takes no tensors"):
        session.declare(tensor(1))
    assert used(daemon) == ([0, 8 * MIB] if on_disk else [8 * MIB, 0])
    session.close()
    assert used(daemon) == [0, 0]
    with pytest.raises(Refused, match="has neither tensors"):
        fill(new_session().open(share=True)).call(scratch=pb.Scratch(size=1))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_users_have_their_own_quotas_and_files(start_daemon, new_session, new_trainer, scratch):
    start_daemon(config=node(scratch, 1000, quotas={"per_user_mb": {"ram": 40}}))
    train(new_session().open())
    other = new_trainer(prelude="os.setgid(60001); os.setuid(60001)")
    other.stdin.write(f"fill(Session(sys.argv[1]).open(), {COUNT}).step().updated\n")
    assert other.stdout.readline().strip() == "True"
    with pytest.raises(Refused, match="your quota"):
        fill(new_session().open(), COUNT)
    files = [file.stat() for file in (scratch / "disk").iterdir()]
    assert {(file.st_uid, file.st_mode & 0o777) for file in files} == {(0, 0o600), (60001, 0o600)}
