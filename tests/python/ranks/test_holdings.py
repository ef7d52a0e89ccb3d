"""One copy of the state on each node, shards of it, and the ways that gradients take to them."""

import math
import signal

import pytest
import torch
from launcher import (
    SHAPES,
    alone,
    assert_replicas,
    evaluate,
    gradient,
    make,
    parallel,
    parameters,
    train,
    weights,
)

import gradd
from daemons import Daemon

SGD = {"rule": "SGD", "lr": 0.1, "momentum": 0.9}
ELEMENTS = sum(map(math.prod, SHAPES))
STATE_BYTES = "optimizer.stats()['state_bytes']"


def configured(sharding=False, state="fp32", window=1, tolerance=None, **communication):
    return parallel(**tolerance or {}) | {
        "memory": {
            "parameter_sharding": sharding,
            "gradient_accumulation": {"accumulation_steps": window},
        },
        "precision": {"state": state},
        "communication": {"bucket_mb": 1, "load_balancing": False} | communication,
    }


def test_a_mapped_replica_s_mean_gradient_is_charged_to_its_disk(launch, stack, tmp_path):
    def node(name):
        disk = {"name": "disk", "path": str(tmp_path / name), "capacity_mb": 256}
        levels = [{"capacity_mb": 32}, disk]
        started = Daemon(config={"memory": {"hierarchical_memory": {"levels": levels}}})
        stack.callback(started.stop)
        return started

    ranks, elements = launch([node("a"), node("b")]), 8 << 20  # whose mean alone would fill RAM
    config = parallel() | {"memory": {"memory_mapping": {"page_size": 1 << 20}}}
    ranks.run(make, shapes=[(elements,)], config=config)
    assert torch.equal(*(each[0] for each in ranks.run(train, 1)))
    assert min(ranks.run(evaluate, "optimizer.stats()['mapped_bytes']")) >= 3 * 4 * elements


def test_the_ranks_of_a_node_share_one_copy_of_the_state(launch, start_nodes):
    first, second = start_nodes(2)
    ranks = launch([first, second, first, second, second])
    ranks.run(make, max_grad_norm=1.0)
    assert_replicas(ranks.run(train, 3), alone([range(5)] * 3, clip=1.0))
    assert ranks.run(evaluate, STATE_BYTES) == [8 * ELEMENTS] * 2 + [0] * 3
    pooled = ranks.run(evaluate, "optimizer.stats()['bytes_by_level']['ram']")
    assert pooled[0] - pooled[2] == pytest.approx(12 * ELEMENTS, rel=0.01)  # with the mean gradient
    assert len(set(ranks.run(evaluate, "optimizer.last_step.grad_norm"))) == 1


def test_shards_give_the_bits_of_whole_copies(launch, start_nodes):
    nodes = start_nodes(3)
    ranks = launch([*nodes, nodes[1]])
    missing = {(0, 0, 0), (3, 1, 4)} | {(rank, step, 0) for rank in range(4) for step in (2, 3)}
    for dtype, state, window in (
        (torch.float32, "fp32", 1),
        (torch.bfloat16, "int8", 2),
        (torch.float16, "bf16", 1),
    ):
        results, sizes = [], []
        for sharding in False, True:
            config = configured(sharding, state, window)
            ranks.run(make, config=config, dtype=dtype, max_grad_norm=1.0)
            results += ranks.run(train, 4, missing)
            sizes.append(ranks.run(evaluate, STATE_BYTES))
        assert_replicas(results)
        own = sizes[0][3]  # its sums of a window
        shares = [(size - own) / (sizes[0][0] - own) for size in sizes[1]]
        assert shares == pytest.approx([1 / 3, 1 / 3, 1 / 3, 0], rel=0.03)
        if dtype is torch.float32:
            assert_replicas(results, alone([range(4)] * 4, missing=missing, clip=1.0))


def add_group(scope):
    scope.params += (added := parameters(scope.rank, [(50_000,), (7,)]))
    scope.optimizer.add_param_group({"params": [(f"q{i}", p) for i, p in enumerate(added)]})


def test_later_parameters_are_sharded_too(launch, start_nodes):
    ranks, results = launch(start_nodes(2)), []
    for sharding in False, True:
        ranks.run(make, config=configured(sharding), rule="Adagrad", initial_accumulator_value=0.5)
        ranks.run(train, 1)
        before = ranks.run(evaluate, STATE_BYTES)
        ranks.run(add_group)
        results += ranks.run(train, 3)
    assert_replicas(results)
    added = [new - old for new, old in zip(ranks.run(evaluate, STATE_BYTES), before, strict=True)]
    assert added == [4 * 6 * 4096, 4 * (50_007 - 6 * 4096)]


def test_a_slow_node_gets_a_smaller_shard(launch, stack):
    """Without vector instructions it is many times slower, whatever else the machine does."""
    nodes = [Daemon("--threads", "1", env=env) for env in ({}, {"GRADD_ISA": "scalar"})]
    for node in nodes:
        stack.callback(node.stop)
    ranks, results = launch(nodes), []
    for load_balancing, share in (False, (0.49, 0.51)), (True, (0.19, 0.41)):
        ranks.run(make, config=configured(True, load_balancing=load_balancing))
        results += ranks.run(train, 2)
        fast, slow = ranks.run(evaluate, STATE_BYTES)
        assert fast + slow == 8 * ELEMENTS
        assert share[0] < slow / (fast + slow) < share[1]
    assert_replicas(results)


def subtract_mean(scope, config):
    scope.params = [torch.nn.Parameter(torch.zeros(shape)) for shape in SHAPES]
    scope.optimizer = gradd.SGD(scope.params, lr=1, config=config)
    return train(scope, 1)


def test_each_algorithm_sums_in_its_own_order(launch):
    ranks = launch(4)
    terms = [[gradient(p, rank, 0, i) for rank in range(4)] for i, p in enumerate(parameters())]
    sums = {
        "direct": lambda a, b, c, d: a + b + c + d,
        "ring": lambda a, b, c, d: a + (b + (c + d)),
        "tree": lambda a, b, c, d: a + (b + d) + c,
    }
    for algorithm, add in (sums | {"auto": sums["ring"]}).items():
        results = ranks.run(subtract_mean, configured(algorithm=algorithm))
        assert_replicas([[-add(*each) / 4 for each in terms], *results])


def test_every_route_gives_the_mean_and_hierarchical_sends_a_node_s_sum_once(launch, start_nodes):
    a, b, c = start_nodes(3)
    ranks = launch([a, a, b, c, b, b])
    shapes = [(i * 37 % 101,) for i in range(60)] + [(400_003,), (5,), (70_000,)]
    expected = alone([range(6)], shapes=shapes, clip=1.0, **SGD)
    dense, sent = 4 * sum(map(math.prod, shapes)), "optimizer.stats()['bytes_sent']"
    for sharding in False, True:
        for strategy in "all_reduce", "hierarchical":
            for algorithm in "direct", "ring", "tree":
                config = configured(sharding, strategy=strategy, algorithm=algorithm)
                ranks.run(make, config=config, shapes=shapes, max_grad_norm=1.0, **SGD)
                before = sum(ranks.run(evaluate, sent))
                assert_replicas(ranks.run(train, 1), expected)
                crossings = (sum(ranks.run(evaluate, sent)) - before) / dense
                if strategy == "hierarchical":  # two nodes' sums, and the result for two nodes
                    assert crossings == pytest.approx(4, rel=0.02)
                else:
                    assert crossings > 4.5


@pytest.mark.parametrize("victim", [0, 1])
def test_a_runner_that_dies_while_weights_are_sent_costs_nothing(launch, start_nodes, victim):
    nodes = start_nodes(2)
    ranks = launch(nodes)
    ranks.run(make, config=configured(True), max_grad_norm=1.0, **SGD)
    points = ["voted 0", "applying 1", "published 0", "spreading 1", "spread 0", "all_spread 0"]
    for step, point in enumerate(points, 1):
        nodes[victim].crash.write_text(point)
        results = ranks.run(train, step)
        assert not nodes[victim].crash.exists()
        assert_replicas(results)
    assert_replicas(results, alone([range(2)] * len(points), clip=1.0, **SGD))


def test_a_daemon_that_restarts_while_weights_are_owed_costs_nothing(launch, start_nodes):
    nodes = start_nodes(2)
    ranks = launch(nodes)
    ranks.run(make, config=configured(True), **SGD)
    ranks.run(train, 1)
    nodes[1].crash.write_text("spreading 0")
    for rank in ranks:
        rank.begin(train, 2)
    nodes[1].restart(signal.SIGKILL)
    assert_replicas([rank.outcome() for rank in ranks], alone([range(2)] * 2, **SGD))
    assert_replicas(ranks.run(train, 3), alone([range(2)] * 3, **SGD))


def test_weights_that_were_on_their_way_arrive_when_the_ranks_resume(launch, start_nodes, tmp_path):
    nodes = start_nodes(2)
    ranks = launch(nodes)
    options = {"config": configured(True, tolerance={"max_retries": 0}), "job": "run", **SGD}
    ranks.run(make, **options)
    ranks.run(train, 1)
    nodes[1].fault.write_text("exchange 1 1".ljust(64))  # the gradients still go through
    for outcome in ranks.outcomes(train, 2):
        assert isinstance(outcome, gradd.PeerLostError)
    for outcome in ranks.outcomes(evaluate, f"optimizer.checkpoint({str(tmp_path)!r}) and None"):
        assert isinstance(outcome, gradd.PeerLostError)
    ranks.kill()
    ranks = launch(nodes)
    assert ranks.run(make, **options) == [2, 2]
    assert_replicas(ranks.run(weights), alone([range(2)] * 2, **SGD))
    assert_replicas(ranks.run(train, 3), alone([range(2)] * 3, **SGD))


def test_ranks_whose_holder_is_lost_get_their_weights_from_another_node(launch, start_nodes):
    first, second = start_nodes(2)
    ranks = launch([first, second, second, second])
    ranks.run(make, config=configured(tolerance={"min_ranks": 2}), **SGD)
    ranks.run(train, 1)
    ranks[1].kill()
    assert_replicas(ranks.run(train, 3, only=[0, 2, 3]), alone([range(4), *[[0, 2, 3]] * 2], **SGD))


def test_what_shards_cannot_do_is_refused():
    with pytest.raises(gradd.InvalidArgumentError, match=r"parameter_sharding needs the strategy"):
        gradd.AdamW(parameters(), config={"memory": {"parameter_sharding": True}})
    with pytest.raises(gradd.InvalidArgumentError, match=r"min_ranks .* shard"):
        gradd.AdamW(parameters(), config=configured(True, tolerance={"min_ranks": 1}))
