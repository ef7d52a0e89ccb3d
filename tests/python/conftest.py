import contextlib
import gc
import os

import pytest

from daemons import Daemon
from threads import one_thread  # noqa: F401

# Before grpcio is imported. Its fork handlers restart its threads in a child that is about to exec,
# and now and then crash it. No test uses a channel across a fork.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"


def pytest_collection_finish():
    """Or else every full collection would go through the million objects that imports have made."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared_daemon():
    daemon = Daemon()
    yield daemon
    assert daemon.process.poll() is None, daemon.log()
    daemon.stop()


@pytest.fixture(autouse=True)
def daemon(shared_daemon, monkeypatch):
    """The daemon that clients find, so that no test can reach one that it did not start."""
    monkeypatch.setenv("GRADD_SOCKET", shared_daemon.socket)
    return shared_daemon


@pytest.fixture
def start_daemon(monkeypatch):
    """Starts a daemon for this test alone, and points clients at it."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            started = Daemon(*arguments, **options)
            stack.callback(started.stop)
            monkeypatch.setenv("GRADD_SOCKET", started.socket)
            return started

        yield start
