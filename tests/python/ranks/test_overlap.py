"""Gradients that leave during backward.

Each rank has a twin of its optimizer, without overlap, which gets what ``p.grad`` holds at each
step. They must end with the same bits, and near torch.optim on the mean of those gradients.
"""

import launcher
import pytest
import torch
from launcher import PATIENCE, assert_replicas, evaluate, gradient, parallel, parameters

import gradd
from daemons import Daemon, wait_until

# Each of the large ones fills a round. The small one comes last, and so waits for the step.
SHAPES = [(70_000,), (350, 200), (70_000,), (33,)]
LARGE = (0, 1, 2)
SIZE = 4 * 70_000
SGD = {"lr": 0.1, "momentum": 0.9}


def make(scope, config=None, dtype=torch.float32, shapes=SHAPES, **options):
    config = config or parallel()
    without = config | {"communication": config["communication"] | {"overlap": False}}
    scope.params, scope.twins = (parameters(scope.rank, shapes, dtype) for _ in range(2))
    scope.optimizer = gradd.SGD(scope.params, config=config, **SGD, **options)
    scope.twin = gradd.SGD(scope.twins, config=without, **SGD, **options)
    scope.history = []


def backward(scope, large=LARGE, seed=0):
    """The ranks make their gradients in different orders."""
    for i in (*large[:: -1 if scope.rank % 2 else 1], 3):
        p = scope.params[i]
        p.backward(gradient(p, scope.rank + 100 * seed, len(scope.history), i))


def counts(scope):
    stats = scope.optimizer.stats()
    return stats["early_bytes"], stats["resent_bytes"]


def await_early(scope, total):
    wait_until(lambda: counts(scope)[0] >= total, "gradients to leave", PATIENCE / 2)


def step(scope, scale=None):
    given = [None if p.grad is None else p.grad.clone() for p in scope.params]
    for twin, own in zip(scope.twins, given, strict=True):
        if own is not None:
            twin.backward(own)
    for optimizer in scope.optimizer, scope.twin:
        optimizer.grad_scale = scale
        optimizer.step()
        optimizer.zero_grad()
    scope.history.append([None if own is None else own / (scale or 1) for own in given])
    return counts(scope)


def results(scope):
    assert scope.twin.stats()["early_bytes"] == 0
    torch.testing.assert_close(scope.params, scope.twins, rtol=0, atol=0)
    return [p.detach() for p in scope.params]


def check(ranks, window=1, shapes=SHAPES, lost=(), **only):
    """``lost`` has the histories of ranks that took only the first steps."""
    histories = [*ranks.run(evaluate, "history", **only), *lost]
    params = parameters(0, shapes)
    optimizer = torch.optim.SGD(params, **SGD)
    for number in range(len(histories[0])):
        steps = [history[number] for history in histories if number < len(history)]
        for i, p in enumerate(params):
            if given := [own[i] for own in steps if i < len(own) and own[i] is not None]:
                p.grad = sum(given) / (len(steps) * window) + (0 if p.grad is None else p.grad)
        if (number + 1) % window == 0:
            optimizer.step()
            optimizer.zero_grad()
    assert_replicas(ranks.run(results, **only), [p.detach() for p in params])


def send_early(ranks, size=SIZE, **options):
    """A backward pass on every rank, and all that it sends."""
    before, _ = ranks.run(counts, only=[0])[0]
    ranks.run(backward, **options)
    ranks.run(await_early, before + 3 * size, only=[0])


@pytest.mark.parametrize("count", [2, 3])
def test_gradients_leave_before_the_step_and_only_once(launch, start_nodes, count):
    ranks = launch(start_nodes(count))
    ranks.run(make)
    for number in 1, 2, 3:
        send_early(ranks)
        assert ranks.run(step) == [(number * 3 * SIZE, 0)] * count
    check(ranks)
    for own, twin in ranks.run(evaluate, "optimizer.stats(), twin.stats()"):
        assert own["bytes_sent"] == pytest.approx(twin["bytes_sent"], rel=0.01)
        assert own["bytes_sent"] > 3 * SIZE


@pytest.mark.parametrize("sharded", [False, True])
def test_the_bits_are_the_same_across_nodes(launch, start_nodes, sharded):
    first, second = start_nodes(2)
    ranks = launch([first, second, second])
    shapes = [(SIZE // 2,)] * 3 + [(33,)]
    config = parallel() | {"memory": {"parameter_sharding": sharded}}
    ranks.run(make, config, torch.bfloat16, shapes, max_grad_norm=1.0)
    for number in 1, 2:
        send_early(ranks)
        assert ranks.run(step) == [(number * 3 * SIZE, 0)] * 3
    assert_replicas(ranks.run(results))


def test_what_has_changed_since_is_sent_again(launch):
    ranks = launch(2)
    ranks.run(make)
    changes = [
        "params[1].grad.data[349, 199].add_(1)",  # which no version counter shows
        "torch.nn.utils.clip_grad_norm_(params[0], 1.0)",
        "setattr(params[2], 'grad', None)",
        "setattr(params[0], 'grad', torch.ones(70_000))",
        "params[2].grad.copy_(params[2].grad.roll(4096))",
        "params[1].backward(torch.ones(350, 200))",
    ]
    for number, change in enumerate(changes, 1):
        send_early(ranks)
        ranks.run(evaluate, f"({change}, None)[1]", only=[number % 2])
        assert ranks.run(step) == [(number * 3 * SIZE, number * SIZE)] * 2
    check(ranks)


def test_a_new_gradient_scale_is_a_change_once(launch):
    ranks = launch(2)
    ranks.run(make)
    send_early(ranks)
    assert ranks.run(step, 4.0) == [(3 * SIZE, 3 * SIZE)] * 2
    ranks.run(backward)
    ranks.run(step, 4.0)
    send_early(ranks)
    assert ranks.run(step, 4.0) == [(6 * SIZE, 3 * SIZE)] * 2
    check(ranks)


def test_a_loop_that_always_changes_them_tries_ever_more_rarely(launch):
    ranks = launch(2)
    ranks.run(make)
    tries = [0, 2, 5, 10, 19, 20]
    for number in range(21):
        if number in tries:
            send_early(ranks)
        else:
            ranks.run(backward)
        if number < 19:
            ranks.run(evaluate, "torch.nn.utils.clip_grad_norm_(params, 1.0)")
        early, resent = ranks.run(step)[0]
        assert early == 3 * SIZE * sum(each <= number for each in tries)
    assert resent == 4 * 3 * SIZE
    check(ranks)


def test_only_the_last_of_several_backward_passes_is_sent(launch):
    ranks = launch(2)
    ranks.run(make)
    ranks.run(backward, seed=1, only=[1])  # and rank 0 has one alone
    ranks.run(backward, seed=2, only=[1])
    ranks.run(backward, only=[1])
    ranks.run(backward, only=[0])
    ranks.run(await_early, 3 * SIZE)
    ranks.run(step)
    ranks.run(backward, only=[0])
    for seed in 1, 2:
        ranks.run(backward, seed=seed, only=[1])
        assert ranks.run(counts) == [(3 * SIZE, 0)] * 2
    ranks.run(backward, only=[1])
    ranks.run(await_early, 6 * SIZE)
    assert ranks.run(step) == [(6 * SIZE, 0)] * 2
    check(ranks)


@pytest.mark.parametrize("large", [LARGE, (1,), None])
def test_a_rank_that_waits_in_its_step_joins_in_with_what_it_has(launch, large):
    ranks = launch(2)
    ranks.run(make)
    for number, (fast, slow) in enumerate([(0, 1), (1, 0)], 1):
        if large:
            ranks.run(backward, large, only=[fast])
        ranks[fast].begin(step)
        ranks.run(backward, only=[slow])
        ranks.run(await_early, number * 3 * SIZE, only=[slow])
        assert ranks.run(step, only=[slow]) == [(number * 3 * SIZE, 0)]
        assert ranks[fast].outcome() == (number * 3 * SIZE, 0)
    check(ranks)


def test_only_the_last_step_of_a_window_sends(launch):
    ranks = launch(2)
    config = parallel() | {"memory": {"gradient_accumulation": {"accumulation_steps": 2}}}
    ranks.run(make, config)
    for window in 1, 2:
        ranks.run(backward, (0, 1), only=[0])
        ranks.run(backward, (1,), only=[1])
        assert ranks.run(step) == [((window - 1) * 3 * SIZE, 0)] * 2
        send_early(ranks)
        assert ranks.run(step) == [(window * 3 * SIZE, 0)] * 2
    check(ranks, window=2)

    ranks.run(backward)
    ranks.run(step)
    held = "optimizer.state[params[1]]['accumulator'], twin.state[twins[1]]['accumulator']"
    send_early(ranks)
    ranks.run(evaluate, f"[sums.mul_(2).numel() for sums in ({held})]", only=[0])
    assert ranks.run(step) == [(9 * SIZE, SIZE)] * 2
    assert_replicas(ranks.run(results))


def announce(scope, *tensors):
    """As a trainer in C would."""
    for tensor in tensors:
        scope.optimizer._session.job.call("announce", tensor)


def test_a_wrong_announcement_costs_only_traffic(launch):
    ranks = launch(2)
    ranks.run(make)
    assert all("there is no tensor 4" in str(error) for error in ranks.outcomes(announce, 4))
    ranks.run(announce, 0, 1, 1, 2)  # before there are any gradients
    ranks.run(await_early, 3 * SIZE)
    ranks.run(backward)
    assert ranks.run(step) == [(3 * SIZE, 3 * SIZE)] * 2
    check(ranks)


def train_one_tensor(scope, window, early):
    [p] = scope.params
    for number in range(window):
        scope.optimizer.zero_grad()
        p.backward(gradient(p, scope.rank, number, 0))
        await_early(scope, early)
        scope.optimizer.step()
    assert counts(scope) == (early, 0)
    return [p.detach()]


@pytest.mark.parametrize(("window", "early"), [(1, 24_000_000), (2, 0)])
def test_with_state_on_a_disk_only_sums_stay_back(launch, daemon, stack, tmp_path, window, early):
    disk = {"name": "disk", "path": str(tmp_path), "latency_us": 100, "bandwidth_mb_per_s": 1000}
    levels = [{"capacity_mb": 95}, disk]
    small = Daemon("--threads", "1", config={"memory": {"hierarchical_memory": {"levels": levels}}})
    stack.callback(small.stop)
    ranks = launch([daemon, small])
    options = SGD | {"rule": "SGD", "shapes": [(6_000_000,)]}
    config = parallel() | {"memory": {"gradient_accumulation": {"accumulation_steps": window}}}
    ranks.run(launcher.make, config=config, **options)
    assert small.ask("jobs")[0]["spilled_bytes"]
    expected = launcher.alone([range(2)] * window, window=window, **options)
    assert_replicas(ranks.run(train_one_tensor, window, early), expected)


def add_group(scope):
    for optimizer, params in (scope.optimizer, scope.params), (scope.twin, scope.twins):
        params.append(parameters(scope.rank, [*SHAPES, (5,)])[-1])
        optimizer.add_param_group({"params": params[-1:]})
    scope.params[-1].sum().backward()


def test_a_rank_is_free_for_other_requests_before_the_step(launch, tmp_path):
    ranks = launch(2)
    ranks.run(make)
    ranks.run(backward, only=[0])  # whose offer stands, while rank 1 does not come
    ranks.run(evaluate, "len(optimizer.state_dict())", only=[0])
    assert ranks.run(counts) == [(0, 0)] * 2
    ranks.run(backward, only=[1])
    ranks.run(await_early, 3 * SIZE)
    ranks.run(evaluate, f"optimizer.checkpoint({str(tmp_path)!r}).wait()", only=[0])
    ranks.run(add_group)
    assert ranks.run(step) == [(3 * SIZE, 0)] * 2
    check(ranks, shapes=[*SHAPES, (5,)])

    ranks.run(backward)
    ranks.run(evaluate, "optimizer.close()", only=[1])
    assert isinstance(ranks.outcomes(step, only=[0])[0], gradd.PeerLostError)


def test_a_refused_step_leaves_nothing_behind_that_is_wrong(launch):
    ranks = launch(2)
    ranks.run(make)
    ranks.run(backward, only=[0])
    ranks.run(evaluate, "optimizer.param_groups[0].update(lr=0.5)", only=[0])
    ranks[0].begin(evaluate, "optimizer.step()")
    ranks.run(backward, only=[1])
    ranks.run(await_early, 3 * SIZE, only=[1])
    errors = [*ranks.outcomes(evaluate, "optimizer.step()", only=[1]), ranks[0].outcome()]
    assert all("disagree on lr" in str(error) for error in errors)
    ranks.run(evaluate, "optimizer.param_groups[0].update(lr=0.1)", only=[0])
    ranks.run(evaluate, "[p.grad.data.neg_().numel() for p in params]", only=[0])
    assert ranks.run(step) == [(3 * SIZE, 3 * SIZE)] * 2
    check(ranks)


def test_the_early_gradients_of_a_lost_rank_are_not_used(launch):
    ranks = launch(3)
    ranks.run(make, parallel(min_ranks=2))
    send_early(ranks)
    ranks.run(step)
    lost = ranks.run(evaluate, "history", only=[2])
    send_early(ranks)
    ranks.pop().kill()
    ranks.run(step)
    send_early(ranks)
    assert ranks.run(step) == [(9 * SIZE, 0)] * 2
    check(ranks, lost=lost)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_replaced_runner_or_daemon_or_a_failed_round_costs_nothing(launch, start_nodes, victim):
    nodes = start_nodes(2)
    node = nodes[victim]
    ranks = launch(nodes)
    ranks.run(make)

    node.crash.write_text("early 0")
    ranks.run(backward)
    wait_until(lambda: not node.crash.exists(), "the runner to die in a round")
    ranks.run(step)

    send_early(ranks)
    node.restart()
    ranks.run(step)

    node.fault.write_text("exchange 0 1".ljust(64))
    ranks.run(backward)
    wait_until(lambda: node.fault.stat().st_size > 64, "a round to fail")
    ranks.run(step)

    send_early(ranks)
    ranks.run(step)
    check(ranks)
