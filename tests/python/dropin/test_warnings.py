"""Mistakes that would otherwise train badly without a word."""

import pytest
from twins import accumulating, drive, parameters

import gradd

pytestmark = pytest.mark.filterwarnings("error:gradd")
SCALED = {"precision": {"loss_scale": "dynamic"}}


def test_a_loss_scale_that_the_loss_never_got():
    with pytest.warns(UserWarning, match=r"opt\.scale"):
        drive(gradd.SGD(parameters(), config=SCALED), [0])
    optimizer = gradd.SGD(parameters(), config=SCALED)
    drive(optimizer, [0], scale=optimizer.scale(1.0))


def test_a_long_run_of_skipped_updates():
    optimizer = gradd.SGD(parameters(), max_grad_norm=1.0)
    for scale, count in (float("nan"), 31), (1.0, 1), (float("nan"), 31):
        drive(optimizer, range(count), scale=scale)
    with pytest.warns(UserWarning, match="not training"):
        drive(optimizer, [0], scale=float("nan"))


def test_a_state_without_the_jobs_progress():
    optimizer = gradd.AdamW(parameters(), config=accumulating(2))
    drive(optimizer, range(4))
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    del saved["gradd"]
    with pytest.warns(UserWarning, match="counts only updates"):
        optimizer.load_state_dict(saved)
    assert optimizer.completed_steps == 2


def test_a_groups_own_norm_is_refused():
    with pytest.raises(gradd.InvalidArgumentError, match="over all groups"):
        gradd.AdamW([{"params": parameters(), "max_grad_norm": 1.0}])
