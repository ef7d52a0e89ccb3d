"""state_dict() and load_state_dict()."""

import copy
import io
import re
from pathlib import Path

import pytest
import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from twins import (
    HALVES,
    STATEFUL,
    accumulating,
    assert_close,
    assert_same,
    assert_same_state,
    clones,
    drive,
    feed,
    network,
    ours,
    parameters,
    theirs,
    train,
)

import gradd


def through_a_file(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("rule", STATEFUL)
@pytest.mark.parametrize(("source", "target"), [(ours, theirs), (theirs, ours)])
@pytest.mark.parametrize("steps", [0, 3])
def test_interchangeable_with_the_namesake(rule, source, target, steps):
    params = parameters()
    first = source(rule)(params, **STATEFUL[rule])
    for step in range(steps):
        feed(params[:-1], step)  # the last one has yet to start
        first.step()
    twins = clones(params)
    second = target(rule)(twins)
    second.load_state_dict(through_a_file(first.state_dict()))
    drive(first, range(3, 6))
    drive(second, range(3, 6))
    assert_close(twins, params)


@pytest.mark.parametrize("rule", ["AdamW", "Adam", "SGD", "Adagrad"])
def test_it_looks_like_the_namesakes(rule):
    saved = []
    for cls in ours(rule), theirs(rule):
        model = network()
        optimizer = cls(model.named_parameters(), **STATEFUL[rule])
        train(model, optimizer, range(2))
        saved.append(optimizer.state_dict())
    assert saved[0]["param_groups"] == saved[1]["param_groups"]
    torch.testing.assert_close(saved[0]["state"], saved[1]["state"])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_16_bit_state_that_has_been_through_torch(dtype):
    params = parameters(dtype=dtype)
    optimizer, other = gradd.AdamW(params), torch.optim.AdamW(params, eps=1e-3)
    drive(optimizer, range(3))
    other.load_state_dict(optimizer.state_dict())
    drive(other, [3])
    optimizer.load_state_dict(other.state_dict())
    assert optimizer.completed_updates == 4
    for p in params:
        entry = optimizer.state[p]
        assert_same([entry["exp_avg"]], [other.state[p]["exp_avg"].float()])
        assert not entry["master" if dtype == torch.float16 else "master_remainder"].any()


@pytest.mark.parametrize("rule", STATEFUL)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("order", ["weights first", "state first", "into the same run"])
@pytest.mark.parametrize("stop", [1, 4, 6])
def test_a_resumed_run_has_the_same_bits(rule, dtype, order, stop):
    """In windows of three steps, so also from the middle of the first and of a later one."""
    config = accumulating(3) | {"precision": {"loss_scale": 4}}
    model = network().to(dtype)
    optimizer = ours(rule)(model.parameters(), config=config, **STATEFUL[rule])
    train(model, optimizer, range(stop))
    weights, state = through_a_file([model.state_dict(), optimizer.state_dict()])
    train(model, optimizer, range(stop, 12))
    expected = clones(model.parameters()), optimizer.state_dict()

    if order != "into the same run":
        model = network().to(dtype)
        optimizer = ours(rule)(model.parameters(), config=config)
    if order == "weights first":
        model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    if order != "weights first":
        model.load_state_dict(weights)
    train(model, optimizer, range(optimizer.completed_steps, 12))
    assert_same(model, expected[0])
    assert_same_state(optimizer.state_dict(), expected[1])


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sgd_resumes_with_parameters_and_momentum_that_start_late(momentum):
    def make(params):
        return gradd.SGD(params, lr=0.01, dampening=0.5, config=accumulating(2))

    params = parameters(dtype=torch.bfloat16)
    optimizer = make(params)
    for step in range(2):
        feed(params[:1], step)
        optimizer.step()
    optimizer.param_groups[0]["momentum"] = momentum
    drive(optimizer, [2])
    resumed = make(clones(params))
    resumed.load_state_dict(optimizer.state_dict())
    drive(optimizer, range(3, 6))
    drive(resumed, range(3, 6))
    assert_same_state(resumed.state_dict(), optimizer.state_dict())


def test_an_overflow_earlier_in_the_window_is_remembered():
    config = accumulating(2) | {"precision": {"loss_scale": "dynamic"}}
    optimizer, resumed = (gradd.AdamW(parameters(), config=config) for _ in range(2))
    drive(optimizer, range(3), scale=float("inf"))
    resumed.load_state_dict(optimizer.state_dict())
    drive(resumed, [3])
    assert resumed.last_step.skipped
    assert resumed.last_step.loss_scale == 16384


def overwrite(optimizer):
    for entry in optimizer.state.values():
        entry["exp_avg"].zero_()


@pytest.mark.parametrize(
    "change",
    [lambda o: drive(o, [2]), lambda o: o.state.clear(), overwrite, gradd.Optimizer.close],
    ids=["step", "clear", "overwrite", "close"],
)
def test_it_is_a_snapshot(change):
    optimizer = gradd.AdamW(parameters([(5000,), (3,), (1025, 3)]))
    drive(optimizer, range(2))
    expected = copy.deepcopy(optimizer.state_dict())
    saved, part = optimizer.state_dict(), optimizer.state_dict()["state"][0]["exp_avg"][-9:]
    change(optimizer)
    assert_same_state(saved, expected)
    assert_same([part], [expected["state"][0]["exp_avg"][-9:]])


def test_writing_to_a_snapshot_warns_and_changes_nothing():
    params, twins = parameters(), parameters()
    optimizer = gradd.AdamW(params)
    drive(optimizer, [0])
    optimizer.state_dict()["state"][0]["exp_avg"].zero_()
    with pytest.warns(UserWarning, match="call load_state_dict"):
        drive(optimizer, [1])
    drive(gradd.AdamW(twins), range(2))
    assert_same(params, twins)


@pytest.mark.filterwarnings("error")
def test_a_changed_snapshot_can_be_loaded():
    params = parameters()
    optimizer = gradd.AdamW(params)
    drive(optimizer, [0])
    saved = optimizer.state_dict()
    saved["state"][0]["exp_avg"].fill_(10)
    optimizer.load_state_dict(saved)
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert_close([optimizer.state[params[0]]["exp_avg"]], [torch.full((5, 7), 9.0)])


def test_nothing_but_empty_tensors():
    optimizer = gradd.AdamW(parameters([(0,), (3, 0)]))
    drive(optimizer, [0])
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert optimizer.state_dict()["state"][1]["exp_avg"].shape == (3, 0)


def private_bytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@pytest.mark.parametrize("steps", [0, 1])
def test_accelerates_round_trip_costs_no_copy(steps):
    accelerate = pytest.importorskip("accelerate")
    (p,) = parameters([(2**24,)])
    optimizer = gradd.AdamW([p])
    drive(optimizer, range(steps))
    held = []
    optimizer.register_load_state_dict_post_hook(lambda _: held.append(private_bytes()))
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.sync_gradients = True  # it is global, and a Trainer may have left it off
    p.grad = torch.ones_like(p)
    before = private_bytes()
    accelerator.prepare(optimizer).step()
    assert optimizer.state[p]["step"] == steps + 1
    assert len(held) == 1
    assert max(*held, private_bytes()) - before < p.nbytes / 2


def test_hooks():
    optimizer, calls = gradd.AdamW(parameters()), []
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("saving"))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved.pop("wrapped"))
    optimizer.register_load_state_dict_post_hook(lambda o: calls.append(o.completed_steps))
    drive(optimizer, range(2))
    saved = optimizer.state_dict()
    drive(optimizer, [2])
    optimizer.load_state_dict(saved)
    assert calls == ["saving", 2]
    assert list(saved) == ["wrapped"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("rule", STATEFUL)
@pytest.mark.parametrize("stop", [0, 3, 4])
def test_distributed_checkpoint(tmp_path, rule, stop):
    def build():
        model = network().bfloat16()
        return model, ours(rule)(model.parameters(), config=accumulating(2), **STATEFUL[rule])

    def gathered(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    model, optimizer = build()
    train(model, optimizer, range(stop))
    optimizer.zero_grad()
    checkpoint.save(gathered(model, optimizer), checkpoint_id=tmp_path)
    assert optimizer.completed_steps == stop

    twin, resumed = build()
    loaded = gathered(twin, resumed)
    assert resumed.completed_steps == 0
    checkpoint.load(loaded, checkpoint_id=tmp_path)
    set_state_dict(
        twin, resumed, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    train(model, optimizer, range(stop, 8))
    train(twin, resumed, range(stop, 8))
    assert_same(twin, model)
    torch.testing.assert_close(
        resumed.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0
    )


DAMAGE = {
    "shape": (lambda s: s["state"][3].update(exp_avg=torch.ones(1)), r"'2\.bias' has exp_avg of"),
    "type": (lambda s: s["state"][3].update(exp_avg=[1, 2, 3]), r"'2\.bias' has exp_avg of list"),
    "slot": (lambda s: s["state"][3].pop("exp_avg_sq"), r"'2\.bias' lacks exp_avg_sq"),
    "step": (lambda s: s["state"][3].update(step=-1), r"'2\.bias' has step = -1"),
    "nan": (lambda s: s["state"][3].update(step=torch.tensor(torch.nan)), r"'2\.bias' has step"),
    "entry": (lambda s: s["state"].update({3: 7}), "not an optimizer's"),
    "sizes": (lambda s: s["param_groups"][0]["params"].pop(), r"sizes \[3\].*\[4\]"),
    "groups": (lambda s: s.pop("param_groups"), "not an optimizer's"),
    "params": (lambda s: s["param_groups"][0].pop("params"), "not an optimizer's"),
    "lr": (lambda s: s["param_groups"][0].update(lr=-1), "lr"),
    "newer": (lambda s: s["gradd"].update(version=2), "format 2.*upgrade gradd"),
    "count": (lambda s: s["gradd"].update(completed_steps=2**64), "completed_steps"),
    "window": (lambda s: s["gradd"].update(accumulated_steps=1), "accumulation_steps"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_wrong_state_is_refused_and_changes_nothing(damage, message):
    other = gradd.AdamW(network().named_parameters(), lr=0.5, amsgrad=True)
    drive(other, range(5))
    saved = other.state_dict()
    damage(saved)
    model, twin = network(), network()
    optimizer, reference = (gradd.AdamW(m.named_parameters()) for m in (model, twin))
    drive(optimizer, range(2))
    with pytest.raises(gradd.InvalidArgumentError, match=message):
        optimizer.load_state_dict(saved)
    drive(optimizer, [2])
    drive(reference, range(3))
    assert_same(model, twin)
    assert_same_state(optimizer.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("source", "target"),
    [(a, b) for a in STATEFUL for b in STATEFUL if a != b and {a, b} != {"Adam", "AdamW"}],
)
def test_another_rules_state_is_refused(source, target):
    other = theirs(source)(parameters(), **STATEFUL[source])
    drive(other, [0])
    with pytest.raises(gradd.InvalidArgumentError, match="another kind of optimizer"):
        ours(target)(parameters()).load_state_dict(other.state_dict())
