import contextlib

import pytest
import torch

import gradd


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def manager():
    """Makes a manager on its own from settings, and closes it after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda job=None, **settings: stack.enter_context(
            gradd.SparseUpdateManager(settings, job=job)
        )
