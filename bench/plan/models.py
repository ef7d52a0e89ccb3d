"""The models that are planned. Their cost does not depend on the weights, which are random."""

from typing import Any

import torch
import transformers

from ..models import distilgpt2

Batch = dict[str, torch.Tensor]


def _minilm() -> Any:
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    return transformers.BertForSequenceClassification(config)


def _resnet18() -> Any:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512]
    )
    config.num_labels = 1000
    return transformers.ResNetForImageClassification(config)


def build(name: str) -> Any:
    transformers.logging.set_verbosity_error()
    return {"distilgpt2": distilgpt2, "MiniLM": _minilm, "ResNet-18": _resnet18}[name]().train()


def batch(name: str, size: int) -> Batch:
    if name == "ResNet-18":
        return {
            "pixel_values": torch.randn(size, 3, 160, 160),
            "labels": torch.randint(1000, [size]),
        }
    if name == "MiniLM":
        return {"input_ids": torch.randint(30522, (size, 128)), "labels": torch.randint(2, [size])}
    tokens = torch.randint(50257, (size, 48))
    return {"input_ids": tokens, "labels": tokens}
