"""Small models, and forward and backward passes through them with or without gradd."""

import contextlib
import ctypes
import gc

import torch
import transformers
from torch import nn

import gradd


def config(checkpoint=0, compress=1, level="off"):
    return {
        "memory": {
            "activation_checkpointing": {"checkpoint_ratio": checkpoint},
            "activation_compression": {"compression_ratio": compress},
            "activation_offloading": {"level": level},
        }
    }


class Language(nn.Module):
    """Its key-value cache is on, as it is by default."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.tokens = nn.Buffer(torch.randint(64, (4, 64)))

    def forward(self):
        return self.inner(self.tokens, labels=self.tokens).loss


class Regression(nn.Module):
    def __init__(self, inner, *shape):
        super().__init__()
        self.inner = inner
        self.data = nn.Buffer(torch.randn(shape))

    def forward(self):
        result = self.inner(self.data).float()
        return (result * torch.arange(result.numel()).to(result).sin().view(result.shape)).mean()


def llama():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    settings = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=4, **sizes)
    return Language(transformers.LlamaForCausalLM(settings))


def gpt2():
    sizes = {"n_positions": 64, "n_embd": 64, "n_layer": 4, "n_head": 2}
    settings = transformers.GPT2Config(vocab_size=64, bos_token_id=0, eos_token_id=0, **sizes)
    return Language(transformers.GPT2LMHeadModel(settings))


def encoder():
    layer = nn.TransformerEncoderLayer(64, 2, 256, batch_first=True)
    return Regression(nn.TransformerEncoder(layer, 4, enable_nested_tensor=False), 4, 64, 64)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
        )

    def forward(self, x):
        result = self.body(x)
        result += x
        return result.relu_()


def resnet():
    stages = [nn.Sequential(Residual(8), Residual(8)) for _ in range(2)]
    return Regression(nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), *stages), 8, 1, 24, 24)


def mlp(width=128, rows=256):
    layers = [[nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1)] for _ in range(4)]
    return Regression(nn.Sequential(*(layer for run in layers for layer in run)), rows, width)


MODELS = [llama, gpt2, encoder, resnet, mlp]


def build(make, *arguments):
    torch.manual_seed(0)
    return make(*arguments).train()


def forward(model, settings=None, seed=1):
    torch.manual_seed(seed)
    with contextlib.nullcontext() if settings is None else gradd.activations(model, settings):
        return model()


def take_gradients(model):
    gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    model.zero_grad()
    return gradient


def gradients(model, settings=None, seed=1):
    forward(model, settings, seed).backward()
    return take_gradients(model)


def error(actual, expected):
    return float((actual - expected).float().norm() / expected.float().norm())


class _Heap(ctypes.Structure):
    _fields_ = (("figures", ctypes.c_size_t * 10),)


def heap_bytes():
    """What malloc has handed out, which owes nothing to gradd's own counting."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _Heap
    figures = mallinfo2().figures
    return figures[4] + figures[7]  # mapped on its own, and in the arenas


def held_for_backward(model, settings=None):
    gradients(model, settings)  # whatever is allocated only once
    gc.disable()
    try:
        before = heap_bytes()
        loss = forward(model, settings)
        held = heap_bytes() - before
    finally:
        gc.enable()
    loss.backward()
    model.zero_grad()
    return held
