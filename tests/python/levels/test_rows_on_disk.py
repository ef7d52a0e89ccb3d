"""Sparse gradients with state on disk, and with runners and daemons that die."""

import contextlib
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "dropin"))

from lookups import LAZY, assert_same_job, drive, gradient, params_of, tables
from twins import accumulating

import gradd

pytestmark = pytest.mark.skipif(
    "GRADD_BUILD_SANITIZED" not in os.environ, reason="only ./dev test builds the fault points"
)

LARGE = [(40_000, 100), (900, 10)]
MAPPED = {"memory": {"memory_mapping": {"page_size": 1 << 20}}}


def pair(node, recipe, shapes, config=None, **more):
    """A job on the node, and one in RAM."""
    rule, options = LAZY[recipe]
    plain = None if config is MAPPED else config
    return (
        node.optimizer(tables(shapes), rule, config=config, **options, **more),
        getattr(gradd, rule)(tables(shapes), config=plain, **options, **more),
    )


@pytest.mark.parametrize(
    ("recipe", "config", "ram"),
    [("SparseAdam", None, 34), ("SparseAdam", accumulating(2), 34), ("momentum", MAPPED, 34)],
    ids=["spilled", "accumulating", "mapped"],
)
def test_state_on_disk_gives_the_same_bits(start_node, recipe, config, ram):
    node = start_node(ram)
    optimizer, reference = pair(node, recipe, LARGE, config, max_grad_norm=1.0)
    assert optimizer.stats()["spilled_bytes"] > 10 << 20
    for step, count in enumerate([300, 2, 0, 3000]):
        if count == 3000:
            node.crash_at("page-written", 3)
        drive(optimizer, [step], count=count)
        drive(reference, [step], count=count)
    assert node.has_crashed()
    assert_same_job(optimizer, reference)


@pytest.mark.parametrize(("window", "most"), [(1, 2), (2, 12)])
def test_only_the_pages_with_rows_are_read(start_node, window, most):
    node = start_node(32)
    options = {"config": accumulating(window), "max_grad_norm": 1.0}
    optimizer = node.optimizer(tables(LARGE[:1]), "SparseAdam", **options)
    assert optimizer.stats()["spilled_bytes"] > (8 + 16 * window) << 20
    drive(optimizer, range(window), count=1)
    with node.failing("page-read", count=0) as reads:
        drive(optimizer, range(window, 2 * window), count=1)
        assert 0 < reads() <= most


@pytest.mark.parametrize("recipe", ["SparseAdam", "momentum"])
def test_a_runner_dies_anywhere_in_a_step(start_node, recipe):
    node = start_node(100, disks=())
    config = accumulating(2) | {"precision": {"state": "int8"}} if recipe == "momentum" else None
    optimizer, reference = pair(node, recipe, [(9000, 100), (900, 10)], config)
    points = [("row", 0), ("row", 700), ("row", 40), ("decided", 0), ("row", 5), ("counting", 1)]
    for step, (point, passes) in enumerate(points):
        node.crash_at(point, passes)
        drive(optimizer, [step])
        assert node.has_crashed()
    assert_same_job(optimizer, drive(reference, range(len(points))))


def test_runners_and_daemons_are_killed_at_random(start_node):
    node = start_node(200, disks=())
    optimizer, reference = pair(node, "SparseAdam", LARGE[:1])
    rows = gradient(LARGE[0], 0, 60_000)
    for each in optimizer, reference:
        params_of(each)[0].grad = rows
        each.step()
    with ThreadPoolExecutor(1) as thread:
        for step in range(6):
            stats = optimizer.stats()
            stepping = thread.submit(optimizer.step)
            with contextlib.suppress(TimeoutError):
                stepping.exception((step + 2) / 7 * stats["last_step_seconds"])
            if step % 3 == 2:
                node.restart()
            else:
                os.kill(stats["runner_pid"], signal.SIGKILL)
            stepping.result()
            reference.step()
    assert optimizer.stats()["bytes_by_level"] == node.used()
    assert node.used()["ram"] == sum(reference.stats()["bytes_by_level"].values())
    assert_same_job(optimizer, reference)
