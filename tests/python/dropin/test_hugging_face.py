"""Hugging Face's Trainer with gradd's optimizers, and gradd.hf.Trainer."""

import pytest
import torch
from twins import ReferenceLion, accumulating, assert_same

import gradd

transformers = pytest.importorskip("transformers")

TOKENS = torch.randint(32, (48, 8), generator=torch.Generator().manual_seed(0))
EXAMPLES = [{"input_ids": row, "labels": row} for row in TOKENS]


@pytest.fixture
def build(tmp_path):
    def build(cls, settings=(), dtype=torch.float32, optimizer=None, **options):
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2
        )
        model = transformers.GPT2LMHeadModel(config).to(dtype)
        # The keys' bias gets nothing but rounding noise, which most rules would magnify.
        model.transformer.h[0].attn.c_attn.bias.requires_grad_(False)
        defaults = {
            "max_steps": 6,
            "per_device_train_batch_size": 4,
            "gradient_accumulation_steps": 2,
            "learning_rate": 0.01,
            "weight_decay": 0.1,
            "adam_epsilon": 1e-4,
            "max_grad_norm": 0.5,
            "optim": "adamw_torch",
            "logging_steps": 1,
            "save_steps": 3,
            "use_cpu": True,
            "report_to": [],
            "disable_tqdm": True,
        }
        arguments = transformers.TrainingArguments(tmp_path, **defaults | dict(settings))
        if optimizer:
            options["optimizers"] = (optimizer(model), None)
        return cls(model, arguments, train_dataset=EXAMPLES, **options)

    return build


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def assert_trains_alike(trainer, reference):
    for each in trainer, reference:
        torch.manual_seed(1)  # for dropout
        each.train()
    assert isinstance(trainer.optimizer.optimizer, gradd.Optimizer)
    torch.testing.assert_close(trainer.model.state_dict(), reference.model.state_dict())
    assert len(logged(trainer, "grad_norm")) == 6
    for key in "loss", "grad_norm", "learning_rate":
        assert logged(trainer, key) == pytest.approx(logged(reference, key), rel=1e-3)


def adamw(cls):
    return {"optimizer_cls_and_kwargs": (cls, {"lr": 0.01, "eps": 1e-4})}


def test_the_plain_trainer_with_gradds_adamw(build):
    assert_trains_alike(
        build(transformers.Trainer, **adamw(gradd.AdamW)),
        build(transformers.Trainer, **adamw(torch.optim.AdamW)),
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"optim": "adamw_torch", "adam_beta1": 0.5, "adam_beta2": 0.9, "warmup_steps": 2},
        {"optim": "adamw_torch_fused"},
        {"optim": "sgd"},
        {"optim": "adagrad"},
        {"max_grad_norm": 0},
    ],
    ids=str,
)
def test_settings_come_from_the_training_arguments(build, settings):
    assert_trains_alike(build(gradd.hf.Trainer, settings), build(transformers.Trainer, settings))


def test_lion(build):
    lion = ReferenceLion, {"lr": 0.01, "betas": (0.9, 0.999)}
    trainer = build(gradd.hf.Trainer, {"optim": "lion_32bit"})
    reference = build(transformers.Trainer, optimizer_cls_and_kwargs=lion)
    assert_trains_alike(trainer, reference)


def test_the_daemon_clips(build):
    norms = []

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients = [p.grad for p in model.parameters() if p.requires_grad]
            norms.append(torch.nn.utils.get_total_norm(gradients).item())

    trainer = build(gradd.hf.Trainer, callbacks=[Watch()])
    trainer.train()
    assert min(norms) > 0.5
    assert trainer.optimizer.optimizer.max_grad_norm == 0.5
    assert logged(trainer, "grad_norm") == pytest.approx(norms, rel=1e-3)


def test_an_optimizer_for_part_of_the_model_leaves_clipping_to_the_trainer(build):
    def partial(cls):
        return lambda model: cls(model.transformer.h.parameters(), lr=0.1)

    assert_trains_alike(
        build(gradd.hf.Trainer, optimizer=partial(gradd.SGD)),
        build(transformers.Trainer, optimizer=partial(torch.optim.SGD)),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("own", [False, True])
def test_a_resumed_run_equals_the_uninterrupted_one(build, tmp_path, own, dtype):
    cls, options = (gradd.hf.Trainer, {}) if own else (transformers.Trainer, adamw(gradd.AdamW))
    whole = build(cls, dtype=dtype, **options)
    whole.train()
    resumed = build(cls, dtype=dtype, **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_same(resumed.model, whole.model)
    assert logged(resumed, "loss") == logged(whole, "loss")
    assert resumed.optimizer.optimizer.completed_steps == 6


def test_a_run_of_torchs_is_resumed(build, tmp_path):
    whole = build(transformers.Trainer)
    whole.train()
    resumed = build(gradd.hf.Trainer)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())


def test_job_and_config(build, daemon):
    trainer = build(gradd.hf.Trainer, job="tuned", config={"precision": {"state": "fp32"}})
    trainer.train()
    assert daemon.ask("job", "tuned")["completed_steps"] == 6
    trainer.optimizer.optimizer.close()


def test_a_named_job_makes_way_when_the_trainer_builds_its_optimizer_again(build, daemon):
    trainer = build(gradd.hf.Trainer, job="again")
    for _ in range(2):
        trainer.optimizer = trainer.lr_scheduler = None  # as model_init and searches do
        trainer.train()
        assert daemon.ask("job", "again")["completed_steps"] == 6
    trainer.optimizer.optimizer.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"optim": "adafactor"}}, "adafactor"),
        ({"settings": {"optim_args": "amsgrad=True"}}, "optim_args"),
        ({"config": accumulating(2)}, "gradient_accumulation_steps"),
        ({"config": {"precision": {"loss_scale": "dynamic"}}}, "scales the loss itself"),
        ({"config": {"precison": {}}}, "precison"),
        (adamw(torch.optim.AdamW), "not gradd's"),
        (adamw(gradd.AdamW) | {"job": "unused"}, "your own optimizer"),
    ],
)
def test_refusals(build, options, message):
    with pytest.raises(gradd.InvalidArgumentError, match=message):
        build(gradd.hf.Trainer, **options).train()
