"""However a gradient comes to be, the step uses it and the user's tensors keep their values."""

import pytest
import torch
from torch import nn
from twins import assert_drop_in, loss_of, noise, train

import gradd


def test_gradients_from_autograd_grad():
    def script(model, make):
        params = list(model.parameters())
        optimizer, kept = make(params), []
        for step in range(3):
            gradients = torch.autograd.grad(loss_of(model, step), params)
            for p, gradient in zip(params, gradients, strict=True):
                p.grad = gradient
            optimizer.step()
            kept += gradients
        return kept

    assert_drop_in(script)


REPLACEMENTS = {
    "out of place": lambda g: g * 2,
    "transposed": lambda g: g.t(),
    "expanded": lambda g: g[0, 0].expand(4, 4),
    "with gaps": lambda g: torch.cat([g, g * 2], 1)[:, ::2],
    "in a larger buffer": lambda g: torch.stack([g, g * 3])[1],
    "from numpy": lambda g: torch.from_numpy(g.numpy() * 2),
}


@pytest.mark.parametrize("replace", REPLACEMENTS.values(), ids=REPLACEMENTS)
@pytest.mark.parametrize("through_data", [False, True])
def test_a_gradient_replaced_after_backward(replace, through_data):
    def script(model, make):
        optimizer, kept = make(model.parameters()), []
        (p,) = model.parameters()
        for step in range(3):
            optimizer.zero_grad()
            (p * noise((4, 4), step)).sum().backward()
            if through_data:
                p.grad.data = replace(p.grad)
            else:
                p.grad = replace(p.grad)
            optimizer.step()
            kept.append(p.grad)
        return kept

    assert_drop_in(script, model=lambda: nn.ParameterList([noise((4, 4), 9)]))


@pytest.mark.parametrize("keep", [lambda g: g, torch.detach, lambda g: g.view(-1)[1:]])
def test_gradients_kept_across_zero_grad(keep):
    def script(model, make):
        optimizer, kept = make(model.parameters()), []
        for step in range(3):
            train(model, optimizer, [step])
            kept += [keep(p.grad) for p in model.parameters()]
        return kept

    assert_drop_in(script)


def test_gradients_put_aside_and_put_back():
    def script(model, make):
        optimizer = make(model.parameters())
        for step in range(3):
            loss_of(model, step).backward()
            aside = [p.grad for p in model.parameters()]
            optimizer.zero_grad()
            loss_of(model, 10 + step).backward()
            for p, gradient in zip(model.parameters(), aside, strict=True):
                p.grad = gradient
            optimizer.step()

    assert_drop_in(script)


def test_gradients_shared_and_swapped_between_parameters():
    def script(model, make):
        a, b = model.parameters()
        optimizer = make([a, b])
        a.grad = b.grad = shared = noise(5, 0)
        optimizer.step()
        shared.mul_(-2)
        optimizer.step()
        optimizer.zero_grad()
        (a.square() + b).sum().backward()
        a.grad, b.grad = b.grad, a.grad
        optimizer.step()
        return [shared, a.grad, b.grad]

    assert_drop_in(script, "SGD", model=lambda: nn.ParameterList([noise(5, 1), noise(5, 2)]))


def test_gradients_in_a_flat_buffer_stay_there():
    def script(model, make):
        params = list(model.parameters())
        flat = torch.zeros(sum(p.numel() for p in params))
        for p, piece in zip(params, flat.split([p.numel() for p in params]), strict=True):
            p.grad = piece.view_as(p)
        optimizer = make(params)
        for step in range(3):
            flat.zero_()
            loss_of(model, step).backward()
            flat.mul_(0.5)
            optimizer.step()
        return [flat]

    assert_drop_in(script, "SGD")


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_gradients_with_a_graph():
    def script(model, make):
        optimizer = make(model.parameters())
        for step in range(3):
            optimizer.zero_grad()
            loss_of(model, step).backward(create_graph=True)
            sum(p.grad.square().sum() for p in model.parameters()).backward()
            optimizer.step()

    assert_drop_in(script, "SGD")


def test_a_tensor_that_does_not_require_a_gradient_but_has_one():
    p = torch.ones(3)
    optimizer = gradd.SGD([p], lr=0.5)
    p.grad = torch.ones(3)
    optimizer.step()
    assert p.tolist() == [0.5] * 3


def test_a_fresh_gradient_lands_where_the_last_one_was():
    """So the gradients never exist twice."""
    p = nn.Parameter(torch.ones(1000))
    optimizer, addresses = gradd.SGD([p]), set()
    for _ in range(3):
        optimizer.zero_grad()
        p.square().sum().backward()
        addresses.add(p.grad.data_ptr())
        optimizer.step()
        addresses.add(p.grad.data_ptr())
    assert len(addresses) == 1
