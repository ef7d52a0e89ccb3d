import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import grpc
import pytest
from generated_client import Refused, Session, spawn_trainer


@pytest.fixture
def new_session(daemon):
    """Starts a session with the daemon that clients now find. Its job ends with the test."""
    sessions = []

    def start(**options):
        sessions.append(Session(os.environ["GRADD_SOCKET"], **options))
        return sessions[-1]

    yield start
    for session in sessions:
        with contextlib.suppress(Refused, grpc.RpcError, StopIteration):
            session.close()
        session.cut()


@pytest.fixture
def new_trainer(daemon):
    """Starts a trainer in a process of its own, which is killed after the test."""
    with contextlib.ExitStack() as stack:

        def start(name="", prelude=""):
            process = spawn_trainer(os.environ["GRADD_SOCKET"], name, prelude)
            stack.enter_context(process)
            stack.callback(process.kill)
            assert process.job, "the trainer failed to start"
            return process

        yield start


@pytest.fixture
def scratch():
    """A directory that is shallow enough for a socket, and that other users can enter."""
    directory = Path(tempfile.mkdtemp(prefix="gradd-test-"))
    directory.chmod(0o755)
    yield directory
    shutil.rmtree(directory)
