"""Local steps and gossip, against the same done with torch.optim in one process."""

import math
import signal

import pytest
import torch
from launcher import (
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

SHAPES = [(70, 130), (33,), (0,), (100_001,)]
INNER = {"lr": 0.01, "betas": (0.5, 0.99)}
OUTER = {"outer_lr": 0.6, "outer_momentum": 0.8}


def local(steps=3, tolerance=None, **communication):
    config = parallel(**tolerance or {})
    config["communication"] |= {"local_steps": steps} | communication
    return {"config": config, "shapes": SHAPES, **INNER}


class Apart:
    """Replicas with an AdamW each."""

    def __init__(self, count):
        self.replicas = [parameters(0, SHAPES) for _ in range(count)]
        self._inner = [torch.optim.AdamW(own, **INNER) for own in self.replicas]

    def step(self, step, ranks):
        for rank in ranks:
            for i, p in enumerate(self.replicas[rank]):
                p.grad = gradient(p, rank, step, i)
            self._inner[rank].step()

    def weights(self, ranks):
        return [[p.detach().clone() for p in self.replicas[rank]] for rank in ranks]

    def average(self, ranks):
        for each in zip(*(self.replicas[rank] for rank in ranks), strict=True):
            mean = sum(each).detach() / len(ranks)
            for p in each:
                p.data.copy_(mean)


def diloco(members, every=3, delay=0):
    """`members` has the ranks that take each step."""
    apart, anchor = Apart(len(members[0])), parameters(0, SHAPES)
    outer = torch.optim.SGD(anchor, OUTER["outer_lr"], OUTER["outer_momentum"], nesterov=True)
    sent = None
    for step, ranks in enumerate(members):
        apart.step(step, ranks)
        if (step + 1) % every == 0:
            sent = apart.weights(range(len(members[0])))
        if sent and (step + 1) % every == delay:
            for i, p in enumerate(anchor):
                p.grad = sum(p.data - sent[rank][i] for rank in ranks) / len(ranks)
            outer.step()
            for rank in ranks:
                for p, new, old in zip(apart.replicas[rank], anchor, sent[rank], strict=True):
                    p.data += new.data - old
    return apart.weights(members[-1])


def assert_close(results, expected):
    torch.testing.assert_close(results, expected, rtol=1e-5, atol=1e-5)


def test_local_steps_are_diloco(launch, start_nodes):
    a, b = start_nodes(2)
    ranks = launch([a, b, b])
    ranks.run(make, **local(**OUTER))
    assert_replicas(results := ranks.run(train, 6))
    assert_close(results, diloco([range(3)] * 6))
    assert_close(results := ranks.run(train, 8), diloco([range(3)] * 8))
    assert not torch.equal(results[1][0], results[2][0])
    assert ranks.run(evaluate, "optimizer.stats()['compression_ratio']")[0] == pytest.approx(1 / 3)

    ranks.run(evaluate, "optimizer.sync()")
    mean = [sum(each) / 3 for each in zip(*results, strict=True)]
    assert_replicas(ranks.run(weights), mean)
    assert_replicas(ranks.run(train, 9))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_low_bits_of_small_weights_take_part(launch, dtype):
    ranks = launch(2)
    ranks.run(make, dtype=dtype, **local(**OUTER) | {"lr": 1e-5})
    start = ranks.run(weights)[0][3].float()
    assert_replicas(ranks.run(train, 6))
    moved = ranks.run(evaluate, "optimizer.state[params[3]]['anchor'].clone()")[0] - start
    assert_replicas(ranks.run(train, 9), None)
    assert moved.abs().median() > 5e-6  # far less than the weights can show
    assert moved.abs().max() < 2e-4


def test_with_a_delay_the_exchange_overlaps_the_next_steps(launch, start_nodes):
    ranks = launch(start_nodes(2))
    ranks.run(make, **local(outer_delay=2, **OUTER))
    assert_close(ranks.run(train, 7), diloco([range(2)] * 7, delay=2))
    # This waits for the exchange that the sixth step began, and has it made again.
    ranks.run(evaluate, "optimizer.state_dict() and None")
    dense = 4 * sum(map(math.prod, SHAPES))
    sent = "optimizer.stats()['bytes_sent']"
    assert sum(ranks.run(evaluate, sent)) == pytest.approx((1 + 2 * 2) * dense, rel=0.01)
    assert_close(ranks.run(train, 11), diloco([range(2)] * 11, delay=2))
    assert sum(ranks.run(evaluate, sent)) == pytest.approx((1 + 2 * 4) * dense, rel=0.01)


def state_of(scope, name):
    return [scope.optimizer.state[p][name].clone() for p in scope.params]


def test_with_top_k_what_is_not_sent_waits_in_the_residuals(launch, start_nodes):
    ranks = launch(start_nodes(2))
    settings = {"outer_lr": 1, "outer_momentum": 0, "compression": {"method": "top_k"}}
    ranks.run(make, **local(**settings))
    assert_replicas(results := ranks.run(train, 3))
    apart = Apart(2)
    for step in range(3):
        apart.step(step, range(2))
    apart.average(range(2))
    held_back = ranks.run(state_of, "residual")
    assert_close(
        [w - a - b for w, a, b in zip(results[0], *held_back, strict=True)], apart.weights([0])[0]
    )
    assert held_back[0][3].count_nonzero() > 90_000
    assert ranks.run(evaluate, "optimizer.stats()['compression_ratio']")[0] < 1 / 200


@pytest.mark.parametrize(
    "settings",
    [
        {"compression": {"method": "top_k"}},
        {"outer_delay": 1, "compression": {"method": "int8", "warmup_steps": 4}},
        {"strategy": "gossip"},
    ],
    ids=["top_k", "delay", "gossip"],
)
def test_a_crash_anywhere_in_a_merge_changes_no_bit(launch, start_nodes, settings):
    nodes = start_nodes(2)
    ranks = launch(nodes)
    points = ["published 1", "exchanging 1", "spread 0", "all_spread 0", "merging 0", "merging 9"]
    ranks.run(make, dtype=torch.bfloat16, **local(2, **settings))
    expected = ranks.run(train, 2 * len(points) + 4)
    ranks.run(make, dtype=torch.bfloat16, **local(2, **settings))
    ranks.run(train, 1)
    for turn, point in enumerate(points, 1):
        nodes[turn % 2].crash.write_text(point)
        ranks.run(train, 2 * turn + 1)
        assert not nodes[turn % 2].crash.exists()
    nodes[1].restart(signal.SIGKILL)
    torch.testing.assert_close(ranks.run(train, 2 * len(points) + 4), expected, rtol=0, atol=0)


@pytest.mark.parametrize("point", ["spread 0", "all_spread 0"])
def test_ranks_that_end_inside_a_merge_finish_it_when_they_resume(launch, start_nodes, point):
    nodes = start_nodes(2)
    ranks = launch(nodes)
    options = local(tolerance={"max_retries": 0}, **OUTER) | {"job": "run"}
    ranks.run(make, **options)
    ranks.run(train, 2)
    if point == "spread 0":
        nodes[1].fault.write_text("exchange 0 1".ljust(64))
        assert all(isinstance(it, gradd.PeerLostError) for it in ranks.outcomes(train, 3))
    else:  # rank 1's job fails, and gets rank 0's state
        nodes[1].crash.write_text(point)
        assert isinstance(ranks.outcomes(train, 3)[1], gradd.JobLostError)
        nodes[1].gradctl("rm", "run.rank1")
    ranks.kill()
    ranks = launch(nodes)
    assert ranks.run(make, **options) == [3, 3]
    assert_replicas(ranks.run(weights), diloco([range(2)] * 3)[0])
    assert_replicas(ranks.run(train, 6))


def test_a_peer_that_is_lost_between_two_outer_steps_is_left_out_of_the_next(launch):
    ranks = launch(3)
    ranks.run(make, **local(tolerance={"min_ranks": 2}, **OUTER))
    ranks.run(train, 4)
    ranks[1].kill()
    assert_replicas(results := ranks.run(train, 9, only=[0, 2]))
    assert_close(results, diloco([range(3)] * 4 + [[0, 2]] * 5))


def overflow(scope):
    for p in scope.params:
        p.grad = torch.full_like(p, math.inf if scope.rank else 1)
    scope.optimizer.step()
    return scope.optimizer.last_step.skipped


def test_an_overflow_is_skipped_by_all_and_bad_weights_are_never_merged(launch):
    ranks = launch(2)
    ranks.run(make, **local())
    before = ranks.run(train, 2)
    assert ranks.run(overflow) == [True, True]
    torch.testing.assert_close(ranks.run(weights), before, rtol=0, atol=0)
    ranks.run(evaluate, "params[3].data[7:8].fill_(float('nan')) and None", only=[1])
    for outcome in ranks.outcomes(train, 4):
        with pytest.raises(gradd.PeerLostError, match='rank 1 has weights in "p3" that are not'):
            raise outcome
    assert ranks.run(weights)[0][3].isfinite().all()


def reload(scope, **options):
    saved, own = scope.optimizer.state_dict(), weights(scope)
    make(scope, **options)
    scope.optimizer.load_state_dict(saved)
    for p, values in zip(scope.params, own, strict=True):
        p.data.copy_(values)


def test_a_save_between_outer_steps_goes_on_with_the_same_bits(launch, tmp_path):
    ranks, options = launch(2), local(outer_delay=2, compression={"method": "int8"})
    ranks.run(make, **options)
    ranks.run(train, 4)
    ranks.run(evaluate, f"optimizer.checkpoint({str(tmp_path)!r}).wait() and None")
    expected = ranks.run(train, 9)
    ranks.run(evaluate, f"optimizer.restore({str(tmp_path)!r})")
    ranks.run(train, 7)
    ranks.run(reload, **options)
    torch.testing.assert_close(ranks.run(train, 9), expected, rtol=0, atol=0)


def test_a_parameter_that_only_another_rank_trains_is_saved_too(launch):
    ranks, missing = launch(2), {(1, step, 0) for step in range(9)}
    ranks.run(make, **local())
    ranks.run(train, 3, missing)
    ranks.run(reload, **local())
    assert_replicas(ranks.run(train, 9, missing))


def sync_after_saving(scope):
    saved = scope.optimizer.state_dict()
    scope.optimizer.sync()
    return weights(scope), bool(saved["state"][0]["anchor"].isfinite().all())


def test_a_sync_that_a_crash_cuts_short_gives_the_mean(launch, start_nodes):
    nodes = start_nodes(2)
    ranks = launch(nodes)
    ranks.run(make, **local())
    mean = [(a + b) / 2 for a, b in zip(*ranks.run(train, 2), strict=True)]
    nodes[1].crash.write_text("merging 1")
    results, saved_whole = zip(*ranks.run(sync_after_saving), strict=True)
    assert not nodes[1].crash.exists()
    assert_replicas(results, mean)
    assert all(saved_whole)


def test_weights_that_are_loaded_before_the_first_step_are_the_anchor(launch):
    ranks = launch(2)
    ranks.run(make, **local())
    ranks.run(evaluate, "params[0].data.add_(100).sum()", only=[0])
    for outcome in ranks.outcomes(train, 1):
        with pytest.raises(gradd.InvalidArgumentError, match='the weights of "p0"'):
            raise outcome
    ranks.run(evaluate, "optimizer.sync()")
    assert ranks.run(train, 3)[1][0].mean() == pytest.approx(50, abs=0.1)


@pytest.mark.parametrize(
    ("every", "rounds"),
    [
        (1, [[(0, 3), (1, 2)], [(1, 3), (0, 2)], [(2, 3), (0, 1)], [(0, 3), (1, 2)]]),
        (2, [[(1, 2)], [(0, 2)], [(0, 1)]]),
    ],
)
def test_gossip_averages_changing_pairs(launch, every, rounds):
    count = 1 + max(map(max, rounds[0]))
    ranks, apart = launch(count), Apart(count)
    ranks.run(make, **local(every, strategy="gossip"))
    for step in range(every * len(rounds)):
        apart.step(step, range(count))
        for pair in rounds[step // every] if (step + 1) % every == 0 else ():
            apart.average(pair)
    assert_close(results := ranks.run(train, step + 1), apart.weights(range(count)))
    assert not torch.equal(results[0][0], results[2][0])
    ranks.run(evaluate, "optimizer.sync()")
    apart.average(range(count))
    assert_replicas(ranks.run(weights), apart.weights([0])[0])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"communication": {"local_steps": 2}}, "needs the strategy"),
        (local()["config"] | {"memory": {"parameter_sharding": True}}, "all of the state"),
        (local(1, outer_lr=1)["config"], "need local_steps"),
        (local(2, outer_delay=2)["config"], "need local_steps"),
        (local(strategy="gossip", outer_lr=1)["config"], "only average"),
        (local(strategy="gossip", compression={"method": "int8"})["config"], "not be rounded"),
    ],
)
def test_settings_that_make_no_sense_are_refused(config, message):
    with pytest.raises(gradd.InvalidArgumentError, match=message):
        gradd.AdamW(parameters(), config=config)
