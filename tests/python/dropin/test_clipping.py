"""max_grad_norm, and what becomes of gradients that are not finite."""

import math

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from twins import (
    STATEFUL,
    assert_close,
    assert_drop_in,
    assert_same,
    assert_same_state,
    clones,
    drive,
    feed,
    loss_of,
    ours,
    parameters,
    theirs,
)

import gradd


@pytest.mark.parametrize("limit", [0.5, 1000.0, math.inf])
@pytest.mark.parametrize("rule", STATEFUL)
def test_max_grad_norm_is_clip_grad_norm(rule, limit):
    params = parameters([(5, 7), (0, 3), (33,)])
    twins = clones(params)
    optimizer = ours(rule)(params, max_grad_norm=limit, **STATEFUL[rule])
    reference = theirs(rule)(twins, **STATEFUL[rule])
    for step in range(4):
        feed(params, step, scale=step + 1)
        feed(twins, step, scale=step + 1)
        unclipped = [twin.grad.clone() for twin in twins]
        norm = clip_grad_norm_(twins, limit)
        optimizer.step()
        reference.step()
        assert optimizer.last_step.grad_norm == pytest.approx(norm.item(), rel=1e-6)
        assert_same([p.grad for p in params], unclipped)
    assert_close(params, twins)


def test_the_norm_leaves_out_an_old_gradient():
    a, b = parameters([(4,), (4,)])
    optimizer = gradd.SGD([a, b], max_grad_norm=1)
    drive(optimizer, [0])
    a.grad, b.grad = torch.full((4,), 3.0), None
    optimizer.step()
    assert optimizer.last_step.grad_norm == 6


def test_the_limit_may_change_between_steps():
    p = torch.nn.Parameter(torch.zeros(()))
    optimizer = gradd.SGD([p], lr=1.0)
    for limit, expected in (None, -8), (2, -10), (None, -18):
        optimizer.max_grad_norm = limit
        p.grad = torch.tensor(8.0)
        optimizer.step()
        assert p.item() == pytest.approx(expected)
        assert optimizer.last_step.grad_norm == (limit and 8)


def test_clip_grad_norm_works_as_usual():
    def script(model, make):
        optimizer, norms = make(model.parameters()), []
        for step in range(4):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            norms.append(clip_grad_norm_(model.parameters(), 0.05))
            optimizer.step()
        return norms

    assert_drop_in(script, "SGD", lr=1.0)


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_step_that_is_not_finite_is_skipped(poison):
    params = parameters()
    optimizer = gradd.AdamW(params, max_grad_norm=1.0)
    drive(optimizer, range(2))
    weights, state = clones(params), optimizer.state_dict()
    feed(params, 2)
    params[1].grad[-1] = poison
    optimizer.step()

    assert (optimizer.last_step.skipped, optimizer.last_step.updated) == (True, False)
    assert (optimizer.completed_steps, optimizer.completed_updates) == (3, 2)
    assert_same(params, weights)
    state["gradd"]["completed_steps"] += 1
    assert_same_state(optimizer.state_dict(), state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rule", STATEFUL)
def test_without_clipping_a_nan_shows_in_its_own_weight(rule, dtype):
    (p,) = parameters([(33,)], dtype)
    optimizer = ours(rule)([p], **STATEFUL[rule])
    feed([p], 0)
    p.grad[20] = math.nan
    optimizer.step()
    assert optimizer.last_step == gradd.StepResult(None, True, False, 1.0)
    assert p.isnan().nonzero().tolist() == [[20]]
