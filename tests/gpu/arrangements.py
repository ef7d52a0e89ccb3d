"""The ways in which a GPU model can train, and models to try them on."""

import pytest
import torch
from posing import DEVICE
from torch import nn
from twins import noise

import gradd

SHAPES = [(70, 100), (33,), (), (0,), (3, 5000)]
ARRANGEMENTS = {
    "resident": {"offload": False},
    "split": {"gpu_cpu_load_balance": 0.5},
    "offloaded": {"offload": True},
    "releasing": {"release_gradients": True},
}
KEEPING = [name for name in ARRANGEMENTS if name != "releasing"]

every_arrangement = pytest.mark.parametrize("arrangement", ARRANGEMENTS)
with_gradients_kept = pytest.mark.parametrize("arrangement", KEEPING)


def options(arrangement, config=None):
    gpu = {"segment_elements": 4096} | ARRANGEMENTS[arrangement]
    return {"offload": gpu.pop("offload", "auto"), "config": {"gpu": gpu} | (config or {})}


def make(arrangement, params, rule="AdamW", config=None, **settings):
    return getattr(gradd, rule)(params, **options(arrangement, config), **settings)


def parameters(dtype=torch.float32, device=DEVICE, shapes=SHAPES):
    return [nn.Parameter(noise(s, 7000 + i).to(device, dtype)) for i, s in enumerate(shapes)]


def backward(params, step, scale=1.0):
    """Gradients that come through autograd, with the same bits on any device."""
    for i, p in enumerate(params):
        p.backward((noise(p.shape, 1000 * step + i) * scale).to(p.device, p.dtype))


def drive(optimizer, steps):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    for step in steps:
        optimizer.zero_grad()
        backward(params, step)
        optimizer.step()


def on_cpu(tensors):
    return [tensor.detach().cpu() for tensor in tensors]


def traffic(optimizer):
    """libgradd's counters."""
    return optimizer._session.job.gpu
