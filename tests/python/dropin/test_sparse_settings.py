"""Sparse gradients with the rest of what gradd offers."""

import copy
import os
import random
from pathlib import Path

import pytest
import torch
from lookups import LAZY, SHAPES, assert_same_job, drive, feed, gradient, params_of, sparse, tables
from torch import nn
from twins import accumulating, assert_close, assert_same, clones, noise, ours

import gradd

SETTINGS = {
    "clipped": {"max_grad_norm": 1.0},
    "accumulating": {"max_grad_norm": 1.0, "config": accumulating(3)},
    "bf16 state": {"config": {"precision": {"state": "bf16"}}},
    "int8 state": {"config": {"precision": {"state": "int8"}} | accumulating(2)},
}


def make(recipe, params, **more):
    rule, options = LAZY[recipe]
    return ours(rule)(params, **options, **more)


@pytest.mark.parametrize("recipe", ["SGD", "momentum", "Adagrad"])
@pytest.mark.parametrize(
    ("setting", "dtype"),
    [
        ("clipped", torch.float16),
        ("accumulating", torch.float32),
        ("bf16 state", torch.float32),
        ("int8 state", torch.bfloat16),
    ],
)
def test_rows_give_the_bits_of_the_dense_step(recipe, setting, dtype):
    by_rows, whole = (make(recipe, tables(dtype=dtype), **SETTINGS[setting]) for _ in range(2))
    for step in range(7):
        drive(by_rows, [step], dense=step == 4)
        drive(whole, [step], dense=True)
        assert by_rows.last_step == whole.last_step
    assert_same_job(by_rows, whole)


@pytest.mark.parametrize("seed", range(6))
def test_random_windows_give_the_bits_of_dense_ones(seed):
    draw = random.Random(seed)
    shapes = [(draw.randint(1, 3000), draw.choice([1, 7, 64, 130])) for _ in range(4)]
    config = accumulating(draw.randint(2, 4)) | {"precision": {"state": ["fp32", "int8"][seed % 2]}}
    recipe = ["Adagrad", "SGD", "momentum"][seed % 3]
    by_rows, whole = (make(recipe, tables(shapes), config=config, max_grad_norm=1) for _ in "ab")
    for _ in range(25):
        for p, twin in zip(params_of(by_rows), params_of(whole), strict=True):
            rows = gradient(p.shape, draw.getrandbits(30), draw.choice([0, 2, 30]))
            form = draw.choices([rows, rows.to_dense(), None], [10, 1, 1])[0]
            p.grad, twin.grad = form, None if form is None else rows.to_dense()
        by_rows.step()
        whole.step()
        assert by_rows.last_step == whole.last_step
    assert_same_job(by_rows, whole)


@pytest.mark.parametrize("recipe", ["SparseAdam", "Adagrad"])
def test_rows_bypass_the_sparse_manager(recipe):
    config = {"sparse": {"enabled": True, "sparsity_threshold": 10.0}}
    params, twins = tables(), tables()
    optimizer = drive(make(recipe, params, config=config), range(2))
    optimizer.load_state_dict(optimizer.state_dict())
    drive(optimizer, [2])
    drive(make(recipe, twins), range(3))
    assert_same(params, twins)


def test_a_window_steps_the_rows_of_all_of_its_gradients_and_no_others():
    params, twins = tables(), tables()
    optimizer = make("SparseAdam", params, max_grad_norm=2.0, config=accumulating(3))
    reference = torch.optim.SparseAdam(twins, **LAZY["SparseAdam"][1])
    for window in range(3):
        given = [[] for _ in params]
        for step in range(3 * window, 3 * window + 3):
            feed(params, step)
            params[step % 4].grad = None
            for own, p in zip(given, params, strict=True):
                own += [] if p.grad is None else [p.grad]
            optimizer.step()
            if step == 4:  # the state says which rows the window has had
                saved = copy.deepcopy(optimizer.state_dict())
                optimizer.close()
                optimizer = make("SparseAdam", params, max_grad_norm=2.0, config=accumulating(3))
                optimizer.load_state_dict(saved)
        means = [sum(own[1:], own[0]).coalesce() / 3 for own in given]
        norm = torch.cat([mean.values().flatten() for mean in means]).double().norm().item()
        assert optimizer.last_step.grad_norm == pytest.approx(norm, rel=1e-6)
        for p, mean in zip(twins, means, strict=True):
            p.grad = mean * (2.0 / norm)
        reference.step()
    assert_close(params, twins)


@pytest.mark.parametrize("held", [False, True])
def test_a_window_takes_in_what_is_written_to_its_accumulator(held):
    optimizers = [make("SGD", tables([(900, 10)]), config=accumulating(2)) for _ in range(2)]
    for optimizer, dense in zip(optimizers, (False, True), strict=True):
        (table,) = params_of(optimizer)
        drive(optimizer, range(3), dense=dense, count=3)
        view = optimizer.state[table]["accumulator"]
        if held:
            drive(optimizer, range(3, 5), dense=dense, count=3)
        view[::7] += 1
        del view
        drive(optimizer, range(5, 10), dense=dense, count=3)
    assert_same_job(*optimizers)


def test_a_loss_scale_is_divided_out_and_an_overflow_skips():
    scaled = make("SparseAdam", tables(), config={"precision": {"loss_scale": "dynamic"}})
    drive(scaled, [0], scale=scaled.scale(1.0))
    params = params_of(scaled)
    feed(params, 1)
    params[1].grad = sparse([[5, 5]], torch.full((2, 64), 3e38), SHAPES[1])  # only their sum is not
    scaled.step()
    assert scaled.last_step.skipped
    drive(scaled, [2], scale=scaled.scale(1.0))
    assert_same_job(scaled, drive(make("SparseAdam", tables()), [0, 2]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_weights_follow_a_float32_run(dtype):
    params = tables(dtype=dtype)
    twins = clones(params, torch.float32)
    drive(make("SparseAdam", params), range(5))
    drive(torch.optim.SparseAdam(twins, **LAZY["SparseAdam"][1]), range(5))
    for p, twin in zip(params, twins, strict=True):
        torch.testing.assert_close(p.float(), twin, rtol=torch.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize("state", ["bf16", "int8"])
def test_small_state_keeps_the_rows_that_share_a_block(state):
    params, twins = tables([(900, 10)]), tables([(900, 10)])
    optimizer = drive(make("SparseAdam", params, config={"precision": {"state": state}}), range(4))
    before = copy.deepcopy(optimizer.state_dict()["state"][0]) | {"weights": params[0].clone()}
    after = drive(optimizer, [4]).state_dict()["state"][0] | {"weights": params[0]}
    others = torch.ones(900, dtype=torch.bool).index_fill_(0, params[0].grad._indices()[0], False)
    for name in "weights", "exp_avg", "exp_avg_sq":
        assert torch.equal(after[name][others], before[name][others])
    drive(make("SparseAdam", twins), range(5))
    assert (params[0] - twins[0]).norm() < 0.05 * (twins[0] - tables([(900, 10)])[0]).norm()


def test_repeats_are_summed_in_their_order_on_any_threads_and_instruction_set(start_daemon):
    shape, count = (12000, 70), 9000
    indices = gradient((300,), 0, count)._indices() * 40
    values = noise((count, 70), 1) * noise((count, 1), 2).mul(5).exp()
    expected = torch.zeros(shape).index_add_(0, indices[0], values)  # one thread adds in order
    for isa, threads in ("scalar", "1"), ("avx2", "3"), ("avx512", "2"):
        start_daemon("--threads", threads, env={"GRADD_ISA": isa})
        table = nn.Parameter(torch.zeros(shape))
        optimizer = gradd.SGD([table], lr=1, maximize=True)
        table.grad = sparse(indices, values, shape)
        optimizer.step()
        optimizer.close()
        assert torch.equal(table, expected)


def test_a_named_job_and_a_checkpoint_resume(tmp_path):
    options = {"job": "tables", "config": accumulating(2)}
    first = drive(make("SparseAdam", tables(), **options), range(3))
    first.checkpoint(tmp_path).wait()
    charged = first.stats()["bytes_by_level"]
    first._leave()
    resumed = drive(make("SparseAdam", tables(), **options), range(3, 6))
    restored = make("SparseAdam", tables(), config=accumulating(2))
    restored.restore(tmp_path)
    expected = drive(make("SparseAdam", tables(), config=accumulating(2)), range(6))
    assert resumed.resumed
    assert_same_job(resumed, expected)
    assert_same_job(drive(restored, range(3, 6)), expected)
    assert sum(resumed.stats()["bytes_by_level"].values()) < sum(charged.values()) + (1 << 17)
    resumed.close()


def bytes_of_gradients(optimizer):
    fds = Path(f"/proc/{optimizer.stats()['runner_pid']}/fd").iterdir()
    return max(fd.stat().st_blocks * 512 for fd in fds if "gradients" in os.readlink(fd))


@pytest.mark.parametrize("recipe", ["SparseAdam", "Adagrad"])
def test_no_memory_holds_a_dense_gradient(recipe):
    params = tables([(1 << 16, 64)])
    optimizer = drive(make(recipe, params), [0], count=100)
    assert bytes_of_gradients(optimizer) < params[0].nbytes / 100
    if recipe == "SparseAdam":
        assert sum(optimizer.stats()["bytes_by_level"].values()) < 3.2 * params[0].nbytes


def test_a_batch_that_does_not_fit_is_refused_and_training_goes_on(start_daemon):
    start_daemon(config={"memory": {"hierarchical_memory": {"levels": [{"capacity_mb": 8}]}}})
    params, twins = tables([(50, 64)]), tables([(50, 64)])
    optimizer = drive(make("SparseAdam", params), [0])
    with pytest.raises(gradd.Error, match="capacity_mb"):
        drive(optimizer, [1], count=40_000)
    drive(optimizer, [2], count=4000)
    drive(drive(make("SparseAdam", twins), [0]), [2], count=4000)
    assert_same(params, twins)
