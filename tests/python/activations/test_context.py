"""The ways into and out of the context, and what it refuses."""

import gc
import json
import warnings
import weakref

import pytest
import torch
import transformers
from passes import (
    Regression,
    build,
    config,
    error,
    forward,
    gradients,
    heap_bytes,
    llama,
    mlp,
    resnet,
    take_gradients,
)
from torch import nn

import gradd

every_technique = pytest.mark.parametrize(
    "settings", [config(1), config(compress=0.3), config(0.5, 0.3)], ids=["again", "less", "both"]
)


def outline(model):
    return [(sorted(vars(module)), len(module._forward_hooks)) for module in model.modules()]


@every_technique
def test_one_context_serves_every_step_with_backward_inside_or_outside(settings):
    model = build(resnet)
    expected = gradients(model, settings)
    saving = gradd.activations(model, settings)
    for inside in (True, False, True):
        with saving:
            loss = model()
            if inside:
                loss.backward()
        if not inside:
            loss.backward()
        assert torch.equal(take_gradients(model), expected)


@every_technique
def test_a_retained_graph_gives_the_same_gradients_again(settings):
    model = build(resnet)
    loss = forward(model, settings)
    loss.backward(retain_graph=True)
    first = take_gradients(model)
    loss.backward()
    assert torch.equal(take_gradients(model), first)
    assert [int(b) for name, b in model.named_buffers() if "batches" in name] == [1] * 8


@every_technique
def test_double_backward(settings):
    model, results = build(mlp), []
    for given in (None, settings):
        torch.manual_seed(0)
        with gradd.activations(model, given):
            first = torch.autograd.grad(model(), list(model.parameters()), create_graph=True)
            sum(gradient.square().sum() for gradient in first).backward()
        results.append(take_gradients(model))
    assert error(*results) < 0.05


@every_technique
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_nothing_is_saved(settings, mode):
    model = build(llama)
    with mode(), gradd.activations(model, settings) as saving:
        assert torch.equal(model(), forward(build(llama)))
    assert (saving.stats()["bytes_before"], saving.stats()["checkpointed"]) == (0, [])


@every_technique
@pytest.mark.parametrize("make", [llama, mlp])
def test_the_model_is_left_as_it_was_even_by_an_exception(settings, make):
    model = build(make)
    own = model.inner.forward
    if make is llama:
        own = model.inner.model.layers[0].forward = model.inner.model.layers[0].forward
    before, expected = outline(model), gradients(model)
    last = list(model.modules())[-3]
    hook = last.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        forward(model, settings)
    hook.remove()
    assert torch.equal(gradients(model), expected)
    assert error(gradients(model, settings), expected) < 0.02
    assert outline(model) == before
    assert make is mlp or model.inner.model.layers[0].forward is own


@every_technique
@pytest.mark.parametrize("backward", [True, False])
def test_nothing_outlives_its_graph_even_without_the_collector(settings, backward):
    model = build(llama)
    gradients(model, settings)
    gc.collect()
    gc.disable()
    try:
        before = heap_bytes()
        for _ in range(3):
            (gradients if backward else forward)(model, settings)
        assert heap_bytes() - before < 100_000  # one tensor has more
    finally:
        gc.enable()
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("settings", [None, config(compress=0.25)])
@pytest.mark.parametrize("what", ["weight", "activation"])
def test_a_change_in_place_before_backward_is_an_error_as_in_torch(settings, what):
    model = nn.Linear(64, 64)
    with gradd.activations(model, settings):
        result = model(torch.randn(64, 64, requires_grad=True)).exp()
    with torch.no_grad():
        (model.weight if what == "weight" else result).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_checkpointing_alone_leaves_saving_to_the_users_hooks():
    model, seen = build(mlp), []
    expected = gradients(model)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: seen.append(tensor.detach()) or len(seen) - 1, seen.__getitem__
    ):
        assert torch.equal(gradients(model, config(0.5)), expected)
    assert len(seen) > 4


def test_a_file_in_serdes_spelling_needs_no_daemon(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADD_SOCKET", str(tmp_path / "none"))
    techniques = [
        {"ActivationCheckpointing": {"checkpoint-ratio": 0.5}},
        {"ActivationCompression": {"COMPRESSION_RATIO": 0.25}},
    ]
    (tmp_path / "job.json").write_text(json.dumps({"memory": techniques}))
    model = build(mlp)
    assert torch.equal(gradients(model, tmp_path / "job.json"), gradients(model, config(0.5, 0.25)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (config(1.5), "checkpoint_ratio must be a number from 0 to 1"),
        (config(compress="half"), "compression_ratio must be a number from 0 to 1"),
        (config(compress=0), "compression_ratio must be at least 0.07"),
        (config(level="tape"), "level must be"),
        (config(level="host"), 'a model on the CPU parks on "disk"'),
        ({"memory": {"activation_compresion": {}}}, 'did you mean "activation_compression"'),
        ("no-such-file.json", "cannot read config"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    model = build(mlp)
    with pytest.raises(gradd.InvalidArgumentError, match=message):
        forward(model, settings)
    forward(model, config(1))


def test_bad_models_are_refused():
    single = Regression(nn.Linear(2, 2), 2)
    with pytest.raises(gradd.InvalidArgumentError, match=r"must be a torch\.nn\.Module, not dict"):
        gradd.activations({}, single)
    with pytest.raises(gradd.InvalidArgumentError, match=r"needs repeated blocks.*blocks="):
        gradd.activations(single, config(0.5))
    with pytest.raises(gradd.InvalidArgumentError, match="not a part of the model"):
        gradd.activations(single, config(0.5), blocks=[nn.Linear(2, 2)])
    with pytest.raises(gradd.InvalidArgumentError, match="use DistributedDataParallel"):
        gradd.activations(nn.DataParallel(single))
    with gradd.activations(single), pytest.raises(gradd.Error, match="already inside"):
        forward(single, {})


def test_an_optimizer_says_once_if_its_activation_settings_are_not_used():
    model = build(mlp)
    optimizer = gradd.SGD(model.parameters(), config=config(0.123))
    model().backward()
    with pytest.warns(UserWarning, match=r"with gradd\.activations\(model, config\)") as caught:
        [optimizer.step() for _ in range(2)]
    assert len(caught) == 1
    optimizer.close()


def test_a_resumed_run_repeats_exactly_with_the_optimizers_config():
    settings = config(0.5, 0.25)

    def train(steps, resume):
        model = build(mlp)
        optimizer = gradd.AdamW(model.parameters(), job="noisy", resume=resume, config=settings)
        optimizer.track(model)
        for _ in range(optimizer.completed_steps, steps):
            with gradd.activations(model, settings):
                model().backward()
            optimizer.step()
            optimizer.zero_grad()
        weights = nn.utils.parameters_to_vector(model.parameters()).clone()
        optimizer.close() if steps == 4 else optimizer._leave()
        return weights

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "gradd")
        unbroken = train(4, "never")
        train(2, "never")
        assert torch.equal(train(4, "must"), unbroken)


@pytest.mark.filterwarnings("error:gradd")
def test_the_trainer_applies_its_config(tmp_path):
    model, runs = build(llama), []
    model.inner.model.layers[0].mlp.register_forward_pre_hook(lambda *_: runs.append(1))
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, max_steps=2, report_to=[], save_strategy="no", disable_tqdm=True
    )
    data = [{"input_ids": row, "labels": row} for row in model.tokens]
    trainer = gradd.hf.Trainer(model.inner, arguments, train_dataset=data, config=config(0.9, 0.25))
    trainer.train()
    trainer.close()
    assert len(runs) == 4


def test_a_compiled_model():
    model = build(resnet)
    expected = gradients(model)
    compiled = torch.compile(model, backend="eager")
    assert torch.equal(gradients(compiled, config(0.5)), expected)
    assert error(gradients(compiled, config(0.5, 0.3)), expected) < 0.02
