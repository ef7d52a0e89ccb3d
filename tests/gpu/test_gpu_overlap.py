"""async_overlapped: gradients that leave a GPU for the other ranks before the step."""

import pytest
import torch
from gpu_ranks import backward, expected, make, parallel, reused, stat, train, weights
from launcher import PATIENCE, assert_replicas, evaluate
from posing import SIMULATED

from daemons import wait_until

# Backward makes them last to first. Each large one fills a round. An offloaded job learns that one
# has reached the host only at its next gradients, for which the small ones are there.
SHAPES = [(5,)] * 24 + [(66_000,), (330, 200)]
LARGE = 4 * 66_000
CASES = [("two_gpus", ["resident", "split"]), ("one_gpu", ["offloaded", "releasing"])]
every_case = pytest.mark.parametrize(("where", "arrangement"), CASES, ids=["nccl", "gloo"])

one_gpu = reused((0, 0), (0, 0))
two_gpus = reused((0, 0), (0, 1))


def overlapped(strategy="async_overlapped", **settings):
    config = parallel(strategy, **settings)
    return config | {"gpu": {"segment_elements": 32768}}


def backward_slowly(scope):
    """The GPU keeps up with the trainer, as it would in a large model."""
    hooks = [] if SIMULATED else [p.register_hook(wait_for_gpu) for p in scope.params]
    backward(scope, scope.optimizer.completed_steps)
    for hook in hooks:
        hook.remove()


def wait_for_gpu(_):
    torch.cuda.synchronize()


def await_early(scope, total):
    wait_until(lambda: stat(scope, "early_bytes") >= total, "gradients to leave", PATIENCE / 2)


def send_early(ranks):
    [before] = ranks.run(stat, "early_bytes", only=[0])
    ranks.run(backward_slowly)
    ranks.run(await_early, before + 2 * LARGE, only=[0])


def step(scope):
    scope.optimizer.step()
    return weights(scope)


@every_case
@pytest.mark.parametrize("window", [1, 2])
def test_gradients_leave_before_the_step_and_only_once(use, where, arrangement, window):
    ranks = use(where)
    ranks.run(make, arrangement, overlapped(window=window), shapes=SHAPES, max_grad_norm=1.0)
    ranks.run(train, 1)
    send_early(ranks)
    reference = expected([range(2)] * 2, shapes=SHAPES, window=window, clip=1.0)
    assert_replicas(ranks.run(step), reference)
    assert ranks.run(stat, "resent_bytes") == [0, 0]


@every_case
def test_with_direct_nothing_leaves_before_the_step(use, where, arrangement):
    ranks = use(where)
    ranks.run(make, arrangement, overlapped("direct"), shapes=SHAPES)
    ranks.run(train, 1)
    ranks.run(backward_slowly)
    ranks.run(step)
    assert ranks.run(stat, "early_bytes") == [0, 0]


@every_case
@pytest.mark.parametrize(
    "change", ["params[25].grad.zero_().numel()", "setattr(params[25], 'grad', None)"]
)
def test_a_gradient_that_changes_afterwards_is_sent_again(use, where, arrangement, change):
    ranks = use(where)
    ranks.run(make, arrangement, overlapped(), shapes=SHAPES)
    ranks.run(train, 1)
    send_early(ranks)
    ranks.run(evaluate, change, only=[0])
    reference = expected([range(2)] * 2, shapes=SHAPES, missing={(0, 1, 25)})
    assert_replicas(ranks.run(step), reference)
    assert ranks.run(stat, "resent_bytes") == [LARGE] * 2


@pytest.mark.parametrize("sharding", [False, True])
def test_sums_that_a_move_of_the_state_has_left_behind_are_made_again(use, sharding):
    ranks = use("two_gpus")
    ranks.run(make, "resident", overlapped(sharding=sharding), shapes=SHAPES)
    ranks.run(train, 1)
    send_early(ranks)
    ranks.run(step)
    assert ranks.run(stat, "resent_bytes") == [0, 0]
    send_early(ranks)
    ranks.run(evaluate, "optimizer._session.job.fetch_state()", only=[1])
    assert_replicas(ranks.run(step), expected([range(2)] * 3, shapes=SHAPES))
    assert min(ranks.run(stat, "resent_bytes")) >= 2 * LARGE


def test_compressed_gradients_that_leave_early_have_the_same_bits(use):
    ranks, results = use("two_gpus"), []
    for strategy in "direct", "async_overlapped":
        config = overlapped(strategy)
        config["communication"]["compression"] = {"method": "bf16"}
        ranks.run(make, ["resident", "split"], config, shapes=SHAPES[16:])
        ranks.run(train, 1)
        if strategy != "direct":
            send_early(ranks)
            ranks.run(step)
        results += ranks.run(train, 2)
    assert_replicas(results)
    assert ranks.run(stat, "resent_bytes") == [0, 0]
