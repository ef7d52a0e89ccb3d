import contextlib

import pytest
import torch
from nodes import Node


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def start_node(monkeypatch):
    """Starts a daemon with levels of its own. References still train on the shared one."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            node = Node(*arguments, **options)
            stack.callback(node.stop)
            return node

        yield start
