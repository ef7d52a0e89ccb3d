"""Gradient accumulation in the daemon."""

import math

import pytest
import torch
from twins import (
    STATEFUL,
    accumulating,
    assert_close,
    assert_same,
    clones,
    drive,
    feed,
    loss_of,
    network,
    ours,
    parameters,
    theirs,
    train,
)

import gradd


@pytest.mark.parametrize("rule", STATEFUL)
@pytest.mark.parametrize("limit", [None, 0.1])
def test_a_window_equals_one_larger_batch(rule, limit):
    model, twin = network(), network()
    options = STATEFUL[rule]
    optimizer = ours(rule)(
        model.parameters(), max_grad_norm=limit, config=accumulating(3), **options
    )
    reference = theirs(rule)(twin.parameters(), **options)
    for start in 0, 3, 6:
        train(model, optimizer, [start, start + 1])
        assert optimizer.last_step == gradd.StepResult(None, False, False, 1.0)
        assert_close(model, twin)
        train(model, optimizer, [start + 2])
        reference.zero_grad()
        (sum(loss_of(twin, start + i) for i in range(3)) / 3).backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), limit or math.inf)
        reference.step()
        assert_close(model, twin)
    assert (optimizer.completed_steps, optimizer.completed_updates) == (9, 3)


def test_bfloat16_gradients_lose_nothing():
    p = torch.nn.Parameter(torch.zeros(40, dtype=torch.bfloat16))
    optimizer = gradd.SGD([p], lr=4.0, config=accumulating(4))
    for value in 1024, 1, 1, -1024:  # in bfloat16, 1024 + 1 is 1024
        p.grad = torch.full_like(p, value)
        optimizer.step()
    assert p.tolist() == [-2] * 40


def test_parameters_that_miss_some_steps_of_a_window():
    present = [{0, 1, 2, 3, 4, 5}, {0, 4}, {2}, {3}, set()]
    params = parameters([(9,)] * len(present))
    twins = clones(params)
    optimizer = gradd.AdamW(params, lr=0.1, eps=0.1, config=accumulating(3))
    reference = torch.optim.AdamW(twins, lr=0.1, eps=0.1)
    for step in range(6):
        feed(params, step)
        for p, twin, steps in zip(params, twins, present, strict=True):
            if step in steps:
                twin.backward(p.grad / 3)
            else:
                p.grad = None
        optimizer.step()
        if step % 3 == 2:
            reference.step()
            reference.zero_grad()
            assert_close(params, twins)


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("finder", ["daemon", "GradScaler"])
def test_an_overflow_costs_its_window_and_no_more(position, finder):
    params, twins = parameters(), parameters()
    limit = math.inf if finder == "daemon" else None
    optimizer = gradd.AdamW(params, max_grad_norm=limit, config=accumulating(3))
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0, enabled=finder == "GradScaler")
    scaler.scale(torch.ones(()))
    for step in range(3):
        feed(params, step, scale=math.inf if step == position else 1)
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.last_step.skipped
    assert_same(params, twins)

    drive(optimizer, range(3, 6))
    drive(gradd.AdamW(twins, max_grad_norm=limit, config=accumulating(3)), range(3, 6))
    assert_same(params, twins)


def test_weights_replaced_in_a_window_are_updated_without_a_new_gradient():
    p = torch.nn.Parameter(torch.zeros(3))
    optimizer = gradd.SGD([p], lr=2.0, config=accumulating(2))
    p.grad = torch.ones(3)
    optimizer.step()
    p.data, p.grad = torch.full((3,), 5.0), None
    optimizer.step()
    assert p.tolist() == [4] * 3
