import contextlib

import pytest

import gradd


@pytest.fixture
def manager():
    """Makes a manager on its own from settings, and closes it after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda job=None, **settings: stack.enter_context(
            gradd.SparseUpdateManager(settings, job=job)
        )
