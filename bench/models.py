"""The shapes that are benchmarked. Nothing is downloaded: weights are random."""

import random
from typing import Any

import torch

Shapes = list[tuple[int, ...]]

_LLAMA_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
_LLAMAS = {
    "tiny": (2, 64, 176, 4, 2, 256),
    "1B": (20, 2048, 5632, 32, 4, 32000),  # 1.01e9 parameters
    "7B": (32, 4096, 11008, 32, 32, 32000),  # 6.74e9, as Llama 2's
}


def distilgpt2() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))


def llama(name: str, device: str) -> Any:
    """In bf16, made on the device, with the same weights each time."""
    import transformers

    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.for_model(
        "llama", **dict(zip(_LLAMA_FIELDS, _LLAMAS[name], strict=True)), use_cache=False
    )
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def transformer_shapes(width: int) -> Shapes:
    """An embedding and 14 layers: 256 * width^2 elements, and the norms'."""
    layer: Shapes = [(width, width)] * 4 + [(4 * width, width)] * 3 + [(width,)] * 2
    return [(32 * width, width), *layer * 14]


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
