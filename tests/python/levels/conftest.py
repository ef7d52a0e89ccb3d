import contextlib

import pytest
from nodes import Node


@pytest.fixture
def start_node(monkeypatch):
    """Starts a daemon with levels of its own. References still train on the shared one."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            node = Node(*arguments, **options)
            stack.callback(node.stop)
            return node

        yield start
