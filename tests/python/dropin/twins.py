"""Two copies of everything, one for gradd and one for its reference, and ways to compare them."""

import copy

import torch
from torch import nn

import gradd


class ReferenceLion(torch.optim.Optimizer):
    """Algorithm 2 of "Symbolic Discovery of Optimization Algorithms" (Chen et al., 2023)."""

    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0, maximize=False):
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure=None):
        assert closure is None
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for p in group["params"]:
                if p.grad is None:
                    continue
                g = -p.grad if group["maximize"] else p.grad
                state = self.state[p]
                m = state.get("exp_avg", torch.zeros_like(p))
                c = beta1 * m + (1 - beta1) * g
                p -= group["lr"] * (c.sign() + group["weight_decay"] * p)
                state["exp_avg"] = beta2 * m + (1 - beta2) * g
                state["step"] = state.get("step", torch.tensor(0.0)) + 1


# Each rule with options under which all of its state matters.
STATEFUL = {
    "AdamW": {"lr": 0.01, "amsgrad": True},
    "Adam": {"lr": 0.01, "weight_decay": 0.1},
    "SGD": {"lr": 0.01, "momentum": 0.9, "dampening": 0.3},
    "Adagrad": {"lr": 0.05, "lr_decay": 0.1, "initial_accumulator_value": 0.5},
    "Lion": {"lr": 0.01, "weight_decay": 0.1},
}
HALVES = [torch.bfloat16, torch.float16]
SHAPES = [(5, 7), (33,), ()]


def ours(rule):
    return getattr(gradd, rule)


def theirs(rule):
    return ReferenceLion if rule == "Lion" else getattr(torch.optim, rule)


def accumulating(steps):
    return {"memory": {"gradient_accumulation": {"accumulation_steps": steps}}}


def noise(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def parameters(shapes=SHAPES, dtype=torch.float32):
    return [nn.Parameter(noise(shape, 7000 + i).to(dtype)) for i, shape in enumerate(shapes)]


def clones(params, dtype=None):
    return [nn.Parameter(p.detach().to(dtype or p.dtype, copy=True)) for p in params]


def feed(params, step, scale=1.0, precision=None):
    """Set the gradients of a step. With a `precision`, they are rounded to that dtype first."""
    for i, p in enumerate(params):
        p.grad = (noise(p.shape, 1000 * step + i) * scale).to(precision or p.dtype).to(p.dtype)


def drive(optimizer, steps, **how):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    for step in steps:
        feed(params, step, **how)
        optimizer.step()


def network():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3))


def loss_of(model, step):
    dtype = next(model.parameters()).dtype
    output = model(noise((8, 6), step).to(dtype)).float()
    return (output - noise((8, 3), 500 + step)).square().mean()


def train(model, optimizer, steps, loss=loss_of):
    for step in steps:
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()


def _tensors(weights):
    found = weights.parameters() if isinstance(weights, nn.Module) else weights
    return [tensor.detach() for tensor in found]


def assert_close(actual, expected):
    """Equal within the rounding of a few float32 steps."""
    torch.testing.assert_close(_tensors(actual), _tensors(expected), rtol=1e-5, atol=2e-6)


def assert_same(actual, expected):
    torch.testing.assert_close(_tensors(actual), _tensors(expected), rtol=0, atol=0)


def assert_same_state(actual, expected):
    """Of two results of state_dict()."""
    torch.testing.assert_close(actual["state"], expected["state"], rtol=0, atol=0)
    assert {**actual, "state": None} == {**expected, "state": None}


def assert_drop_in(script, rule="AdamW", model=network, **options):
    """Run script(model, make) with gradd's optimizer and with its namesake, and compare.

    The weights are compared, and so is the list of tensors that the script may return.
    """
    results = []
    for cls in ours(rule), theirs(rule):
        trained = model()

        def make(params, cls=cls, **more):
            return cls(params, **(STATEFUL[rule] | options | more))

        returned = script(trained, make) or []
        results.append(copy.deepcopy([*_tensors(trained), *_tensors(returned)]))
    assert_close(*results)
