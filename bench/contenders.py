"""One AdamW step, with the same work, by gradd and by each peer."""

from collections.abc import Callable
from typing import Any

import torch

import gradd

GRADD, TORCH, DEEPSPEED = "gradd", "torch fused", "DeepSpeed"
SETTINGS: dict[str, Any] = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
MAX_NORM = 1.0


def _peer(name: str, parameters: list[torch.Tensor]) -> Any:
    if name == TORCH:
        return torch.optim.AdamW(parameters, fused=True, **SETTINGS)
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return DeepSpeedCPUAdam(parameters, adamw_mode=True, **SETTINGS)


class Contender:
    """Its own copy of seeded weights and gradients, and the step that updates them."""

    def __init__(
        self,
        name: str,
        shapes: list[tuple[int, ...]],
        dtype: torch.dtype,
        clip: bool,
        device: str = "cpu",
        state: str = "fp32",
    ) -> None:
        """``state`` is gradd's precision.state."""
        generator = torch.Generator(device).manual_seed(0)

        def draw(shape: tuple[int, ...]) -> torch.Tensor:
            return (torch.randn(shape, generator=generator, device=device) * 0.02).to(dtype)

        self.weights = [draw(shape).requires_grad_() for shape in shapes]
        for weight in self.weights:
            weight.grad = draw(tuple(weight.shape))
        self._clip = clip
        self.step: Callable[[], object]
        if name == GRADD:
            norm = MAX_NORM if clip else None
            config = {"precision": {"state": state}}
            optimizer = gradd.AdamW(self.weights, max_grad_norm=norm, config=config, **SETTINGS)
            self.step, self.stats = optimizer.step, optimizer.stats
            return

        self._masters = self.weights
        if dtype != torch.float32:
            self._masters = [weight.detach().float().requires_grad_() for weight in self.weights]
            for master in self._masters:
                master.grad = torch.empty_like(master)
        self._gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        self._wide = [master.grad for master in self._masters if master.grad is not None]
        self._optimizer = _peer(name, self._masters)
        plain = self._masters is self.weights and not clip
        self.step = self._optimizer.step if plain else self._step_in_parts

    @torch.no_grad()
    def _step_in_parts(self) -> None:
        casts = self._masters is not self.weights
        if casts:
            torch._foreach_copy_(self._wide, self._gradients)
        if self._clip:
            torch.nn.utils.clip_grad_norm_(self._masters, MAX_NORM, foreach=True)
        self._optimizer.step()
        if casts:
            torch._foreach_copy_(self.weights, self._masters)
