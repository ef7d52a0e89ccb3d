"""The shapes that are benchmarked. Nothing is downloaded: weights are random."""

import random
from typing import Any

import torch

Shapes = list[tuple[int, ...]]


def distilgpt2() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))


def shapes(name: str) -> Shapes:
    if name == "distilgpt2":
        with torch.device("meta"):
            return [tuple(parameter.shape) for parameter in distilgpt2().parameters()]
    sizes = random.Random(0)
    fixed: dict[str, Shapes] = {
        "2^26": [(1 << 26,)],
        "2,000 small": [(sizes.randint(16, 1024),) for _ in range(2000)],
        "one tiny": [(16,)],
    }
    return fixed[name]
