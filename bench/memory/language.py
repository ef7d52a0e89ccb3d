"""A small language model and its training on real text, for judging lossy settings by their loss.

The text is Python's language reference, which comes with the interpreter, read byte by byte.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import nn
from torch.nn import functional

WIDTH, BLOCKS, HEADS, CONTEXT = 64, 4, 4, 64
STEPS, BATCH = 400, 8
SEEDS = (0, 1, 2)
SETTINGS: dict[str, Any] = {"lr": 3e-3, "betas": (0.9, 0.999), "weight_decay": 0.01}
MAX_NORM = 1.0
_BYTES = 256
_HELD_OUT_EVERY = 20  # windows


class Block(nn.Module):
    def __init__(self, width: int = WIDTH) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.down(functional.gelu(self.up(self.mlp_norm(x)))))


class Model(nn.Module):
    """From windows of up to ``CONTEXT + 1`` bytes to the loss of predicting all but the first."""

    def __init__(self, width: int = WIDTH) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_BYTES, width)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width) * 0.1)
        self.blocks = nn.ModuleList(Block(width) for _ in range(BLOCKS))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, _BYTES)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        x = self.embedding(windows[:, :-1]) + self.positions[: windows.shape[1] - 1]
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


@functools.cache
def windows(context: int = CONTEXT) -> tuple[torch.Tensor, torch.Tensor]:
    """Those to train on, and those held out. Topics repeat paragraphs, which count only once."""
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    data = torch.tensor(list("\n\n".join(paragraphs).encode()))
    every = data.unfold(0, context + 1, context + 1)
    held_out = torch.arange(len(every)) % _HELD_OUT_EVERY == 0
    return every[~held_out], every[held_out]


def schedule(step: int, steps: int) -> float:
    return min(1.0, 20 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2


def train(
    seed: int,
    make_optimizer: Callable[[Model], torch.optim.Optimizer],
    forward_context: Callable[[Model], contextlib.AbstractContextManager[Any]] = (
        contextlib.nullcontext
    ),
    steps: int = STEPS,
    context: int = CONTEXT,
) -> float:
    """The validation loss, in nats per byte. The seed fixes the first weights and the batches.

    Gradients are clipped here. ``forward_context(model)`` is entered for each training batch. A
    batch has the same number of bytes with any ``context``.
    """
    torch.manual_seed(seed)
    model = Model()
    optimizer = make_optimizer(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: schedule(step, steps))
    training, held_out = windows(context)
    order = torch.Generator().manual_seed(seed)
    for batch in torch.randint(len(training), (steps, BATCH * CONTEXT // context), generator=order):
        optimizer.zero_grad()
        with forward_context(model):
            loss = model(training[batch])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM, foreach=True)
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        return float(model.eval()(held_out))
