"""A fixture that the tests on the CPU share with those on a GPU."""

import sys

import pytest


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, torch's spinning threads make small models many times slower."""
    torch = sys.modules.get("torch")  # the service's tests do without it
    threads = torch and torch.get_num_threads()
    if torch:
        torch.set_num_threads(1)
    yield
    if torch:
        torch.set_num_threads(threads)
