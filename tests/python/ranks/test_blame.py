"""A rank whose exchange fails closes its connections, which fails the others' exchanges too. Only
the first is the cause, however slowly the word of it travels."""

import contextlib
import socket
import threading
import time

import pytest
from launcher import alone, assert_replicas, checked, make, parallel, train

import gradd
from gradd._job import Job


def relay(source, target, delay):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            time.sleep(delay)
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def slow_down_link(scope, to_coordinator=0.0, from_coordinator=0.0):
    """In a rank. Its gradients still take the direct way."""
    listener, call = socket.create_server(("127.0.0.1", 0)), Job.call
    own_port = listener.getsockname()[1]

    def connect(port):
        with listener:
            near, _ = listener.accept()
        far = socket.create_connection(("127.0.0.1", port))
        threading.Thread(target=relay, args=(near, far, to_coordinator), daemon=True).start()
        relay(far, near, from_coordinator)

    def detour(job, name, *arguments):
        if name == "join" and (team := arguments[0]).port != own_port:
            threading.Thread(target=connect, args=(team.port,), daemon=True).start()
            team.port = own_port
        return call(job, name, *arguments)

    Job.call = detour


def test_the_cause_is_not_overtaken_by_a_closed_connection(launch, start_nodes):
    nodes = start_nodes(2)
    ranks = launch(nodes)
    ranks.run(slow_down_link, to_coordinator=0.1, only=[1])
    config = parallel(max_retries=0)
    config["communication"]["compression"] = {"method": "top_k"}
    ranks.run(make, config=config)
    nodes[0].fault.write_text("payload 0 999".ljust(64))
    for outcome in ranks.outcomes(train, 1):
        with pytest.raises(gradd.PeerLostError, match=r"^rank 1 .* 1 attempt .* checksum is wrong"):
            raise outcome


def test_a_rank_that_hears_late_of_anothers_failure_stays(launch, start_nodes):
    nodes = start_nodes(3)
    ranks = launch(nodes)
    ranks.run(slow_down_link, from_coordinator=0.1, only=[1])
    nodes[2].fault.write_text("exchange 1 1".ljust(64))  # as soon as it has connected
    *others, lost = ranks.outcomes(make, config=parallel(max_retries=0, min_ranks=2))
    with pytest.raises(gradd.PeerLostError, match=r"^rank 2 could not .* gone on without it"):
        raise lost
    assert checked(others) == [0, 0]
    assert_replicas(ranks.run(train, 1, only=[0, 1]), alone([range(2)]))
