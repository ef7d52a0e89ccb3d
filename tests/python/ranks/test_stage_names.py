"""Stages whose names move between ranks, or stand for the same parameter."""

import pytest
import torch
from torch import nn

import gradd

PIPELINE = {"strategy": "pipeline_parallel"}


def ones(*names):
    return [(name, nn.Parameter(torch.ones(3))) for name in names]


def step(optimizer, gradient):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.full_like(parameter, gradient)
    optimizer.step()


def tie_a_second_name(scope):
    [(name, weight)] = ones("head" if scope.rank else "encoder")
    named = [(name, weight)] + [("decoder", weight)] * (scope.rank == 0)
    optimizer = gradd.SGD(named, lr=1, tied=[("decoder", "head")], config=PIPELINE)
    step(optimizer, 1 + scope.rank)
    return weight.tolist()


def move_the_cut(scope, directory):
    first = gradd.SGD(ones(*("ab", "c")[scope.rank]), lr=1, config=PIPELINE)
    step(first, 1 + scope.rank)
    first.checkpoint(directory).wait()
    first.sync()
    named = ones(*("a", "bc")[scope.rank])
    scope.optimizer = gradd.SGD(named, lr=1, config=PIPELINE)
    scope.optimizer.restore(directory)
    return {name: weight[0].item() for name, weight in named}


def scale_with_torch(scope):
    [(name, weight)] = ones(str(scope.rank))
    optimizer, scaler = gradd.SGD([(name, weight)], config=PIPELINE), torch.amp.GradScaler("cpu")
    scaler.scale(weight.sum()).backward()
    with pytest.raises(gradd.InvalidArgumentError, match="scales would drift apart"):
        scaler.step(optimizer)
    scope.kept = optimizer


def guess_from_local_names(scope):
    with pytest.raises(gradd.InvalidArgumentError, match="makes no stages"):
        gradd.SGD(ones("layers.0", ("embed", "head")[scope.rank]), config={"strategy": "auto"})


def test_a_tie_holds_under_any_name_of_a_parameter(launch):
    assert launch(2).run(tie_a_second_name) == [[-2.0] * 3] * 2


def test_a_checkpoint_loads_after_the_cut_has_moved(launch, tmp_path):
    assert launch(2).run(move_the_cut, tmp_path) == [{"a": 0}, {"b": 0, "c": -1}]


def test_what_would_drift_or_be_averaged_is_refused(launch):
    ranks = launch(2)
    ranks.run(scale_with_torch)
    ranks.run(guess_from_local_names)
