"""gradd.activations for a model on a GPU."""

import sys
from pathlib import Path

import pytest
import torch
from posing import DEVICE, SIMULATED, on_the_host
from torch import nn
from torch.nn import functional

import gradd

sys.path.insert(0, str(Path(__file__).parents[1] / "python/activations"))

from passes import (
    Regression,
    build,
    config,
    encoder,
    error,
    forward,
    gradients,
    llama,
    mlp,
    resnet,
    take_gradients,
)

real_only = pytest.mark.skipif(SIMULATED, reason="needs torch's own CUDA code")
# Some of torch's backward kernels add in no fixed order, and cuDNN rounds to TF32.
ROUNDING = 0 if SIMULATED else 1e-3
MODELS = [mlp, resnet] if SIMULATED else [mlp, resnet, encoder, llama]


@pytest.mark.parametrize("make", MODELS)
def test_recomputing_and_parking_change_no_gradient(make):
    model = build(make).to(DEVICE)
    expected = gradients(model)
    for settings in (config(0.5), config(level="host"), config(0.5, level="host")):
        for _ in range(2):
            assert error(gradients(model, settings), expected) <= ROUNDING, settings


@pytest.mark.parametrize("make", MODELS)
def test_compression_stays_close_and_parking_adds_nothing_to_it(make):
    model = build(make).to(DEVICE)
    expected = gradients(model)
    with gradd.activations(model, config(compress=0.25)) as saving:
        torch.manual_seed(1)
        model().backward()
    stats = saving.stats()
    assert stats["bytes_after"] - stats["bytes_exact"] > 0
    assert stats["bytes_after"] < 0.4 * stats["bytes_before"]  # a mask of booleans is exact
    assert ROUNDING < error(take_gradients(model), expected) < 0.3
    alone, parked = (gradients(model, config(0, 0.3, level)) for level in ("off", "host"))
    assert error(parked, alone) <= ROUNDING


class Squares(nn.Module):
    """Each term's gradient is twice what was saved, with no rounding on any device."""

    def __init__(self, data):
        super().__init__()
        self.terms = nn.ParameterList(data.clone() for _ in range(8))

    def forward(self):
        return sum(term.index_select(0, self.rows()).pow(2).sum() for term in self.terms)

    def rows(self):
        return torch.arange(len(self.terms[0]), device=self.terms[0].device)


@pytest.mark.parametrize("ratio", [0.15, 0.3, 0.6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_noise_is_the_cpus(dtype, ratio):
    data = torch.randn(33, 301).to(dtype)
    own = gradients(Squares(data).to(DEVICE), config(compress=ratio)).cpu()
    with on_the_host():
        assert torch.equal(own, gradients(Squares(data), config(compress=ratio)))
    assert not torch.equal(own, gradients(Squares(data)))


@pytest.mark.filterwarnings("ignore:gradd")
def test_a_refusal_that_arrives_late_keeps_the_tensor_exact():
    data = torch.randn(64, 64)
    data[40, 9] = torch.inf
    model = Squares(data).to(DEVICE)
    assert torch.equal(gradients(model, config(compress=0.25)), gradients(model))


def deep(width, rows):
    layers = [layer for _ in range(16) for layer in (nn.Linear(width, width), nn.GELU())]
    for linear in layers[::2]:
        nn.init.kaiming_normal_(linear.weight)
    return Regression(nn.Sequential(*layers), rows, width)


def test_parcels_leave_the_gpu_and_serve_a_retained_graph_and_later_steps(daemon):
    model = build(deep, 128, 256).to(DEVICE)
    expected = gradients(model)
    saving, sizes = gradd.activations(model, config(level="host")), set()
    for _ in range(3):
        with saving:
            loss = model()
        for retain in (True, False):
            loss.backward(retain_graph=retain)
            assert error(take_gradients(model), expected) <= ROUNDING
        sizes.add(saving.stats()["scratch_bytes"])
    assert saving.stats()["bytes_parked"] == saving.stats()["bytes_before"] >= 32 * 256 * 128 * 4
    assert len(sizes) == 1
    assert any(job["bytes_by_level"].get("ram", 0) >= min(sizes) for job in daemon.ask("jobs"))


def test_a_change_while_the_copy_is_in_flight_is_an_error():
    model = build(deep, 128, 256).to(DEVICE)

    def overwrite(module, inputs, result):
        inputs[0].detach().zero_()

    model.inner[1].register_forward_hook(overwrite)
    loss = forward(model, config(level="host"))
    with pytest.raises(gradd.Error, match="modified by an inplace operation"):
        loss.backward()


def test_a_gpu_does_not_park_on_disk():
    with pytest.raises(gradd.InvalidArgumentError, match='a GPU parks on "host"'):
        forward(build(mlp).to(DEVICE), config(level="disk"))


@real_only
@pytest.mark.parametrize(
    ("settings", "most"),
    [(config(1), 0.7), (config(compress=0.25), 0.5), (config(level="host"), 0.5)],
    ids=["recomputed", "compressed", "parked"],
)
def test_the_peak_falls(settings, most):
    model, peaks = build(deep, 256, 16384).to(DEVICE), []
    for given in (None, None, settings):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gradients(model, given)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[2] < most * peaks[1]


@real_only
@pytest.mark.parametrize("compress", [1, 0.3])
def test_on_a_busy_stream_of_the_users(compress):
    model = build(deep, 512, 8192).to(DEVICE)
    expected = gradients(model, config(0, compress))
    torch.cuda.synchronize()
    model = build(deep, 512, 8192)
    with torch.cuda.stream(torch.cuda.Stream()):
        model.to(DEVICE)
        for _ in range(3):
            torch.cuda._sleep(50_000_000)  # the host runs far ahead
            assert error(gradients(model, config(0, compress, "host")), expected) <= ROUNDING


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(128, 3 * 128)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + attended.transpose(1, 2).flatten(2)


@real_only
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_fused_attention_under_autocast(backend):
    model = build(lambda: Regression(nn.Sequential(Attention(), Attention()), 4, 256, 128))
    model.to(DEVICE)
    results = []
    with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, backend)):
        for settings in (None, config(0.5, level="host"), config(0, 0.6, "host")):
            with torch.autocast("cuda", torch.bfloat16):
                loss = forward(model, settings)
            loss.backward()
            results.append(take_gradients(model))
    assert error(results[1], results[0]) < 0.01
    assert 0 < error(results[2], results[0]) < 0.1
