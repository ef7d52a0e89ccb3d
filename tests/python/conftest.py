import collections
import contextlib
import gc
import os
import signal

import pytest

from daemons import Daemon
from threads import one_thread  # noqa: F401

# Before grpcio is imported. Its fork handlers restart its threads in a child that is about to exec,
# and now and then crash it. No test uses a channel across a fork.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

# A shell starts a background job with Ctrl-C ignored, and nohup ignores SIGHUP. Daemons would
# inherit both.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

gc.disable()  # until the imports are done


# These test the Python package, in thousands of jobs, whose runners a sanitizer is slow to start.
WITH_OPTIMISED_DAEMON = {"activations", "dropin", "planning"}

# Few tests that take long.
EARLY = ["test_soak.py", "test_isas.py"]


def pytest_collection_modifyitems(config, items):
    """Hands xdist's workers the long files first, so that they all end at about the same time."""
    if not hasattr(config, "workerinput"):
        return
    sizes = collections.Counter(item.path for item in items)

    def turn(item):
        name = item.path.name
        return EARLY.index(name) if name in EARLY else len(EARLY), -sizes[item.path], item.path

    items.sort(key=turn)


def pytest_collection_finish():
    """Or else every full collection would go through the million objects that imports have made."""
    gc.collect()
    gc.freeze()
    gc.enable()


def serve(**options):
    daemon = Daemon(**options)
    yield daemon
    assert daemon.process.poll() is None, daemon.log()
    daemon.stop()


@pytest.fixture(scope="session")
def sanitized_daemon():
    yield from serve()


@pytest.fixture(scope="session")
def optimised_daemon():
    yield from serve(sanitized=False)


@pytest.fixture(autouse=True)
def daemon(request, monkeypatch):
    """The daemon that clients find, so that no test can reach one that it did not start."""
    optimised = request.path.parent.name in WITH_OPTIMISED_DAEMON
    shared = request.getfixturevalue("optimised_daemon" if optimised else "sanitized_daemon")
    monkeypatch.setenv("GRADD_SOCKET", shared.socket)
    return shared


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
