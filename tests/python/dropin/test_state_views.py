"""opt.state."""

import copy
from collections import defaultdict

import pytest
import torch
from twins import STATEFUL, assert_drop_in, assert_same, drive, ours, parameters, theirs, train

import gradd


@pytest.mark.parametrize("rule", STATEFUL)
def test_it_lists_what_torch_lists(rule):
    listings = []
    for cls in ours(rule), theirs(rule):
        params = parameters()
        optimizer = cls(params, **STATEFUL[rule])
        before = len(optimizer.state)
        params[1].grad = torch.ones_like(params[1])
        optimizer.step()
        listed = [p in optimizer.state for p in params]
        listings.append((before, listed, [sorted(entry) for entry in optimizer.state.values()]))
    assert listings[0] == listings[1]


def test_its_tensors_are_live():
    def script(model, make):
        optimizer = make(model.parameters())
        train(model, optimizer, [0])
        average = optimizer.state[model[0].weight]["exp_avg"]
        train(model, optimizer, [1])
        average.mul_(-3)
        optimizer.state[model[0].bias]["step"] += 10
        train(model, optimizer, [2])
        return [average]

    assert_drop_in(script)


@pytest.mark.parametrize("rule", STATEFUL)
def test_assigning_tensors(rule):
    def script(model, make):
        optimizer = make(model.parameters())
        train(model, optimizer, range(2))
        for entry in optimizer.state.values():
            for name, value in entry.items():
                entry[name] = value * 2
        train(model, optimizer, range(2, 4))

    assert_drop_in(script, rule)


def delete(optimizer, p):
    del optimizer.state[p]


def assign_empty(optimizer, p):
    optimizer.state[p] = {}


def replace(optimizer, _):
    optimizer.state = defaultdict(dict)


def keep(optimizer, _):
    optimizer.state = optimizer.state


def pop_and_put_back(optimizer, p):
    optimizer.state[p] = optimizer.state.pop(p)


def rewind(optimizer, p):
    saved = copy.deepcopy(optimizer.state[p])
    optimizer.step()
    optimizer.state[p] = saved


@pytest.mark.parametrize("rule", ["AdamW", "SGD"])
@pytest.mark.parametrize(
    "change",
    [
        delete,
        assign_empty,
        replace,
        keep,
        pop_and_put_back,
        rewind,
        lambda optimizer, _: optimizer.state.clear(),
        lambda optimizer, p: optimizer.state[p].clear(),
    ],
)
def test_resetting(rule, change):
    def script(model, make):
        optimizer = make(model.parameters())
        train(model, optimizer, range(2))
        change(optimizer, model[0].weight)
        train(model, optimizer, range(2, 4))

    assert_drop_in(script, rule)


def test_entries_exchanged_in_one_assignment():
    def script(model, make):
        a, b = model.parameters()
        optimizer = make([a, b])
        drive(optimizer, range(2))
        optimizer.state = defaultdict(dict, {a: optimizer.state[b], b: optimizer.state[a]})
        drive(optimizer, range(2, 4))

    assert_drop_in(script, model=lambda: torch.nn.ParameterList(parameters([(4,), (4,)])))


def test_a_parameter_replaced_by_a_larger_one_with_its_state():
    def script(model, make):
        optimizer = make([model[0]])
        drive(optimizer, range(2))
        entry = optimizer.state.pop(model[0])
        for name in entry.keys() - {"step"}:
            entry[name] = entry[name].repeat(2)
        model[0] = torch.nn.Parameter(model[0].detach().repeat(2))
        optimizer.param_groups[0]["params"][0] = model[0]
        optimizer.state[model[0]] = entry
        drive(optimizer, range(2, 4))

    assert_drop_in(script, model=lambda: torch.nn.ParameterList(parameters([(4,)])))


def test_an_entry_held_past_its_deletion_is_not_silently_empty():
    (p,) = parameters([(4,)])
    optimizer = gradd.AdamW([("w", p)])
    drive(optimizer, [0])
    entry = optimizer.state[p]
    del optimizer.state[p]
    with pytest.raises(gradd.Error, match=r"'w' was deleted.*pop"):
        optimizer.state[p] = entry


def test_a_tensor_of_the_wrong_shape_is_refused():
    (p,) = parameters([(4,)])
    optimizer = gradd.AdamW([("w", p)])
    with pytest.raises(gradd.InvalidArgumentError, match=r"'w' has exp_avg of \(1,\)"):
        optimizer.state[p]["exp_avg"] = torch.ones(1)


def test_what_a_wrapper_stores_is_kept_and_saved():
    params, twins = parameters(), parameters()
    optimizer, other = gradd.AdamW(params), gradd.AdamW(twins)
    optimizer.state[params[0]]["slow"] = torch.ones(2)
    optimizer.state["clock"] = 5
    drive(optimizer, [0])
    other.load_state_dict(optimizer.state_dict())
    assert_same([other.state[twins[0]]["slow"]], [torch.ones(2)])
    assert other.state["clock"] == 5


def test_a_copy_of_it_is_plain_and_stays_as_it_was():
    (p,) = parameters([(4,)])
    optimizer = gradd.SGD([p], momentum=0.5)
    p.grad = torch.ones(4)
    optimizer.step()
    copied = copy.deepcopy(optimizer.state)
    optimizer.step()
    assert type(copied) is defaultdict
    assert [entry["momentum_buffer"].tolist() for entry in copied.values()] == [[1] * 4]
