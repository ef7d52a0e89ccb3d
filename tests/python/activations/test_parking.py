"""A CPU model's activations in a disk level of the real daemon."""

import contextlib
import gc
import os
from pathlib import Path

import pytest
import torch
from passes import (
    build,
    config,
    forward,
    gradients,
    held_for_backward,
    llama,
    mlp,
    resnet,
    take_gradients,
)

import gradd
from daemons import wait_until

DISK = config(level="disk")


def node(directory, capacity_mb):
    disk = {"name": "disk", "kind": "disk", "path": str(directory), "capacity_mb": capacity_mb}
    return {"memory": {"hierarchical_memory": {"levels": [{"kind": "host"}, disk]}}}


@pytest.fixture
def disk(start_daemon, tmp_path):
    yield start_daemon(config=node(tmp_path, 256))
    gc.collect()


def charged(daemon):
    return sum(job["bytes_by_level"].get("disk", 0) for job in daemon.ask("jobs"))


def scratch_files(directory):
    """This process's open files in the level."""
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if str(link.readlink()).startswith(str(directory)):
                yield link


def shared_bytes():
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return sum(int(status[key].split()[0]) for key in ("RssFile", "RssShmem")) << 10


def test_parking_changes_no_bit_alone_or_with_the_others(disk):
    for model in (build(llama), build(resnet), build(mlp, 256, 1024)):
        for others in ((0, 1), (0.5, 1), (0, 0.3), (0.5, 0.3)):
            expected = gradients(model, config(*others))
            torch.manual_seed(1)
            with gradd.activations(model, config(*others, "disk")) as saving:
                loss = model()
            for retain in (True, False):
                loss.backward(retain_graph=retain)
                assert torch.equal(take_gradients(model), expected)
            assert saving.stats()["bytes_parked"] or others == (0, 0.3)
    assert saving.stats()["bytes_parked"] == saving.stats()["bytes_after"]


def test_the_processs_memory_falls(disk):
    model = build(mlp, 256, 4096)
    plain = held_for_backward(model)
    gradients(build(mlp), DISK)  # the library's code is paged in
    before = shared_bytes()
    assert held_for_backward(model, DISK) < 0.02 * plain
    assert shared_bytes() - before < 0.1 * plain


def test_scratch_is_charged_used_again_and_given_back(disk):
    model, sizes = build(mlp, 256, 1024), set()
    for _ in range(4):
        with gradd.activations(model, DISK) as saving:
            model().backward()
        sizes.add(saving.stats()["scratch_bytes"])
    [size] = sizes
    assert saving.stats()["bytes_parked"] <= size <= charged(disk) < 2 * size

    with saving:
        loss = model()
    saving.close()
    loss.backward()  # its graph has kept the scratch
    wait_until(lambda: not disk.ask("jobs"), "the scratch's job to end")
    gradients(model, DISK)
    del model, saving, loss
    gc.collect()
    wait_until(lambda: not disk.ask("jobs"), "the scratch's job to end")


def test_a_full_level_is_an_error_that_leaves_it_usable(start_daemon, tmp_path):
    start_daemon(config=node(tmp_path, 6))
    model = build(mlp, 256, 1024)
    with pytest.raises(gradd.Error, match=r"cannot park more than [1-6] MiB.*compression_ratio"):
        forward(model, DISK)
    gc.collect()
    assert torch.equal(gradients(model, config(0, 0.25, "disk")), gradients(model, config(0, 0.25)))


def flip_a_bit(file):
    with open(file, "r+b") as scratch:
        scratch.seek(70_000)
        byte = scratch.read(1)[0]
        scratch.seek(70_000)
        scratch.write(bytes([byte ^ 1]))


@pytest.mark.parametrize(
    ("harm", "message"),
    [(flip_a_bit, "damaged on disk"), (lambda file: os.truncate(file, 1000), "cannot read parked")],
)
def test_damage_is_an_error_and_the_next_pass_is_sound(disk, tmp_path, harm, message):
    model = build(mlp)
    expected = gradients(model)
    loss = forward(model, DISK)
    harm(next(scratch_files(tmp_path)))
    with pytest.raises(gradd.Error, match=message):
        loss.backward()
    model.zero_grad()
    assert torch.equal(gradients(model, DISK), expected)


def test_a_pass_outlives_the_daemon(disk):
    model = build(mlp)
    expected = gradients(model)
    loss = forward(model, DISK)
    disk.process.kill()
    disk.process.wait()
    loss.backward()
    assert torch.equal(take_gradients(model), expected)
