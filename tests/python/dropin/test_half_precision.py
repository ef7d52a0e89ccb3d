"""16-bit weights train as float32 masters do, and a master never undoes the user's writes."""

import pytest
import torch
from torch import nn
from twins import HALVES, STATEFUL, assert_same, clones, drive, noise, ours, parameters, theirs

import gradd


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("rule", STATEFUL)
def test_weights_are_the_rounded_masters(rule, dtype):
    params = parameters(dtype=dtype)
    masters = clones(params, torch.float32)
    drive(ours(rule)(params, **STATEFUL[rule]), range(20))
    drive(theirs(rule)(masters, **STATEFUL[rule]), range(20), precision=dtype)
    rounding = torch.finfo(dtype).eps / 2
    for p, master in zip(params, masters, strict=True):
        assert p.dtype == dtype
        torch.testing.assert_close(p.float(), master, rtol=rounding + 1e-5, atol=2e-6)


def creep(optimizer, p, steps):
    for _ in range(steps):
        p.grad = torch.ones_like(p)
        optimizer.step()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("clamp_every", [None, 1, 2, 5])
def test_updates_below_the_last_bit_add_up(dtype, clamp_every):
    p = nn.Parameter(torch.ones(40, dtype=dtype))
    optimizer = gradd.SGD([p], lr=2**-13)
    for step in range(256):
        creep(optimizer, p, 1)
        if clamp_every and step % clamp_every == 0:
            with torch.no_grad():
                p.clamp_(-2, 2)
    assert p.tolist() == [1 - 2**-5] * 40


def assign(p, values):
    p.data = values.clone()


def copy_versioned(p, values):
    with torch.no_grad():
        p.copy_(values)


def copy_unversioned(p, values):
    p.data.copy_(values)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("write", [assign, copy_versioned, copy_unversioned])
def test_overwritten_weights_are_not_undone(dtype, write):
    (p,) = parameters([(200,)], dtype)
    optimizer = gradd.SGD([p], lr=0.01)
    drive(optimizer, range(3))
    values = noise(200, 1).to(dtype)
    values[:50] = 0
    write(p, values)
    optimizer.param_groups[0]["lr"] = 0
    drive(optimizer, [3])
    assert_same([p], [values])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_loaded_weights_train_as_if_they_were_the_first(dtype):
    used, fresh = nn.Linear(9, 9).to(dtype), nn.Linear(9, 9).to(dtype)
    optimizer = gradd.SGD(used.parameters(), lr=0.01)
    drive(optimizer, range(3))
    used.load_state_dict(fresh.state_dict())
    drive(optimizer, range(5))
    drive(gradd.SGD(fresh.parameters(), lr=0.01), range(5))
    assert_same(used, fresh)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this torch has no grad_dtype")
@pytest.mark.parametrize("grad_dtype", [torch.float32, None], ids=str)
def test_float32_gradients_for_bfloat16_weights(grad_dtype):
    p = nn.Parameter(torch.ones(40, dtype=torch.bfloat16))
    p.grad_dtype = grad_dtype
    optimizer = gradd.SGD([p], lr=1.0)
    p.grad = torch.full((40,), 1 + 2**-12)  # bfloat16 would round it to 1
    if grad_dtype is None:  # any dtype may come, and only the weights' own was declared
        with pytest.raises(gradd.Error, match=r"params'\]\[0\].*float32"):
            optimizer.step()
    else:
        optimizer.step()
        assert p.tolist() == [-(2**-12)] * 40


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this torch has no grad_dtype")
def test_grad_dtype_set_after_the_optimizer_was_made():
    p = nn.Parameter(torch.ones(40))
    optimizer = gradd.SGD([p], lr=1.0)
    p.grad_dtype = torch.bfloat16
    (p * 0.25).sum().backward()
    optimizer.step()
    assert p.grad.dtype == torch.bfloat16
    assert p.tolist() == [0.75] * 40
