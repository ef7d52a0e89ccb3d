"""gradd.Muon against torch.optim.Muon and AdamW."""

import copy
import inspect
import uuid

import pytest
import torch
from torch import nn
from twins import accumulating, assert_same, assert_same_state, clones, drive, feed, parameters

import gradd
from muons import Reference, grouped

# Wide, tall, square, of several tiles each way, and of one row or column.
MATRICES = [(20, 70), (70, 20), (33, 33), (270, 300), (530, 260), (1, 9), (9, 1)]
MIXED = [(20, 70), (33,), (70, 90), (), (2, 3, 4)]


def follow(params, optimizer, reference, steps=range(3), **how):
    for step in steps:
        feed(params, step, **how)
        reference.step([p.grad for p in params])
        optimizer.step()


def test_it_has_the_arguments_and_groups_of_its_namesake():
    ours, theirs = (inspect.signature(c).parameters for c in (gradd.Muon, torch.optim.Muon))
    assert [(p.name, p.default) for p in ours.values()][:-1] == [
        (p.name, p.default) for p in theirs.values()
    ]
    params = parameters([(3, 4)])
    assert gradd.Muon(params).param_groups == torch.optim.Muon(params).param_groups


def test_every_shape_follows_the_exact_iteration_and_torch_itself():
    params = parameters(MATRICES)
    params.append(nn.Parameter(parameters([(50, 12)])[0].detach().T))  # its columns are contiguous
    exact, shipped = Reference(params, lr=0.02), Reference(params[:3], lr=0.02, shipped=True)
    optimizer = gradd.Muon(params, lr=0.02)
    for step in range(2):
        follow(params, optimizer, exact, [step])
        shipped.step([p.grad for p in params[:3]])
    exact.assert_followed(params)
    shipped.assert_followed(params[:3], within=0.05)


@pytest.mark.parametrize(
    "option",
    [
        {"weight_decay": 0},
        {"momentum": 0.5},
        {"momentum": 0},
        {"nesterov": False},
        {"ns_coefficients": (1.5, -0.5, 0)},
        {"eps": 1e3},
        {"ns_steps": 2},
        {"ns_steps": 0},
        {"adjust_lr_fn": "match_rms_adamw"},
        {"adjust_lr_fn": "spectral_unclamped"},
    ],
    ids=str,
)
def test_each_option_matters_and_matches(option):
    params = parameters(MATRICES[:2])
    reference, without = Reference(params, lr=0.02, **option), Reference(params, lr=0.02)
    optimizer = gradd.Muon(params, lr=0.02, **option)
    for step in range(3):
        follow(params, optimizer, reference, [step])
        without.step([p.grad for p in params])
    reference.assert_followed(params)
    with pytest.raises(AssertionError):
        without.assert_followed(params, within=0.01)


def test_adamw_shares_the_norm_and_the_window():
    params, adamw = parameters(MIXED), {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-2}
    reference = Reference(params, adamw, clip=0.5, window=2, lr=0.02)
    optimizer = gradd.Muon(
        grouped(params, **adamw), lr=0.02, max_grad_norm=0.5, config=accumulating(2)
    )
    for step in range(6):
        feed(params, step, scale=1 + step)
        params[0].grad = None if step in (1, 2, 3) else params[0].grad
        reference.step([p.grad for p in params])
        optimizer.step()
    reference.assert_followed(params)
    momentum = reference.muon.state[reference.params[2]]["momentum_buffer"]
    torch.testing.assert_close(optimizer.state[params[2]]["momentum_buffer"], momentum)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_keep_updates_below_their_precision(dtype):
    params = parameters(MIXED, dtype)
    reference = Reference(params, lr=2e-4)
    follow(params, gradd.Muon(grouped(params), lr=2e-4), reference, range(20))
    for p, wanted, first in zip(params, reference.params, parameters(MIXED, dtype), strict=True):
        assert 50 * (p != wanted.to(dtype)).sum() <= (p != first).sum()
    assert (params[2] != parameters(MIXED, dtype)[2]).sum() > 300


@pytest.mark.parametrize(("state", "within"), [("bf16", 0.02), ("int8", 0.2)])
def test_small_state(state, within):
    params = parameters([(20, 70), (500,), (70, 90)])
    reference = Reference(params, lr=0.02, weight_decay=0)
    config = {"precision": {"state": state}}
    optimizer = gradd.Muon(grouped(params), lr=0.02, weight_decay=0, config=config)
    follow(params, optimizer, reference)
    reference.assert_followed(params, within)
    assert optimizer.stats()["state_bytes"] < 2.1 * (1400 + 1000 + 6300)


def test_zero_and_empty_matrices_stay_and_an_overflow_is_skipped():
    params = parameters([(5, 7), (0, 4), (6, 3)])
    first = clones(params)
    optimizer = gradd.Muon(params, weight_decay=0, max_grad_norm=1.0)
    drive(optimizer, [0], scale=0)
    drive(optimizer, [1], scale=float("inf"))
    assert optimizer.last_step.skipped
    assert_same(params, first)


def test_state_dicts_go_both_ways():
    params = parameters(MATRICES[:2])
    reference = Reference(params, lr=0.02, momentum=0.8)
    optimizer = gradd.Muon(params, lr=0.02, momentum=0.8)
    assert optimizer.state_dict()["state"] == {}
    follow(params, optimizer, reference)
    ours, theirs = copy.deepcopy((optimizer.state_dict(), reference.muon.state_dict()))
    torch.testing.assert_close(ours["state"], theirs["state"])
    assert ours["param_groups"] == theirs["param_groups"]
    optimizer.close()
    optimizer = gradd.Muon(params)
    optimizer.load_state_dict(theirs)
    reference.muon = torch.optim.Muon(reference.params)
    reference.muon.load_state_dict(ours)
    follow(params, optimizer, reference, range(3, 5))
    reference.assert_followed(params)


def test_both_kinds_of_group_are_saved_resumed_and_restored(tmp_path):
    def make(params, **options):
        return gradd.Muon(grouped(params, betas=(0.5, 0.6)), lr=0.02, **options)

    params, name = parameters(MIXED), str(uuid.uuid4())
    first = make(params, job=name)
    drive(first, range(2))
    saved, weights = copy.deepcopy(first.state_dict()), clones(params)
    assert set(saved["state"][0]) == {"momentum_buffer"}
    assert set(saved["state"][2]) == {"step", "exp_avg", "exp_avg_sq"}
    first.checkpoint(tmp_path).wait()
    first._leave()
    with pytest.raises(gradd.InvalidArgumentError, match="betas"):
        gradd.Muon(grouped(parameters(MIXED)), lr=0.02, job=name)
    resumed, restored, loaded = (
        make(parameters(MIXED), job=name),
        make(parameters(MIXED)),
        make(weights),
    )
    restored.restore(tmp_path)
    loaded.load_state_dict(saved)
    straight = make(parameters(MIXED))
    drive(straight, range(4))
    for optimizer in resumed, restored, loaded:
        drive(optimizer, range(2, 4))
        assert_same_state(optimizer.state_dict(), straight.state_dict())
        assert_same(optimizer.param_groups[0]["params"], straight.param_groups[0]["params"])
    resumed.close()


def test_the_bits_do_not_depend_on_the_threads(start_daemon):
    results = []
    for threads in "1", "3":
        start_daemon("--threads", threads)
        results.append(parameters([(530, 260)]))
        optimizer = gradd.Muon(results[-1])
        drive(optimizer, range(2))
        optimizer.close()
    assert_same(*results)


def test_the_largest_matrix_s_scratch_is_charged():
    def charge(optimizer):
        return optimizer.stats()["bytes_by_level"]["ram"]

    shapes = [(256, 512), (64, 64)]
    muon, sgd = gradd.Muon(parameters(shapes)), gradd.SGD(parameters(shapes), momentum=0.9)
    assert charge(muon) - charge(sgd) == pytest.approx(8 * (256 * 512 + 256 * 256), abs=1024)
    for optimizer in muon, sgd:
        optimizer.add_param_group({"params": parameters([(512, 512), (8, 8)])})
    assert charge(muon) - charge(sgd) == pytest.approx(16 * 512 * 512, abs=1024)
    drive(muon, [0])


def test_the_helper_leaves_embeddings_vectors_and_the_head_to_adamw():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 5), nn.Linear(5, 4), nn.Linear(4, 9))
    model.get_output_embeddings = lambda: model[3]
    muon, adamw = gradd.Muon(gradd.muon_groups(model, exclude=[model[2]], lr=0.5)).param_groups
    assert (muon["param_names"], muon["lr"]) == (["1.weight"], 1e-3)
    assert len(adamw["params"]) == 6
    assert (adamw["adamw"], adamw["lr"], adamw["eps"]) == (True, 0.5, 1e-8)
    with pytest.raises(gradd.InvalidArgumentError, match="the model's own"):
        gradd.muon_groups(model, exclude=[nn.Linear(2, 2)])


@pytest.mark.parametrize(
    ("group", "options", "words"),
    [
        ({"params": [("bias", nn.Parameter(torch.zeros(3)))]}, {}, "'bias' has the shape"),
        ({}, {"ns_steps": 100}, "ns_steps"),
        ({}, {"ns_steps": 1.5}, "ns_steps"),
        ({}, {"ns_coefficients": (1, 2)}, "three numbers"),
        ({}, {"ns_coefficients": (1, 2, float("nan"))}, "finite"),
        ({}, {"adjust_lr_fn": "rms"}, "match_rms_adamw"),
        ({}, {"config": {"sparse": {"enabled": True}}}, "sparse.enabled"),
        ({"adamw": True, "betas": (1, 0.9)}, {}, "beta1"),
        ({"adamw": True, "amsgrad": True}, {}, "amsgrad"),
    ],
)
def test_refusals(group, options, words):
    with pytest.raises(gradd.Error, match=words):
        gradd.Muon([{"params": parameters([(3, 4)])} | group], **options)


def test_a_group_cannot_change_its_rule():
    params = parameters([(3, 4)])
    reference, optimizer = Reference(params, lr=0.02), gradd.Muon([("w", params[0])], lr=0.02)
    optimizer.param_groups[0] |= {"adamw": True, "betas": (0.9, 0.9)}
    with pytest.raises(gradd.InvalidArgumentError, match='"w" was declared with adamw off'):
        drive(optimizer, [0])
    del optimizer.param_groups[0]["adamw"]
    follow(params, optimizer, reference)
    reference.assert_followed(params)


def test_without_openblas_it_says_how_to_get_it_and_other_rules_run(start_daemon, tmp_path):
    for name in "libopenblasp.so.0", "libopenblas.so.0":
        (tmp_path / name).write_text("not a library")
    start_daemon(env={"LD_LIBRARY_PATH": str(tmp_path)})
    with pytest.raises(gradd.Error, match="install libopenblas0-pthread"):
        gradd.Muon(parameters([(3, 4)]))
    optimizer = gradd.AdamW(parameters())
    drive(optimizer, [0])
    assert optimizer.completed_updates == 1
    optimizer.close()
