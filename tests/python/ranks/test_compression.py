"""Compressed exchange: what arrives and what is held back add up to the true mean, always."""

import ctypes
import math
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from launcher import assert_replicas, evaluate, gradient, parallel, parameters, train, weights
from torch import nn

import gradd
from daemons import Daemon

SHAPES = [(70, 130), (33,), (0,), (300,), (300_001,)]
DENSE = 4 * sum(map(math.prod, SHAPES))
STATS = "optimizer.stats()"


def compressed(method, tolerance=None, communication=None, **settings):
    config = parallel(**tolerance or {})
    config["communication"] |= {"compression": {"method": method, **settings}}
    config["communication"] |= communication or {}
    return config | {"sparse": {"sparsity_threshold": 9 if method == "block" else 2.5}}


def start(scope, config, dtype=torch.float32, **options):
    """From zero with a rate of 1, the weights are minus the sum of all that has arrived."""
    scope.params = [nn.Parameter(torch.zeros(shape, dtype=dtype)) for shape in SHAPES]
    named = [(f"p{i}", p) for i, p in enumerate(scope.params)]
    scope.optimizer = gradd.SGD(named, lr=1, config=config, **options)
    return scope.optimizer.completed_steps


def residuals(scope):
    return [scope.optimizer.state[p]["residual"].clone() for p in scope.params]


def true_sum(members):
    """Of the mean gradients. `members` has the ranks that take each step."""
    return [
        sum(
            gradient(p, rank, step, i) / len(ranks)
            for step, ranks in enumerate(members)
            for rank in ranks
        )
        for i, p in enumerate(parameters(0, SHAPES))
    ]


def assert_nothing_lost(results, held_back, members, window=1):
    assert_replicas(results)
    arrived = [-window * w for w in results[0]]
    total = [sum(each) for each in zip(arrived, *held_back, strict=True)]
    torch.testing.assert_close(total, true_sum(members), rtol=1e-5, atol=2e-5)


def test_every_codec_sends_less_and_loses_nothing(launch, start_nodes):
    ranks = launch(start_nodes(3))
    for method, settings, least, most in [
        ("bf16", {}, 0.5, 0.505),
        ("int8", {}, 0.257, 1 / 3.8),
        ("top_k", {}, 0.02, 0.045),
        ("top_k", {"density": 0.1}, 0.1, 0.17),
        ("top_k", {"density": 0.1, "values": "2bit"}, 0.03, 0.06),
        ("threshold", {}, 0.05, 0.3),
        ("block", {}, 0.05, 0.4),
    ]:
        ranks.run(start, compressed(method, **settings))
        before = [stats["bytes_sent"] for stats in ranks.run(evaluate, STATS)]
        results, held_back = ranks.run(train, 3), ranks.run(residuals)
        assert_nothing_lost(results, held_back, [range(3)] * 3)
        every = ranks.run(evaluate, STATS)
        ratio = (sum(stats["bytes_sent"] for stats in every) - sum(before)) / (3 * 4 * DENSE)
        assert least < ratio < most, (method, settings)
        assert every[1]["compression"] == method
        assert every[1]["compression_ratio"] == pytest.approx(ratio, rel=0.1)
        norm = torch.cat([each.flatten() for each in held_back[1]]).norm()
        assert every[1]["residual_norm"] == pytest.approx(float(norm), rel=1e-4)
        assert [bool(each.any()) for each in held_back[1]] == [
            True,
            False,
            False,
            method in ("bf16", "int8"),
            True,
        ]


def test_top_k_sends_the_greatest_of_each_chunk(launch, start_nodes):
    ranks = launch(start_nodes(2))
    config = compressed("top_k", values="fp32", communication={"load_balancing": False})
    ranks.run(start, config | {"memory": {"parameter_sharding": True}})
    arrived = -ranks.run(train, 1)[0][4][-4096 - 993 : -993]  # a chunk of rank 1's shard
    theirs, own = (gradient(parameters(0, SHAPES)[4], r, 0, 4)[-4096 - 993 : -993] for r in (0, 1))
    top = theirs.abs().topk(82).indices
    assert torch.equal(arrived, own.index_add(0, top, theirs[top]) / 2)


def test_on_any_route_with_shards_and_accumulation(launch, start_nodes):
    a, b = start_nodes(2)
    ranks = launch([a, a, b, b])
    for strategy, algorithm, sharding, window in [
        ("all_reduce", "ring", False, 1),
        ("all_reduce", "tree", True, 2),
        ("hierarchical", "direct", False, 2),
        ("hierarchical", "ring", True, 1),
    ]:
        config = compressed("top_k", communication={"strategy": strategy, "algorithm": algorithm})
        config["memory"] = {
            "parameter_sharding": sharding,
            "gradient_accumulation": {"accumulation_steps": window},
        }
        ranks.run(start, config)
        assert_nothing_lost(ranks.run(train, 4), ranks.run(residuals), [range(4)] * 4, window)


def test_warm_up_small_tensors_and_decay(launch, start_nodes):
    ranks = launch(start_nodes(2))
    ranks.run(start, compressed("top_k", warmup_steps=2, dense_below=10_000))
    assert_replicas(ranks.run(train, 2), [-each for each in true_sum([range(2)] * 2)])
    ranks.run(train, 3)
    assert [bool(each.any()) for each in ranks.run(residuals)[0]] == [False] * 4 + [True]

    ranks.run(start, compressed("top_k", residual_decay=0.25))
    ranks.run(train, 1)
    faded = [[0.75 * each for each in own] for own in ranks.run(residuals)]
    assert_nothing_lost(ranks.run(train, 2), ranks.run(residuals) + faded, [range(2)] * 2)


def look_up(scope, config):
    torch.manual_seed(0)
    scope.params = [(table := nn.Embedding(4000, 32)).weight]
    scope.optimizer = gradd.AdamW(scope.params, config=config)
    for step in range(4):
        if step == 1:  # the first shows which gradients are sparse
            before = scope.optimizer.stats()["bytes_sent"]
        scope.optimizer.zero_grad()
        table(torch.arange(100) * (7 + step + scope.rank)).sin().sum().backward()
        scope.optimizer.step()
    return weights(scope), scope.optimizer.stats()["bytes_sent"] - before


def test_lossless_leaves_zeros_out_and_changes_no_bit(launch, start_nodes):
    ranks = launch(start_nodes(3))
    plain, coded = (ranks.run(look_up, config) for config in (compressed("none"), parallel()))
    assert_replicas([result for result, _ in plain + coded])
    assert sum(sent for _, sent in plain) == 3 * 4 * 4000 * 32 * 4
    assert sum(sent for _, sent in coded) < 0.1 * sum(sent for _, sent in plain)


def go_backward(scope, until):
    for step in range(scope.optimizer.completed_steps, until):
        scope.optimizer.zero_grad()
        terms = [(p * gradient(p, scope.rank, step, i)).sum() for i, p in enumerate(scope.params)]
        sum(terms).backward()
        scope.optimizer.step()
    return weights(scope)


def test_what_leaves_during_backward_has_the_same_bits(launch, start_nodes):
    ranks, results = launch(start_nodes(2)), []
    for overlap in False, True:
        ranks.run(start, compressed("int8", communication={"overlap": overlap}))
        results += ranks.run(go_backward, 6)
    assert ranks.run(evaluate, STATS)[0]["early_bytes"]
    assert_nothing_lost(results, ranks.run(residuals), [range(2)] * 6)


def overflow(scope, index):
    for i, p in enumerate(scope.params):
        p.grad = gradient(p, scope.rank, 99, i)
    if scope.rank == 1:
        scope.params[index].grad.view(-1)[-1] = math.inf
    scope.optimizer.step()
    return scope.optimizer.last_step.skipped


@pytest.mark.parametrize("method", ["int8", "top_k", "block"])
def test_one_infinite_gradient_poisons_no_residual(launch, start_nodes, method):
    ranks = launch(start_nodes(2))
    ranks.run(start, compressed(method))
    before = ranks.run(train, 1), ranks.run(residuals)
    for index in 0, 1, 4:
        assert ranks.run(overflow, index) == [True, True]
        torch.testing.assert_close(
            (ranks.run(weights), ranks.run(residuals)), before, rtol=0, atol=0
        )


def test_a_damaged_payload_or_a_crash_changes_no_bit(launch, start_nodes):
    nodes = start_nodes(2)
    ranks = launch(nodes)
    points = ["exchanging 2", "prepared 0", "voted 0", "carrying 5", "counted 0"]
    ranks.run(start, compressed("top_k", {"max_retries": 2}))
    expected = ranks.run(train, len(points) + 2), ranks.run(residuals)
    ranks.run(start, compressed("top_k", {"max_retries": 2}))
    for step, point in enumerate(points, 1):
        nodes[step % 2].crash.write_text(point)
        ranks.run(train, step)
        assert not nodes[step % 2].crash.exists()
    nodes[0].restart(signal.SIGKILL)
    nodes[1].fault.write_text("payload 1 1".ljust(64))
    found = ranks.run(train, len(points) + 2), ranks.run(residuals)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)

    nodes[1].fault.write_text("payload 0 999".ljust(64))
    for outcome in ranks.outcomes(train, 99):
        with pytest.raises(gradd.PeerLostError, match=r'payload of "p\d" .* checksum is wrong'):
            raise outcome
    torch.testing.assert_close((ranks.run(weights), ranks.run(residuals)), found, rtol=0, atol=0)


def add_group(scope):
    scope.optimizer.add_param_group({"params": [("new", nn.Parameter(torch.zeros(200_000)))]})


def test_residuals_are_carried_over_new_buckets_and_a_lost_rank(launch, start_nodes):
    ranks = launch(start_nodes(3))
    ranks.run(start, compressed("top_k", {"min_ranks": 2}))
    ranks.run(train, 1)
    ranks.run(add_group)
    ranks.run(train, 2)
    lost = ranks.run(residuals, only=[1])
    ranks[1].kill()
    results, held_back = ranks.run(train, 4, only=[0, 2]), ranks.run(residuals, only=[0, 2])
    assert_nothing_lost(results, held_back + lost, [range(3)] * 2 + [[0, 2]] * 2)


def load(scope, saved):
    scope.optimizer.load_state_dict(saved)
    return residuals(scope)


def test_a_residual_is_saved_for_its_own_rank_alone(launch, start_nodes, tmp_path):
    nodes = start_nodes(2)
    ranks = launch(nodes)
    ranks.run(start, compressed("int8"), job="run")
    ranks.run(train, 2)
    held_back = ranks.run(residuals)
    only_first = [held_back[0], [0 * each for each in held_back[1]]]
    saved = ranks.run(evaluate, "optimizer.state_dict()", only=[0])[0]
    ranks.run(evaluate, f"optimizer.checkpoint({str(tmp_path / 'all')!r}).wait() and None")
    ranks.run(evaluate, f"optimizer.checkpoint({str(tmp_path / 'one')!r}).wait() and 0", only=[0])

    ranks.kill()
    ranks = launch([nodes[0], *start_nodes(1)])
    assert ranks.run(start, compressed("int8"), job="run") == [2, 2]
    torch.testing.assert_close(ranks.run(residuals), only_first, rtol=0, atol=0)
    ranks.run(start, compressed("int8"))
    for name, expected in ("all", held_back), ("one", only_first):
        ranks.run(evaluate, f"optimizer.restore({str(tmp_path / name)!r})")
        torch.testing.assert_close(ranks.run(residuals), expected, rtol=0, atol=0)
    ranks.run(train, 3)
    torch.testing.assert_close(ranks.run(load, saved), only_first, rtol=0, atol=0)


def test_residuals_on_a_disk_give_the_same_bits(launch, stack, start_nodes, tmp_path):
    levels = [
        {"name": "ram", "kind": "host", "capacity_mb": 72},
        {"name": "disk", "kind": "disk", "path": str(tmp_path), "capacity_mb": 200},
    ]
    small = Daemon("--threads", "1", config={"memory": {"hierarchical_memory": {"levels": levels}}})
    stack.callback(small.stop)
    first, second = start_nodes(2)
    results = []
    for node in second, small:
        ranks = launch([first, node])
        for config in compressed("int8"), compressed("top_k", communication={"local_steps": 2}):
            ranks.run(make_large, config)
            results.append(ranks.run(train, 4))
    assert ranks.run(evaluate, STATS)[1]["spilled_bytes"]
    torch.testing.assert_close(results[:2], results[2:], rtol=0, atol=0)


def make_large(scope, config):
    if hasattr(scope, "optimizer"):
        scope.optimizer.close()
    scope.params = parameters(0, [(2_500_000,), (77,)])
    scope.optimizer = gradd.AdamW(scope.params, config=config)


def test_auto_stays_dense_where_that_is_faster(launch, start_nodes):
    nodes = start_nodes(2)
    ranks = launch(nodes)
    ranks.run(start, compressed("auto"))
    assert_replicas(ranks.run(train, 2), [-each for each in true_sum([range(2)] * 2)])
    for stats in ranks.run(evaluate, STATS):
        assert (stats["compression"], stats["compression_ratio"]) == ("none", 1)
        assert "Mbit/s, and a trial took" in stats["compression_reason"]
    assert 'chose the compression "none": the link carries' in nodes[1].log()
    table = nodes[1].gradctl("job", stats["name"]).stdout
    assert "none, to 1 of the dense bytes" in table
    assert "because the link carries" in table


def test_auto_compresses_on_a_slow_link(launch, start_nodes):
    def start_behind_slow_loopback():
        """The namespace is this thread's alone, and passes to the processes that it starts."""
        if ctypes.CDLL(None).unshare(0x40000000) != 0:  # CLONE_NEWNET
            pytest.skip("only root can make a network namespace")
        shape = "root tbf rate 40mbit burst 32k latency 1s"
        for command in "ip link set lo up mtu 1500", f"tc qdisc add dev lo {shape}":
            subprocess.run(command.split(), check=True)
        return start_nodes(2)

    with ThreadPoolExecutor(1) as thread:
        ranks = launch(thread.submit(start_behind_slow_loopback).result())
    ranks.run(start, compressed("auto"))
    assert_nothing_lost(ranks.run(train, 2), ranks.run(residuals), [range(2)] * 2)
    for stats in ranks.run(evaluate, STATS):
        assert stats["compression"] == "int8", stats["compression_reason"]
        assert stats["compression_ratio"] < 1 / 3.8


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"communication": {"compression": {"method": "int8"}}}, "needs the strategy"),
        (compressed("int8", values="bf16"), "values is for the methods"),
        (compressed("block", values="2bit"), "top_k alone"),
        (compressed("top_k", density=0), "density must be"),
    ],
)
def test_settings_that_make_no_sense_are_refused(config, message):
    with pytest.raises(gradd.InvalidArgumentError, match=message):
        gradd.AdamW(parameters(), config=config)
