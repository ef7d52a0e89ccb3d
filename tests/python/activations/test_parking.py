"""A CPU model's activations in a disk level of the real daemon."""

import contextlib
import ctypes
import gc
import os
from pathlib import Path

import pytest
import torch
from passes import (
    Regression,
    build,
    config,
    error,
    forward,
    gradients,
    held_for_backward,
    llama,
    mlp,
    resnet,
    take_gradients,
)
from torch import nn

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


def resident_bytes(*keys):
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return sum(int(status[key].split()[0]) for key in keys) << 10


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


class Recurrent(nn.Module):
    """A cell's gates are parts of one storage, and each counts its own versions."""

    def __init__(self, kind):
        super().__init__()
        self.cell = kind(128, 128)

    def forward(self, sequence):
        state = None
        for x in sequence:
            state = self.cell(x, state)
        return state[0] if isinstance(state, tuple) else state


class Clipped(nn.Module):
    def forward(self, x):
        result = x.relu()
        result.data.clamp_(max=0.5)
        return result


def around(layer):
    return Regression(nn.Sequential(nn.Linear(128, 128), layer, nn.Linear(128, 128)), 256, 128)


def test_writes_that_count_no_version_reach_backward_as_in_torch(disk):
    models = {
        "lstm": lambda: Regression(Recurrent(nn.LSTMCell), 12, 128, 128),
        "gru": lambda: Regression(Recurrent(nn.GRUCell), 12, 128, 128),
        "rrelu": lambda: around(nn.RReLU()),  # it saves its noise, and then draws it
        "data": lambda: around(Clipped()),
    }
    errors = {}
    for name, make in models.items():
        model = build(make)
        expected = gradients(model)
        errors[name] = error(gradients(model, DISK), expected)
        assert torch.equal(
            gradients(model, config(0, 0.3, "disk")), gradients(model, config(0, 0.3))
        )
    assert errors == dict.fromkeys(models, 0)


def test_the_processs_memory_falls(disk):
    model = build(mlp, 256, 4096)
    plain = held_for_backward(model)
    gradients(build(mlp), DISK)  # the library's code is paged in
    before = resident_bytes("RssFile", "RssShmem")
    assert held_for_backward(model, DISK) < 0.02 * plain
    assert resident_bytes("RssFile", "RssShmem") - before < 0.1 * plain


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


def peak_growth(model, settings):
    """As the kernel counts it. Tensors of this size come from the heap, which keeps its pages."""
    gradients(model, settings)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    gradients(model, settings)
    return resident_bytes("VmHWM") - before


def test_the_processs_peak_falls_with_each_technique(disk):
    layers = [layer for _ in range(24) for layer in (nn.Linear(32, 32), nn.GELU(), nn.GELU())]
    model = Regression(nn.Sequential(*layers), 16384, 32)
    plain = peak_growth(model, None)
    for settings, most in ((DISK, 0.35), (config(compress=0.25), 0.5), (config(1), 0.65)):
        assert peak_growth(model, settings) < most * plain, settings
