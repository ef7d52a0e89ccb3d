"""Clients that vanish, stall or misuse the job's files harm only themselves."""

import errno
import fcntl
import os
import socket

import pytest
from generated_client import (
    MAGIC,
    Refused,
    ask,
    assert_serves,
    fetch_files,
    fill,
    job_names,
    pb,
    pool_use,
    tensor,
)

from daemons import wait_until

HALF_A_GRADIENT = pb.Write(buffer="gradient", data=bytes(200))


def test_a_cut_stream_leaves_a_named_job_as_it_was(start_daemon, new_session):
    daemon = start_daemon()
    session = fill(new_session().open("kept", share=True))
    session.step()
    session.call(write=HALF_A_GRADIENT)
    with pytest.raises(Refused, match="only 200 of the 400 bytes"):
        session.step()
    memory, before = [bytes(each) for each in session.maps], ask(daemon, "GetJob", "kept")
    session.cut()

    wait_until(lambda: ask(daemon, "GetJob", "kept").state == "detached", "the job to detach")
    before.state, before.trainer_pid = "detached", 0
    after = ask(daemon, "GetJob", "kept")
    before.retention_seconds = after.retention_seconds
    assert after == before
    assert [bytes(each) for each in session.maps] == memory


def test_a_cut_stream_ends_an_unnamed_job(start_daemon, new_session):
    daemon = start_daemon()
    session = fill(new_session().open())
    session.call(write=HALF_A_GRADIENT)
    assert pool_use(daemon) > 0
    session.cut()
    wait_until(lambda: pool_use(daemon) == 0, "the refund")
    assert job_names(daemon) == []


def test_a_stream_can_be_cut_at_any_point(start_daemon, new_session):
    daemon = start_daemon()
    requests = [
        {"open": pb.Open(rule="adamw", share_memory=True)},
        {"declare": pb.Declare(groups=[pb.Group()], tensors=[tensor(1 << 19)])},
        {"write": pb.Write(buffer="gradient", data=bytes(2 << 20))},
        {"step": pb.Step(number=1, groups=[pb.Group()], ready=[0])},
        {"read": pb.Read(buffer="weights", size=2 << 20)},
        {"close": pb.Close()},
    ]
    for answered in range(len(requests)):
        session = new_session()
        for request in [{}, *requests]:
            session.send(**request)
        for _ in range(answered + 1):
            next(session.responses)
        session.cut()
    wait_until(lambda: not job_names(daemon) and pool_use(daemon) == 0, "the jobs to end")
    assert_serves(daemon)


def test_a_trainers_death_is_seen_while_its_child_holds_the_socket(start_daemon, new_trainer):
    daemon = start_daemon()
    trainer = new_trainer(prelude="import ctypes")
    # The C library's fork runs none of Python's handlers. The child ends with its input.
    trainer.stdin.write(
        "ctypes.CDLL(None)._Fork() or (os.write(1, b'\\n'), os.read(0, 1), os._exit(0))\n"
    )
    trainer.stdout.readline()
    trainer.stdout.readline()
    assert job_names(daemon) == [trainer.job]
    trainer.kill()
    wait_until(lambda: not job_names(daemon) and pool_use(daemon) == 0, "the job to end")


def test_a_ticket_works_once_and_only_when_right(daemon, new_session):
    opened = new_session().call(open=pb.Open(rule="sgd", share_memory=True))
    ticket = opened.ticket
    assert len(ticket) == 16
    assert fetch_files(daemon.socket, MAGIC + ticket[:-1] + bytes([ticket[-1] ^ 1])) == []
    assert fetch_files(daemon.socket, b"GRADDFD9" + ticket) == []
    fds = fetch_files(daemon.socket, MAGIC + ticket)
    for fd in fds:
        os.close(fd)
    assert len(fds) == 5 + opened.disk_files
    assert fetch_files(daemon.socket, MAGIC + ticket) == []


def test_a_ticket_ends_with_its_job(daemon, new_session):
    session = new_session()
    ticket = session.call(open=pb.Open(rule="sgd", share_memory=True)).ticket
    session.close()
    assert fetch_files(daemon.socket, MAGIC + ticket) == []
    assert session.call(open=pb.Open(rule="sgd")).ticket == b""


def test_the_files_cannot_be_shrunk_or_sealed(new_session):
    session = fill(new_session().open(share=True))
    for fd in session.fds:
        with pytest.raises(PermissionError) as failure:
            os.ftruncate(fd, 0)
        assert failure.value.errno == errno.EPERM
        with pytest.raises(PermissionError):
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
    assert session.step().updated


def test_garbage_in_the_shared_memory_is_only_refused(daemon, new_session):
    session = fill(new_session().open(share=True))
    for mapping in session.maps:
        mapping[:] = b"\xff" * len(mapping)
    with pytest.raises(Refused, match="load a valid state"):
        session.step()
    assert ask(daemon, "GetJob", session.name).state == "attached"


@pytest.mark.parametrize(
    "words", [b"", b"GRADD", b"PRI * HTTP/2.0\r\n", b"POST / HTTP/1.1\r\n\r\n"]
)
def test_a_client_that_stops_speaking_holds_up_nobody(daemon, words):
    with socket.socket(socket.AF_UNIX) as mute:
        mute.connect(daemon.socket)
        mute.sendall(words)
        assert_serves(daemon)


def test_a_client_that_never_reads_holds_up_nobody(start_daemon, new_session):
    daemon = start_daemon()
    deaf = new_session().open()
    deaf.declare(tensor(1 << 19))
    for _ in range(500):
        deaf.send(read=pb.Read(buffer="weights", size=2 << 20))
    deaf.send(restore=pb.Progress(completed_steps=7))
    assert_serves(daemon)
    assert ask(daemon, "GetJob", deaf.name).completed_steps == 0, "its answers were all queued"
    ask(daemon, "RemoveJob", deaf.name)
    assert pool_use(daemon) == 0
    deaf.cut()
