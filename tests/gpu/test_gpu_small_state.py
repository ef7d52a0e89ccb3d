"""bf16 and int8 state in every arrangement, against the bits of the CPU."""

import pytest
import torch
from arrangements import backward, drive, every_arrangement, make, on_cpu, parameters
from posing import on_the_host
from twins import STATEFUL, accumulating, assert_same, assert_same_state, clones, ours

pytestmark = pytest.mark.filterwarnings("error:gradd")
every_format = pytest.mark.parametrize("state", ["bf16", "int8"])


def small(state):
    return {"precision": {"state": state}}


def assert_as_on_the_cpu(script, arrangement, rule, dtype, **settings):
    own, other = parameters(dtype), parameters(dtype, "cpu")
    optimizer = make(arrangement, own, rule, **settings)
    script(own, optimizer)
    saved = optimizer.state_dict()
    with on_the_host():
        reference = ours(rule)(other, **settings)
        script(other, reference)
        assert_same_state(saved, reference.state_dict())
    assert_same(on_cpu(own), other)


@every_format
@pytest.mark.parametrize("rule", STATEFUL)
def test_each_rule_split_between_gpu_and_cpu(rule, state):
    def script(_, optimizer):
        drive(optimizer, range(3))

    settings = STATEFUL[rule] | {"config": small(state)}
    assert_as_on_the_cpu(script, "split", rule, torch.float32, **settings)


@every_format
@every_arrangement
def test_accumulation_moves_and_late_state(arrangement, state):
    def script(params, optimizer):
        for step in range(6):
            optimizer.zero_grad()
            backward(params[step % 2 :], step)
            optimizer.step()
            if step == 1:
                optimizer.param_groups[0]["amsgrad"] = True
            if step == 3:  # which brings the state to the host
                optimizer.state[params[4]]["exp_avg"].mul_(2)

    settings = {"lr": 0.01, "max_grad_norm": 1.0, "config": small(state) | accumulating(2)}
    assert_as_on_the_cpu(script, arrangement, "AdamW", torch.bfloat16, **settings)


@every_format
@pytest.mark.parametrize("steps", [0, 2])
def test_a_resident_checkpoint_resumes_offloaded(state, steps, tmp_path):
    settings = STATEFUL["Adagrad"] | {"config": small(state)}
    params = parameters()
    twins = clones(params)
    optimizer = make("resident", params, "Adagrad", **settings)
    drive(optimizer, range(steps))
    optimizer.checkpoint(tmp_path).wait()
    other = make("offloaded", twins, "Adagrad", **settings)
    other.restore(tmp_path)
    for each in optimizer, other:
        drive(each, range(steps, steps + 2))
    assert_same(twins, params)
    assert optimizer.stats()["gpu_share"] == 1
