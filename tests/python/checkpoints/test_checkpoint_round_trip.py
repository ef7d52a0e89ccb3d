"""A job that loads a checkpoint has the saved job's bits, and goes on as that one does."""

import ctypes
import dataclasses

import numpy
import pytest
from c_jobs import INVALID_ARGUMENT, LARGE, SMALL, RefusedError, Tensor, differences

ACCUMULATING = {"memory": {"gradient_accumulation": {"accumulation_steps": 3}}}
DYNAMIC = {"precision": {"loss_scale": "dynamic"}}


@pytest.mark.parametrize("stream", [False, True], ids=["shared", "streamed"])
@pytest.mark.parametrize(
    "options",
    [
        {"hypers": {"amsgrad": 1}},
        {"rule": "sgd"},
        {"rule": "sgd", "hypers": {"momentum": 0.9}},
        {"rule": "adagrad", "hypers": {"initial_accumulator_value": 0.5}},
        {"rule": "lion", "config": ACCUMULATING},
        {"config": ACCUMULATING | DYNAMIC},
    ],
    ids=["amsgrad", "sgd", "momentum", "adagrad", "accumulating", "scaled"],
)
def test_training_goes_on_with_the_same_bits(open_job, tmp_path, options, stream):
    saved = open_job(stream=stream, **options).train(2)
    saved.fill("gradient", 0).step(overflow=True)
    saved.train(4).checkpoint(tmp_path)
    loaded = open_job(stream=stream, **options).load(tmp_path)
    assert not differences(saved.bits(), loaded.bits())
    assert not differences(saved.train(4).bits(), loaded.train(4).bits())


@pytest.mark.parametrize("buffer_mb", [8, 1024])
def test_training_runs_on_while_it_is_written(open_job, tmp_path, buffer_mb):
    job = open_job(LARGE, checkpoint_buffer_mb=buffer_mb).train(1)
    expected = []
    for _ in range(2):
        expected.append(job.bits())
        job.start_checkpoint(tmp_path)
        ctypes.memset(job.buffer(7, "weights").data, 0, job.buffer(7, "weights").size)
        job.step(b"one record")
        job.step(b"and another, over the first")
    assert (job.wait().finished, job.checkpoints.failed) == (2, 0)
    for path, bits in zip(sorted(tmp_path.iterdir()), expected, strict=True):
        assert not differences(job.load(path).bits(), bits)


def test_before_the_first_step(open_job, tmp_path):
    saved = open_job().fill("weights", 3)
    saved.checkpoint(tmp_path)
    assert not differences(open_job().train(2).load(tmp_path).bits(), saved.bits())


def test_without_tensors(open_job, tmp_path):
    open_job(()).checkpoint(tmp_path, b"only this")
    assert bytes(open_job(()).load(tmp_path).record()) == b"only this"


def test_the_record_is_found_before_anything_is_declared(open_job, tmp_path):
    record = numpy.random.default_rng(0).bytes(3_000_001)
    open_job().train(2).checkpoint(tmp_path, record)
    job = open_job(())
    found = job.find(tmp_path)
    assert (found.completed_steps, found.skipped) == (2, b"")
    assert ctypes.string_at(found.record, found.record_size) == record
    job.declare(SMALL[:2])
    job.declare(SMALL[2:])
    job.call("load_checkpoint", ctypes.byref(found))
    assert bytes(job.record()) == record


def test_state_that_was_not_saved_starts_afresh(open_job, tmp_path):
    saved = open_job().train(3)
    saved.checkpoint(tmp_path)
    loaded = open_job(hypers={"amsgrad": 1}, config=ACCUMULATING).train(4).load(tmp_path).bits()
    new = differences(loaded, saved.bits())
    assert {name for _, name in new} == {"accumulator", "accumulated"}
    assert not any(any(loaded[key]) for key in [*new, (1, "max_exp_avg_sq")])


def test_accumulation_may_change_between_windows(open_job, tmp_path):
    saved = open_job(config=ACCUMULATING).train(3)
    saved.checkpoint(tmp_path)
    assert open_job().load(tmp_path).bits().items() <= saved.bits().items()


def test_a_fixed_loss_scale_stays(open_job, tmp_path):
    open_job(config=DYNAMIC).train(1).checkpoint(tmp_path)
    assert open_job(config={"precision": {"loss_scale": 8}}).load(tmp_path).progress.loss_scale == 8


def changed(index, **changes):
    return (*SMALL[:index], dataclasses.replace(SMALL[index], **changes), *SMALL[index + 1 :])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": changed(1, name="other")}, 'the name "other", but had "layer.weight"'),
        ({"model": changed(1, shape=(7, 5))}, "the shape [7, 5], but had [5, 7]"),
        ({"model": changed(1, order=(1, 0))}, "the order [1, 0], but had [0, 1]"),
        ({"model": changed(0, dtype="F16")}, 'the dtype "F16", but had "BF16"'),
        ({"model": changed(2, gradient_dtype="F16")}, 'the gradient_dtype "F16", but had "F32"'),
        ({"model": changed(2, group=0)}, '("half") has the group 0, but had 1'),
        ({"model": SMALL[:-1]}, '"channels_last" is missing'),
        ({"model": (*SMALL, Tensor("more", (1,)))}, '"more" is new'),
        ({"rule": "adam"}, "the rule is adam, but was adamw"),
        ({"hypers": {}}, '"odd" had a max_exp_avg_sq'),
        ({"config": {}}, "accumulation_steps is 1, but it had accumulated 1 of 3"),
    ],
)
def test_another_job_is_refused_with_the_first_difference(open_job, tmp_path, options, words):
    same = {"hypers": {"amsgrad": 1}, "config": ACCUMULATING}
    path = open_job(**same).train(4).checkpoint(tmp_path)
    job = open_job(**same | options).train(1)
    before = job.bits()
    with pytest.raises(RefusedError) as refusal:
        job.load(tmp_path)
    assert refusal.value.code == INVALID_ARGUMENT
    assert words in str(refusal.value)
    assert str(path) in str(refusal.value)
    assert not differences(job.bits(), before)
