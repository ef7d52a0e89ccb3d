"""Reading, saving and loading state that lives on a GPU."""

import copy

import pytest
import torch
from arrangements import ARRANGEMENTS, drive, every_arrangement, make, parameters
from twins import STATEFUL, assert_close, assert_same, clones

pytestmark = pytest.mark.filterwarnings("error:gradd")


@every_arrangement
@pytest.mark.parametrize("other", ["resident", "offloaded"])
def test_a_saved_state_resumes_in_any_arrangement(arrangement, other):
    params = parameters(torch.bfloat16)
    optimizer = make(arrangement, params, **STATEFUL["AdamW"])
    drive(optimizer, range(3))
    saved, resumed = optimizer.state_dict(), clones(params)
    drive(optimizer, range(3, 6))  # the state leaves the host, and the snapshot must stay
    successor = make(other, resumed)
    successor.load_state_dict(saved)
    drive(successor, range(3, 6))
    assert_same(resumed, params)


@pytest.mark.parametrize("arrangement", ["resident", "offloaded"])
@pytest.mark.parametrize("rule", ["AdamW", "Adagrad"])
def test_state_goes_to_torch_and_back(arrangement, rule):
    own, other = parameters(), parameters()
    optimizer = make(arrangement, own, rule, **STATEFUL[rule])
    visitor = getattr(torch.optim, rule)(own, **STATEFUL[rule])
    drive(optimizer, range(2))
    visitor.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    drive(visitor, range(2, 4))
    optimizer.load_state_dict(visitor.state_dict())
    drive(optimizer, range(4, 6))
    drive(getattr(torch.optim, rule)(other, **STATEFUL[rule]), range(6))
    assert_close(own, other)


def test_a_round_trip_of_the_empty_state_takes_no_memory():
    optimizer = make("resident", parameters())
    before = optimizer.stats()["bytes_by_level"]
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.stats()["bytes_by_level"] == before


def test_a_view_of_the_state_stays_live():
    own, other = parameters(), parameters()
    optimizer, reference = make("resident", own), torch.optim.AdamW(other)
    for each in optimizer, reference:
        drive(each, [0])
    view, expected = optimizer.state[own[4]]["exp_avg"], reference.state[other[4]]["exp_avg"]
    view.mul_(3)
    expected.mul_(3)
    with pytest.warns(UserWarning, match="stays in host memory"):
        drive(optimizer, [1])
    drive(reference, [1])
    assert_close([view], [expected.cpu()])
    assert optimizer.stats()["gpu_share"] == 0
    del view
    for each in optimizer, reference:
        drive(each, [2])
    assert optimizer.stats()["gpu_share"] == 1
    assert_close(own, other)


@pytest.mark.parametrize("arrangement", [name for name in ARRANGEMENTS if name != "releasing"])
def test_a_copy_of_the_optimizer_is_arranged_alike(arrangement):
    optimizer = make(arrangement, parameters())
    drive(optimizer, [0])
    twin = copy.deepcopy(optimizer)
    for each in optimizer, twin:
        drive(each, [1])
    assert_same(twin.param_groups[0]["params"], optimizer.param_groups[0]["params"])
    assert twin.stats()["gpu_share"] == optimizer.stats()["gpu_share"]
