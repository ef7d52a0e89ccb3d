"""Host, Join and Sync as a client of the protocol meets them, and strangers at a coordinator."""

import socket
import struct
from pathlib import Path

import pytest
from generated_client import Code, Refused, assert_serves, fill, pb

PARALLEL = {"strategy": "data_parallel"}
HELLO, ENDED = 1, 2


def join(hosted, rank=0, world_size=1, **fields):
    usual = {"address": "127.0.0.1", "port": hosted.port, "secret": hosted.secret}
    return pb.Join(rank=rank, world_size=world_size, **usual | fields)


@pytest.fixture
def hosting(new_session):
    def host(world_size=1):
        session = new_session().open(config=PARALLEL, share=True)
        return session, session.call(host=pb.Host(world_size=world_size, loopback=True))

    return host


def answer_to(hosted, data):
    with socket.create_connection(("127.0.0.1", hosted.port), timeout=60) as connection:
        connection.sendall(data)
        answer = b"".join(iter(lambda: connection.recv(4096), b""))
    assert not answer or struct.unpack("<II", answer[:8]) == (ENDED, len(answer) - 8)
    return answer[8:].decode()


def hello(secret, protocol=4, rank=1, world_size=2):
    return struct.pack("<II16sIII", HELLO, 28, secret, protocol, rank, world_size)


def test_strangers_are_refused_and_disturb_nobody(daemon, hosting, new_session):
    first, hosted = hosting(2)
    assert "secret" in answer_to(hosted, hello(bytes(16)))
    assert "speaks protocol 1" in answer_to(hosted, hello(hosted.secret, protocol=1))
    assert "rank 1 of 3" in answer_to(hosted, hello(hosted.secret, world_size=3))
    assert "rank 2 of 2" in answer_to(hosted, hello(hosted.secret, rank=2))
    assert "secret" in answer_to(hosted, struct.pack("<II", HELLO, 0))
    assert answer_to(hosted, b"GET / HTTP/1.1\r\n\r\n") == ""
    with pytest.raises(Refused, match="refused this rank's secret") as refusal:
        new_session().open(config=PARALLEL, share=True).call(
            join=join(hosted, 1, 2, secret=bytes(16))
        )
    assert refusal.value.code == Code.DEADLINE_EXCEEDED

    with socket.create_connection(("127.0.0.1", hosted.port)):  # one that says nothing
        second = new_session().open(config=PARALLEL, share=True)
        first.send(join=join(hosted, 0, 2))
        assert second.call(join=join(hosted, 1, 2)).rank == 1
        assert first.receive().world_size == 2
    assert_serves(daemon)


def test_only_loopback_is_listened_on_for_one_node(hosting):
    _, hosted = hosting()
    sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    listening = [row[1] for row in sockets if row[3] == "0A"]
    assert f"0100007F:{hosted.port:04X}" in listening


def test_calls_out_of_order_are_refused(hosting, new_session):
    session, hosted = hosting()
    fill(session)
    for kind, message in [
        ({"step": session.next_step()}, "send Join first"),
        ({"sync": pb.Sync()}, "send Join first"),
        ({"catch_up": pb.CatchUp()}, "send Join first"),
        ({"join": join(hosted, late=True)}, "lets a rank in late"),
        ({"join": join(hosted, address="localhost")}, "in numbers"),
        ({"join": join(hosted, port=65536)}, "in numbers"),
        ({"join": join(hosted, secret=b"")}, "in numbers"),
        ({"join": join(hosted, 1, 1)}, "no rank 1 among 1"),
        ({"join": join(hosted, 1, 2)}, "rank 0, and no other, sends Host"),
        ({"join": join(hosted, 0, 257)}, "1 to 256 ranks"),
    ]:
        with pytest.raises(Refused, match=message):
            session.call(**kind)
    session.call(join=join(hosted))
    with pytest.raises(Refused, match="no rank has a step to catch up with"):
        session.call(catch_up=pb.CatchUp(record_only=True))
    with pytest.raises(Refused, match="send Sync"):
        session.step()
    session.call(sync=pb.Sync())
    assert session.step().updated
    with pytest.raises(Refused, match="record_only first"):
        session.call(catch_up=pb.CatchUp())
    with pytest.raises(Refused, match="not in the job's memory"):
        session.call(catch_up=pb.CatchUp(record=pb.Span(offset=1 << 50, size=8)))
    assert session.step().updated
    with pytest.raises(Refused, match="shares memory"):
        new_session().open(config=PARALLEL).call(host=pb.Host(world_size=1))


def test_reads_of_the_whole_and_steps_of_shards_are_checked(hosting, new_session):
    replica, hosted = hosting()
    replica.call(join=join(hosted))
    fill(replica).call(sync=pb.Sync())
    replica.step()
    whole = {"buffer": "exp_avg", "size": 400, "whole": True}
    assert replica.call(read=pb.Read(**whole)).data == replica.read(0, "exp_avg")
    lone = fill(new_session().open(share=True))
    for session, kind, message in [
        (replica, {"read": pb.Read(**whole, offset=4)}, "not whole elements within"),
        (replica, {"read": pb.Read(**whole | {"buffer": "weights"})}, "leave `whole` out"),
        (replica, {"step": replica.next_step(shards=True)}, 'strategy "single"'),
        (lone, {"step": lone.next_step(shards=True)}, "send Join first"),
        (lone, {"step": lone.next_step(counted_elsewhere=[1])}, "no tensor 1"),
    ]:
        with pytest.raises(Refused, match=message):
            session.call(**kind)
