"""Each rule, with each option, computes what its reference computes."""

import inspect
import random

import pytest
import torch
from twins import (
    STATEFUL,
    assert_close,
    assert_same,
    clones,
    drive,
    feed,
    ours,
    parameters,
    theirs,
)

import gradd

ADAM = [
    {"betas": (0.5, 0.7)},
    {"betas": (0.0, 0.0)},
    {"eps": 0.1},
    {"amsgrad": True, "betas": (0.9, 0.5)},
    {"betas": (torch.tensor(0.5), torch.tensor(0.75))},
]
OWN = {
    "AdamW": ADAM,
    "Adam": [*ADAM, {"weight_decay": 0.1, "decoupled_weight_decay": True}],
    "SGD": [
        {"momentum": 0.9},
        {"momentum": 0.9, "dampening": 0.5},
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    ],
    "Adagrad": [{"lr_decay": 0.3}, {"initial_accumulator_value": 2.0}, {"eps": 0.1}],
    "Lion": [{"betas": (0.5, 0.7)}],
}
COMMON = [
    {},
    {"lr": 0.0},
    {"lr": torch.tensor(0.125)},
    {"lr": 0.1, "weight_decay": 0.1},  # large enough for the order of decay and update to show
    {"maximize": True, "weight_decay": 0.1},
]


def compare(rule, params, options, steps=6):
    twins = clones(params)
    optimizer, reference = ours(rule)(params, **options), theirs(rule)(twins, **options)
    drive(optimizer, range(steps))
    drive(reference, range(steps))
    assert_close(params, twins)
    for p, twin in zip(params, twins, strict=True):
        torch.testing.assert_close(
            dict(optimizer.state[p]), reference.state[twin], check_dtype=False
        )


@pytest.mark.parametrize(
    ("rule", "options"),
    [(rule, options) for rule in OWN for options in COMMON + OWN[rule]],
    ids=str,
)
def test_option(rule, options):
    compare(rule, parameters(), options)


@pytest.mark.parametrize("rule", ["AdamW", "Adam", "SGD", "Adagrad"])
def test_signature_and_defaults(rule):
    def described(cls):
        found = inspect.signature(cls).parameters.values()
        return [(p.name, p.kind, p.default) for p in found if p.kind is not p.VAR_KEYWORD]

    assert described(ours(rule)) == described(theirs(rule))
    optimizer = ours(rule)(parameters())
    assert optimizer.defaults == theirs(rule)(parameters()).defaults
    assert isinstance(optimizer, torch.optim.Optimizer)


@pytest.mark.parametrize("rule", STATEFUL)
@pytest.mark.parametrize("option", ["fused", "foreach"])
def test_fused_and_foreach_mean_nothing(rule, option):
    plain, flagged = parameters(), parameters()
    drive(ours(rule)(plain), range(2))
    drive(ours(rule)(flagged, **{option: True}), range(2))
    assert_same(flagged, plain)


@pytest.mark.parametrize("rule", STATEFUL)
def test_every_tail(rule):
    compare(rule, parameters([(length,) for length in range(131)]), STATEFUL[rule], steps=3)


def test_groups_keep_their_own_values():
    def run(cls):
        a, b, c = params = parameters()
        first = {"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.3}
        second = {"lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0, "amsgrad": True}
        groups = [{"params": [a], **first}, {"params": []}, {"params": [b, c], **second}]
        drive(cls(groups), range(5))
        return params

    assert_close(run(gradd.AdamW), run(torch.optim.AdamW))


def test_bias_correction_does_not_depend_on_how_a_tensor_is_cut():
    (whole,) = parameters([(700_001,)])
    sizes = [1, 300_000, 17, 399_983]
    pieces = clones(whole.split(sizes))
    optimizer = gradd.AdamW([whole, *pieces], lr=0.1)
    for step in range(4):
        feed([whole], step)
        for piece, gradient in zip(pieces, whole.grad.split(sizes), strict=True):
            piece.grad = gradient.clone()
        optimizer.step()
    assert_same([torch.cat(pieces)], [whole])


def test_more_tensors_than_one_declaration_holds():
    params = [torch.nn.Parameter(torch.tensor([float(i)])) for i in range(8200)]
    optimizer = gradd.SGD(params, lr=0.5)
    for p in params:
        p.grad = p.detach().clone()
    optimizer.step()
    assert_same([torch.cat(params)], [torch.arange(8200) / 2])


def random_group(rule, rng):
    group = {"lr": rng.uniform(0, 0.05), "maximize": rng.random() < 0.3}
    group["weight_decay"] = rng.choice([0, rng.uniform(0, 0.3)])
    if rule in ("AdamW", "Adam", "Lion"):
        group["betas"] = (rng.uniform(0, 0.95), rng.uniform(0.5, 0.999))
    if rule in ("AdamW", "Adam"):
        group |= {"amsgrad": rng.random() < 0.5, "eps": 10 ** rng.uniform(-4, -1)}
    if rule == "SGD":
        group["momentum"] = rng.choice([0, rng.uniform(0.1, 0.95)])
        group["nesterov"] = bool(group["momentum"]) and rng.random() < 0.5
        group["dampening"] = 0 if group["nesterov"] else rng.random()
    if rule == "Adagrad":
        group |= {"lr_decay": rng.random(), "eps": 10 ** rng.uniform(-4, -1)}
    return group


@pytest.mark.parametrize("seed", range(40))
def test_random_models(seed):
    """Mixed shapes, dtypes and groups, with gradients that come and go."""
    rng = random.Random(seed)
    rule = list(STATEFUL)[seed % len(STATEFUL)]
    shapes = [rng.choices([0, 1, 2, 3, 7, 16, 21], k=rng.randint(0, 3)) for _ in range(9)]
    dtypes = rng.choices([torch.float32, torch.bfloat16, torch.float16], k=len(shapes))
    params = [clones([p], dtype)[0] for p, dtype in zip(parameters(shapes), dtypes, strict=True)]
    masters = clones(params, torch.float32)
    groups = [random_group(rule, rng) for _ in range(3)]
    optimizer, reference = (
        cls([{"params": held[i::3], **group} for i, group in enumerate(groups)])
        for cls, held in ((ours(rule), params), (theirs(rule), masters))
    )
    for step in range(6):
        feed(params, step)
        for p, master in zip(params, masters, strict=True):
            if rng.random() < 0.25:
                p.grad = None
            master.grad = None if p.grad is None else p.grad.float().clone()
        optimizer.step()
        reference.step()
    for p, master in zip(params, masters, strict=True):
        rounding = torch.finfo(p.dtype).eps / 2
        torch.testing.assert_close(p.float(), master, rtol=rounding + 1e-5, atol=2e-6)
