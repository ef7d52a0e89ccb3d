"""Residuals on disk, and across the death of a runner or a daemon."""

import os
from unittest import mock

import pytest
import torch
from nodes import MIB, assert_same, drive, in_ram, noise, parameters

import gradd

SPARSE = {"enabled": True, "sparsity_threshold": 0.5, "adaptive_threshold": True}
CONFIG = {"sparse": SPARSE, "memory": {"gradient_accumulation": {"accumulation_steps": 2}}}
SMALL = [(600, 500), (77,), (0,), (9000,)]
POINTS = [
    ("inspecting", 3),
    ("decided", 1),
    ("committed", 1),
    ("feeding-back", 30),
    ("applying", 4),
    ("applied", 1),
    ("counted", 1),
    ("publishing", 1),
]


def statistics(manager):
    each = manager.get_compression_statistics()
    return each, [manager.get_parameter_statistics(name) for name in each]


def test_six_arrays_on_disk_have_the_bits_of_a_job_in_ram(start_node):
    node, options = start_node(36), {"dtype": torch.float16, "amsgrad": True, "config": CONFIG}
    optimizer = node.optimizer(parameters(dtype=torch.float16), amsgrad=True, config=CONFIG)
    drive(optimizer, range(2))
    node.crash_at("feeding-back", 500)
    drive(optimizer, range(2, 4))
    assert node.has_crashed()
    assert optimizer.stats()["spilled_bytes"] > 85 * MIB
    reference = in_ram(range(4), **options)
    assert_same(optimizer, reference)
    assert statistics(optimizer.sparse) == statistics(reference.sparse)


def test_a_step_is_sifted_once_wherever_its_runner_dies(start_node):
    node = start_node(200)
    optimizer = node.optimizer(parameters(SMALL), config=CONFIG)
    for window, (point, passes) in enumerate(POINTS):
        node.crash_at(point, passes)
        drive(optimizer, range(2 * window, 2 * window + 2))
        assert node.has_crashed(), point
    reference = in_ram(range(2 * len(POINTS)), SMALL, config=CONFIG)
    assert_same(optimizer, reference)
    assert statistics(optimizer.sparse) == statistics(reference.sparse)


@pytest.mark.parametrize("blocks", [False, True])
def test_a_gradient_is_processed_once_whoever_dies(start_node, blocks):
    node, settings = start_node(200), {"sparsity_threshold": 8 if blocks else 1, "block_size": 8}
    with mock.patch.dict(os.environ, GRADD_SOCKET=node.socket):
        own = gradd.SparseUpdateManager(settings)
    with own, gradd.SparseUpdateManager(settings) as twin:
        own.set_parameter_threshold("w", settings["sparsity_threshold"] * 1.01)
        twin.set_parameter_threshold("w", settings["sparsity_threshold"] * 1.01)
        for step, (point, passes) in enumerate(POINTS):
            node.crash_at(point, passes if point in ("inspecting", "feeding-back") else 0)
            gradient = noise(SMALL[0], step).bfloat16()
            results = [
                (each.process_gradient_block_sparse if blocks else each.process_gradient)(
                    "w", gradient
                )
                for each in (own, twin)
            ]
            assert node.has_crashed(), point
            assert bytes(results[0]) == bytes(results[1])
            if step % 4 == 1:
                node.restart()
            assert statistics(own) == statistics(twin)
        assert torch.equal(own.residual("w"), twin.residual("w"))
