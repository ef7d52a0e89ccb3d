"""Compression, local steps and gossip on GPUs, against the bits of a team on CPUs."""

import math

import pytest
import torch
from gpu_ranks import (
    GPUS_PER_NODE,
    SHAPES,
    backward,
    make,
    parallel,
    reused,
    simulated_only,
    stat,
    train,
    weights,
    with_faults,
)
from launcher import assert_replicas, evaluate, gradient, parameters
from posing import SIMULATED, on_the_host

import gradd

two_nodes_on_one_gpu = reused((0, 0), (1, -GPUS_PER_NODE))  # unless they are simulated
two_nodes = reused((0, 0), (1, 0))
three_gpus = reused((0, 0), (1, 0), (0, 1))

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
    trained, norms, _ = on_each(use("two_nodes_on_one_gpu"), pairs, config, 3 * window)
    assert_replicas(trained)
    assert all(norms)


@pytest.mark.parametrize("kind", LOCAL)
def test_ranks_that_step_alone_have_the_bits_of_the_cpu(use, kind):
    ranks = use("two_nodes_on_one_gpu")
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
    ranks, results = use("two_nodes_on_one_gpu"), []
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
    ranks, config = use("two_nodes_on_one_gpu"), configured(communication, "staged")
    ranks.run(make, ["resident", "split"], config, torch.bfloat16)
    ranks.run(train, 4)
    ranks.run(evaluate, f"optimizer.checkpoint({str(tmp_path)!r}).wait() and None")
    expected = ranks.run(train, 5), ranks.run(state)
    for where in "cpu", ["split", "resident"]:
        ranks.run(make, where, config, torch.bfloat16)
        ranks.run(evaluate, f"optimizer.restore({str(tmp_path)!r})")
        assert_same((ranks.run(train, 5), ranks.run(state)), expected)


# ---- Through NCCL ----

PLAIN_SGD = {"lr": 1, "momentum": 0, "weight_decay": 0}
DENSE = 4 * sum(map(math.prod, SHAPES))


def compressed(method, gpu_strategy="direct", settings=None, **compression):
    config = configured(
        {"compression": {"method": method, **compression}}, gpu_strategy, **settings or {}
    )
    config["sparse"]["sparsity_threshold"] = 6 if method == "block" else 1.5
    return config | {"gpu": {"segment_elements": 8192}}


def residuals(scope):
    return [entry["residual"] for entry in state(scope)]


@pytest.mark.parametrize(
    ("method", "compression", "settings", "most"),
    [
        ("bf16", {"warmup_steps": 1}, {}, 0.8),
        ("int8", {"residual_decay": 0.9}, {"window": 2}, 0.3),
        ("top_k", {"values": "2bit"}, {}, 0.05),
        ("threshold", {"values": "int8"}, {"sharding": True}, 0.75),
        ("block", {}, {}, 0.4),
    ],
)
def test_every_codec_has_the_bits_of_the_cpu(use, method, compression, settings, most):
    ranks, config = use("two_nodes"), compressed(method, settings=settings, **compression)
    until = 2 * settings.get("window", 1)
    trained, norms, _ = on_each(ranks, [["resident", "split"]], config, until, max_grad_norm=1.0)
    assert_replicas(trained)
    assert all(norms)
    assert ranks.run(stat, "gpu_exchange") == ["nccl"] * 2
    assert all(0 < ratio < most for ratio in ranks.run(stat, "compression_ratio"))


def test_a_rank_that_is_no_server_only_sends(use):
    ranks, config, results = use("two_nodes"), compressed("int8"), []
    config["communication"] |= {"strategy": "parameter_server", "servers": [1]}
    for where in "cpu", "resident":
        ranks.run(make, where, config)
        results += ranks.run(train, 2)
    assert_replicas(results)
    assert ranks.run(stat, "gpu_exchange") == ["nccl"] * 2


@pytest.mark.parametrize("strategy", ["direct", "hierarchical"])
def test_what_arrives_and_what_is_held_back_add_up_to_the_mean(use, strategy):
    ranks = use("three_gpus")
    ranks.run(make, ["split", "resident", "split"], compressed("top_k", strategy), **PLAIN_SGD)
    assert_replicas(trained := ranks.run(train, 2))
    held_back = ranks.run(residuals)
    for i, first in enumerate(parameters(0, SHAPES)):
        mean = sum(gradient(first, rank, step, i) for rank in range(3) for step in range(2)) / 3
        total = first.detach() - trained[0][i] + sum(own[i] for own in held_back)
        torch.testing.assert_close(total, mean, rtol=1e-5, atol=1e-5)
    assert [bool(own[0].any()) for own in held_back] == [True, True, strategy == "direct"]
    assert ranks.run(stat, "gpu_exchange") == ["nccl"] * 3


@simulated_only
def test_the_counts_are_what_nccl_was_given(use, nodes):
    ranks = use("two_nodes")
    ranks.run(make, "resident", compressed("int8"))
    [before] = ranks.run(stat, "bytes_sent", only=[1])
    nodes[1].collectives()
    ranks.run(train, 1)
    given = {call: size for (call, *_), size in nodes[1].collectives().items()}
    assert given.keys() == {"ncclSend", "ncclRecv"}
    assert ranks.run(stat, "bytes_sent", only=[1]) == [before + given["ncclSend"]]
    ratio = pytest.approx(given["ncclSend"] / DENSE)
    assert ranks.run(stat, "compression_ratio", only=[1]) == [ratio]


def look_up(scope):
    with on_the_host(scope.on_cpu):
        for step in range(2):
            backward(scope, step)
            scope.params[0].grad[5 + scope.rank :] = 0
            scope.optimizer.step()
    return weights(scope)


def test_lossless_leaves_zeros_out_and_changes_no_bit(use):
    ranks, results, ratios = use("two_nodes"), [], []
    for where, method in ("cpu", "none"), ("resident", "none"), (["resident", "split"], "lossless"):
        ranks.run(make, where, compressed(method), torch.bfloat16)
        results += ranks.run(look_up)
        ratios.append(sum(ranks.run(stat, "compression_ratio")) / 2)
    assert_replicas(results)
    assert ratios == [1, 1, pytest.approx(0.63, abs=0.02)]


def overflow(scope, index):
    backward(scope, 99)
    if scope.rank == 1:
        scope.params[index].grad.view(-1)[-1] = math.inf
    scope.optimizer.step()
    return scope.optimizer.last_step.skipped


def test_an_overflow_on_one_rank_changes_no_residual(use):
    ranks = use("two_nodes")
    ranks.run(make, ["resident", "split"], compressed("int8"))
    before = ranks.run(train, 1), ranks.run(state)
    for index in 0, 1, 4:
        assert ranks.run(overflow, index) == [True, True]
    assert_same((ranks.run(weights), ranks.run(state)), before)


@with_faults
def test_a_damaged_payload_is_sent_again_and_changes_no_residual(use, nodes):
    ranks, config = use("two_nodes"), compressed("int8", settings={"max_retries": 1})
    orders = ["payload 0 1", "payload 1 1", "report 0 1"]  # a term, a sum, and a size
    ranks.run(make, "cpu", config)
    expected = ranks.run(train, 3), ranks.run(state)
    ranks.run(make, ["split", "resident"], config)
    try:
        for step, order in enumerate(orders, 1):
            nodes[1].fault.write_text(order.ljust(64))
            ranks.run(train, step)
            assert nodes[1].fault.stat().st_size > 64
        assert_same((ranks.run(weights), ranks.run(state)), expected)
        nodes[1].fault.write_text("payload 0 999".ljust(64))
        for outcome in ranks.outcomes(train, 4):
            with pytest.raises(gradd.PeerLostError, match=r'payload of "p\d" .* checksum is wrong'):
                raise outcome
    finally:
        nodes[1].fault.unlink()
    assert_same((ranks.run(weights), ranks.run(state)), expected)


@simulated_only
def test_a_gpu_without_room_for_payloads_sends_them_through_the_host(use, nodes):
    ranks, config = use("two_nodes"), compressed("int8", warmup_steps=1)
    ranks.run(make, "cpu", config)
    expected = ranks.run(train, 3)
    ranks.run(make, "resident", config)
    ranks.run(train, 1)
    assert ranks.run(stat, "gpu_exchange") == ["nccl"] * 2
    nodes[1].fail(*ranks.run(stat, "runner_pid", only=[1]), "cuMemCreate 2")
    assert_same(ranks.run(train, 3), expected)
    assert ranks.run(stat, "gpu_exchange") == ["staged"] * 2


def test_auto_times_nccl(use, nodes):
    ranks = use("two_nodes")
    ranks.run(make, "resident", compressed("auto"))
    [reason, _] = ranks.run(stat, "compression_reason")
    assert "a trial through NCCL took" in reason
    if SIMULATED:
        given = {call: size for (call, *_), size in nodes[0].collectives().items()}
        assert given["ncclAllReduce"] >= 3 * DENSE > given["ncclSend"] > 2 * DENSE
    assert_replicas(ranks.run(train, 1))
