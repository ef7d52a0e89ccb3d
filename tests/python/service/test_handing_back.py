"""A job outlives its daemon: its trainer, or the service manager, gives it to the next one."""

import fcntl
import json
import os
import random
import struct

import pytest
from generated_client import (
    Code,
    Refused,
    ask,
    assert_serves,
    fill,
    hand_back,
    job_names,
    pb,
    pool_use,
    tensor,
    written_spans,
)

from daemons import wait_until, with_asan
from manager import Service


def stepped_job(new_session, name="run"):
    session = fill(new_session().open(name, share=True))
    session.declare(tensor(3, 5, dtype=pb.DTYPE_BFLOAT16, order=[1, 0]), tensor(0))
    session.answer = session.step()
    return session


def reopen(new_session, old):
    session = new_session()
    session.call(open=pb.Open(id=old.opened.id, declarations=2))
    return session


def copy_files(session):
    """The job's files as its owner could forge them."""
    copies = []
    for fd in session.files():
        copies.append(copy := os.memfd_create("copy", os.MFD_ALLOW_SEALING))
        size = os.fstat(fd).st_size
        os.ftruncate(copy, size)
        for start, end in written_spans(fd):
            os.pwrite(copy, os.pread(fd, end - start, start), start)
        fcntl.fcntl(copy, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
    return copies


@pytest.mark.parametrize("name", ["run", ""])
@pytest.mark.parametrize("kill", [True, False], ids=["killed", "stopped"])
def test_a_trainer_hands_its_job_to_a_new_daemon(start_daemon, new_session, name, kill):
    first = start_daemon()
    old = stepped_job(new_session, name)
    charged = pool_use(first)
    (first.process.kill if kill else first.process.terminate)()
    first.process.wait()

    second = start_daemon()
    with pytest.raises(Refused, match="hand it back"):
        reopen(new_session, old)
    assert hand_back(second.socket, old.opened.id, old.files()) == (Code.OK, "")
    assert hand_back(second.socket, old.opened.id, old.files())[0] == Code.ALREADY_EXISTS
    session = reopen(new_session, old)
    assert pool_use(second) == charged
    twin = stepped_job(new_session, "twin")
    old.steps = 0
    assert session.call(step=old.next_step()) == old.answer
    old.steps = 1
    assert session.call(step=old.next_step()) == twin.step()
    assert old.floats(0).tobytes() == twin.floats(0).tobytes()


def test_a_removed_job_does_not_come_back(start_daemon, new_session):
    daemon = start_daemon()
    old = stepped_job(new_session)
    ask(daemon, "RemoveJob", "run")
    code, message = hand_back(daemon.socket, old.opened.id, old.files())
    assert (code, "was removed" in message, job_names(daemon)) == (Code.ABORTED, True, [])


def test_a_job_that_does_not_fit_is_refused_and_stays_whole(start_daemon, new_session):
    start_daemon()
    old = fill(new_session().open("run", share=True), 1 << 18)
    small = start_daemon(
        config={"memory": {"hierarchical_memory": {"levels": [{"capacity_mb": 1}]}}}
    )
    code, message = hand_back(small.socket, old.opened.id, old.files())
    assert (code, "is full" in message, pool_use(small)) == (Code.RESOURCE_EXHAUSTED, True, 0)
    assert old.step().updated


def test_files_that_are_not_a_jobs_are_refused(start_daemon, new_session, tmp_path):
    start_daemon()
    old = stepped_job(new_session)
    daemon = start_daemon()
    files = old.files()
    plain = os.open(tmp_path / "plain", os.O_RDWR | os.O_CREAT)
    unsealed = os.memfd_create("unsealed")
    newer = copy_files(old)
    os.pwrite(newer[3], struct.pack("<I", 2), 8)
    for fds, message in [
        ([], "0 arrived"),
        (files[:3], "3 arrived"),
        ([*files[:3], plain], "file 3 is not shared memory"),
        ([unsealed, *files[1:]], "file 0 is not shared memory"),
        (files[::-1], "not a job's"),
        ([files[0], files[1], files[0], files[3]], "declaration 0 is damaged"),
        (newer, "format 2, and this gradd reads format 1"),
    ]:
        assert message in hand_back(daemon.socket, old.opened.id, fds)[1]
    for fd in plain, unsealed, *newer:
        os.close(fd)
    assert (job_names(daemon), pool_use(daemon)) == ([], 0)


def test_arrays_that_overlap_are_refused(start_daemon, new_session):
    start_daemon()
    old = new_session().open("run", share=True)
    first, second = old.declare(tensor(16), tensor(16)).tensors
    copies = copy_files(old)
    offsets = [struct.pack("<Q", it.buffers[0].offset) for it in (first, second)]
    for start, end in written_spans(copies[3]):
        os.pwrite(copies[3], os.pread(copies[3], end - start, start).replace(*offsets), start)
    daemon = start_daemon()
    code, message = hand_back(daemon.socket, old.opened.id, copies)
    for copy in copies:
        os.close(copy)
    assert (code, "overlaps another" in message) == (Code.INVALID_ARGUMENT, True)
    assert (job_names(daemon), pool_use(daemon)) == ([], 0)


def test_damaged_memory_harms_nobody_else(start_daemon, new_session):
    start_daemon()
    old = stepped_job(new_session)
    daemon = start_daemon(env=with_asan("handle_segv=0:handle_sigbus=0"))
    control = old.files()[3]
    # Only the bytes that are in use, or nearly every change would fall on nothing.
    places = [
        start + i
        for start, end in written_spans(control)
        for i, byte in enumerate(os.pread(control, end - start, start))
        if byte and not 0x20 < byte < 0x7F
    ]
    draw = random.Random(0)
    outcomes = set()
    for _ in range(150):
        copies = copy_files(old)
        for _ in range(draw.randint(1, 3)):
            noise = bytes([draw.choice([0, 0xFF, 0x80, draw.randrange(256)])])
            os.pwrite(copies[3], noise, draw.choice(places) + draw.choice([0, 0, 1, 3, 7]))
        code, _ = hand_back(daemon.socket, old.opened.id, copies)
        outcomes.add(code)
        for fd in copies:
            os.close(fd)
        for name in job_names(daemon):
            ask(daemon, "RemoveJob", name)
        assert pool_use(daemon) == 0
    assert outcomes >= {Code.OK, Code.INVALID_ARGUMENT}
    assert_serves(daemon)


@pytest.fixture
def service(monkeypatch):
    with Service() as started:
        monkeypatch.setenv("GRADD_SOCKET", started.socket)
        yield started


@pytest.mark.parametrize("kill", [True, False], ids=["killed", "stopped"])
def test_a_detached_job_survives_in_the_store(service, new_session, kill):
    old = stepped_job(new_session)
    stepped_job(new_session, "")
    before = old.contents()
    old.cut()
    assert len(service.stored()) == files_of_a_job(
        service
    )  # an unnamed job has its trainer for that
    for _ in range(2):
        service.restart(kill=kill)
    assert [(job.name, job.state) for job in ask(service, "ListJobs").jobs] == [("run", "detached")]

    session = new_session().open("run", share=True)
    session.declare(tensor(100, name="w"))
    session.declare(tensor(3, 5, dtype=pb.DTYPE_BFLOAT16, order=[1, 0]), tensor(0))
    assert (session.opened.progress, session.contents()) == (old.answer.progress, before)
    session.close()
    assert service.stored() == {}


def test_a_live_trainer_finds_its_job_already_back(service, new_session):
    old = stepped_job(new_session)
    service.restart()
    assert reopen(new_session, old).call(step=old.next_step()).progress.completed_steps == 2


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_a_stored_job_keeps_its_owner(service, new_trainer):
    trainer = new_trainer("run", "os.setgid(4242); os.setuid(4141)")
    trainer.kill()
    service.restart()
    job = wait_until(lambda: (j := ask(service, "GetJob", "4141/run")).completed_steps and j, "it")
    status = os.stat(f"/proc/{job.runner_pid}/task/{job.runner_pid}")
    assert (job.uid, status.st_uid, status.st_gid) == (4141, 4141, 4242)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_stored_jobs_come_back_past_limits_that_were_lowered(service, new_session, new_trainer):
    large = fill(new_session().open("large", share=True), count=1 << 20)
    large.step()
    large.cut()
    for name in "ab":
        new_trainer(name, "os.setuid(4141)").kill()
    lower = {"max_jobs": 1, "quotas": {"jobs_per_user": 1, "per_job_mb": {"ram": 4}}}
    (service.directory / "lower.json").write_text(json.dumps(lower))
    service.restart("--config", str(service.directory / "lower.json"))
    assert sorted(job_names(service)) == ["a", "b", "large"]
    with pytest.raises(Refused, match="max_jobs"):
        new_session().open()


def files_of_a_job(service):
    return 4 + sum(level.kind == "disk" for level in ask(service, "Status").levels)


def test_a_store_that_overflowed_is_reported(monkeypatch, new_session):
    with Service(capacity=6) as service:
        monkeypatch.setenv("GRADD_SOCKET", service.socket)
        for name in "ab":
            stepped_job(new_session, name).cut()
        service.restart()
        assert job_names(service) == ["a"]
        assert "raise FileDescriptorStoreMax" in service.log()
        assert len(service.stored()) == files_of_a_job(service)
