"""Sparse gradients of tables on a GPU, against the CPU's bits."""

import pytest
import torch
from arrangements import every_arrangement, make, on_cpu, traffic
from lookups import LAZY, assert_same_job, drive, feed, gradient, sparse, tables
from posing import DEVICE, on_the_host
from twins import accumulating, assert_same

import gradd

SHAPES = [(500, 10), (70, 100), (2, 4200)]
CASES = {
    "SparseAdam": ("SparseAdam", torch.float32, {}),
    "SparseAdam, small": ("SparseAdam", torch.bfloat16, {"precision": {"state": "int8"}}),
    "SparseAdam, accumulating": ("SparseAdam", torch.float32, accumulating(2)),
    "momentum": ("momentum", torch.float16, {"sparse": {"enabled": True}}),
}


@pytest.mark.parametrize("arrangement", ["resident", "split", "offloaded"])
@pytest.mark.parametrize("case", CASES)
def test_rows_give_the_bits_of_the_cpu(arrangement, case):
    recipe, dtype, config = CASES[case]
    rule, options = LAZY[recipe]
    options = options | {"config": config, "max_grad_norm": 1.0}
    optimizer = drive(make(arrangement, tables(SHAPES, dtype, DEVICE), rule, **options), range(4))
    assert traffic(optimizer).gradients_sent_late == 0
    assert (optimizer.stats()["gpu_share"] > 0) == (arrangement != "offloaded")
    with on_the_host():
        reference = drive(getattr(gradd, rule)(tables(SHAPES, dtype), **options), range(4))
    assert optimizer.last_step == reference.last_step
    assert_same_job(optimizer, reference)


@pytest.mark.parametrize("rule", ["SparseAdam", "Adagrad"])
def test_a_window_with_a_manager_may_end_without_rows(rule):
    config = {"sparse": {"enabled": True, "sparsity_threshold": 0.3}} | accumulating(2)

    def train(params, optimizer):
        feed(params, 0)
        optimizer.step()
        feed(params, 1)
        params[0].grad = None
        optimizer.step()
        return optimizer

    params = tables(SHAPES, device=DEVICE)
    optimizer = train(params, make("resident", params, rule, config))
    with on_the_host():
        twins = tables(SHAPES)
        reference = train(twins, getattr(gradd, rule)(twins, config=config))
    assert optimizer.last_step == reference.last_step
    assert_same_job(optimizer, reference)


def test_more_rows_than_one_launch_takes():
    shapes = [(3300, 256)]
    optimizer = make("resident", params := tables(shapes, device=DEVICE), "SGD", lr=1)
    rows = gradient(shapes[0], 0, 15_000)
    params[0].grad = rows.to(DEVICE)
    optimizer.step()
    assert_same(on_cpu(params), [tables(shapes)[0] - rows.to_dense()])


@every_arrangement
def test_sparse_and_dense_gradients_mix(arrangement):
    def train(params, optimizer):
        for step in range(4):
            optimizer.zero_grad()
            for i, p in enumerate(params):
                for dense in [(False,), (True,), (True, False), (False, True)][(step + i) % 4]:
                    indices = torch.tensor([step % 2, 1, 1], device=p.device)
                    torch.embedding(p, indices, sparse=not dense).sum().backward()
            optimizer.step()
        return optimizer

    params = tables(SHAPES, device=DEVICE)
    optimizer = train(params, make(arrangement, params, "Adagrad"))
    with on_the_host():
        twins = tables(SHAPES)
        reference = train(twins, gradd.Adagrad(twins))
    assert_same_job(optimizer, reference)


@every_arrangement
def test_a_refused_step_changes_nothing(arrangement):
    params = tables(SHAPES, device=DEVICE)
    optimizer = make(arrangement, params, "SparseAdam")
    params[0].sum().backward()
    with pytest.raises(gradd.InvalidArgumentError, match="sparse=True"):
        optimizer.step()
    feed(params, 0)
    params[2].grad = sparse([[2]], torch.ones(1, 4200), SHAPES[2]).to(DEVICE)
    with pytest.raises(gradd.InvalidArgumentError, match="has the index 2"):
        optimizer.step()
    drive(optimizer, [1])
    with on_the_host():
        reference = drive(gradd.SparseAdam(tables(SHAPES)), [1])
    assert_same_job(optimizer, reference)
