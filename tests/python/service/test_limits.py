"""The pool, max_jobs and the limits of common/bounds.h: each is reachable, and none is passed."""

import resource
import threading
from pathlib import Path

import grpc
import pytest
from generated_client import (
    Code,
    Refused,
    ask,
    assert_serves,
    connect,
    fill,
    groups,
    job_names,
    pb,
    pool_use,
    stubs,
    tensor,
)

from daemons import wait_until

MIB = 1 << 20


def pool_of(megabytes):
    return {"memory": {"hierarchical_memory": {"levels": [{"capacity_mb": megabytes}]}}}


def resident_bytes(daemon):
    pages = Path(f"/proc/{daemon.process.pid}/statm").read_text().split()[1]
    return int(pages) * 4096


def test_a_full_pool_refuses_tensors_and_state_until_there_is_room(start_daemon, new_session):
    daemon = start_daemon(config=pool_of(4))
    first = fill(new_session().open(), 100_000)
    second = fill(new_session().open(), 150_000)
    before = second.contents(), pool_use(daemon)

    with pytest.raises(Refused, match=r"needs 1\.5 MiB more, and .* of 4\.0 MiB") as refusal:
        second.declare(tensor(100_000))
    assert refusal.value.code == Code.RESOURCE_EXHAUSTED
    with pytest.raises(Refused, match="is full"):
        second.step(groups=groups({"amsgrad": 1}))
    assert (second.contents(), pool_use(daemon)) == before

    first.close()
    assert second.step(groups=groups({"amsgrad": 1})).updated


def test_a_declaration_that_cannot_be_mapped_changes_nothing(start_daemon, new_session):
    daemon = start_daemon()
    session = fill(new_session().open())
    runner = ask(daemon, "GetJob", session.name).runner_pid
    resource.prlimit(runner, resource.RLIMIT_FSIZE, (8 * MIB, 8 * MIB))
    before = session.contents(), pool_use(daemon)

    session.hypers = [{"amsgrad": 1}]
    with pytest.raises(Refused, match="ulimit -f") as refusal:
        session.declare(tensor(MIB))
    assert refusal.value.code == Code.RESOURCE_EXHAUSTED
    assert (session.contents(), pool_use(daemon)) == before
    session.declare(tensor(10))
    assert session.step(ready=[0]).updated


def test_max_jobs(start_daemon, new_session):
    start_daemon(config={"max_jobs": 2})
    first = new_session().open()
    new_session().open()
    third = new_session()
    with pytest.raises(Refused, match="raise max_jobs") as refusal:
        third.open()
    assert refusal.value.code == Code.RESOURCE_EXHAUSTED
    first.close()
    assert fill(third.open()).step().updated


def test_the_longest_names_shape_config_and_read_are_served(new_session):
    session = new_session()
    config = "{}".ljust(MIB)
    assert session.call(open=pb.Open(name="n" * 128, rule="sgd", config=config)).name == "n" * 128
    session.declare(tensor(*[2] * 15, 32, name="t" * 255))
    session.call(write=pb.Write(buffer="weights", data=b"\1" * (4 * MIB - 64)))
    assert session.call(read=pb.Read(buffer="weights", size=2 * MIB)).data == b"\1" * (2 * MIB)


def test_the_most_tensors_and_groups(start_daemon, new_session):
    start_daemon()
    session = new_session().open(rule="sgd", share=True)
    declare = pb.Declare(groups=groups(*[{}] * 8192), tensors=[tensor(group=8191)] * 8192)
    for _ in range(16):
        last = session.call(declare=declare).tensors[-1]
    assert last.tensor == 2**17 - 1
    session.hypers = [{}] * 8192
    with pytest.raises(Refused, match="at most 131072 tensors"):
        session.declare(tensor())
    assert session.step(ready=range(2**17)).updated


def test_the_largest_answer_to_a_declaration_fits_a_message(new_session):
    config = {"memory": {"gradient_accumulation": {"accumulation_steps": 2}}}
    session = new_session().open(config=config)
    declared = session.declare(*[tensor(64, dtype=pb.DTYPE_BFLOAT16)] * 8192)
    for buffer in (buffer for layout in declared.tensors for buffer in layout.buffers):
        buffer.size, buffer.offset = 2**42, 2**48
    assert declared.ByteSize() < 4 * MIB - 64


@pytest.mark.slow
def test_the_most_declarations(start_daemon, new_session):
    start_daemon()
    session = new_session().open(rule="sgd")
    for _ in range(4096):
        session.send(declare=pb.Declare(groups=groups({}), tensors=[tensor(0)]))
    assert [session.receive().tensors[0].tensor for _ in range(4096)] == list(range(4096))
    with pytest.raises(Refused, match="at most 4096 times"):
        session.declare(tensor())
    assert session.step(ready=range(4096)).updated


def test_calls_beyond_a_connections_limit_wait(daemon):
    finish = threading.Event()

    def one_request():
        yield pb.Request()
        finish.wait(60)

    with connect(daemon.socket) as channel:
        try:
            calls = [stubs.TrainerStub(channel).Session(one_request()) for _ in range(128)]
            assert all(next(call).HasField("error") for call in calls)
            status = stubs.OperatorStub(channel).Status.future(pb.StatusRequest(), timeout=60)
            with pytest.raises(grpc.FutureTimeoutError):
                status.result(0.3)
            assert_serves(daemon)
        finally:
            finish.set()
        assert status.result().pid == daemon.process.pid


def test_an_oversized_message_ends_only_its_session(start_daemon, new_session):
    daemon = start_daemon()
    session = fill(new_session().open("kept", share=True))
    before = session.contents(), pool_use(daemon)
    with pytest.raises(grpc.RpcError) as failure:
        session.call(write=pb.Write(buffer="weights", data=b"\1" * (4 * MIB)))
    assert failure.value.code() == Code.RESOURCE_EXHAUSTED
    wait_until(lambda: ask(daemon, "GetJob", "kept").state == "detached", "the session to end")
    assert (session.contents(), pool_use(daemon)) == before
    assert_serves(daemon)


def test_a_huge_message_is_not_kept(start_daemon, new_session):
    daemon = start_daemon(sanitized=False)  # ASan holds freed memory back
    with pytest.raises(grpc.RpcError) as failure:
        new_session().call(bytes(200 * MIB))
    assert failure.value.code() == Code.RESOURCE_EXHAUSTED
    wait_until(lambda: resident_bytes(daemon) < 100 * MIB, "the memory to be returned")
    assert_serves(daemon)


def test_a_compressed_message_is_refused(daemon, new_session):
    session = new_session(compression=grpc.Compression.Gzip)
    with pytest.raises(grpc.RpcError, match="gzip") as failure:
        session.call(open=pb.Open(name="zipped", rule="sgd", config="{}".ljust(MIB)))
    assert failure.value.code() == Code.UNIMPLEMENTED
    assert "zipped" not in job_names(daemon)
    assert_serves(daemon)
