"""The manager's statistics against those of a reference that keeps every mask."""

import pytest
import torch

from sifting import Reference, noise


def uneven(count, step):
    """Some positions nearly always pass a threshold of 1, some never, and some now and then."""
    return noise(count, step) * torch.tensor([20, 0.01, 1, 0.5, 5])[torch.arange(count) % 5]


@pytest.mark.parametrize(("count", "steps"), [(1, 12), (777, 230), (16384, 6)])
def test_patterns_are_exact_up_to_the_stated_size(manager, count, steps):
    own, reference = manager(sparsity_threshold=1, min_sparsity_ratio=0), Reference(1, 0)
    for step in range(steps):
        gradient = uneven(count, step) * (0.2 if 90 < step < 180 else 1)
        result = own.process_gradient("w", gradient)
        reference.send(gradient)
        reference.residual = own.residual("w")
        expected = reference.statistics() | {"sampled": False, "sample_size": count}
        assert own.get_parameter_statistics("w") == pytest.approx(expected, rel=1e-12, abs=1e-15)
        assert result.kind == "dense" or result.kept == reference.patterns[-1].sum()


@pytest.mark.parametrize("count", [16385, 5 * 16384, 1_000_003])
def test_a_large_tensor_is_sampled_and_says_so(manager, daemon, count):
    own, reference = manager(sparsity_threshold=1), Reference(1)
    for step in range(5):
        own.process_gradient("w", uneven(count, step))
        reference.send(uneven(count, step))
    found, expected = own.get_parameter_statistics("w"), reference.statistics()
    assert (found.pop("sampled"), found.pop("sample_size")) == (True, 16384)
    assert found["average_sparsity"] == pytest.approx(expected["average_sparsity"], rel=1e-12)
    assert found == pytest.approx(expected, rel=0.04)
    patterns = daemon.ask("job", own.name)["state_bytes"] - (4 + 4 + 1 / 8) * count
    assert 0 < patterns < 240_000


def test_every_sampled_position_is_seen(manager):
    own = manager()
    for count in 16385, 20_000, 3_000_001:
        own.process_gradient(str(count), torch.ones(count))
        assert own.get_parameter_statistics(str(count))["stable_dense_count"] == count


def test_patterns_can_be_left_out(manager, daemon):
    tracking, plain = manager(), manager(track_sparse_patterns=False)
    for own in tracking, plain:
        own.process_gradient("w", noise(20_000, 0).relu())
    assert tracking.get_parameter_statistics("w")["total_patterns"] == 1
    assert plain.get_parameter_statistics("w") is None
    assert plain.get_compression_statistics() == tracking.get_compression_statistics()
    more, less = (daemon.ask("job", own.name)["state_bytes"] for own in (tracking, plain))
    assert more - less > 100 * 16384 / 8


def test_bytes_are_those_of_the_payloads(manager):
    own = manager(sparsity_threshold=1)
    assert own.get_compression_statistics() == {}
    assert own.get_parameter_statistics("a") is None
    gradients = {
        "a": [noise((50, 100), step, scale) for step, scale in enumerate([0.5, 100, 1])],
        "b": [noise(300, 7).half()],
    }
    sizes = {
        name: [own.process_gradient(name, gradient).nbytes for gradient in each]
        for name, each in gradients.items()
    }
    assert own.get_compression_statistics()["a"] == {
        "total_updates": 3,
        "sparse_updates": 2,
        "average_compression_ratio": sum(sizes["a"]) / 60_000,
        "memory_saved_bytes": 40_000 - sizes["a"][0] - sizes["a"][2],
        "encoded_bytes": sum(sizes["a"]),
        "dense_bytes": 60_000,
        "residual_norm": pytest.approx(own.residual("a").norm().item()),
        "last_threshold": 1,
    }
    residuals = torch.cat([own.residual(name).flatten() for name in gradients])
    assert own.get_overall_statistics() == {
        "total_parameters": 2,
        "total_updates": 4,
        "total_sparse_updates": 3,
        "sparse_ratio": 0.75,
        "total_memory_saved": 40_600 - sizes["a"][0] - sizes["a"][2] - sizes["b"][0],
        "average_compression_ratio": (sum(sizes["a"]) + sizes["b"][0]) / 60_600,
        "residual_norm": pytest.approx(residuals.norm().item()),
        "streamed_bytes": 0,
        "streamed_dense_bytes": 0,
    }
