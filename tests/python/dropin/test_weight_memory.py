"""Weights move into the job's memory, and nothing that the user does with them can tell."""

import copy
import io

import pytest
import torch
from torch import nn
from twins import assert_drop_in, assert_same, drive, network, noise, train

import gradd

pytestmark = pytest.mark.filterwarnings("ignore:gradd. parameter .* is copied in and out")


def convolutions():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 1))


def image_loss(model, step):
    return model(noise((2, 3, 6, 6), step)).square().mean()


@pytest.mark.parametrize("when", ["before", "after", "in training"])
def test_channels_last(when):
    def script(model, make):
        if when == "before":
            model.to(memory_format=torch.channels_last)
        optimizer = make(model.parameters())
        if when == "in training":
            train(model, optimizer, range(2), image_loss)
        model.to(memory_format=torch.channels_last)
        train(model, optimizer, range(3), image_loss)
        assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
        return [optimizer.state_dict()["state"][0]["exp_avg"]]

    assert_drop_in(script, model=convolutions)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_weights_transposed_in_place(set_to_none):
    def script(model, make):
        (p,) = model.parameters()
        optimizer = make([p])
        for step in range(4):
            optimizer.zero_grad(set_to_none)
            if step == 2:
                p.data = p.data.t()
            (p * noise((4, 4), step)).sum().backward()
            optimizer.step()

    assert_drop_in(script, model=lambda: nn.ParameterList([noise((4, 4), 9)]))


@pytest.mark.parametrize("when", ["before", "after"])
def test_views_of_a_flat_buffer(when):
    def script(model, make):
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        optimizer = make(model.parameters()) if when == "after" else None
        nn.utils.vector_to_parameters(flat, model.parameters())
        optimizer = optimizer or make(model.parameters())
        for step in range(3):
            train(model, optimizer, [step])
            flat.mul_(0.9)
        return [flat]

    assert_drop_in(script)


def test_copying_is_warned_of_once():
    flat = torch.zeros(6)
    optimizer = gradd.SGD([("a", nn.Parameter(flat[::2])), ("b", nn.Parameter(flat[1::2]))])
    with pytest.warns(UserWarning, match="'a'.*slower") as caught:
        drive(optimizer, range(3))
    assert len(caught) == 1
    assert flat.all()


@pytest.mark.parametrize("when", ["before", "after"])
def test_aliases_follow_the_weights(when):
    def script(model, make):
        optimizer = make(model.parameters()) if when == "after" else None
        aliases = [model[0].weight.detach(), model[0].bias.data[2:], model[2].weight.data.t()]
        array = model[2].bias.detach().numpy()
        optimizer = optimizer or make(model.parameters())
        train(model, optimizer, range(2))
        aliases[1].zero_()
        train(model, optimizer, range(2, 4))
        return [*aliases, torch.tensor(array)]

    assert_drop_in(script)


def test_old_weights_that_were_put_aside_keep_their_values():
    def script(model, make):
        optimizer, aside = make(model.parameters()), []
        for step in range(3):
            for p in model.parameters():
                aside.append(p.data)
                p.data = p.data * 0.9
            train(model, optimizer, [step])
        return aside

    assert_drop_in(script)


@pytest.mark.parametrize("when", ["before", "after"])
def test_share_memory(when):
    def script(model, make):
        optimizer = make(model.parameters()) if when == "after" else None
        model.share_memory()
        train(model, optimizer or make(model.parameters()), range(3))
        assert all(p.is_shared() for p in model.parameters())

    assert_drop_in(script)


def test_two_parameters_on_the_same_memory_are_refused():
    a = nn.Parameter(torch.ones(3, 3))
    b = nn.Parameter(a.data)
    optimizer = gradd.SGD([("a", a), ("b", b)])
    for _ in range(2):
        with pytest.raises(gradd.InvalidArgumentError, match=r"'[ab]' and '[ab]' share memory"):
            drive(optimizer, [0])
    assert (a == 1).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", [None, "converted"])
def test_a_model_converted_before_the_first_step(daemon, dtype, name):
    model, twin = network(), network().to(dtype)
    optimizer = gradd.AdamW(model.parameters(), job=name)
    optimizer.load_state_dict(optimizer.state_dict())
    model.to(dtype)
    train(model, optimizer, range(3))
    train(twin, gradd.AdamW(twin.parameters()), range(3))
    assert_same(model, twin)
    optimizer.close()


def test_a_model_converted_before_its_state_is_loaded():
    model, twin = network(), network().bfloat16()
    optimizer, original = gradd.AdamW(model.parameters()), gradd.AdamW(twin.parameters())
    train(twin, original, range(3))
    model.bfloat16().load_state_dict(twin.state_dict())
    optimizer.load_state_dict(original.state_dict())
    train(model, optimizer, range(3, 9))
    train(twin, original, range(3, 9))
    assert_same(model, twin)


def test_a_model_converted_in_training_is_refused_and_the_advice_works():
    model = network()
    optimizer = gradd.AdamW(model.named_parameters())
    train(model, optimizer, range(2))
    model.bfloat16()
    with pytest.raises(gradd.InvalidArgumentError, match=r"'0\.weight' has changed.*state_dict"):
        train(model, optimizer, [2])
    successor = gradd.AdamW(model.named_parameters())
    successor.load_state_dict(optimizer.state_dict())
    train(model, successor, [2])
    assert successor.state[model[0].weight]["step"] == 3


@pytest.fixture
def swapping():
    """Conversions then keep each Parameter object, so an optimizer can follow them."""
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.usefixtures("swapping")
def test_an_optimizer_made_before_the_model_leaves_the_meta_device():
    def script(model, make):
        optimizer = make(model.parameters())
        optimizer.load_state_dict(optimizer.state_dict())
        model.to_empty(device="cpu")
        for seed in 1, 2:
            model.load_state_dict({k: noise(v.shape, seed) for k, v in model.state_dict().items()})
            train(model, optimizer, range(3))

    assert_drop_in(script, model=lambda: network().to("meta"))


def test_an_optimizer_made_before_lazy_modules_know_their_shapes():
    def script(model, make):
        optimizer = make(model.parameters())
        model.load_state_dict(network().state_dict())
        train(model, optimizer, range(3))

    assert_drop_in(
        script, model=lambda: nn.Sequential(nn.LazyLinear(9), nn.Tanh(), nn.LazyLinear(3))
    )


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return file.getvalue()


def test_a_saved_model_holds_nothing_but_itself():
    model = network()
    plain_sizes = len(saved(model.state_dict())), len(saved(model[0].bias))
    optimizer = gradd.AdamW(model.parameters())
    train(model, optimizer, range(2))
    assert (len(saved(model.state_dict())), len(saved(model[0].bias))) == plain_sizes
    assert_same(torch.load(io.BytesIO(saved(model)), weights_only=False), model)


def test_safetensors(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model, twin = network(), network()
    optimizer = gradd.AdamW(model.parameters())
    train(model, optimizer, range(2))
    safetensors.save_file(model.state_dict(), tmp_path / "model")
    safetensors.load_model(twin, tmp_path / "model")
    assert_same(twin, model)


def test_a_copy_of_the_model_is_its_own():
    def script(model, make):
        optimizer = make(model.parameters())
        train(model, optimizer, range(2))
        other = copy.deepcopy(model)
        train(other, make(other.parameters()), range(5, 7))
        train(model, optimizer, range(2, 4))
        return other

    assert_drop_in(script)
