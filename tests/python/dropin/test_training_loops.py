"""What ordinary training loops do, with gradd in the place of torch.optim."""

import os

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from twins import (
    STATEFUL,
    assert_drop_in,
    assert_same,
    clones,
    drive,
    loss_of,
    network,
    noise,
    parameters,
    train,
)

import gradd


@pytest.mark.parametrize("rule", STATEFUL)
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("through", ["optimizer", "model"])
def test_zero_grad(rule, set_to_none, through):
    def script(model, make):
        optimizer = make(model.parameters())
        for step in range(4):
            loss_of(model, step).backward()
            optimizer.step()
            (optimizer if through == "optimizer" else model).zero_grad(set_to_none=set_to_none)
            assert (model[0].weight.grad is None) == set_to_none

    assert_drop_in(script, rule)


@pytest.mark.parametrize("rule", STATEFUL)
def test_a_parameter_without_a_gradient_is_left_alone(rule):
    def script(model, make):
        optimizer = make(model.parameters(), weight_decay=0.1)
        for step in range(6):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            before = clones(model[0].parameters())
            if step in (0, 3):
                model[0].zero_grad()
            optimizer.step()
            if step in (0, 3):
                assert_same(model[0], before)
        assert rule == "SGD" or optimizer.state[model[0].weight]["step"] == 4

    assert_drop_in(script, rule)


def tied_network():
    model = network()
    model.insert(1, nn.Linear(9, 9, bias=False))
    model.insert(1, nn.Linear(9, 9, bias=False))
    model[1].weight = model[2].weight = nn.Parameter(noise((9, 9), 3) / 3)
    return model


def test_tied_weights_are_updated_once():
    def script(model, make):
        train(model, make(model.parameters()), range(4))

    assert_drop_in(script, model=tied_network)


def test_a_parameter_listed_twice_is_updated_once():
    p = nn.Parameter(torch.zeros(()))
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = gradd.SGD([p, p], lr=1.0)
    p.backward()
    optimizer.step()
    assert p.item() == -1


def test_several_backward_passes_are_all_counted():
    def script(model, make):
        optimizer = make(model.parameters())
        for step in range(9):
            loss_of(model, step).backward()
            if step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()

    assert_drop_in(script, "SGD")


@pytest.mark.parametrize("rule", ["AdamW", "SGD", "Lion"])
@pytest.mark.filterwarnings("error")
def test_a_scheduler_changes_the_rate_and_the_momentum(rule):
    def script(model, make):
        optimizer = make(model.parameters())
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10, base_momentum=0.5)
        for step in range(8):
            train(model, optimizer, [step])
            scheduler.step()

    assert_drop_in(script, rule)


def test_momentum_that_is_turned_on_and_off():
    def script(model, make):
        optimizer = make(model.parameters(), momentum=0)
        for step, momentum in enumerate([0, 0, 0.9, 0.9, 0, 0.5]):
            optimizer.param_groups[0]["momentum"] = momentum
            train(model, optimizer, [step])

    assert_drop_in(script, "SGD")


def test_weights_loaded_after_the_optimizer_was_made():
    def script(model, make):
        optimizer = make(model.parameters())
        for seed in 1, 2:
            model.load_state_dict({k: noise(v.shape, seed) for k, v in model.state_dict().items()})
            train(model, optimizer, range(2))

    assert_drop_in(script)


def test_weights_are_whole_when_step_returns():
    p = nn.Parameter(torch.zeros(2**22))
    optimizer = gradd.SGD([p], lr=1.0)
    p.grad = torch.ones_like(p)
    for step in range(1, 6):
        optimizer.step()
        assert p[-1] == -step
        assert (p == -step).all()


@pytest.mark.parametrize("rule", STATEFUL)
def test_a_group_added_in_the_middle_of_training(rule):
    def script(model, make):
        optimizer = make(model[0].parameters())
        train(model, optimizer, range(3))
        optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.03})
        if isinstance(optimizer, torch.optim.Adagrad):  # in torch 2.8 it cannot start a new group
            for p in model[2].parameters():
                optimizer.state[p] = {"step": torch.tensor(0.0), "sum": torch.full_like(p, 0.5)}
        train(model, optimizer, range(3, 6))

    assert_drop_in(script, rule)


def test_the_last_group_removed_and_another_added():
    def script(model, make):
        optimizer = make([{"params": model[0].parameters()}, {"params": [model[2].weight]}])
        train(model, optimizer, range(2))
        optimizer.param_groups.pop()
        train(model, optimizer, range(2, 4))
        optimizer.add_param_group({"params": [model[2].bias]})
        train(model, optimizer, range(4, 6))

    assert_drop_in(script)


def test_frozen_parameters_cost_nothing_and_can_be_unfrozen():
    def script(model, make):
        model[0].requires_grad_(False)
        optimizer = make(model.parameters())
        train(model, optimizer, range(2))
        assert model[0].weight not in optimizer.state
        if isinstance(optimizer, gradd.Optimizer):
            assert optimizer.stats()["parameters"] == 9 * 3 + 3
        model[0].requires_grad_(True)
        model[2].requires_grad_(False)
        train(model, optimizer, range(2, 5))

    assert_drop_in(script)


def test_a_closure():
    def script(model, make):
        optimizer = make(model.parameters())

        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, 0)
            loss.backward()
            return loss

        with torch.no_grad():
            return [optimizer.step(closure) for _ in range(3)]

    assert_drop_in(script)


@pytest.mark.parametrize("rule", ["Adam", "AdamW"])
def test_step_hooks_run_once_around_the_update(rule):
    def script(model, make):
        optimizer, seen = make(model.parameters()), []
        optimizer.register_step_pre_hook(lambda *_: seen.extend(clones(model.parameters())))
        optimizer.register_step_post_hook(lambda *_: seen.extend(clones(model.parameters())))
        train(model, optimizer, range(2))
        return seen

    assert_drop_in(script, rule)


def test_an_optimizer_for_each_parameter_inside_backward():
    def script(model, make):
        optimizers = {p: make([p]) for p in model.parameters()}

        def update(p):
            optimizers[p].step()
            optimizers[p].zero_grad()

        for p in optimizers:
            p.register_post_accumulate_grad_hook(update)
        for step in range(3):
            loss_of(model, step).backward()

    assert_drop_in(script)


@pytest.mark.parametrize("overlap", [False, True])
def test_two_optimizers_on_one_model(overlap):
    def script(model, make):
        first = make((model if overlap else model[0]).parameters())
        second = make(model[2].parameters(), lr=0.03)
        for step in range(4):
            model.zero_grad(set_to_none=step % 2 == 0)
            loss_of(model, step).backward()
            first.step()
            second.step()

    assert_drop_in(script)


def test_a_backward_pass_through_old_weights_is_detected():
    model = network()
    optimizer = gradd.AdamW(model.parameters())
    loss = loss_of(model, 0)
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_step_in_another_mode(mode):
    def script(model, make):
        optimizer = make(model.parameters(), momentum=0)
        for step in range(3):
            for p in model.parameters():
                p.data, p.grad = p.data.clone(), torch.ones_like(p)
            with mode():
                optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            loss_of(model, step).backward()
            optimizer.step()

    assert_drop_in(script, "SGD")


def test_a_compiled_model():
    def script(model, make):
        compiled = torch.compile(model, backend="aot_eager")
        train(compiled, make(compiled.parameters()), range(4))

    assert_drop_in(script)


def test_omp_num_threads_does_not_limit_the_daemon(start_daemon, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    start_daemon()
    optimizer = gradd.AdamW(parameters())
    drive(optimizer, [0])
    assert optimizer.stats()["threads"] >= min(2, len(os.sched_getaffinity(0)))
