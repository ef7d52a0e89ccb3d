"""The sparse manager in every arrangement, against the bits of the CPU."""

import math

import pytest
import torch
from arrangements import SHAPES, backward, every_arrangement, make, on_cpu, parameters
from posing import on_the_host
from twins import accumulating, assert_same, assert_same_state

import gradd

pytestmark = pytest.mark.filterwarnings("error:gradd")


def train(params, optimizer, scales):
    norms = []
    for step, scale in enumerate(scales):
        optimizer.zero_grad()
        backward(params[step % 3 == 1 :], step, scale)
        optimizer.step()
        norms.append((optimizer.last_step.skipped, optimizer.last_step.updated))
        if optimizer.last_step.updated:
            norms.append(optimizer.last_step.grad_norm)
    each = optimizer.sparse.get_compression_statistics()
    return norms, each, [optimizer.sparse.get_parameter_statistics(name) for name in each]


def assert_as_on_the_cpu(arrangement, dtype, scales, config, shapes=SHAPES, **settings):
    own, other = parameters(dtype, shapes=shapes), parameters(dtype, "cpu", shapes)
    optimizer = make(arrangement, own, config=config, **settings)
    found = train(own, optimizer, scales)
    assert optimizer.sparse.get_overall_statistics()["total_sparse_updates"]
    assert (optimizer.stats()["gpu_share"] > 0) == (arrangement in ("resident", "split"))
    saved = optimizer.state_dict()
    with on_the_host():
        reference = gradd.AdamW(other, config=config, **settings)
        assert found == train(other, reference, scales)
        assert_same_state(saved, reference.state_dict())
    assert_same(on_cpu(own), other)


@every_arrangement
def test_a_threshold_with_dense_and_skipped_steps(arrangement):
    config = {"sparse": {"enabled": True, "sparsity_threshold": 1}}
    scales = [1, 1, math.inf, 100, 0.5]
    assert_as_on_the_cpu(arrangement, torch.float32, scales, config, max_grad_norm=50.0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_adaptive_one_with_accumulation_and_small_state(dtype):
    sparse = {"enabled": True, "adaptive_threshold": True, "min_sparsity_ratio": 0.01}
    config = {"sparse": sparse, "precision": {"state": "int8"}} | accumulating(2)
    assert_as_on_the_cpu("split", dtype, [1] * 4, config)


def test_squares_that_overflow_fp32():
    config = {"sparse": {"enabled": True, "adaptive_threshold": True, "min_sparsity_ratio": 0}}
    assert_as_on_the_cpu("resident", torch.float32, [1e30] * 2, config, max_grad_norm=1.0)


def test_more_chunks_than_one_launch_takes():
    config = {"sparse": {"enabled": True, "sparsity_threshold": 1}}
    config["gpu"] = {"segment_elements": 1 << 22}
    shapes = [(100,)] * 1020 + [(30_000,), (7,)]
    assert_as_on_the_cpu("resident", torch.bfloat16, [1], config, shapes)
