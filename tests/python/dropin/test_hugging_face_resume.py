"""gradd.hf.Trainer goes on from its job's last step, with no file of its own."""

import pytest
import torch
from resuming import CrashError, assert_identical, new_name

import gradd

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("error:gradd", "error:.*lr_scheduler.step")

TOKENS = torch.randint(32, (20, 8), generator=torch.Generator().manual_seed(0))
TIMINGS = ("runtime", "per_second")


def collate(rows):
    """It masks at random, as a masked language model's does."""
    tokens = torch.stack(rows)
    return {"input_ids": tokens * (torch.rand(tokens.shape) > 0.2), "labels": tokens}


class Crash(transformers.TrainerCallback):
    def __init__(self, event, step):
        def crash(args, state, *_, **__):
            if state.global_step == step:
                raise CrashError

        setattr(self, event, crash)


@pytest.fixture
def build(tmp_path):
    def build(settings=(), crash=None, life=0, **options):
        torch.manual_seed(life)
        config = transformers.GPT2Config(
            vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2
        )
        defaults = {
            "num_train_epochs": 3,  # of 3 steps, the last of them short
            "per_device_train_batch_size": 4,
            "gradient_accumulation_steps": 2,
            "learning_rate": 0.01,
            "warmup_steps": 2,
            "max_grad_norm": 0.5,
            "optim": "adamw_torch",
            "logging_steps": 2,
            "eval_strategy": "epoch",
            "save_strategy": "no",
            "remove_unused_columns": False,
            "use_cpu": True,
            "report_to": [],
            "disable_tqdm": True,
        }
        return gradd.hf.Trainer(
            transformers.GPT2LMHeadModel(config),
            transformers.TrainingArguments(tmp_path / "output", **defaults | dict(settings)),
            data_collator=collate,
            train_dataset=list(TOKENS),
            eval_dataset=list(TOKENS[:4]),
            callbacks=[Crash(*crash)] if crash else [],
            **options,
        )

    return build


def finish(trainer):
    trainer.train()
    trainer.close()
    logs = [
        {key: value for key, value in entry.items() if not key.endswith(TIMINGS)}
        for entry in trainer.state.log_history
    ]
    return {"model": trainer.model.state_dict(), "logs": logs, "random": torch.rand(1)}


def crash(trainer):
    with pytest.raises(CrashError):
        trainer.train()
    trainer.optimizer.optimizer._leave()  # Accelerate's globals would keep it alive


CRASHES = [
    ("on_optimizer_step", 0),
    ("on_step_end", 2),
    ("on_evaluate", 3),
    ("on_pre_optimizer_step", 4),
    ("on_step_begin", 4),  # in the rehearsal's wake, before any new step
    ("on_epoch_begin", 6),
    ("on_train_end", 9),
]


@pytest.mark.parametrize(
    "settings",
    [{}, {"lr_scheduler_type": "reduce_lr_on_plateau", "gradient_accumulation_steps": 1}],
    ids=["linear", "plateau"],
)
def test_a_run_that_crashes_everywhere_equals_the_uninterrupted_one(build, tmp_path, settings):
    crashes = CRASHES
    if settings:
        plateau = {"lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9, "factor": 0.5}}
        settings = settings | plateau | {"metric_for_best_model": "loss"}
        crashes = [("on_step_end", 5), ("on_step_end", 7), ("on_evaluate", 10)]
    expected, job = finish(build(settings)), new_name()
    for life, at in enumerate(crashes):
        crash(build(settings, at, life, job=job))
    assert_identical(finish(build(settings, life=9, job=job, resume="must")), expected)
    assert not list((tmp_path / "output").iterdir())


def test_a_job_that_is_gone_resumes_from_its_checkpoint_dir(build, tmp_path):
    periodic = {"checkpoint_dir": tmp_path / "job", "checkpoint_interval": 4}
    options = {"job": new_name(), "config": {"fault_tolerance": periodic}}
    trainer = build(crash=("on_step_end", 6), **options)
    with pytest.raises(CrashError):
        trainer.train()
    trainer.close()
    assert_identical(finish(build(life=1, resume="must", **options)), finish(build()))


def test_refusals_leave_the_job_unharmed(build, tmp_path):
    job = new_name()
    crash(build({"save_strategy": "steps", "save_steps": 2}, ("on_step_end", 3), job=job))
    for settings, checkpoint, message in [
        ({}, True, "resume_from_checkpoint would load .*checkpoint-2"),
        ({"learning_rate": 0.5}, None, "lr of group 0 is 0.5"),
        ({"per_device_train_batch_size": 2}, None, "the batch size is 2, but was 4"),
        ({"num_train_epochs": 4}, None, "the number of steps is 12, but was 9"),
    ]:
        with pytest.raises(gradd.InvalidArgumentError, match=f"cannot resume job .*{message}"):
            build(settings, job=job).train(resume_from_checkpoint=checkpoint)
    saving = {"save_strategy": "steps", "save_steps": 2}
    assert_identical(finish(build(saving, job=job)), finish(build()))


def test_a_new_job_may_begin_from_trainers_own_checkpoint(build, tmp_path):
    build({"save_strategy": "steps", "save_steps": 4}).train()
    checkpoint, job = str(tmp_path / "output/checkpoint-4"), new_name()
    reference = build()
    reference.train(resume_from_checkpoint=checkpoint)
    trainer = build(crash=("on_step_end", 6), job=job)
    with pytest.raises(CrashError):
        trainer.train(resume_from_checkpoint=checkpoint)
    trainer.optimizer.optimizer._leave()
    assert_identical(finish(build(life=1, job=job))["model"], reference.model.state_dict())
