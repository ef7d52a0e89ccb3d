"""Weights and gradients in files."""

import ctypes
import mmap
import os
import signal

import pytest
import torch
from nodes import MIB, assert_same, drive, in_ram, parameters, params_of

import gradd
from daemons import wait_until


def mapping(page_size=MIB, **more):
    return {"memory": {"memory_mapping": {"page_size": page_size}}} | more


@pytest.mark.parametrize("state", ["fp32", "int8"])
def test_a_model_larger_than_the_pool_trains(start_node, state):
    node, precision = start_node(18), {"precision": {"state": state}}
    optimizer = node.optimizer(parameters(), job="big", config=mapping(**precision))
    drive(optimizer, range(4))
    assert optimizer.stats()["mapped_bytes"] > 31 * MIB
    assert node.bytes_in_ram("big") <= 18 * MIB
    assert node.bytes_on_disk() == pytest.approx(node.used()["disk"], abs=MIB)
    reference = in_ram(range(4), config=precision)
    assert_same(optimizer, reference)
    params = params_of(optimizer)
    addresses = [p.data_ptr() for p in params]
    optimizer.close()
    assert not node.files()
    assert node.used() == {"ram": 0, "disk": 0}
    assert [p.data_ptr() for p in params] == addresses  # RAM may not hold a copy
    assert all(map(torch.equal, params, params_of(reference)))


def test_it_survives_its_runner_its_daemon_and_its_trainer(start_node):
    node, options = start_node(18), {"job": "big", "config": mapping()}
    optimizer = node.optimizer(parameters(), **options)
    drive(optimizer, [0])
    os.kill(optimizer.stats()["runner_pid"], signal.SIGKILL)
    drive(optimizer, [1])
    before = node.used()
    node.restart()
    drive(optimizer, [2])
    assert node.used() == before
    optimizer._leave()
    del optimizer
    wait_until(lambda: node.job("big")["state"] == "detached", "the trainer to leave")
    node.ask("gc")
    optimizer = node.optimizer(parameters(), **options)
    drive(optimizer, [3])
    assert_same(optimizer, in_ram(range(4)))


def cached_bytes(tensor):
    start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    pages = (ctypes.c_ubyte * (tensor.nbytes // mmap.PAGESIZE))()
    size = ctypes.c_size_t(len(pages) * mmap.PAGESIZE)
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(start), size, pages) == 0
    return sum(page & 1 for page in pages) * mmap.PAGESIZE


@pytest.mark.parametrize("page_size", [256 << 10, 4 * MIB])
def test_page_size_is_what_is_read_ahead(start_node, page_size):
    node = start_node()
    first, second = params = parameters([(100,), (4_000_000,)])
    optimizer = node.optimizer(params, "SGD", config=mapping(page_size))
    start = first.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    size = ctypes.c_size_t(second.data_ptr() + second.nbytes - start)
    assert ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED) == 0
    with node.files("*/*.weights")[0].open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert cached_bytes(second) == 0
    first.grad = torch.ones(100)
    optimizer.step()
    wait_until(lambda: cached_bytes(second) >= page_size, "the read")
    assert cached_bytes(second) <= 2 * page_size


def test_it_needs_a_disk_level_with_room(start_node):
    with pytest.raises(gradd.Error, match="the daemon has no disk level"):
        start_node(disks=()).optimizer(parameters(), config=mapping())
    node = start_node(disks=[{"capacity_mb": 40}])
    with pytest.raises(gradd.Error, match=r'"disk" is full: the job needs 6\d\.\d MiB more'):
        node.optimizer(parameters(), config=mapping())
    assert node.used() == {"ram": 0, "disk": 0}


def test_a_checkpoint_has_what_was_just_written_to_the_state(start_node, tmp_path):
    """So small a job has a frame for each page, in which an earlier checkpoint has left it."""
    optimizer = start_node().optimizer(params := parameters([(1_400_000,)]), config=mapping())
    drive(optimizer, [1])
    view = optimizer.state[params[0]]["exp_avg"]
    optimizer.checkpoint(tmp_path / "first").wait()
    view.zero_()
    optimizer.checkpoint(tmp_path / "second").wait()
    optimizer.restore(tmp_path / "second")
    assert not view.any()


def test_a_forked_child_cannot_write_a_closed_jobs_weights(start_node):
    [weights] = parameters([(1_400_000,)])
    start_node().optimizer([weights], config=mapping()).close()
    if (child := os.fork()) == 0:
        weights.detach().numpy().fill(0)
        os._exit(0)
    os.waitpid(child, 0)
    assert torch.equal(weights, *parameters([(1_400_000,)]))
