"""gradd.hf.Trainer on several ranks, against Trainer with DDP and torch's AdamW."""

import os

import pytest
import torch
from launcher import Ranks, assert_replicas, parallel

import gradd


@pytest.fixture(scope="module")
def ranks(nodes):
    """Each takes seconds to import transformers."""
    started = Ranks([nodes[0].socket] * 2)
    yield started
    started.kill()


def move_to(scope, sockets):
    os.environ["GRADD_SOCKET"] = sockets[scope.rank]


def fine_tune(scope, directory, *, ours, config=None, save_steps=None, resume_from=None):
    import transformers

    os.environ |= {"LOCAL_RANK": str(scope.rank), "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 48, "n_layer": 1, "n_head": 2}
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
        save_strategy="steps" if save_steps else "no",
        save_steps=save_steps or 500,
        use_cpu=True,
        ddp_backend="gloo",
        report_to=[],
        disable_tqdm=True,
    )
    cls, options = (
        (gradd.hf.Trainer, {"config": config or parallel()}) if ours else (transformers.Trainer, {})
    )
    trainer = cls(model, arguments, train_dataset=examples, **options)
    trainer.train(resume_from)
    norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    return (
        [p.detach().clone() for p in model.parameters()],
        norms,
        type(trainer.model_wrapped).__name__,
    )


def test_the_daemons_exchange_and_clip_instead_of_ddp(ranks, tmp_path):
    ours, theirs = (ranks.run(fine_tune, tmp_path, ours=ours) for ours in (True, False))
    assert (ours[0][2], theirs[0][2]) == ("GPT2LMHeadModel", "DistributedDataParallel")
    assert_replicas([weights for weights, _, _ in ours], theirs[0][0])
    assert ours[0][1] == pytest.approx(theirs[0][1], rel=1e-3)
    assert min(ours[0][1]) > 0.1


def test_trainers_checkpoints_hold_the_state_of_all_ranks(ranks, nodes, tmp_path):
    """Saved from shards; resumed into shards, and into one copy of the state."""
    ranks.run(move_to, [node.socket for node in nodes])
    sharded = parallel() | {"memory": {"parameter_sharding": True}}
    expected = ranks.run(fine_tune, tmp_path, ours=True, config=sharded, save_steps=2)[0][0]
    options = {"ours": True, "resume_from": str(tmp_path / "checkpoint-2")}
    results = ranks.run(fine_tune, tmp_path, config=sharded, **options)
    ranks.run(move_to, [nodes[0].socket] * 2)
    results += ranks.run(fine_tune, tmp_path, **options)
    assert_replicas([expected, *(weights for weights, _, _ in results)])
