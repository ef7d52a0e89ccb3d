"""checkpoint_ratio: the same training, with some blocks computed twice."""

import collections
import copy
import time

import pytest
import torch
import transformers
from passes import (
    MODELS,
    Regression,
    build,
    config,
    forward,
    gpt2,
    gradients,
    held_for_backward,
    llama,
    mlp,
    resnet,
    take_gradients,
)
from torch import nn

import gradd


@pytest.mark.parametrize("ratio", [0.5, 1])
@pytest.mark.parametrize("make", MODELS)
def test_gradients_buffers_and_random_state_are_the_same(make, ratio):
    plain = build(make)
    own = copy.deepcopy(plain)
    for seed in (1, 2):
        expected, random = gradients(plain, seed=seed), torch.get_rng_state()
        assert torch.equal(gradients(own, config(ratio), seed), expected)
        assert torch.equal(torch.get_rng_state(), random)
    torch.testing.assert_close(own.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (llama, [f"inner.model.layers.{i}" for i in range(4)]),
        (gpt2, [f"inner.transformer.h.{i}" for i in range(4)]),
        (resnet, ["inner.1.0", "inner.1.1", "inner.2.0", "inner.2.1"]),
        (mlp, ["inner[0:3]", "inner[3:6]", "inner[6:9]", "inner[9:12]"]),
    ],
)
def test_the_blocks_that_are_found(make, names):
    assert list(gradd.activations(build(make), config(1)).stats()["blocks"]) == names


@pytest.mark.parametrize(("ratio", "twice"), [(0, 0), (0.1, 1), (0.5, 2), (0.75, 3), (1, 4)])
def test_that_share_runs_twice_from_the_first_pass_on(ratio, twice):
    model, runs = build(llama), collections.Counter()
    for layer in model.inner.model.layers:
        layer.self_attn.register_forward_pre_hook(lambda module, _: runs.update([module]))
    for _ in range(5):
        runs.clear()
        gradients(model, config(ratio))
        assert sorted(runs.values()) == [1] * (4 - twice) + [2] * twice


@pytest.mark.parametrize("make", [llama, resnet])
def test_memory_falls_with_the_ratio(make):
    none, half, whole = (held_for_backward(build(make), config(r)) for r in (0, 0.5, 1))
    assert half < 0.7 * none
    assert whole < 0.35 * none


class Costly(nn.Module):
    def __init__(self, hidden, seconds):
        super().__init__()
        self.up, self.down, self.seconds = nn.Linear(16, hidden), nn.Linear(hidden, 16), seconds

    def forward(self, x):
        time.sleep(self.seconds)
        return self.down(self.up(x).tanh())


def test_the_blocks_that_save_most_per_second_are_chosen_unless_noise_depends_on_it():
    blocks = [Costly(512, 0.1), Costly(16, 0.01), Costly(512, 0.01), Costly(256, 0.01)]
    model = Regression(nn.Sequential(*blocks), 64, 16)
    for settings, chosen in ((config(0.5), [2, 3]), (config(0.5, 0.25), [0, 1])):
        for _ in range(3):
            with gradd.activations(model, settings) as saving:
                model().backward()
        assert saving.stats()["checkpointed"] == [f"inner.{i}" for i in chosen]
    assert saving.stats()["blocks"]["inner.0"]["bytes"] == 64 * 512 * 4


@pytest.mark.parametrize("make", [llama, gpt2])
def test_a_cache_with_a_past_is_extended_once(make):
    def run(settings):
        model = build(make)
        inner, tokens = model.inner, model.tokens
        with gradd.activations(model, settings):
            cache = inner(tokens[:, :40]).past_key_values
            result = inner(tokens[:, 40:], past_key_values=cache, labels=tokens[:, 40:])
        result.loss.backward()
        return take_gradients(model), [(layer.keys, layer.values) for layer in cache.layers]

    own, plain = run(config(1)), run(None)
    assert [keys.shape[2] for keys, _ in own[1]] == [64] * 4
    torch.testing.assert_close(own, plain, rtol=0, atol=0)


def test_an_encoder_and_decoder():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    settings = transformers.T5Config(vocab_size=64, decoder_start_token_id=0, **sizes)
    model = build(transformers.T5ForConditionalGeneration, settings)
    tokens, results = torch.randint(64, (2, 12)), []
    for ratio in (0, 1):
        torch.manual_seed(0)
        with gradd.activations(model, config(ratio)) as saving:
            model(tokens, labels=tokens).loss.backward()
        results.append(take_gradients(model))
    assert len(saving.stats()["checkpointed"]) == 4
    assert torch.equal(*results)


def test_beside_transformers_own_checkpointing():
    model = build(gpt2)
    expected = gradients(model)
    for reentrant in (False, True):
        model.inner.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(1)
        with gradd.activations(model, config(0.5)):
            model().backward()
        torch.testing.assert_close(take_gradients(model), expected)


def test_a_buffer_that_forward_both_reads_and_writes():
    def spectral():
        norm = nn.utils.parametrizations.spectral_norm
        blocks = [nn.Sequential(norm(nn.Linear(32, 32)), nn.Tanh()) for _ in range(2)]
        return Regression(nn.Sequential(*blocks), 8, 32)

    own, plain = build(spectral), build(spectral)
    assert torch.equal(gradients(own, config(1)), gradients(plain))
    torch.testing.assert_close(own.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_block_that_overwrites_its_input_is_refused():
    blocks = [nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8)) for _ in range(2)]
    model = Regression(nn.Sequential(nn.Linear(8, 8), *blocks), 4, 8)
    with pytest.raises(gradd.Error, match=r"block inner\.1 changes its input .* inplace=False"):
        forward(model, config(1))


def test_blocks_can_be_named():
    model = build(llama)
    expected = gradients(model)
    with gradd.activations(model, config(1), blocks=[model.inner.model.layers[2].mlp]) as saving:
        model().backward()
    assert saving.stats()["checkpointed"] == ["inner.model.layers.2.mlp"]
    assert torch.equal(take_gradients(model), expected)


@pytest.mark.parametrize("settings", [config(0.5), config(0.5, 0.25)])
def test_under_distributed_data_parallel(settings, tmp_path):
    model = build(resnet)
    expected = gradients(model, settings)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(model)
        for _ in range(3):
            assert torch.equal(gradients(parallel, settings), expected)
    finally:
        torch.distributed.destroy_process_group()
