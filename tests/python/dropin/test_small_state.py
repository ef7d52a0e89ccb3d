"""bf16 and int8 state, against torch.optim and through every way in and out of a job."""

import copy
import io
import json
import os
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from twins import (
    STATEFUL,
    accumulating,
    assert_close,
    assert_same,
    assert_same_state,
    clones,
    drive,
    feed,
    ours,
    parameters,
    theirs,
)

import gradd

pytestmark = pytest.mark.filterwarnings("error:gradd", "ignore:Optimizer.load_state_dict currently")

SHAPES = [(37, 11), (64,), (), (0,)]
# The widest gap between neighbouring values, relative to the lower.
SPACING = {"bf16": 2**-7, "int8": 2**-3}


@pytest.fixture(params=SPACING)
def state(request):
    return request.param


def small(state, **more):
    return {"precision": {"state": state, **more}}


def started(state, rule="AdamW", steps=3, dtype=torch.float32, **options):
    params = parameters(SHAPES, dtype)
    options = STATEFUL[rule] | {"config": small(state)} | options
    optimizer = ours(rule)(params, **options)
    drive(optimizer, range(steps))
    return params, optimizer


def assert_rounded(actual, exact, state, share=1.0):
    """Within that share of a step of the grid, or below int8's window."""
    for number, entry in exact["state"].items():
        for name, value in entry.items():
            if not value.numel():
                continue
            floor = value.abs().max().item() * 2**-14
            found = actual["state"][number][name].float()
            torch.testing.assert_close(found, value, rtol=SPACING[state] * share, atol=floor)


@pytest.mark.parametrize("rule", STATEFUL)
def test_each_step_is_torchs_from_the_same_state_and_then_rounded(rule, state):
    params, optimizer = started(state, rule, steps=0)
    twins = clones(params)
    reference = theirs(rule)(twins, **STATEFUL[rule])
    for step in range(4):
        if step:
            reference.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        drive(optimizer, [step])
        drive(reference, [step])
        assert_close(params, twins)
        assert_rounded(optimizer.state_dict(), reference.state_dict(), state)


def test_accumulation_and_clipping_come_before_the_rounding(state):
    config = small(state) | accumulating(2)
    params, _ = started(state, steps=2, config=config, max_grad_norm=0.5, eps=0.1)
    twins, _ = started("fp32", steps=2, config=accumulating(2), max_grad_norm=0.5, eps=0.1)
    assert_same(params, twins)


@pytest.mark.parametrize(("state", "most"), [("bf16", 4.001), ("int8", 2.1)])
def test_bytes_per_parameter(state, most):
    optimizer = gradd.AdamW(parameters([(300, 1001), (77,)]), config=small(state))
    stats = optimizer.stats()
    assert most - 0.1 < stats["state_bytes"] / stats["parameters"] <= most


def test_the_seed_and_the_tensor_choose_the_noise(state):
    def moments(seed):
        params = [torch.zeros(256, requires_grad=True) for _ in range(2)]
        optimizer = gradd.AdamW(params, config=small(state, seed=seed))
        for p in params:
            p.grad = torch.full_like(p, 0.3)
        optimizer.step()
        return [optimizer.state[p]["exp_avg"].clone() for p in params]

    first, second = moments(0)
    assert_same(moments(0), [first, second])
    assert not torch.equal(first, second)
    assert not torch.equal(first, moments(1)[0])


def test_bits_depend_on_neither_threads_nor_instruction_set(start_daemon, state):
    def train():
        params = parameters([(600_011,), (130,)], torch.bfloat16)
        optimizer = gradd.AdamW(params, max_grad_norm=1.0, config=small(state))
        drive(optimizer, range(3))
        return params, optimizer.state_dict()

    start_daemon("--threads", "1", env={"GRADD_ISA": "scalar"}, sanitized=False)
    expected = train()
    start_daemon("--threads", "3", sanitized=False)
    actual = train()
    assert_same(actual[0], expected[0])
    assert_same_state(actual[1], expected[1])


@pytest.mark.parametrize("rule", STATEFUL)
def test_a_round_trip_through_a_file_keeps_the_bits(rule, state):
    params, optimizer = started(state, rule, dtype=torch.bfloat16)
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    twins = clones(params)
    other = ours(rule)(twins, config=small(state))
    other.load_state_dict(torch.load(file))
    for each in optimizer, other:
        drive(each, range(3, 6))
    assert_same(twins, params)
    assert_same_state(other.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize("rule", STATEFUL)
def test_torchs_state_is_loaded_to_the_nearest_value(rule, state):
    params = parameters(SHAPES)
    reference = theirs(rule)(clones(params), **STATEFUL[rule])
    drive(reference, range(3))
    optimizer = ours(rule)(params, config=small(state))
    optimizer.load_state_dict(reference.state_dict())
    assert_rounded(optimizer.state_dict(), reference.state_dict(), state, share=0.5)


def test_elements_keep_their_places_in_any_memory_format(state):
    p = torch.zeros(4, 5, 3, 3).to(memory_format=torch.channels_last).requires_grad_()
    optimizer = gradd.SGD([p], momentum=0.5, config=small(state))
    values = (torch.arange(180) % 13 - 6.0).view(p.shape)  # on both grids
    optimizer.state[p]["momentum_buffer"] = values
    p.grad = values / 2
    optimizer.step()
    assert torch.equal(optimizer.state[p]["momentum_buffer"].float(), values)


def test_exported_int8_state_takes_memory_only_while_it_is_held_and_not_zero():
    def own_bytes():
        status = Path("/proc/self/status").read_text()
        return int(status.partition("RssAnon:")[2].split()[0]) << 10

    p = torch.zeros(1 << 24, requires_grad=True)
    optimizer = gradd.Adagrad([p], config=small("int8"))
    before = own_bytes()
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    assert saved["state"][0]["sum"].shape == p.shape
    assert own_bytes() - before < p.numel()
    p.grad = torch.ones_like(p)
    optimizer.step()
    before = own_bytes()
    with torch.inference_mode():
        assert optimizer.state_dict()["state"][0]["sum"][-1] == 1
    assert own_bytes() - before < p.numel()


WRITES = {
    "in place": lambda entry: entry["exp_avg"].zero_(),
    "through data": lambda entry: entry["exp_avg"].data.zero_(),
    "to a part": lambda entry: [part.zero_() for part in entry["exp_avg"].unbind()],
    "by assignment": lambda entry: entry.update(exp_avg=entry["exp_avg"] * 0),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("next_use", ["step", "state_dict", "checkpoint"])
def test_a_write_to_the_state_is_never_lost(state, write, next_use, tmp_path):
    params, optimizer = started(state)
    WRITES[write](optimizer.state[params[0]])
    if next_use == "step":
        params[0].grad.zero_()
        optimizer.step()
    elif next_use == "checkpoint":
        optimizer.checkpoint(tmp_path).wait()
        _, optimizer = started(state)
        optimizer.restore(tmp_path)
    saved = optimizer.state_dict()["state"]
    assert not saved[0]["exp_avg"].any()
    assert saved[1]["exp_avg"].all()


def test_a_held_view_follows_the_job_and_still_writes_to_it(state, tmp_path):
    params, optimizer = started(state)
    held = optimizer.state[params[0]]["exp_avg"]
    old = copy.deepcopy(optimizer.state_dict())
    optimizer.checkpoint(tmp_path).wait()
    twins, other = started(state, steps=4)
    for go_back in lambda: optimizer.restore(tmp_path), lambda: optimizer.load_state_dict(old):
        drive(optimizer, [3])
        assert_same([held], [other.state[twins[0]]["exp_avg"]])
        go_back()
        assert_same([held], [old["state"][0]["exp_avg"]])
    held.fill_(2)
    del held
    assert (optimizer.state_dict()["state"][0]["exp_avg"] == 2).all()


def test_a_write_to_an_exported_copy_is_warned_of(state):
    _, optimizer = started(state)
    optimizer.state_dict()["state"][0]["exp_avg"].zero_()
    with pytest.warns(UserWarning, match="changed in place"):
        drive(optimizer, [3])


@pytest.mark.parametrize("rule", ["AdamW", "SGD", "Adagrad"])
def test_a_checkpoint_resumes_with_the_same_bits(rule, state, tmp_path):
    config = small(state) | accumulating(2)
    params, optimizer = started(state, rule, config=config)
    optimizer.checkpoint(tmp_path).wait()
    twins, other = started(state, rule, steps=1, config=config)
    other.restore(tmp_path)
    for each in optimizer, other:
        drive(each, range(3, 8))
    assert_same(twins, params)


def test_a_checkpoints_codes_are_as_documented(tmp_path):
    _, optimizer = started("int8")
    path = Path(optimizer.checkpoint(tmp_path).wait())
    manifest = json.loads((path / "manifest.json").read_text())
    assert manifest["state"] == "int8"
    keys, saved = manifest["tensors"][0]["buffers"], load_file(path / "state.safetensors")
    for name, bits in ("exp_avg", 7), ("exp_avg_sq", 8):
        codes = saved[keys[name]].flatten().long()
        scales = saved[keys[f"{name}_scales"]].long().repeat_interleave(64)[: len(codes)]
        sign, code = 1 - 2 * (codes >> bits), codes % 2**bits
        values = sign * (code > 0) * (1 + code % 8 / 8) * 2.0 ** (scales + code // 8 - 127)
        assert_same([values], [optimizer.state_dict()["state"][0][name].flatten().float()])


@pytest.mark.parametrize(("was", "now"), [("int8", "fp32"), ("fp32", "bf16"), ("bf16", "int8")])
def test_a_checkpoint_of_another_precision_is_refused(was, now, tmp_path):
    started(was)[1].checkpoint(tmp_path).wait()
    params, optimizer = started(now, steps=1)
    before = clones(params)
    with pytest.raises(gradd.Error, match=f'precision.state is "{now}", but was "{was}"'):
        optimizer.restore(tmp_path)
    assert_same(params, before)


def test_dead_runners_and_late_state_cost_nothing(state):
    def train(kill):
        params, optimizer = started(state, amsgrad=False)
        optimizer.param_groups[0]["amsgrad"] = True
        for step in range(3, 5):
            if kill:
                os.kill(optimizer.stats()["runner_pid"], signal.SIGKILL)
            feed(params, step)
            optimizer.step()
        entry = optimizer.state[params[0]]
        assert (entry["max_exp_avg_sq"] >= entry["exp_avg_sq"]).all()
        return params

    assert_same(train(kill=True), train(kill=False))
