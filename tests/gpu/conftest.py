"""These tests run on a real GPU, or on the simulated driver that GRADD_SIM_LIBRARY names."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
sys.path.insert(0, str(Path(__file__).parents[1] / "python/dropin"))
sys.path.insert(0, str(Path(__file__).parents[1] / "python/ranks"))

from gpu_ranks import Node, close
from posing import SIMULATED, pose

from daemons import Daemon
from threads import one_thread  # noqa: F401


def pytest_collection_modifyitems(items):
    """GRADD_TEST_SHARE=2/4 keeps the second of every four tests, so that four can run at once."""
    number, count = map(int, os.environ.get("GRADD_TEST_SHARE", "1/1").split("/"))
    items[:] = items[number - 1 :: count]


@pytest.fixture(scope="session")
def driver():
    """What a daemon's environment needs in order to find the same GPUs as this process."""
    if not SIMULATED:
        assert torch.cuda.is_available(), "there is no GPU; run ./dev test, which simulates one"
        yield {}
        return
    with tempfile.TemporaryDirectory(prefix="gradd-sim-") as directory:
        os.environ["GRADD_SIM_DIR"] = directory
        library = Path(os.environ["GRADD_SIM_LIBRARY"]).parent
        yield {"LD_LIBRARY_PATH": f"{library}:{os.environ.get('LD_LIBRARY_PATH', '')}"}


@pytest.fixture(scope="session")
def gpu_daemon(driver):
    daemon = Daemon(env=driver, gpus=True)
    yield daemon
    assert daemon.process.poll() is None, daemon.log()
    daemon.stop()


@pytest.fixture(scope="session")
def nodes(driver):
    """Two daemons, for ranks."""
    with contextlib.ExitStack() as stack:
        started = []
        for number in range(2):
            started.append(Node(number, driver))
            stack.callback(started[-1].stop)
        yield started


@pytest.fixture
def use(request, nodes):
    """Gives the ranks of a `reused` fixture, and closes their optimizers after the test."""

    def ranks_of(name):
        ranks = request.getfixturevalue(name)
        request.addfinalizer(lambda: ranks.run(close))
        for node in nodes:
            node.collectives()
        return ranks

    return ranks_of


@pytest.fixture(autouse=True)
def daemon(gpu_daemon, monkeypatch):
    monkeypatch.setenv("GRADD_SOCKET", gpu_daemon.socket)
    if SIMULATED:
        pose(monkeypatch.setattr)
    return gpu_daemon


@pytest.fixture
def start_daemon(driver, monkeypatch):
    """Starts a daemon for this test alone, and points clients at it."""
    with contextlib.ExitStack() as stack:

        def start(*, gpus=True, **options):
            started = Daemon(env=driver, gpus=gpus, **options)
            stack.callback(started.stop)
            monkeypatch.setenv("GRADD_SOCKET", started.socket)
            return started

        yield start
