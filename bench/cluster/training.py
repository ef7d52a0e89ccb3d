"""The small language model, trained by one rank."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch

import gradd

from ..harness import take_turns, timed
from ..memory import language

PARALLEL = {"strategy": "data_parallel"}


class Training:
    def __init__(self, config: dict[str, Any] | None, width: int = language.WIDTH) -> None:
        """Without a ``config`` it has torch's fused AdamW."""
        torch.manual_seed(0)
        self.model = language.Model(width)
        self.forward: torch.nn.Module = self.model
        self.steps = 0
        self.optimizer: torch.optim.Optimizer
        if config is None:
            self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True, eps=1e-5)
        else:
            self.optimizer = gradd.AdamW(self.model.parameters(), config=config, eps=1e-5)

    def wrap(self) -> None:
        self.forward = torch.nn.parallel.DistributedDataParallel(
            self.model, gradient_as_bucket_view=True
        )

    def step(self, ranks: Sequence[int]) -> None:
        """On the batches of these ranks."""
        windows = language.windows()[0]
        orders = (torch.Generator().manual_seed(1000 * self.steps + rank) for rank in ranks)
        picks = [torch.randint(len(windows), (language.BATCH,), generator=it) for it in orders]
        self.optimizer.zero_grad()
        self.forward(windows[torch.cat(picks)]).backward()
        self.optimizer.step()
        self.steps += 1

    def weights(self) -> torch.Tensor:
        return torch.nn.utils.parameters_to_vector(self.model.parameters()).detach()

    def digest(self) -> str:
        return hashlib.sha256(self.weights().numpy().tobytes()).hexdigest()


def race(own: Training, peer: Training, name: str, rank: int, rounds: int) -> dict[str, float]:
    """The seconds of a step of each, which must end with the same weights."""
    steps = {"gradd": timed(lambda: own.step([rank]), 5), name: timed(lambda: peer.step([rank]), 5)}
    seconds = take_turns(steps, rounds=rounds)
    torch.testing.assert_close(own.weights(), peer.weights(), rtol=0, atol=1e-3)
    torch.distributed.barrier()
    return seconds
