import contextlib

import pytest
from launcher import Ranks

from daemons import Daemon


@pytest.fixture
def stack():
    with contextlib.ExitStack() as exits:
        yield exits


@pytest.fixture(scope="module")
def nodes():
    started = [Daemon("--threads", "1") for _ in range(2)]
    yield started
    for node in started:
        node.stop()


@pytest.fixture
def launch(daemon, stack):
    """Starts that many ranks on the shared daemon, or one on each of these nodes."""

    def start(nodes, store=None):
        nodes = [daemon] * nodes if isinstance(nodes, int) else nodes
        ranks = Ranks([node.socket for node in nodes], store)
        stack.callback(ranks.kill)
        return ranks

    return start


@pytest.fixture
def start_nodes(stack, tmp_path):
    """Each has a `crash` and a `fault` file (common/crash.h)."""

    def start(count):
        nodes = []
        for index in range(count):
            crash, fault = tmp_path / f"crash{index}", tmp_path / f"fault{index}"
            files = {"GRADD_CRASH_FILE": str(crash), "GRADD_FAULT_FILE": str(fault)}
            nodes.append(Daemon("--threads", "1", env=files))
            nodes[-1].crash, nodes[-1].fault = crash, fault
            stack.callback(nodes[-1].stop)
        return nodes

    return start
