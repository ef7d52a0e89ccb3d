"""A real architecture, by hand and under Hugging Face's Trainer, against torch.optim."""

import pytest
import torch
import transformers
from arrangements import every_arrangement, make, options
from posing import DEVICE, SIMULATED

import gradd

pytestmark = pytest.mark.filterwarnings("error:gradd")
WIDTH = 32 if SIMULATED else 256
TOKENS = torch.randint(200, (48, 16), generator=torch.Generator().manual_seed(0))


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=200,
        n_positions=16,
        n_embd=WIDTH,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        attn_pdrop=0,
        embd_pdrop=0,
        resid_pdrop=0,
    )
    return transformers.GPT2LMHeadModel(config).to(DEVICE)


# Adam would blow up the rounding noise in gradients that should be zero, such as the keys' biases.
EPS = 1e-4


def assert_same_model(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=1e-4, atol=2e-5)


@every_arrangement
def test_by_hand(arrangement):
    def train(model, optimizer, clip):
        batch, losses = TOKENS[:8].to(DEVICE), []
        for _ in range(6):
            loss = model(batch, labels=batch).loss
            loss.backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            model.zero_grad()
            losses.append(loss.item())
        return losses

    own, other = gpt2(), gpt2()
    losses = train(own, make(arrangement, own.parameters(), eps=EPS, max_grad_norm=0.5), False)
    expected = train(other, torch.optim.AdamW(other.parameters(), eps=EPS), True)
    assert losses == pytest.approx(expected, rel=1e-4)
    assert losses[-1] < losses[0]
    assert_same_model(own, other)


@every_arrangement
@pytest.mark.parametrize("max_grad_norm", [0.5, 0])
def test_under_trainer_with_accumulation_and_a_resume(arrangement, max_grad_norm, tmp_path):
    pytest.importorskip("accelerate")

    def run(trainer_class, folder, resume=None, **more):
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            use_cpu=SIMULATED,
            max_steps=4,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=3,
            learning_rate=1e-3,
            adam_epsilon=EPS,
            weight_decay=0.1,
            max_grad_norm=max_grad_norm,
            save_steps=2,
            logging_steps=1,
            report_to=[],
            disable_tqdm=True,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # or Trainer would spread over every GPU
        data = [{"input_ids": row, "labels": row} for row in TOKENS]
        trainer = trainer_class(gpt2(), arguments, train_dataset=data, **more)
        trainer.train(resume and str(tmp_path / resume))
        return trainer

    own = run(gradd.hf.Trainer, "own", **options(arrangement))
    other = run(transformers.Trainer, "other")
    resumed = run(gradd.hf.Trainer, "resumed", "own/checkpoint-2", **options(arrangement))
    assert own.optimizer.optimizer.stats()["gpu"]
    assert_same_model(own.model, other.model)
    assert_same_model(resumed.model, other.model)
    if max_grad_norm:
        norms = [[log["grad_norm"] for log in t.state.log_history[:4]] for t in (own, other)]
        assert norms[0] == pytest.approx(norms[1], rel=1e-3)
