"""gradd.hf.Trainer on several ranks, against Trainer with DDP and torch's AdamW."""

import os

import pytest
import torch
from launcher import assert_replicas, parallel

import gradd


def fine_tune(scope, directory, *, ours):
    import transformers

    os.environ |= {"LOCAL_RANK": str(scope.rank), "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    model.transformer.h[0].attn.c_attn.bias.requires_grad_(False)  # it gets only rounding noise
    examples = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
    arguments = transformers.TrainingArguments(
        directory,
        max_steps=4,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        adam_epsilon=1e-4,
        max_grad_norm=0.1,
        optim="adamw_torch",
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        ddp_backend="gloo",
        report_to=[],
        disable_tqdm=True,
    )
    cls, options = (
        (gradd.hf.Trainer, {"config": parallel()}) if ours else (transformers.Trainer, {})
    )
    trainer = cls(model, arguments, train_dataset=examples, **options)
    trainer.train()
    norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    return (
        [p.detach().clone() for p in model.parameters()],
        norms,
        type(trainer.model_wrapped).__name__,
    )


def test_the_daemons_exchange_and_clip_instead_of_ddp(launch, tmp_path):
    ranks = launch(2)
    ours, theirs = (ranks.run(fine_tune, tmp_path, ours=ours) for ours in (True, False))
    assert (ours[0][2], theirs[0][2]) == ("GPT2LMHeadModel", "DistributedDataParallel")
    assert_replicas([weights for weights, _, _ in ours], theirs[0][0])
    assert ours[0][1] == pytest.approx(theirs[0][1], rel=1e-3)
    assert min(ours[0][1]) > 0.1
