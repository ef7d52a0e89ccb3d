"""A job that cannot fit is refused when it attaches, with the sizes and what would help."""

import re

import pytest
import torch
from nodes import MIB, assert_same, drive, in_ram, parameters

import gradd


def refusal(node, shapes=None, **options):
    params = parameters(*[shapes] * bool(shapes))
    before = node.used(), [p.detach().clone() for p in params]
    with pytest.raises(gradd.Error) as raised:
        node.optimizer(params, **options)
    assert node.used() == before[0]
    assert all(map(torch.equal, params, before[1]))
    return str(raised.value)


def test_without_a_disk(start_node):
    node = start_node(disks=())
    message = refusal(node)
    assert re.search(r'"ram" is full: the job needs 6\d\.\d MiB more, and 50.0 MiB of 50', message)
    assert "give the daemon a disk level" in message
    assert 'set precision.state to "int8"' in message
    drive(node.optimizer(parameters(), config={"precision": {"state": "int8"}}), range(2))


def test_with_too_small_a_disk(start_node):
    assert "disk levels (they have 10.0 MiB for" in refusal(start_node(disks=[{"capacity_mb": 10}]))


def test_weights_that_do_not_fit_need_mapping(start_node):
    node = start_node(30)
    assert "set memory.memory_mapping.page_size" in refusal(node)
    drive(
        node.optimizer(parameters(), config={"memory": {"memory_mapping": {"page_size": MIB}}}), [0]
    )


def test_a_quota_per_job_sends_the_rest_to_disk(start_node):
    node = start_node(1000, quotas={"per_job_mb": {"ram": 50, "disk": 35}})
    optimizers = [node.optimizer(parameters()) for _ in range(2)]
    for optimizer in optimizers:
        drive(optimizer, range(2))
        assert optimizer.stats()["bytes_by_level"]["ram"] <= 50 * MIB
    assert_same(optimizers[1], in_ram(range(2)))
    assert "raise quotas.per_job_mb" in refusal(node, amsgrad=True)


def test_a_quota_per_user_covers_all_of_its_jobs(start_node):
    node = start_node(1000, disks=(), quotas={"per_user_mb": {"ram": 100}})
    first = node.optimizer(parameters())
    message = refusal(node)
    assert re.search(
        r"your quota: .* 3\d\.\d MiB of 100.0 MiB is free.*quotas.per_user_mb", message
    )
    assert "100.0 MiB" in node.gradctl("pools").stdout
    first.close()
    drive(node.optimizer(parameters()), [0])


def test_a_job_that_trains_in_ram_is_not_moved_for_another(start_node):
    node = start_node(80)
    first = node.optimizer(parameters())
    drive(first, [0])
    assert "is full" in refusal(node)
    assert first.stats()["spilled_bytes"] == 0


def test_state_that_is_turned_on_later_pushes_other_state_out(start_node):
    node = start_node(70)
    both = node.optimizer(parameters()), gradd.AdamW(parameters())
    for optimizer in both:
        drive(optimizer, range(2))
        optimizer.param_groups[0]["amsgrad"] = True
        drive(optimizer, range(2, 4))
    assert node.used()["disk"] > 0
    assert_same(*both)


def test_a_job_keeps_to_a_limit_of_its_own(start_node):
    node = start_node(1000)
    optimizer = node.optimizer(parameters(), config={"memory": {"host_limit_mb": 52}})
    drive(optimizer, range(3))
    assert 51 * MIB <= node.used()["ram"] <= 52 * MIB
    assert_same(optimizer, in_ram(range(3)))
    message = refusal(node, config={"memory": {"host_limit_mb": 20}})
    assert re.search(r"memory.host_limit_mb: the job needs .* of 20.0 MiB is free; raise", message)


def test_a_job_takes_fewer_threads_but_no_more(start_node):
    node = start_node(1000)
    jobs = [node.optimizer(parameters([(9,)]), config={"threads": it}) for it in (0, 1, 5)]
    assert [job.stats()["threads"] for job in jobs] == [2, 1, 2]
