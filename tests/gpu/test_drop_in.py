"""A model on a GPU trains as with torch.optim, and with the bits of gradd on the CPU."""

import copy

import pytest
import torch
from arrangements import (
    backward,
    drive,
    every_arrangement,
    make,
    on_cpu,
    parameters,
    with_gradients_kept,
)
from posing import DEVICE, on_the_host
from torch import nn
from twins import STATEFUL, accumulating, assert_close, assert_same, noise, ours, theirs

import gradd

pytestmark = pytest.mark.filterwarnings("error:gradd")


def assert_like_torch(script, arrangement):
    """script(params, optimizer) must reach the same weights with both."""
    own, other = parameters(), parameters()
    script(own, make(arrangement, own, lr=0.01))
    script(other, torch.optim.AdamW(other, lr=0.01))
    assert_close(own, other)


@every_arrangement
@pytest.mark.parametrize("rule", STATEFUL)
def test_each_rule(arrangement, rule):
    own, other = parameters(), parameters()
    optimizer = make(arrangement, own, rule, **STATEFUL[rule])
    drive(optimizer, range(4))
    drive(theirs(rule)(other, **STATEFUL[rule]), range(4))
    assert_close(own, other)
    share = {"resident": 1, "split": 0.5}.get(arrangement, 0)
    assert optimizer.stats()["gpu_share"] == pytest.approx(share, abs=0.1)


@every_arrangement
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_same_bits_as_on_the_cpu(arrangement, dtype):
    def script(params, optimizer):
        norms = []
        for step in range(7):
            optimizer.zero_grad()
            backward(params[step % 2 :], step, float("inf") if step == 2 else 1.0)
            optimizer.step()
            norms.append(optimizer.last_step.grad_norm)
        return norms, optimizer.completed_updates, optimizer.state_dict()["state"]

    settings = {"lr": 0.01, "max_grad_norm": 1.0, "config": accumulating(2)}
    own, other = parameters(dtype), parameters(dtype, "cpu")
    results = script(own, make(arrangement, own, **settings))
    with on_the_host():
        expected = script(other, gradd.AdamW(other, **settings))
    assert_same(on_cpu(own), other)
    torch.testing.assert_close(results[2], expected[2], rtol=0, atol=0, equal_nan=True)
    assert str(results[:2]) == str(expected[:2])


@every_arrangement
def test_several_backward_passes_and_dropped_ones(arrangement):
    def script(params, optimizer):
        for step in range(0, 12, 3):
            backward(params, 100)
            for p in params:  # as model.zero_grad() does, unseen by the optimizer
                p.grad = None
            backward(params, step)
            torch.autograd.grad(params[0].sum(), params[0])
            backward(params[:2], step + 1)
            optimizer.step()
            backward(params, step + 2)  # adds to what the step has used
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            backward(params[1:], step)
            optimizer.step()

    assert_like_torch(script, arrangement)


@with_gradients_kept
@pytest.mark.parametrize(
    "change",
    [
        lambda params: nn.utils.clip_grad_norm_(params, 0.5),
        lambda params: params[4].grad.data[2, 4999].neg_(),
        lambda params: setattr(params[0], "grad", noise((100, 70), 1).to(DEVICE).t()),
    ],
    ids=["clipped", "unversioned", "replaced"],
)
def test_the_gradient_is_what_grad_holds_at_the_step(arrangement, change):
    def script(params, optimizer):
        for step in range(4):
            optimizer.zero_grad()
            backward(params, step)
            if step >= 2:
                change(params)
            optimizer.step()

    assert_like_torch(script, arrangement)


@every_arrangement
@pytest.mark.parametrize(
    "write",
    [
        lambda p: p.data[2, 4000:].fill_(3),
        lambda p: setattr(p, "data", noise(p.shape, 5).to(DEVICE)),
    ],
    ids=["unversioned", "replaced"],
)
def test_overwritten_weights_are_not_undone(arrangement, write):
    def script(params, optimizer):
        drive(optimizer, range(2))
        write(params[4])
        drive(optimizer, range(2, 4))

    assert_like_torch(script, arrangement)


@every_arrangement
def test_loaded_bfloat16_weights_train_as_if_they_were_the_first(arrangement):
    used, fresh = parameters(torch.bfloat16), parameters(torch.bfloat16)
    optimizer = make(arrangement, used, "SGD", lr=0.01)
    drive(optimizer, range(3))
    with torch.no_grad():
        for own, first in zip(used, fresh, strict=True):
            own.copy_(first)
    drive(optimizer, range(5))
    drive(make(arrangement, fresh, "SGD", lr=0.01), range(5))
    assert_same(used, fresh)


@every_arrangement
def test_a_group_added_late_and_amsgrad_turned_on(arrangement):
    def script(params, optimizer):
        drive(optimizer, range(2))
        optimizer.add_param_group({"params": params[3:], "lr": 0.1})
        drive(optimizer, range(2, 4))
        optimizer.param_groups[0]["amsgrad"] = True
        drive(optimizer, range(4, 6))

    own, other = parameters(), parameters(device="cpu")
    script(own, make(arrangement, own[:3]))
    with on_the_host():
        script(other, gradd.AdamW(other[:3]))
    assert_same(on_cpu(own), other)


@pytest.mark.skipif(torch.version.cuda is None, reason="needs torch's CUDA build")
@pytest.mark.parametrize("old_torch", [False, True])
def test_gradients_kept_past_zero_grad(old_torch, monkeypatch):
    if old_torch:
        monkeypatch.setattr(gradd._memory, "_swap", None)
    params = parameters()
    optimizer = make("resident", params)
    drive(optimizer, [0])
    kept, view = params[0].grad, params[1].grad.detach()
    expected = [kept.clone(), view.clone()]
    drive(optimizer, [1])
    assert_same([kept], expected[:1])
    if gradd._memory._swap is None:
        with pytest.raises(RuntimeError, match=r"reused the memory.*gradient of"):
            view.sum()
    else:
        assert_same([view], expected[1:])


@with_gradients_kept
def test_grad_scaler(arrangement):
    def script(params, optimizer):
        scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1024)
        for step in range(4):
            optimizer.zero_grad()
            scale = float(scaler.scale(torch.ones((), device=DEVICE)))
            backward(params, step, float("inf") if step == 1 else scale)
            if step == 3:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()

    assert_like_torch(script, arrangement)


@every_arrangement
@pytest.mark.parametrize("notices", ["zero_grad", "state_dict", "step"])
def test_the_optimizer_is_built_before_the_model_moves(arrangement, notices):
    with torch.random.fork_rng(devices=[]):
        model = nn.Linear(100, 90)
    twin = copy.deepcopy(model).to(DEVICE)
    with on_the_host():
        optimizer = make(arrangement, model.parameters())
        assert not optimizer.stats()["gpu"]
    model.to(DEVICE)
    if notices != "step":
        getattr(optimizer, notices)()
    for each, its in (model, optimizer), (twin, torch.optim.AdamW(twin.parameters())):
        backward(list(each.parameters()), 0)
        its.step()
        drive(its, [1])
    assert optimizer.stats()["gpu"].startswith("GPU-")
    assert_close(model, twin)


@every_arrangement
def test_other_layouts(arrangement):
    def build():
        flat = noise(6000, 1).to(DEVICE, torch.float32)
        tensors = [flat[1:5001], flat[5001::2]]
        tensors.append(noise((4, 3, 5, 5), 2).to(DEVICE, memory_format=torch.channels_last))
        return flat, [nn.Parameter(tensor) for tensor in tensors]

    (own_flat, own), (other_flat, other) = build(), build()
    with pytest.warns(UserWarning, match="copied in and out"):
        drive(make(arrangement, own), range(3))
    drive(torch.optim.AdamW(other), range(3))
    assert_close([own_flat, *own], [other_flat, *other])


@every_arrangement
def test_two_parameters_on_the_same_memory_are_refused(arrangement):
    flat = torch.zeros(100, device=DEVICE)
    params = {"head": nn.Parameter(flat[:60]), "tail": nn.Parameter(flat[40:])}
    optimizer = make(arrangement, params.items())
    with pytest.raises(gradd.Error, match="'head' and 'tail' share memory"):
        drive(optimizer, [0])
    assert not flat.any()


@every_arrangement
def test_the_model_keeps_its_weights_after_close(arrangement, daemon):
    own, other = parameters(), parameters()
    optimizer = make(arrangement, own)
    drive(optimizer, range(2))
    name = optimizer.stats()["name"]
    optimizer.close()
    drive(torch.optim.AdamW(other), range(2))
    for params in own, other:
        drive(torch.optim.SGD(params, lr=0.1), [2])
    assert_close(own, other)
    assert name not in [job["name"] for job in daemon.ask("jobs")]


def test_the_defaults_need_no_argument():
    own, other = parameters(), parameters()
    optimizer = ours("AdamW")(own)
    drive(optimizer, range(2))
    drive(theirs("AdamW")(other), range(2))
    assert_close(own, other)
    assert optimizer.stats()["gpu_share"] == 1
