"""When checkpoints are written, and which of them stay."""

import ctypes
import fcntl
import shutil

import pytest
from c_jobs import LARGE, NOT_FOUND, SMALL, RefusedError, Tensor, differences, listing, named

from daemons import wait_until
from gradd import _native


def test_the_newest_of_the_periodic_ones_are_kept(open_job, tmp_path):
    settings = {"name": "periodic", "checkpoint_dir": tmp_path / "a/b"}
    job = open_job(checkpoint_interval=2, checkpoints_kept=2, **settings)
    expected = job.train(8).bits()
    job.train(1)
    assert (job.wait().started, job.checkpoints.failed, job.checkpoints.step) == (4, 0, 8)
    assert listing(tmp_path / "a/b") == [named(3, 6), named(4, 8)]
    job.close()
    assert not differences(open_job(**settings).load().bits(), expected)


def test_the_newest_is_the_last_written(open_job, tmp_path):
    open_job().train(5).checkpoint(tmp_path)
    job = open_job().train(1)
    assert job.checkpoint(tmp_path).name == named(2, 1)
    assert job.find(tmp_path).completed_steps == 1


@pytest.mark.parametrize("then", ["steps", "waits", "idles"])
def test_an_amended_record_is_in_the_periodic_checkpoint(open_job, tmp_path, then):
    job = open_job(name="amending", checkpoint_dir=tmp_path, checkpoint_interval=3).train(3)
    wait_until(lambda: list(tmp_path.glob(".*/state.safetensors")), "the writer")
    job.record()[:5] = b"AFTER"
    if then == "steps":
        job.train(2)
    elif then == "idles":
        wait_until(lambda: job.wait(False).finished, "the checkpoint")
    assert bytes(job.load().record()) == b"AFTER step 3"


def test_a_relative_path_starts_from_the_trainers_directory(open_job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = open_job(name="relative", checkpoint_dir="own", checkpoints_kept=1).train(1)
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir("inner")
    assert job.checkpoint() == tmp_path / "own" / named(1, 1)
    assert job.checkpoint("other") == tmp_path / "inner/other" / named(1, 1)
    job.checkpoint("other")
    job.checkpoint("../own/")
    assert listing("other") == [named(1, 1), named(2, 1)]
    assert listing("../own") == [named(2, 1)]


def test_jobs_share_a_directory(open_job, tmp_path):
    settings = {"checkpoint_dir": tmp_path, "checkpoint_interval": 1, "checkpoints_kept": 2}
    jobs = [open_job(name=name, **settings) for name in "abc"]
    for _ in range(6):
        for job in jobs:
            job.train(1)
    jobs[0].train(3)
    assert [job.wait().failed for job in jobs] == [0, 0, 0]
    assert len(listing(tmp_path)) == 6
    assert [job.find().completed_steps for job in jobs] == [9, 6, 6]
    with pytest.raises(RefusedError) as refusal:
        open_job(name="d", **settings).find()
    assert refusal.value.code == NOT_FOUND


def test_only_checkpoints_are_pruned(open_job, tmp_path):
    own = tmp_path / "own"
    job = open_job(name="tidy", checkpoint_dir=own, checkpoints_kept=1).train(1)
    first = job.checkpoint()
    shutil.copytree(first, own / "best")
    shutil.copytree(first, own / f"{first.name}.bak")
    (own / named(2, 1)).symlink_to(shutil.copytree(first, tmp_path / "linked"))
    (own / named(3, 1)).write_text("a file")
    (own / named(4, 1)).mkdir()
    (own / "checkpoint-500").mkdir()
    (first / "notes.txt").write_text("keep this one")
    before = listing(own)
    job.checkpoint()
    job.checkpoint()
    assert listing(own) == sorted([*before, named(6, 1)])
    assert listing(tmp_path / "linked") == listing(own / "best")


def test_only_dead_writers_are_cleaned_up_after(open_job, tmp_path):
    dead, empty, live = (tmp_path / f".checkpoint-partial-{n:016x}" for n in range(3))
    for partial in (dead, empty, live):
        partial.mkdir()
    for partial in (dead, live):
        (partial / "weights.safetensors").write_text("half")
    with (live / "manifest.json").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        open_job().checkpoint(tmp_path)
    assert listing(tmp_path) == [live.name, named(1, 0)]
    assert listing(live) == ["manifest.json", "weights.safetensors"]


@pytest.mark.parametrize(("steps", "written"), [(3, [2, 3]), (2, [2]), (0, [])])
def test_sigterm_saves_what_is_not_saved(start_daemon, open_job, tmp_path, steps, written):
    daemon = start_daemon()
    settings = {"name": "stopped", "checkpoint_dir": tmp_path, "checkpoint_interval": 2}
    job = open_job(**settings).train(steps)
    expected = job.bits()
    job.declare([Tensor("since the last step", (4,))])
    daemon.process.terminate()
    assert daemon.process.wait(20) == 0
    job.free()
    assert listing(tmp_path) == [named(serial, step) for serial, step in enumerate(written, 1)]
    if written:
        start_daemon()
        assert not differences(open_job(SMALL, **settings).load().bits(), expected)


def test_sigterm_saves_a_step_that_was_taken_again(start_daemon, open_job, tmp_path):
    daemon = start_daemon()
    job = open_job(LARGE, name="again", checkpoint_dir=tmp_path).train(1)
    job.start_checkpoint()
    job.call("restore", ctypes.byref(_native.Progress(loss_scale=1)))
    job.step()
    daemon.process.terminate()
    assert daemon.process.wait(20) == 0
    job.free()
    assert listing(tmp_path) == [named(1, 1), named(2, 1)]


def test_closing_finishes_the_checkpoint(open_job, tmp_path):
    job = open_job(LARGE).train(1)
    job.start_checkpoint(tmp_path)
    job.close()
    assert listing(tmp_path) == [named(1, 1)]
