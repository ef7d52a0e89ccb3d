"""Muon with its state on disk, and with runners that die anywhere in its step."""

import os

import pytest
import torch
from nodes import MIB, assert_same, drive, parameters

import gradd
from muons import grouped

# Thin, so that they fill pages and claims without long products. Some share a claim.
SHAPES = [(16, 70_000), (30, 40), (77,), (90_000, 12), (0, 3), (1_500_000,), (8, 9000)]
WINDOW = {"memory": {"gradient_accumulation": {"accumulation_steps": 2}}}
POINTS = [
    ("committed", 0),
    ("applying", 3),
    ("applying", 22),  # while a direction is read
    ("orthogonalising", 2),
    ("orthogonalising", 12),
    ("descending", 1),
    ("descending", 8),
    ("page-written", 3),
    ("applied", 0),
]


def pair(node, dtype, **options):
    ours, theirs = (grouped(parameters(SHAPES, dtype)) for _ in range(2))
    return node.optimizer(ours, "Muon", job="big", **options), gradd.Muon(theirs, **options)


@pytest.mark.parametrize("state", ["fp32", "int8"])
def test_the_bits_are_those_of_a_job_in_ram(start_node, state):
    config = WINDOW | {"precision": {"state": state}}
    both = pair(start_node(44), torch.float16, max_grad_norm=1.0, config=config)
    for optimizer in both:
        drive(optimizer, range(4))
    assert both[0].stats()["spilled_bytes"] > 16 * MIB
    assert_same(*both)


@pytest.mark.skipif(
    "GRADD_BUILD_SANITIZED" not in os.environ, reason="only ./dev test builds the crash points"
)
def test_a_step_is_applied_once_wherever_its_runner_dies(start_node):
    node = start_node(44)
    optimizer, reference = pair(node, torch.bfloat16)
    assert optimizer.stats()["spilled_bytes"] > 0
    for step, (point, passes) in enumerate(POINTS):
        node.crash_at(point, passes)
        drive(optimizer, [step])
        assert node.has_crashed(), point
    drive(reference, range(len(POINTS)))
    assert_same(optimizer, reference)


def test_a_new_daemon_charges_for_the_scratch_and_goes_on(start_node):
    node = start_node(100)
    optimizer, reference = pair(node, torch.float32)
    drive(optimizer, [0])
    used = node.used()
    node.restart()
    drive(optimizer, [1])
    drive(reference, range(2))
    assert node.used() == used
    assert_same(optimizer, reference)
    optimizer.close()
