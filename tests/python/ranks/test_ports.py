"""communication.port_range."""

import contextlib
import os
import socket
from pathlib import Path

import pytest
from launcher import alone, assert_replicas, make, parallel, parameters, train

import gradd

SHAPES = [(5000,)]
LISTENING, PORTS = "0A", 12


def within(ports):
    return parallel() | {"communication": {"port_range": ports}}


@pytest.fixture
def taken():
    """Sockets that listen on a run of loopback ports, below those that the kernel hands out."""
    for first in range(20_000 + os.getpid() % 500 * PORTS, 32_000, PORTS):
        with contextlib.ExitStack() as stack:
            try:
                servers = [socket.create_server(("127.0.0.1", first + i)) for i in range(PORTS)]
            except OSError:
                continue
            yield {server.getsockname()[1]: stack.enter_context(server) for server in servers}
            return


def connections_of(node):
    """Each one's state, and its two ports."""
    [job] = node.ask("jobs")
    own = {os.readlink(fd) for fd in Path(f"/proc/{job['runner_pid']}/fd").iterdir()}
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return [
        (row[3], {int(address.split(":")[1], 16) for address in row[1:3]})
        for row in rows
        if f"socket:[{row[9]}]" in own
    ]


def test_every_connection_is_to_a_port_of_the_range(launch, start_nodes, taken):
    free = sorted(taken)[2:9]  # the coordinator's, and two for each rank
    for port in free:
        taken[port].close()
    nodes = start_nodes(3)
    ranks = launch(nodes)
    ranks.run(make, config=within(f"{min(taken)}-{max(taken)}"), shapes=SHAPES)
    assert_replicas(ranks.run(train, 2), alone([range(3)] * 2, shapes=SHAPES))
    connections = [each for node in nodes for each in connections_of(node)]
    assert [ports for state, ports in connections if state == LISTENING] == [{0, free[-1]}]
    assert len(connections) == 1 + 2 * 3 + 2 * 3
    assert all(ports & set(free) for _, ports in connections)


def test_a_range_that_is_used_up_is_named(launch, taken):
    options = {"config": within([min(taken), max(taken)]), "shapes": SHAPES}
    with pytest.raises(gradd.Error, match=f"any port of communication.port_range, {min(taken)}"):
        gradd.SGD(parameters(shapes=SHAPES), config=options["config"])
    for port in sorted(taken)[:2]:
        taken[port].close()
    for outcome in launch(2).outcomes(make, **options):
        with pytest.raises(gradd.PeerLostError, match=r"port_range, [-\d]+, has too few free"):
            raise outcome


@pytest.mark.parametrize("ports", ["9-8", "0-5", "1-65536", "1.5-3", "7", 7, [1], "a-b"])
def test_what_is_no_range_is_refused(ports):
    with pytest.raises(
        gradd.InvalidArgumentError, match=r"port_range must be .* a first and a last"
    ):
        gradd.SGD(parameters(shapes=SHAPES), config=within(ports))
