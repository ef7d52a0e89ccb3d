"""compression_ratio: fewer bytes, noise without bias, and what must stay exact."""

import pytest
import torch
from passes import (
    MODELS,
    Regression,
    build,
    config,
    encoder,
    error,
    forward,
    gradients,
    held_for_backward,
    llama,
    mlp,
    take_gradients,
)
from torch import nn
from torch.nn import functional

import gradd

QUARTER = config(compress=0.25)


@pytest.mark.parametrize("make", MODELS)
def test_the_loss_is_exact_and_the_gradients_are_close(make):
    model = build(make)
    assert torch.equal(forward(model, QUARTER), forward(model))
    exact = gradients(model)
    errors = [error(gradients(model, config(compress=r)), exact) for r in (0.3, 0.25, 0.1)]
    assert 0 < errors[0] < 0.02
    assert errors[0] < errors[1] < 0.3
    assert errors[1] < errors[2]


@pytest.mark.parametrize("make", MODELS)
def test_a_quarter_of_the_bytes_are_held(make):
    model = build(make)
    before, after = held_for_backward(model), held_for_backward(model, QUARTER)
    assert after <= 0.27 * before
    with gradd.activations(model, QUARTER) as saving:
        loss = model()
    assert saving.stats()["bytes_before"] == pytest.approx(before, rel=0.05)
    assert 0 < after - saving.stats()["bytes_after"] < 250_000  # the graph itself
    loss.backward()


@pytest.mark.parametrize("ratio", [0.15, 0.25, 0.3, 0.6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_what_is_quantised_keeps_within_the_ratio(dtype, ratio):
    model = build(mlp, 64, 64).to(dtype)
    with gradd.activations(model, config(compress=ratio)) as saving:
        loss = model()
    stats = saving.stats()
    exact = stats["bytes_exact"]
    assert 0 < stats["bytes_after"] - exact <= ratio * (stats["bytes_before"] - exact)
    loss.backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_a_ratio_that_a_dtype_cannot_reach_warns():
    with pytest.warns(UserWarning, match=r"take 0\.14 of their bytes"):
        forward(build(mlp).bfloat16(), config(compress=0.1))


def test_the_mean_gradient_is_the_exact_one():
    model = build(lambda: Regression(nn.Sequential(*(nn.Linear(32, 32) for _ in "ab")), 64, 32))
    exact = gradients(model)
    draws = torch.stack([gradients(model, config(compress=0.1), seed) for seed in range(400)])
    assert error(draws.mean(0), exact) < 1.3 * error(draws[0], exact) / 400**0.5


def test_noise_leaves_the_random_stream_alone_and_depends_on_no_earlier_pass():
    model = build(encoder)
    gradients(model)
    random = torch.get_rng_state()
    first = gradients(model, QUARTER)
    assert torch.equal(torch.get_rng_state(), random)
    assert not torch.equal(gradients(model, QUARTER, seed=2), first)
    assert torch.equal(gradients(model, QUARTER), first)
    assert torch.equal(gradients(build(encoder), QUARTER), first)


def test_threads_change_no_bit():
    model, results = build(lambda: Regression(nn.Sequential(nn.PReLU(), nn.GELU()), 4100, 300)), []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        loss = forward(model, QUARTER)
        torch.set_num_threads(1)
        loss.backward()
        results.append(take_gradients(model))
    assert torch.equal(*results)


class Function(nn.Module):
    """A function of an activation, and of a weight."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.randn(64, 64) / 8)
        self.data = torch.randn(4, 2, 64, 64, requires_grad=True)

    def forward(self):
        return self.function(self.data + 0, self.weight)


def through(function, settings):
    """The gradient of the activation, and the statistics."""
    model = build(Function, function)
    with gradd.activations(model, settings) as saving:
        result = model()
    [gradient] = torch.autograd.grad(result, model.data, torch.randn_like(result))
    return gradient, saving.stats()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def attend(x):
    return functional.scaled_dot_product_attention(x, x, x)


def autocast(x, weight):
    with torch.autocast("cpu"):
        return functional.linear(x, weight)


def wild(value):
    return lambda x, _: functional.silu(x.masked_fill(x > 3, value))


def encoded_before_it_is_needed_exactly(x, _):
    share = x.softmax(-1)
    return (share * 2).sin().sin().sin() + share.log()


EXACT = {
    "a weight": lambda x, weight: x @ weight,
    "a view of a weight": lambda x, weight: x[..., :32] @ weight.t()[:32],
    "a weight under autocast": autocast,
    "a normalised weight": lambda x, weight: x @ (weight / weight.norm(dim=0) * 3),
    "relu": lambda x, _: x.relu(),
    "relu in place on a view": lambda x, _: x.view(-1).relu_(),
    "dropout": lambda x, _: functional.dropout(x, 0.3),
    "a mask of booleans": lambda x, _: torch.where(x > 0, x, 0),
    "a table": lambda x, _: x * torch.rand(x.shape),
    "indices": lambda x, _: functional.max_pool2d(x, 2),
    "log-softmax": lambda x, _: x.log_softmax(-1),
    "log-sum-exp": lambda x, _: x.logsumexp(-1),
    "a divisor": lambda x, _: torch.ones(x.shape) / x,
    "a square root": lambda x, _: x.abs().sqrt(),
    "a maximum": lambda x, _: x.amax(-1),
    "a custom function": lambda x, _: Square.apply(x),
    "minus infinity": wild(-torch.inf),
    "not a number": wild(torch.nan),
    "the least float": wild(torch.finfo().min),
    "attention with large keys": lambda x, _: attend(x * 20),
    "saved for two purposes": encoded_before_it_is_needed_exactly,
    "overlapping windows": lambda x, _: x.unfold(-1, 8, 4).pow(2),
}


@pytest.mark.filterwarnings("ignore:gradd")
@pytest.mark.parametrize("name", EXACT)
def test_what_noise_would_ruin_is_exact(name):
    own, plain = (through(EXACT[name], settings)[0] for settings in (config(compress=0.1), None))
    torch.testing.assert_close(own, plain, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["relu", "relu in place on a view", "dropout"])
def test_zeros_and_masks_are_exact_and_still_small(name):
    if "view" in name and not hasattr(torch._C._functions.CopySlices, "_wrapped_node"):
        pytest.skip("this torch does not show the operation")
    stats = through(EXACT[name], config(compress=0.1))[1]
    assert 0 < stats["bytes_after"] <= 0.1 * stats["bytes_before"]


def test_attention_keeps_its_statistics_exact_and_everything_if_its_keys_are_large():
    size = 4 * 2 * 64 * 64
    statistics = 4 * size // 64
    for scale, exact in ((1, statistics), (20, statistics + 2 * 4 * size)):

        def function(x, _, scale=scale):
            return attend(x * scale)

        own, stats = through(function, config(compress=0.3))
        assert stats["bytes_exact"] == exact
        assert error(own, through(function, None)[0]) < 0.05


@pytest.mark.filterwarnings("ignore:gradd")
def test_queries_and_keys_get_8_bits_at_any_ratio():
    stats = through(lambda x, _: attend(x), config(compress=0.1))[1]
    assert stats["bytes_after"] - stats["bytes_exact"] == 4 * 2 * 64 * 64 * (33 + 9) // 32


def test_spare_bytes_go_to_the_input_of_a_norm():
    def function(x, _):
        return functional.layer_norm(functional.gelu(x), [64])

    stats = through(function, QUARTER)[1]
    assert stats["bytes_after"] - stats["bytes_exact"] == 4 * 2 * 64 * 64 * (17 + 33) // 32


def test_a_norms_statistics_are_exact():
    def function(x, _):
        return functional.layer_norm(x.view(-1, 16), [16])

    assert through(function, QUARTER)[1]["bytes_exact"] == 2 * 4 * 2048


def test_a_tensor_that_is_saved_in_several_shapes_is_stored_once():
    def function(x, _):
        shapes = [x, x.view(-1, 8), x.transpose(1, 3), x[None].expand(3, -1, -1, -1, -1)]
        return sum(functional.gelu(shape).mean() for shape in shapes)

    own, stats = through(function, config(compress=0.3))
    assert stats["bytes_after"] == 4 * 2 * 64 * 64 * 33 // 32
    assert error(own, through(function, None)[0]) < 0.01


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[..., 1:],
        lambda x: x.view(-1)[1:],
        lambda x: x[1:, :, ::2].permute(3, 0, 2, 1),
        lambda x: x.contiguous(memory_format=torch.channels_last),
    ],
)
def test_views_come_back_in_their_own_order(view):
    def function(x, _):
        return view(x).pow(2)

    assert 0 < error(through(function, config(compress=0.3))[0], through(function, None)[0]) < 0.02


def test_under_autocast():
    model = build(llama)
    results = []
    for settings in (None, config(0.5), config(0.5, 0.3)):
        with torch.autocast("cpu"):
            loss = forward(model, settings)
        loss.backward()
        results.append(take_gradients(model))
    assert torch.equal(results[1], results[0])
    assert 0 < error(results[2], results[0]) < 0.2


def test_finding_nothing_to_quantise_warns():
    model = Function(lambda x, _: Square.apply(x.repeat(8, 1, 1, 1)))
    with pytest.warns(UserWarning, match="found nothing that is safe to quantise"):
        forward(model, QUARTER)


@pytest.mark.parametrize(
    ("shape", "layout", "is_quantised"),
    [
        ((512, 64), torch.contiguous_format, True),
        ((8, 64, 7, 7), torch.contiguous_format, False),
        ((4, 64, 16, 16), torch.channels_last, True),
        ((16, 64, 4, 4), torch.contiguous_format, True),
    ],
)
def test_batch_norm_of_unlike_channels_keeps_its_gradients(shape, layout, is_quantised):
    torch.manual_seed(0)
    norm = (nn.BatchNorm1d if len(shape) == 2 else nn.BatchNorm2d)(64, eps=1e-12)
    scales = torch.tensor([1e-3] + [1.0] * 7).repeat(8).view(64, *[1] * (len(shape) - 2))
    source = torch.randn(shape).contiguous(memory_format=layout).requires_grad_()
    weights, found = torch.randn(shape) + source.detach(), []
    for settings in config(), QUARTER:
        with gradd.activations(norm, settings) as saving:
            result = norm(source * scales)
        found += torch.autograd.grad((result * weights).sum(), [source])
    assert error(*reversed(found)) < 0.2  # in groups that span channels, far above 1
    assert (saving.stats()["bytes_exact"] < source.nbytes) == is_quantised


def test_two_models_contexts_cannot_be_nested():
    first, second = (gradd.activations(nn.Linear(2, 2), QUARTER) for _ in range(2))
    with first, pytest.raises(gradd.Error, match="ModuleList"), second:
        pass
    with second:
        pass
