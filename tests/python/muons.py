"""Muon's reference: torch.optim.Muon with its iteration in float64, and torch.optim.AdamW."""

from unittest import mock

import torch
from torch import nn


def _in_float64(grad, coefficients, steps, eps):
    """By what the iteration does to singular values, which shares nothing with gradd's way."""
    a, b, c = coefficients
    left, values, right = torch.linalg.svd(grad.double(), full_matrices=False)
    values = values / values.norm().clamp(min=eps)
    for _ in range(steps):
        values = a * values + b * values**3 + c * values**5
    return (left * values @ right).to(grad.dtype)


def grouped(params, **adamw):
    """Named by their places. What is not a matrix is AdamW's."""
    named = [(f"p{i}", p) for i, p in enumerate(params)]
    groups = [
        {"params": [each for each in named if each[1].ndim == 2]},
        {"params": [each for each in named if each[1].ndim != 2], "adamw": True, **adamw},
    ]
    return [group for group in groups if group["params"]]


class Reference:
    """Trains fp32 copies of these parameters. With `shipped`, it iterates in bf16 as torch does."""

    def __init__(self, params, adamw=None, clip=None, window=1, shipped=False, **settings):
        self.params = [nn.Parameter(p.detach().to("cpu", torch.float32, copy=True)) for p in params]
        self._first = [p.detach().clone() for p in self.params]
        self._clip, self._window, self._shipped, self._steps = clip, window, shipped, 0
        self.muon = torch.optim.Muon([p for p in self.params if p.ndim == 2], **settings)
        inherited = {key: self.muon.defaults[key] for key in ("lr", "weight_decay")}
        others = [{"params": [p for p in self.params if p.ndim != 2]}]
        self.adamw = torch.optim.AdamW(others, **inherited | (adamw or {}))

    def step(self, gradients):
        for p, gradient in zip(self.params, gradients, strict=True):
            if gradient is not None:
                share = gradient.to("cpu", torch.float32) / self._window
                p.grad = share if p.grad is None else p.grad + share
        self._steps += 1
        if self._steps % self._window:
            return
        if self._clip:
            nn.utils.clip_grad_norm_(self.params, self._clip)
        name = "_zeropower_via_newtonschulz"
        iteration = getattr(torch.optim._muon, name) if self._shipped else _in_float64
        with mock.patch.object(torch.optim._muon, name, iteration):
            for optimizer in self.muon, self.adamw:
                optimizer.step()
                optimizer.zero_grad()

    def assert_followed(self, params, within=1e-3):
        """Each one's error is at most that share of the way that it has moved."""
        for i, (p, wanted, first) in enumerate(zip(params, self.params, self._first, strict=True)):
            error = (p.detach().cpu().float() - wanted).norm()
            assert error <= within * (wanted - first).norm(), (i, error, (wanted - first).norm())
