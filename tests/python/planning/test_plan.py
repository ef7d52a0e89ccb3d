"""gradd.plan on real models, against what training them takes."""

import copy
import gc
import random
import warnings

import pytest
import torch
from torch import nn

import gradd
from gradd._plan.example import Example
from gradd._plan.rehearsal import Rehearsals
from gradd._plan.tracing import trace

MIB = 1 << 20


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        return x + self.down(self.drop(self.up(x).tanh()))


def stack(width=256, blocks=4):
    return nn.Sequential(*(Block(width) for _ in range(blocks)))


def node(ram_mb, **level):
    levels = [{"capacity_mb": ram_mb}, *([level] if level else [])]
    return {"memory": {"hierarchical_memory": {"levels": levels}}}


def train(model, plan, batch, rule=gradd.AdamW):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "gradd: the job does not fit in RAM")
        optimizer = rule(model.parameters(), config=plan.config)
    for part in batch.split(plan.batch_size):
        with gradd.activations(model, plan.config):
            loss = model(part).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert optimizer.completed_updates == 1
    return optimizer


def test_planning_changes_nothing():
    model = nn.Sequential(nn.BatchNorm1d(256), *stack()).eval()
    optimizer = gradd.AdamW(model.parameters())
    before, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    batch, drawn = torch.randn(3, 256), torch.get_rng_state()
    with torch.no_grad():
        plan = gradd.plan(model, batch)
    assert plan.rehearsed
    assert (plan.batch_size, plan.accumulation_steps) == (3, 1)
    assert plan.summary in str(plan)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(
        a is b and a.grad is None for a, b in zip(model.parameters(), parameters, strict=True)
    )
    assert not any(module.training for module in model.modules())
    assert torch.equal(drawn, torch.get_rng_state())
    optimizer.close()


@pytest.mark.parametrize(
    ("dtype", "rule", "config"),
    [
        (torch.float32, gradd.AdamW, {}),
        (torch.bfloat16, gradd.Lion, {"precision": {"state": "int8"}}),
        (torch.float16, gradd.Adagrad, {"precision": {"loss_scale": "none"}}),
        (
            torch.float32,
            gradd.Adam,
            {"memory": {"gradient_accumulation": {"accumulation_steps": 2}}},
        ),
    ],
)
def test_the_job_takes_what_was_predicted(dtype, rule, config):
    model, batch = stack().to(dtype), torch.randn(4, 256, dtype=dtype)
    model[0].requires_grad_(False)
    plan = gradd.plan(model, batch, optimizer=rule, config=config, rehearse=False)
    stats = train(model, plan, batch, rule).stats()
    assert not plan.rehearsed
    assert plan.job_bytes == pytest.approx(stats["bytes_by_level"]["ram"], rel=0.01)
    assert plan.optimizer_params["threads"] == stats["threads"]


def test_muon_takes_what_was_predicted():
    model, batch = nn.Sequential(nn.Embedding(3000, 256), *stack()), torch.randint(3000, (4,))
    plan = gradd.plan(model, batch, optimizer=gradd.Muon, rehearse=False)
    optimizer = train(
        model, plan, batch, lambda _, **it: gradd.Muon(gradd.muon_groups(model), **it)
    )
    assert plan.job_bytes == pytest.approx(optimizer.stats()["bytes_by_level"]["ram"], rel=0.01)


class Peeking(nn.Sequential):
    def forward(self, x):
        assert x.sum().item() != 0.5  # which fake tensors cannot do
        return super().forward(x)


@pytest.mark.parametrize("kind", [nn.Sequential, Peeking])
def test_the_trace_counts_what_autograd_saves(kind):
    model, saved = kind(*stack(64)), {}
    parts, blocks, _ = trace(model, Example(torch.randn(1, 64), None), 1, 50, torch.device("cpu"))
    assert blocks == ["0", "1", "2", "3"]
    assert [part["parameters"] for part in parts] == [0, *[2 * 128 * 64 + 192] * 4, 0]
    assert parts[2]["flops"] == {"fixed": 0, "each": 6 * 2 * 128 * 64}

    def note(tensor):
        if len(tensor) == 50:
            saved[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda it: it):
        model(torch.randn(50, 64))
    # The first block's input is the caller's, and the last one's output is as large.
    assert sum(50 * part["saved"]["each"] for part in parts[:-1]) == sum(saved.values())


@pytest.mark.parametrize("kind", [nn.Sequential, Peeking])
def test_a_pass_that_writes_weights_and_draws_numbers_leaves_no_trace(kind):
    model = kind(nn.Embedding(9, 8, max_norm=0.1), nn.Linear(8, 8))
    before, drawn = model[0].weight.detach().clone(), random.getstate()
    plan = gradd.plan(model, torch.arange(9), loss=lambda it, x: it(x).sum() * random.random())
    assert plan.rehearsed
    assert torch.equal(model[0].weight, before)
    assert random.getstate() == drawn


def test_the_trace_finds_tied_weights():
    def counted(*, tied):
        model = nn.Sequential(nn.Embedding(9999, 8), *stack(8, 2), nn.Linear(8, 9999, bias=False))
        model[0].weight.requires_grad_(tied)
        model[-1].weight = model[0].weight if tied else model[-1].weight
        parts = trace(model, Example(torch.arange(2), None), 1, 2, torch.device("cpu")).parts
        return parts[-1]["trainable"], parts[-1]["borrowed"]

    assert counted(tied=True) == counted(tied=False)[::-1] == (0, 8 * 9999)


def test_a_model_on_meta_is_planned_for_another_machine():
    with torch.device("meta"):
        model = stack(8192, 12)
    cluster = {"nodes": 1, "gpus": 4, "gpu_mb": 40000, "ram_mb": 1e6}
    options = {"batch": 32, "cluster": cluster, "strategies": ["pipeline_parallel"]}
    plan = gradd.plan(model, torch.randn(1, 128, 8192), **options)
    assert plan.parallelization["split_points"] == ["3", "6", "9"]
    assert plan.memory["gpu"] > 16 * 3 * 4 * 8192**2


def test_what_other_jobs_hold_is_not_free(start_daemon, tmp_path):
    start_daemon(config=node(100, name="ssd", path=str(tmp_path)))
    model, batch = stack(512), torch.randn(2, 512)
    assert gradd.plan(model, batch, rehearse=False).memory_strategy == ["standard"]
    other = gradd.AdamW([nn.Parameter(torch.zeros(11 * MIB // 4))])
    plan = gradd.plan(model, batch, rehearse=False)
    assert plan.memory_strategy == ["disk_offloading"]
    levels = train(model, plan, batch).stats()["bytes_by_level"]
    assert levels["ram"] == pytest.approx(plan.job_bytes, abs=MIB)
    assert levels["ssd"] == pytest.approx(plan.memory["ssd"], abs=2 * MIB)
    assert other.stats()["spilled_bytes"] == 0


def test_nothing_fits(start_daemon):
    start_daemon(config=node(40))
    with pytest.raises(gradd.FullError, match=r'"ram" is 24\.\d MiB short'):
        gradd.plan(stack(512), torch.randn(1, 512))


def test_a_rehearsal_measures_what_the_trace_cannot_see():
    class Hoarding(nn.Linear):
        def forward(self, x):
            hoard = bytearray(b"x") * (200 * MIB)
            return super().forward(x) * len(hoard)

    model, batch = Hoarding(8, 8), torch.randn(2, 8)
    assert gradd.plan(model, batch, rehearse=False).activation_bytes < MIB
    assert gradd.plan(model, batch).activation_bytes == pytest.approx(200 * MIB, rel=0.1)


def test_a_smaller_micro_batch_is_chosen_if_it_turns_out_faster(monkeypatch):
    """The machine is a made-up one, so that no real time counts."""
    tried = []

    def run(self, wanted, config):
        tried.append(size := wanted["micro_batch"])
        return wanted | {"seconds": size * slowness[size], "peak_bytes": size * bytes_each}

    monkeypatch.setattr(Rehearsals, "run", run)
    model, batch = stack(), torch.randn(8, 256, 256)
    for slowness, bytes_each, expected, best in [  # noqa: B007
        ({8: 1.3, 4: 1, 2: 1.1}, 32 * MIB, [8, 4, 2], 4),
        ({8: 1, 4: 1.1}, 32 * MIB, [8, 4], 8),
        ({8: 1.3}, MIB, [8], 8),
    ]:
        tried.clear()
        plan = gradd.plan(model, batch)
        assert (tried, plan.batch_size, plan.rehearsed) == (expected, best, True)


def test_a_rehearsal_collects_garbage_once(monkeypatch):
    model, collections = stack(8), []
    monkeypatch.setattr(gc, "collect", lambda: collections.append(None))
    rehearsals = Rehearsals(model, Example(torch.ones(1, 8), None), torch.device("cpu"), [], True)
    collections.clear()
    rehearsals.run({"micro_batch": 1}, {})
    assert len(collections) == 1


def test_the_script_is_still_reminded_of_activations():
    config = {"memory": {"activation_checkpointing": {"checkpoint_ratio": 0.37}}}
    model = stack(16)
    optimizer = gradd.AdamW(
        model.parameters(), config=gradd.plan(model, torch.randn(2, 16), config=config).config
    )
    with pytest.warns(UserWarning, match="no forward pass has used them"):
        optimizer.step()


def test_a_hugging_face_model_and_a_loss_of_ones_own():
    import transformers

    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=99, use_cache=False)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(99, (2, 16))
    batch = transformers.BatchEncoding({"input_ids": tokens, "labels": tokens})
    plan = gradd.plan(model, batch, batch=6)
    assert plan.batch_size == 6
    assert plan.job_bytes == pytest.approx(16 * model.num_parameters(), rel=0.1)
    own = gradd.plan(model, (tokens, None), loss=lambda model, it: model(it[0]).logits.sum())
    assert own.job_bytes == plan.job_bytes


@pytest.mark.parametrize(
    ("model", "batch", "message"),
    [
        (stack(8).parameters(), torch.ones(1, 8), "pass the model first"),
        (stack(8), torch.ones(0, 8), "has no samples"),
        (stack(8), ["some text"], "has no samples"),
        (stack(8).double(), torch.ones(1, 8), "convert the model"),
        (stack(8).requires_grad_(False), torch.ones(1, 8), "unfreeze"),
        (nn.LazyLinear(8), torch.ones(1, 8), "run the model once"),
        (Peeking(*stack(8)).to("meta"), torch.ones(1, 8), "cannot run without real values"),
    ],
)
def test_refusals(model, batch, message):
    with pytest.raises(gradd.InvalidArgumentError, match=message):
        gradd.plan(model, batch)
