"""Compression, local steps and gossip on GPUs, against the bits of a team on CPUs."""

import pytest
import torch
from gpu_ranks import make, parallel, reused, stat, train, weights
from launcher import assert_replicas, evaluate
from posing import on_the_host

two_nodes = reused((0, 0), (1, 0))

MISSING = {(0, 1, 0), (1, 2, 4), (0, 2, 1), (1, 2, 1)}
LOCAL = {
    "top_k": {"local_steps": 2, "compression": {"method": "top_k"}},
    "delay": {"local_steps": 2, "outer_delay": 1},
    "gossip": {"local_steps": 2, "strategy": "gossip"},
}


def configured(communication, gpu_strategy="direct", **settings):
    config = parallel(gpu_strategy, **settings)
    config["communication"] |= {"load_balancing": False} | communication
    return config | {"sparse": {"sparsity_threshold": 1.5}}


def state(scope):
    saved = scope.optimizer.state_dict()["state"].values()
    return [{key: each.clone() for key, each in entry.items()} for entry in saved]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def on_each(ranks, arrangements, config, until, dtype=torch.bfloat16, **settings):
    """Checks each arrangement's weights and state against the CPU's."""
    results = []
    for where in "cpu", *arrangements:
        assert not any(ranks.run(make, where, config, dtype, **settings))
        results.append((ranks.run(train, until, MISSING), ranks.run(stat, "residual_norm")))
        results[-1] += (ranks.run(state),)
    for trained, norms, states in results[1:]:
        assert_same((trained, states), results[0][::2])
        assert norms == pytest.approx(results[0][1], rel=1e-12)
    return results[0]


@pytest.mark.parametrize(("method", "window"), [("int8", 1), ("top_k", 2)])
def test_staged_compression_has_the_bits_of_the_cpu(use, method, window):
    compression = {"method": method, "warmup_steps": 1, "residual_decay": 0.9}
    config = configured({"compression": compression}, "staged", window=window)
    pairs = [["resident", "offloaded"], ["releasing", "split"]]
    trained, norms, _ = on_each(use("two_nodes"), pairs, config, 3 * window)
    assert_replicas(trained)
    assert all(norms)


@pytest.mark.parametrize("kind", LOCAL)
def test_ranks_that_step_alone_have_the_bits_of_the_cpu(use, kind):
    ranks = use("two_nodes")
    pairs = [["resident", "offloaded"], ["releasing", "split"]]
    trained, _, _ = on_each(ranks, pairs, configured(LOCAL[kind]), 5)
    assert not torch.equal(trained[0][0], trained[1][0])
    assert ranks.run(stat, "gpu_exchange", only=[1]) == ["staged"]


def drift_and_sync(scope):
    scope.params[4].data.mul_(1 + scope.rank / 3)
    with on_the_host(scope.on_cpu):
        scope.optimizer.sync()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_sync_gives_the_mean_before_the_first_step_and_between_merges(use, dtype):
    ranks, results = use("two_nodes"), []
    for where in "cpu", ["split", "offloaded"]:
        ranks.run(make, where, configured({"local_steps": 2}), dtype)
        ranks.run(drift_and_sync)
        apart = ranks.run(train, 1)
        ranks.run(evaluate, "optimizer.sync()")
        mean = [(a + b) / 2 for a, b in zip(*apart, strict=True)]
        assert_replicas(ranks.run(weights), mean if dtype is torch.float32 else None)
        results += ranks.run(train, 2)
    assert_replicas(results)


@pytest.mark.parametrize(
    "communication",
    [{"compression": {"method": "int8"}}, LOCAL["delay"] | {"compression": {"method": "int8"}}],
    ids=["gradients", "changes"],
)
def test_a_checkpoint_has_the_residuals_and_the_anchors(use, tmp_path, communication):
    ranks, config = use("two_nodes"), configured(communication, "staged")
    ranks.run(make, ["resident", "split"], config, torch.bfloat16)
    ranks.run(train, 4)
    ranks.run(evaluate, f"optimizer.checkpoint({str(tmp_path)!r}).wait() and None")
    expected = ranks.run(train, 5), ranks.run(state)
    for where in "cpu", ["split", "resident"]:
        ranks.run(make, where, config, torch.bfloat16)
        ranks.run(evaluate, f"optimizer.restore({str(tmp_path)!r})")
        assert_same((ranks.run(train, 5), ranks.run(state)), expected)
