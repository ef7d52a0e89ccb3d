"""Strategies that split the model among ranks, against torch.optim in one process."""

import json
import shutil

import pytest
import torch
from launcher import Ranks, Scope, evaluate, noise
from split_models import (
    LAYOUTS,
    TIED,
    WORLD,
    assemble,
    assert_trained,
    backward,
    close,
    make,
    split,
    train,
)
from test_fsdp import connected
from torch import nn

import gradd


@pytest.fixture(scope="module")
def ranks(nodes):
    started = Ranks([nodes[rank // 2].socket for rank in range(WORLD)])
    try:
        yield connected(started)
    finally:
        started.kill()


class Alone:
    """This process, in the place of the ranks."""

    def __init__(self):
        self.scope = Scope()

    def run(self, function, *arguments, **options):
        return [function(self.scope, *arguments, **options)]


@pytest.fixture
def alone(nodes, monkeypatch):
    monkeypatch.setenv("GRADD_SOCKET", nodes[0].socket)
    yield (own := Alone())
    own.run(close)


def assert_refused(outcomes, cause):
    for outcome in outcomes:
        with pytest.raises(gradd.InvalidArgumentError, match=cause):
            raise outcome or AssertionError("it was accepted")


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "data"])
def test_it_trains_as_one_process_does(ranks, layout):
    ranks.run(make, layout, config={"precision": {"loss_scale": 1024}})
    assert_trained(ranks.run(train, 3), 3)


def exchanged(scope):
    """The parameters that have room in the daemon for an exchange."""
    bindings = scope.optimizer._session.parameters.bindings.values()
    return [it.declared.name for it in bindings if it.job.has_buffer(it.number, "reduced")]


def test_only_what_nothing_else_has_reduced_is_exchanged(ranks):
    ranks.run(make, "hsdp")
    assert ranks.run(exchanged) == [["norm.weight", "norm.bias"]] * WORLD
    ranks.run(make, "pipeline")
    assert ranks.run(exchanged) == [["embed.weight"], [], [], ["head.weight"]]
    ranks.run(train, 1)
    sent = ranks.run(evaluate, "optimizer.stats()['bytes_sent']")
    assert [count > 0 for count in sent] == [True, False, False, True]


def test_windows_are_summed_across_ties_and_replicas(ranks):
    config = {"memory": {"gradient_accumulation": {"accumulation_steps": 2}}}
    ranks.run(make, "pipeline_data", config=config)
    assert_trained(ranks.run(train, 4), 4, window=2)


def overflow_on_one(scope):
    backward(scope, 0)
    if scope.rank == 1:
        scope.model.norm.bias.grad[0] = torch.inf
    scope.optimizer.step()
    return scope.optimizer.last_step.skipped, scope.optimizer.last_step.loss_scale


def test_when_one_stage_overflows_all_skip(ranks):
    ranks.run(make, "pipeline", config={"precision": {"loss_scale": "dynamic"}})
    assert ranks.run(overflow_on_one) == [(True, 32768)] * WORLD


# ---- Any layout: parameters by name, with gradients that are given ----

SHAPE = (300, 300)
EXPERTS = [["e0", "dense"], ["dense", "e1", "in"], ["out", "dense", "e0"], ["e1", "out", "dense"]]


def parameters_named(scope, names):
    return [(name, nn.Parameter(noise(SHAPE, scope.rank, ord(name[-1])))) for name in names]


def hold(scope, names, strategy="hybrid", state="fp32", algorithm="auto", **options):
    close(scope)
    scope.named = parameters_named(scope, names[scope.rank])
    communication = {"bucket_mb": 1, "algorithm": algorithm}
    config = {"strategy": strategy, "precision": {"state": state}, "communication": communication}
    scope.optimizer = gradd.SGD(scope.named, lr=0.1, momentum=0.9, config=config, **options)


def given(rank, step, name):
    return None if (rank, step) == (1, 1) else noise(SHAPE, rank, step, ord(name[-1]))


def step_held(scope, steps):
    for step in steps:
        for name, parameter in scope.named:
            parameter.grad = given(scope.rank, step, name) if parameter.requires_grad else None
        scope.optimizer.step()
    return {name: parameter.detach().clone() for name, parameter in scope.named}


def expected_of(tie, steps):
    """Each name's mean gradient, summed over the tie, from its first holder's weights."""
    holders = {name: [r for r in range(WORLD) if name in EXPERTS[r]] for name in tie}
    weight = nn.Parameter(noise(SHAPE, holders[tie[0]][0], ord(tie[0][-1])))
    optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)
    for step in steps:
        terms = [(given(r, step, name), len(own)) for name, own in holders.items() for r in own]
        weight.grad = sum(term / count for term, count in terms if term is not None)
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize(("state", "algorithm"), [("fp32", "ring"), ("int8", "direct")])
def test_each_slice_is_averaged_among_its_own_holders(ranks, state, algorithm):
    ranks.run(hold, EXPERTS, state=state, algorithm=algorithm, tied=[("in", "out")])
    results = ranks.run(step_held, range(3))
    for tie in ["dense"], ["e0"], ["e1"], ["in", "out"]:
        first, *others = [own[name] for own in results for name in tie if name in own]
        assert others
        assert all(torch.equal(first, other) for other in others)
        tolerance = 1e-5 if state == "fp32" else 0.1
        torch.testing.assert_close(first, expected_of(tie, range(3)), rtol=0, atol=tolerance)


def add_group(scope, names):
    added = parameters_named(scope, names[scope.rank])
    scope.optimizer.add_param_group({"params": added})
    scope.named += added


def test_groups_can_be_added(ranks):
    ranks.run(hold, [["a"], ["b"], ["a"], ["b"]])
    ranks.run(add_group, [["e0"], [], ["e0"], []])
    results = ranks.run(step_held, range(3))
    assert torch.equal(results[0]["e0"], results[2]["e0"])
    torch.testing.assert_close(results[0]["e0"], expected_of(["e0"], range(3)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("named[0][1].detach().add_(1)", "rank 0's .a. and rank 2's .a. .* weights"),
        ("optimizer.param_groups[0].update(lr=1)", "rank 0's .a. and rank 2's .a. .* hyperpar"),
    ],
)
def test_replicas_that_have_parted_stop_every_rank(ranks, change, cause):
    ranks.run(hold, [["a"], ["b"], ["a"], ["c"]])
    ranks.run(evaluate, change, only=[2])
    assert_refused(ranks.outcomes(step_held, [0]), cause)
    assert ranks.run(evaluate, "optimizer.completed_steps") == [0] * WORLD


def hold_frozen(scope):
    close(scope)
    scope.named = parameters_named(scope, ["ab"[scope.rank % 2], "frozen"])
    scope.named[1][1].requires_grad_(False).zero_()
    scope.optimizer = gradd.SGD(scope.named, lr=0.1, config={"strategy": "hybrid"})


def test_a_replica_is_unfrozen_on_all_of_its_ranks(ranks):
    ranks.run(hold_frozen)
    ranks.run(step_held, [0])
    ranks.run(evaluate, "named[1][1].requires_grad_()", only=[0, 1])
    assert_refused(ranks.outcomes(step_held, [2]), 'rank 0 trains "frozen", but another')
    ranks.run(evaluate, "named[1][1].requires_grad_()")
    mean = sum(given(rank, 2, "frozen") for rank in range(WORLD)) / WORLD
    for own in ranks.run(step_held, [2]):
        torch.testing.assert_close(own["frozen"], -0.1 * mean)


@pytest.mark.parametrize(
    ("names", "options", "cause"),
    [
        (["a"] * 4, {}, "cannot tell stages from replicas"),
        (["a"] * 4, {"strategy": "pipeline_parallel"}, "cannot tell stages from replicas"),
        (["ab", "a", "c", "d"], {"strategy": "pipeline_parallel"}, "makes no stages"),
        (["ab", "a", "a", "a"], {"strategy": "tensor_parallel"}, "only some ranks have 'b'"),
        (["a", "bb", "c", "d"], {}, "on rank 1, two parameters are named 'b'"),
        (["a", "b", "c", "d"], {"tied": [("a", "z")]}, "tied has 'z', but no rank"),
        (["ab", "c", "d", "e"], {"tied": [("a", "b")]}, "hold the same Parameter"),
        (["a", "b", "c", "d"], {"tied": ["a", "b"]}, "groups of two or more"),
        (["a"] * 4, {"strategy": "data_parallel", "tied": TIED}, "tied= is for"),
    ],
)
def test_what_is_ambiguous_is_refused_on_every_rank(ranks, names, options, cause):
    assert_refused(ranks.outcomes(hold, names, **options), cause)


def make_with_names(scope, rename, named):
    close(scope)
    split(scope, "pipeline_data", rename=rename)
    parameters = scope.model.named_parameters() if named else scope.model.parameters()
    gradd.AdamW(parameters, config={"strategy": "hybrid"})


def test_stages_need_the_whole_models_names(ranks):
    assert_refused(ranks.outcomes(make_with_names, False, False), "have no names")
    assert_refused(ranks.outcomes(make_with_names, True, True), "are in stages 0 and 1")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"memory": {"parameter_sharding": True}}, "parameter_sharding"),
        ({"communication": {"compression": {"method": "top_k"}}}, "lossy"),
        ({"communication": {"local_steps": 2}}, "local_steps"),
        ({"communication": {"strategy": "parameter_server"}}, "parameter_server"),
        ({"communication": {"gpu_strategy": "async_overlapped"}}, "async_overlapped"),
        ({"fault_tolerance": {"min_ranks": 1}}, "min_ranks"),
        ({"sparse": {"enabled": True}}, "sparse.enabled"),
    ],
)
def test_settings_that_need_whole_replicas_are_refused(alone, config, cause):
    with pytest.raises(gradd.InvalidArgumentError, match=cause):
        alone.run(make, None, config={"strategy": "hybrid"} | config)


# ---- Checkpoints and resuming ----


def checkpoint(scope, directory=None):
    return scope.optimizer.checkpoint(directory).wait()


def restore(scope, directory):
    scope.optimizer.restore(directory)
    return scope.optimizer.completed_steps


def test_checkpoints_pass_from_strategy_to_strategy(ranks, alone, tmp_path):
    """With the schedule and the buffers, which `train` checks. Data parallel shards its state."""
    way = [None, "pipeline", None, "fsdp_tensor", "tensor", "data", "pipeline_tensor", "hsdp"]
    for step, layout in enumerate(way):
        team = ranks if layout else alone
        team.run(make, layout, config={"memory": {"parameter_sharding": layout == "data"}})
        if step:
            assert set(team.run(restore, tmp_path / str(step))) == {step}
        assert_trained(team.run(train, step + 1), step + 1)
        team.run(checkpoint, tmp_path / str(step + 1))


def whole_state(scope):
    def whole(tensor):
        return getattr(tensor, "full_tensor", tensor.clone)().float()

    saved = scope.optimizer.state_dict()
    names = saved["param_groups"][0]["param_names"]
    entries = saved["state"].items()
    return {f"{names[i]}/{key}": whole(it) for i, own in entries for key, it in own.items()}


def test_masters_and_small_state_are_cut_too(ranks, alone, tmp_path):
    options = {"dtype": torch.bfloat16, "config": {"precision": {"state": "int8"}}}
    ranks.run(make, "tensor_data", **options)
    weights = assemble(ranks.run(train, 2))
    state = ranks.run(whole_state)[0]
    ranks.run(checkpoint, tmp_path)
    alone.run(make, None, **options)
    alone.run(restore, tmp_path)
    torch.testing.assert_close(assemble(alone.run(train, 2)), weights, rtol=0, atol=0)
    for key, loaded in alone.run(whole_state)[0].items():
        coded = "exp_avg" in key  # its blocks have moved, and so each value to the nearest code
        tolerance = 0.04 * float(state[key].abs().max()) * coded
        torch.testing.assert_close(loaded, state[key], rtol=0, atol=tolerance)
    assert state["a.0.weight/master_remainder"].any()
    alone.run(make, None, dtype=torch.bfloat16)
    with pytest.raises(gradd.InvalidArgumentError, match=r'precision\.state was "int8"'):
        alone.run(restore, tmp_path)


def test_a_set_that_is_not_whole_is_passed_over_or_refused(ranks, alone, tmp_path):
    ranks.run(make, "pipeline")
    sets = []
    for step in 1, 2:
        ranks.run(train, step)
        sets.append(ranks.run(checkpoint, tmp_path))
    shutil.rmtree(sets[1][2])
    assert ranks.run(restore, tmp_path) == [1] * WORLD
    alone.run(make, None)
    assert alone.run(restore, tmp_path) == [1]
    with open(f"{sets[0][1]}/weights.safetensors", "r+b") as file:
        file.seek(-1, 2)
        file.write(b"\x7f")
    ranks.run(make, "tensor")
    assert_refused(ranks.outcomes(restore, tmp_path), "checksum")
    assert ranks.run(evaluate, "optimizer.completed_steps") == [0] * WORLD
    shutil.rmtree(sets[0][1])
    with pytest.raises(gradd.InvalidArgumentError, match="none of step 2 from rank 2"):
        alone.run(restore, tmp_path)


def test_a_named_job_resumes_under_another_strategy(ranks, alone, tmp_path):
    config = {"fault_tolerance": {"checkpoint_dir": str(tmp_path), "checkpoint_interval": 1}}
    for step, layout in enumerate([None, "pipeline_data", "pipeline_data", "tensor", "data", None]):
        team = ranks if layout else alone
        assert set(team.run(make, layout, config=config, job="changing")) == {step}
        assert_trained(team.run(train, step + 1), step + 1)
        team.run(close)
    manifests = [json.loads(path.read_text()) for path in tmp_path.glob("*/manifest.json")]
    assert {each["job"] for each in manifests} == {
        "changing",
        *(f"changing.rank{r}" for r in "123"),
    }


def hold_for_muon(scope, names, strategy):
    close(scope)
    scope.rank = getattr(scope, "rank", 0)
    scope.named = [(name, nn.Parameter(noise((20, 30), ord(name)))) for name in names[scope.rank]]
    groups = [{"params": scope.named[:-1]}, {"params": scope.named[-1:], "adamw": True}]
    scope.optimizer = gradd.Muon(groups, lr=0.1, config={"strategy": strategy})


def step_alike(scope, step):
    for name, parameter in scope.named:
        parameter.grad = noise(parameter.shape, step, ord(name))
    scope.optimizer.step()
    return {name: parameter.detach().clone() for name, parameter in scope.named}


def test_muons_matrices_are_replicated_and_cut_anew(ranks, alone, tmp_path):
    alone.run(hold_for_muon, ["abz"], "single")
    alone.run(step_alike, 0)
    alone.run(checkpoint, tmp_path)
    (expected,) = alone.run(step_alike, 1)
    ranks.run(hold_for_muon, ["az", "bz", "az", "bz"], "hybrid")
    ranks.run(restore, tmp_path)
    for own in ranks.run(step_alike, 1):
        torch.testing.assert_close(own, {name: expected[name] for name in own})


def leave(scope):
    vars(scope).pop("optimizer")._leave()


def test_named_jobs_commit_and_resume_together(ranks):
    ranks.run(make, "pipeline_data", job="stages")
    ranks.run(train, 2)
    ranks.run(backward, 2)
    ranks.run(leave, only=[3])
    for outcome in ranks.outcomes(evaluate, "optimizer.step()", only=[0, 1, 2]):
        assert isinstance(outcome, gradd.PeerLostError)
    ranks.run(leave, only=[0, 1, 2])
    assert ranks.run(make, "pipeline_data", job="stages", resume="must") == [2] * WORLD
    assert_trained(ranks.run(train, 4), 4)
    ranks.run(close)


def test_a_replaced_runner_or_daemon_costs_nothing(launch, start_nodes):
    nodes = start_nodes(2)
    ranks = launch([nodes[0], nodes[0], nodes[0], nodes[1]])
    ranks.run(hold, EXPERTS, tied=[("in", "out")])
    points = ["exchanging 0", "exchanging 3", "prepared 0", "voted 0", "applied 0"]
    for step, point in enumerate(points):
        nodes[1].crash.write_text(point)
        ranks.run(step_held, [step])
        assert not nodes[1].crash.exists()
    nodes[1].restart()
    last = ranks.run(step_held, [len(points)])[3]
    for name, tie in {"dense": ["dense"], "e1": ["e1"], "out": ["in", "out"]}.items():
        torch.testing.assert_close(last[name], expected_of(tie, range(len(points) + 1)))
