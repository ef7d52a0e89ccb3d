"""sparse.enabled in an optimizer's step, against torch.optim on what a plain reference sends."""

import copy
import math

import pytest
import torch
from torch import nn
from twins import (
    STATEFUL,
    accumulating,
    assert_close,
    assert_same,
    assert_same_state,
    clones,
    drive,
    feed,
    network,
    noise,
    ours,
    parameters,
    theirs,
    train,
)

import gradd
from sifting import Reference

SHAPES = [(70, 130), (300,), (0,), (4097,)]


def sparse(threshold=1.0, **settings):
    return {"sparse": {"enabled": True, "sparsity_threshold": threshold} | settings}


def residuals(optimizer):
    return [optimizer.state[p]["residual"].clone() for p in optimizer.param_groups[0]["params"]]


@pytest.mark.parametrize("rule", STATEFUL)
@pytest.mark.parametrize(
    ("settings", "window", "clip"),
    [({}, 1, None), ({"adaptive_threshold": True, "min_sparsity_ratio": 0.02}, 2, 30.0)],
    ids=["plain", "adaptive, accumulating and clipped"],
)
def test_the_update_sees_what_passes(rule, settings, window, clip):
    params, others = parameters(SHAPES), parameters(SHAPES)
    config = sparse(0.05 if settings else 1.0, **settings)
    options = {"config": config | accumulating(window), "max_grad_norm": clip}
    optimizer = ours(rule)(params, **STATEFUL[rule], **options)
    reference = theirs(rule)(others, **STATEFUL[rule])
    managers = [Reference(**config["sparse"]) for _ in params]
    for update in range(5):
        scale = 50 if update == 2 else 1  # which stays dense, and empties the residuals
        sums = [0] * len(params)
        for step in range(window * update, window * (update + 1)):
            feed(params, step, scale)
            sums = [total + p.grad for total, p in zip(sums, params, strict=True)]
            if update == 3:
                params[1].grad = None
            optimizer.step()
        for i, (other, manager) in enumerate(zip(others, managers, strict=True)):
            other.grad = None if (update, i) == (3, 1) else manager.send(sums[i] / window)
        norm = nn.utils.clip_grad_norm_(others, clip or math.inf)
        reference.step()
        assert optimizer.last_step.grad_norm == pytest.approx(norm.item(), rel=1e-5)
        assert_same(residuals(optimizer), [manager.residual for manager in managers])
    assert_close(params, others)
    found = optimizer.sparse.get_parameter_statistics(params[0])
    assert found == pytest.approx(
        managers[0].statistics() | {"sampled": False, "sample_size": 9100}
    )


def test_small_gradients_are_late_but_not_lost():
    weight = nn.Parameter(torch.zeros(100))
    optimizer = gradd.SGD([weight], lr=1, config=sparse())
    history = []
    for _ in range(6):
        weight.grad = torch.zeros(100).index_fill(0, torch.tensor(0), 0.375)
        optimizer.step()
        history.append(weight[0].item())
    assert history == [0, 0, -1.125, -1.125, -1.125, -2.25]
    assert weight.grad[0] == 0.375


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("state", ["fp32", "int8"])
def test_a_threshold_of_zero_has_the_bits_of_the_plain_step(dtype, state):
    own, plain = parameters(SHAPES, dtype), parameters(SHAPES, dtype)
    config = {"precision": {"state": state, "loss_scale": 4}} | accumulating(3)
    for params, more in (own, sparse(0)), (plain, {}):
        optimizer = gradd.AdamW(params, config=config | more)
        for step in range(6):
            feed(params, step, optimizer.scale(1.0))
            params[0].grad.relu_()
            optimizer.step()
    assert_same(own, plain)


def test_the_threshold_is_of_the_unscaled_gradient():
    scaled, plain = parameters(SHAPES), parameters(SHAPES)
    optimizer = gradd.AdamW(scaled, config=sparse() | {"precision": {"loss_scale": 1024}})
    drive(optimizer, range(3), scale=optimizer.scale(1.0))
    drive(gradd.AdamW(plain, config=sparse()), range(3))
    assert_same(scaled, plain)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("adaptive", [False, True])
def test_a_skipped_step_leaves_residuals_and_statistics(poison, adaptive):
    params, others = parameters(SHAPES), parameters(SHAPES)
    config = sparse(adaptive_threshold=adaptive, min_sparsity_ratio=0)
    optimizer, twin = (gradd.AdamW(each, config=config) for each in (params, others))
    for each in optimizer, twin:
        drive(each, range(2))
    feed(params, 99)
    params[3].grad[-1] = poison
    optimizer.step()
    assert optimizer.last_step.skipped
    assert residuals(optimizer)[0].any()
    assert_same(residuals(optimizer), residuals(twin))
    for each in optimizer, twin:
        drive(each, range(2, 4))
    assert_same(params, others)
    assert optimizer.sparse.get_compression_statistics() == twin.sparse.get_compression_statistics()
    assert optimizer.sparse.get_parameter_statistics(
        params[0]
    ) == twin.sparse.get_parameter_statistics(others[0])


def test_it_counts_the_bytes_that_a_manager_on_its_own_writes():
    params = parameters(SHAPES)
    optimizer = gradd.AdamW([(str(i), p) for i, p in enumerate(params)], config=sparse())
    with gradd.SparseUpdateManager(sparse()) as alone:
        for step in range(4):
            feed(params, step, 3.0**step / 4)
            optimizer.step()
            for i, p in enumerate(params):
                alone.process_gradient(str(i), p.grad)
        assert optimizer.sparse.get_compression_statistics() == alone.get_compression_statistics()
        assert optimizer.sparse.get_overall_statistics() == alone.get_overall_statistics()
    assert 0 < optimizer.sparse.get_overall_statistics()["sparse_ratio"] < 1


def test_rows_pass_as_they_came_and_are_counted():
    own, other = (nn.Embedding.from_pretrained(noise((50, 8), 0), False, sparse=True) for _ in "ab")
    optimizer = gradd.SGD(own.named_parameters(), lr=0.1, config=sparse(10))
    for model, each in (own, optimizer), (other, torch.optim.SGD(other.parameters(), lr=0.1)):
        model(torch.tensor([3, 7, 3])).sum().backward()
        each.step()
    assert_close(own, other)
    found = optimizer.sparse.get_compression_statistics()["weight"]
    assert (found["sparse_updates"], found["encoded_bytes"]) == (1, 3 * (8 + 8 * 4))


@pytest.mark.parametrize("through", ["state_dict", "checkpoint", "copy"])
@pytest.mark.parametrize("rule", ["AdamW", "SGD"])
def test_residuals_and_thresholds_are_saved(through, rule, tmp_path):
    params = parameters(SHAPES, torch.bfloat16)
    optimizer = ours(rule)(params, config=sparse())
    optimizer.sparse.set_parameter_threshold(params[0], 2.0)
    drive(optimizer, range(3))
    others = clones(params)
    loaded = ours(rule)(others, config=sparse())
    loaded.sparse.set_parameter_threshold(others[1], 5.0)
    if through == "checkpoint":
        optimizer.checkpoint(tmp_path).wait()
        loaded.restore(tmp_path)
    elif through == "state_dict":
        torch.save(optimizer.state_dict(), tmp_path / "state")
        loaded.load_state_dict(torch.load(tmp_path / "state"))
    else:
        loaded = copy.deepcopy(optimizer)
    for each in optimizer, loaded:
        drive(each, range(3, 6))
    assert_same(loaded.param_groups[0]["params"], params)
    assert_same_state(loaded.state_dict(), optimizer.state_dict())
    assert residuals(loaded)[0].abs().max() > 1.9


@pytest.mark.parametrize("frozen", [False, True])
def test_thresholds_are_loaded_by_position_like_the_state(frozen):
    saving, loading = nn.Linear(9, 9), nn.Linear(9, 9)
    optimizer = gradd.AdamW(saving.named_parameters("module"), config=sparse())
    optimizer.sparse.set_parameter_threshold(saving.weight, 7)
    loading.weight.requires_grad_(not frozen)
    for _ in range(2):  # loading also replaces the groups' names
        saved = optimizer.state_dict()
        optimizer = gradd.AdamW(loading.named_parameters(), config=sparse())
        optimizer.load_state_dict(saved)
    drive(optimizer, [0])
    found = optimizer.sparse.get_compression_statistics()
    assert {name: found[name]["last_threshold"] for name in found} == {"weight": 7, "bias": 1}


def test_state_crosses_to_and_from_torch():
    params = parameters(SHAPES)
    optimizer, plain = gradd.AdamW(params, config=sparse()), torch.optim.AdamW(clones(params))
    drive(optimizer, range(2))
    drive(plain, range(2))
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.load_state_dict(plain.state_dict())
    assert not any(residual.any() for residual in residuals(optimizer))
    plain.load_state_dict(saved)
    optimizer.load_state_dict(plain.state_dict())
    assert_same(residuals(optimizer), [entry["residual"] for entry in saved["state"].values()])
    for damaged in {"w": 1}, [1], [-1] * len(params):
        saved["gradd"]["sparsity_thresholds"] = damaged
        with pytest.raises(gradd.InvalidArgumentError, match="sparsity_thresholds"):
            optimizer.load_state_dict(saved)


def test_a_checkpoint_is_not_loaded_without_its_residuals(tmp_path):
    sifting, plain = (gradd.AdamW(parameters(), config=config) for config in (sparse(), None))
    for name, each in ("sifting", sifting), ("plain", plain):
        drive(each, range(2))
        each.checkpoint(tmp_path / name).wait()
    with pytest.raises(gradd.InvalidArgumentError, match=r"sparse\.enabled is false"):
        plain.restore(tmp_path / "sifting")
    sifting.restore(tmp_path / "plain")
    assert not any(residual.any() for residual in residuals(sifting))


def test_an_operator_changes_a_running_jobs_threshold(daemon):
    model = nn.Linear(40, 50)
    optimizer = gradd.SGD(model.named_parameters(), job="tuned", config=sparse(0.5))
    drive(optimizer, range(1))
    assert daemon.ask("threshold", "tuned", "weight", "1e9")["threshold"] == 1e9
    before = clones(model.parameters())
    drive(optimizer, range(1, 3))
    assert torch.equal(model.weight, before[0])
    assert not torch.equal(model.bias, before[1])
    assert 'threshold of "weight" in job "tuned"' in daemon.log()

    report = daemon.ask("sparse", "tuned")
    assert report["overall"] == optimizer.sparse.get_overall_statistics()
    lines = daemon.gradctl("sparse", "tuned").stdout.splitlines()
    assert lines[0].split(maxsplit=1) == ["updates", "6 of 2 parameters, 100% of them sparse"]
    assert lines[-2].split()[:5] == ["weight", "1e+09", "(own)", "3", "3"]
    assert "job's threshold" in daemon.gradctl("threshold", "tuned", "weight", "default").stdout
    drive(optimizer, range(3, 4))
    assert not torch.equal(model.weight, before[0])
    optimizer.close()


def test_a_threshold_follows_a_model_that_is_converted():
    model = network()
    optimizer = gradd.AdamW(model.named_parameters(), config=sparse())
    optimizer.sparse.set_parameter_threshold("0.weight", 7)
    model.bfloat16()
    train(model, optimizer, range(1))
    assert optimizer.sparse.get_compression_statistics()["0.weight"]["last_threshold"] == 7


def test_parameters_that_share_a_name_are_not_taken_for_each_other():
    first, second = nn.Linear(30, 10, bias=False), nn.Linear(20, 10, bias=False)
    groups = [{"params": each.named_parameters()} for each in (first, second)]
    manager = (optimizer := gradd.SGD(groups, config=sparse())).sparse
    with pytest.raises(gradd.InvalidArgumentError, match="2 parameters are named 'weight'"):
        manager.set_parameter_threshold(second.weight, 5)
    manager.set_parameter_threshold("weight", 2)
    drive(optimizer, [0])
    found = manager.get_compression_statistics()
    assert {name: (p["dense_bytes"], p["last_threshold"]) for name, p in found.items()} == {
        "weight": (1200, 2),
        "weight#2": (800, 2),
    }
    assert manager.get_parameter_statistics(first.weight)["sample_size"] == 300
    assert manager.get_parameter_statistics(second.weight)["sample_size"] == 200
    with pytest.raises(gradd.InvalidArgumentError, match="pass the parameter"):
        manager.get_parameter_statistics("weight")


def test_what_the_manager_does_not_have_is_named():
    with pytest.raises(gradd.Error, match=r"set sparse\.enabled"):
        gradd.AdamW(parameters()).sparse.get_overall_statistics()
    manager = gradd.AdamW(parameters(), config=sparse()).sparse
    with pytest.raises(gradd.Error, match='no parameter "absent"'):
        manager.set_parameter_threshold("absent", 1)
    with pytest.raises(gradd.Error, match="does not train this tensor"):
        manager.set_parameter_threshold(torch.ones(1), 1)
    assert manager.get_parameter_statistics("absent") is None
