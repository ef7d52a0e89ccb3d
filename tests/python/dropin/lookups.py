"""Seeded sparse gradients, and tables to train with them."""

import torch
from torch import nn
from twins import noise

# Each way in which a rule treats the rows that have no gradient.
LAZY = {
    "SparseAdam": ("SparseAdam", {"lr": 0.05}),
    "SGD": ("SGD", {"lr": 0.1}),
    "momentum": ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3}),
    "Adagrad": ("Adagrad", {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.5}),
}
# Rows that share a block of state, fill it, straddle it, and straddle a chunk; and single elements.
SHAPES = [(900, 10), (200, 64), (150, 100), (4, 5000), (9000,)]


def tables(shapes=SHAPES, dtype=torch.float32, device="cpu"):
    return [nn.Parameter(noise(s, 7000 + i).to(device, dtype)) for i, s in enumerate(shapes)]


def sparse(indices, values, shape):
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def gradient(shape, seed, count=None, sparse_dim=1):
    """Unsorted, and with repeats. The values are eighths, so every sum of them is exact."""
    generator = torch.Generator().manual_seed(seed)
    if count is None:
        count = shape[0] // 8 + 3
    indices = torch.empty(sparse_dim, count, dtype=torch.int64)
    for dimension in range(sparse_dim):
        indices[dimension].random_(shape[dimension], generator=generator)
    if count > 2:
        indices[:, -1] = indices[:, 0]
    values = torch.randint(-8, 9, (count, *shape[sparse_dim:]), generator=generator) / 8
    return sparse(indices, values, shape)


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def feed(params, step, *, dense=False, scale=1.0, count=None):
    for i, p in enumerate(params):
        rows = gradient(p.shape, 1000 * step + i, count) * scale
        p.grad = (rows.to_dense() if dense else rows).to(p.device, p.dtype)


def drive(optimizer, steps, **how):
    for step in steps:
        feed(params_of(optimizer), step, **how)
        optimizer.step()
    return optimizer


def assert_same_job(actual, expected):
    """In weights and state. An accumulator's zeros may differ in their sign."""
    ours, theirs = (
        [[p.detach() for p in params_of(each)], each.state_dict()["state"]]
        for each in (actual, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)
