"""Sparse gradients against torch.optim."""

import copy
import inspect
import random

import pytest
import torch
from lookups import LAZY, drive, feed, gradient, sparse, tables
from torch import nn
from twins import assert_close, assert_same, assert_same_state, clones, noise, ours, theirs

import gradd

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

RECIPES = LAZY | {
    "SparseAdam's defaults": ("SparseAdam", {}),
    "SparseAdam with a large eps": ("SparseAdam", {"lr": 0.1, "betas": (0.5, 0.7), "eps": 0.3}),
    "SparseAdam maximizing": ("SparseAdam", {"lr": 0.05, "maximize": True}),
    "nesterov": ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "maximize": True}),
    "Adagrad's defaults": ("Adagrad", {"maximize": True}),
}
every_rule = pytest.mark.parametrize("recipe", LAZY)


def pair(recipe, params, **more):
    """gradd's optimizer on these parameters, and its namesake on a copy."""
    rule, options = RECIPES[recipe]
    twins = clones(params)
    return ours(rule)(params, **options, **more), theirs(rule)(twins, **options), twins


def step_both(optimizer, reference, gradients):
    for each in optimizer, reference:
        for p, given in zip(each.param_groups[0]["params"], gradients, strict=True):
            p.grad = None if given is None else given.clone()
        each.step()


def assert_close_state(optimizer, reference):
    state = optimizer.state_dict()["state"]
    for key, entry in reference.state_dict()["state"].items():
        dense = {n: v.to_dense() if torch.is_tensor(v) else v for n, v in entry.items()}
        torch.testing.assert_close(state[key], dense, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_rule_matches(recipe):
    params = tables()
    optimizer, reference, twins = pair(recipe, params)
    drive(optimizer, range(6))
    drive(reference, range(6))
    assert_close(params, twins)
    assert_close_state(optimizer, reference)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_layouts_and_lists_match(seed):
    draw = random.Random(seed)
    params = []
    for _ in range(6):
        shape = [draw.choice([1, 2, 3, 7, 16, 33]) for _ in range(draw.randint(0, 3))]
        order = draw.sample(range(len(shape)), len(shape))
        params.append(nn.Parameter(torch.empty_permuted(shape, order).copy_(noise(shape, seed))))
    optimizer, reference, twins = pair(list(LAZY)[seed % len(LAZY)], params)
    # torch cannot add to a sparse momentum of other dimensions.
    dimensions = [draw.randint(min(p.dim(), 1), p.dim()) for p in params]
    for step in range(5):
        gradients = [
            gradient(p.shape, draw.getrandbits(30), draw.choice([0, 1, 5, 80]), sparse_dim)
            if step == 0 or draw.random() < 0.8
            else None
            for p, sparse_dim in zip(params, dimensions, strict=True)
        ]
        step_both(optimizer, reference, gradients)
    assert_close(params, twins)
    assert_close_state(optimizer, reference)


def test_tables_without_elements_are_stepped():
    params = tables([(0,), (0, 5), (5, 0)])
    optimizer = gradd.SparseAdam(params)
    for p in params:
        p.grad = sparse(torch.zeros(1, 0), torch.zeros(0, *p.shape[1:]), p.shape)
    optimizer.step()
    assert [optimizer.state[p]["step"] for p in params] == [1, 1, 1]


class Lookups(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 6, padding_idx=0, sparse=True)
        self.bags = nn.EmbeddingBag(300, 6, mode="mean", sparse=True)
        self.cells = nn.Parameter(torch.zeros(5, 9))
        self.head = nn.Linear(6, 2)
        for i, p in enumerate(self.parameters()):
            p.data.copy_(noise(p.shape, i))

    def forward(self, step):
        generator = torch.Generator().manual_seed(step)
        words = torch.randint(20, (8, 30), generator=generator)  # more than the table has rows
        bags = torch.randint(300, (8, 3), generator=generator)
        cells = torch.randint(9, (5, 4), generator=generator)
        output = self.head(self.words(words).mean(1) + self.bags(bags))
        picked = torch.gather(self.cells, 1, cells, sparse_grad=True)
        return output.square().mean() + picked.square().mean()


@every_rule
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_model_with_several_backward_passes(recipe, set_to_none):
    rule, options = LAZY[recipe]
    models = Lookups(), Lookups()
    for model, cls in zip(models, (ours(rule), theirs(rule)), strict=True):
        if rule == "SparseAdam":
            model.head.requires_grad_(False)
        optimizer = cls(model.parameters(), **options)
        for step in range(4):
            optimizer.zero_grad(set_to_none)
            model(2 * step).backward()
            model(2 * step + 1).backward()
            optimizer.step()
    assert_close(*models)
    assert torch.equal(models[0].words.weight[0], noise((20, 6), 1)[0])


def test_the_gradient_stays_as_it_was():
    table = nn.Embedding(50, 4, sparse=True)
    optimizer = gradd.SparseAdam(table.parameters(), max_grad_norm=0.1)
    table(torch.tensor([7, 3, 7])).sum().backward()
    given = table.weight.grad
    optimizer.step()
    assert table.weight.grad is given
    assert not given.is_coalesced()
    assert given._indices().tolist() == [[7, 3, 7]]
    assert torch.equal(given._values(), torch.ones(3, 4))


def test_a_row_whose_gradient_is_zero_still_moves():
    params = tables([(4, 3)])
    optimizer, reference, twins = pair("SparseAdam", params)
    step_both(optimizer, reference, [torch.ones(4, 3).to_sparse(1)])
    before = params[0].detach().clone()
    values = torch.tensor([0.0, -0.0, 1.0, -1.0]).unsqueeze(1).expand(4, 3)
    step_both(optimizer, reference, [sparse([[0, 1, 2, 2]], values, (4, 3))])
    assert_close(params, twins)
    assert (params[0] != before).all(dim=1).tolist() == [True, True, True, False]


def test_adagrad_without_eps_leaves_the_neighbours_alone():
    params, twins = tables([(9, 3)]), tables([(9, 3)])
    rows = [sparse([[4]], torch.ones(1, 3), (9, 3))]
    step_both(gradd.Adagrad(params, eps=0), torch.optim.Adagrad(twins, eps=0), rows)
    assert_close(params, twins)


@pytest.mark.parametrize("recipe", ["SGD", "momentum", "Adagrad"])
def test_sparse_and_dense_steps_take_turns(recipe):
    params = tables()
    optimizer, reference, twins = pair(recipe, params)
    kept = []
    for step in range(6):
        drive(optimizer, [step], dense=step % 2 == 0)
        drive(reference, [step], dense=step % 2 == 0)
        kept.append((params[3].grad, twins[3].grad))
    assert_close(params, twins)
    assert all(torch.equal(a.to_dense(), b.to_dense()) for a, b in kept)


@every_rule
def test_state_goes_to_torch_and_back(recipe):
    params = tables()
    optimizer, uninterrupted, expected = pair(recipe, params)
    drive(uninterrupted, range(6))
    drive(optimizer, range(2))
    _, reference, twins = pair(recipe, clones(params))
    reference.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    drive(reference, range(2, 4))
    optimizer, _, _ = pair(recipe, twins)
    optimizer.load_state_dict(reference.state_dict())
    drive(optimizer, range(4, 6))
    assert_close(twins, expected)


def test_a_sparse_momentum_buffer_loads():
    _, reference, twins = pair("momentum", tables())
    saved = drive(reference, range(3)).state_dict()
    assert saved["state"][0]["momentum_buffer"].is_sparse
    params = clones(twins)
    optimizer, _, _ = pair("momentum", params)
    optimizer.load_state_dict(saved)
    drive(optimizer, range(3, 5))
    drive(reference, range(3, 5))
    assert_close(params, twins)


def test_sparse_adam_looks_like_its_namesake():
    own, namesake = (
        {name: (p.kind, p.default) for name, p in inspect.signature(cls).parameters.items()}
        for cls in (gradd.SparseAdam, torch.optim.SparseAdam)
    )
    assert list(own.items())[:-1] == list(namesake.items())
    optimizer, reference, _ = pair("SparseAdam", tables())
    saved, expected = (drive(each, [0]).state_dict() for each in (optimizer, reference))
    assert saved["param_groups"] == expected["param_groups"]
    assert type(saved["state"][0]["step"]) is type(expected["state"][0]["step"])


@pytest.mark.parametrize(
    "options", [{"lr": 0}, {"eps": 0}, {"betas": (1, 0.9)}, {"lr": torch.ones(2)}], ids=str
)
def test_sparse_adam_refuses_what_its_namesake_does(options):
    with pytest.raises(ValueError, match=r"Invalid|1-element"):
        torch.optim.SparseAdam(tables(), **options)
    with pytest.raises(gradd.InvalidArgumentError, match=next(iter(options))[:4]):
        gradd.SparseAdam(tables(), **options)


@pytest.mark.parametrize(
    ("rule", "options", "dense", "advice"),
    [
        ("Adam", {}, False, "SparseAdam"),
        ("AdamW", {"weight_decay": 0}, False, "sparse=False"),
        ("Lion", {}, False, "sparse=False"),
        ("SGD", {"weight_decay": 0.1}, False, "weight_decay=0"),
        ("Adagrad", {"weight_decay": 0.1}, False, "weight_decay=0"),
        ("SparseAdam", {}, True, "sparse=True"),
    ],
)
def test_a_gradient_in_the_wrong_form_is_refused(rule, options, dense, advice):
    params = tables([(9, 3)])
    optimizer = ours(rule)([("table", params[0])], **options)
    feed(params, 0, dense=dense)
    with pytest.raises(gradd.InvalidArgumentError, match=f'"table".*{advice}'):
        optimizer.step()
    assert_same(params, tables([(9, 3)]))
    assert optimizer.completed_steps == 0


@pytest.mark.parametrize("indices", [[[1, 9]], [[-1, 1]], [[2**62, 0]], [[0, 1], [3, 0]]])
def test_an_index_out_of_range_changes_nothing(indices):
    params, twins = tables([(50, 2), (9, 3)]), tables([(50, 2), (9, 3)])
    optimizer = drive(gradd.SparseAdam(zip(["fine", "odd"], params, strict=True)), [0])
    feed(params, 1)
    params[1].grad = sparse(indices, torch.ones((2, 3)[: 3 - len(indices)]), (9, 3))
    with pytest.raises(gradd.InvalidArgumentError, match=r'"odd" has the index'):
        optimizer.step()
    reference = gradd.SparseAdam(zip(["fine", "odd"], twins, strict=True))
    assert_same_state(drive(optimizer, [1]).state_dict(), drive(reference, range(2)).state_dict())
    assert_same(params, twins)


def test_a_gradient_scaler_unscales_and_skips():
    models = Lookups(), Lookups()
    for model, cls in zip(models, (gradd.SGD, torch.optim.SGD), strict=True):
        optimizer, scaler = cls(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu")
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(model(step)).backward()
            if step == 1:
                model.bags.weight.grad._values()[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
    assert_close(*models)
