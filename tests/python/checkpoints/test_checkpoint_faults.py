"""Crashes and bad disks, while a checkpoint is written or loaded."""

import ctypes
import os
import resource
import subprocess
import time
from pathlib import Path

import pytest
from c_jobs import ABORTED, LARGE, RefusedError, differences, listing, named

from daemons import wait_until, with_asan


@pytest.fixture
def crash_file(start_daemon, tmp_path):
    if "GRADD_BUILD_SANITIZED" not in os.environ:
        pytest.skip("only the build of ./dev test has crash points")
    start_daemon(env={"GRADD_CRASH_FILE": str(tmp_path / "crash")})
    return tmp_path / "crash"


@pytest.fixture(scope="session")
def bad_disk_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("bad_disk") / "bad_disk.so"
    source = Path(__file__).with_name("bad_disk.c")
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


@pytest.fixture
def fault_file(start_daemon, bad_disk_library, tmp_path):
    env = {"LD_PRELOAD": str(bad_disk_library), "BAD_DISK": str(tmp_path / "fault")}
    env |= with_asan("verify_asan_link_order=0")
    start_daemon(env=env, config={"runner_timeout": 1.5})
    return tmp_path / "fault"


def test_a_crash_at_each_point_of_writing(open_job, crash_file, tmp_path):
    own = tmp_path / "own"
    job = open_job(name="crashing", checkpoint_dir=own, checkpoints_kept=1)
    reader = open_job()
    unpublished = ("begun", "weights", "state", "manifest", "synced")
    for point in (*unpublished, "renamed", "pruning"):
        job.train(1).checkpoint()
        old, new = job.bits(), job.train(1).bits()
        started = job.checkpoints.started
        crash_file.write_text(f"checkpoint-{point} 0")
        job.start_checkpoint()
        job.wait()
        assert not crash_file.exists(), point
        assert b"its runner died" in job.checkpoints.failure
        assert not differences(job.bits(), new), point
        assert reader.find(own).skipped == b"", point
        repeated = job.checkpoints.started - started == 2  # it had not been answered
        expected = old if point in unpublished and not repeated else new
        assert not differences(reader.load(own).bits(), expected), point
        assert [job.checkpoint().name] == listing(own), point


def test_a_periodic_checkpoint_outlives_its_writer(open_job, crash_file, tmp_path):
    own = tmp_path / "own"
    job = open_job(name="periodic", checkpoint_dir=own, checkpoint_interval=1, checkpoints_kept=1)
    for point in ("captured", "begun", "weights", "state", "manifest", "synced", "renamed"):
        crash_file.write_text(f"checkpoint-{point} 0")
        expected = job.train(1).bits()
        job.wait()
        assert not crash_file.exists(), point
        assert len(listing(own)) == 1, point
        assert not differences(job.load().bits(), expected), point


def test_a_crash_at_each_point_of_loading(open_job, crash_file, tmp_path):
    job = open_job().train(2)
    expected, path = job.bits(), job.checkpoint(tmp_path / "saved")
    points = ("verified 0", "weights 2", "state 9", "progress 0")
    for point in (*(f"loading-{point}" for point in points), "loaded 0"):
        job.train(2)
        crash_file.write_text(point)
        job.load(path)
        assert not crash_file.exists(), point
        assert not differences(job.bits(), expected), point


def test_a_file_that_goes_bad_during_a_load_fails_the_job(fault_file, open_job, tmp_path):
    job = open_job().train(1)
    path = job.checkpoint(tmp_path / "saved")
    time.sleep(0.1)  # or else the files are too young for their verification to be remembered
    found = job.find(path)
    fault_file.write_text("flipped")
    with pytest.raises(RefusedError, match=r"half loaded.*weights.safetensors is damaged") as info:
        job.call("load_checkpoint", ctypes.byref(found))
    assert info.value.code == ABORTED
    job.free()


def check_failure(job, directory, *words):
    """The job has one checkpoint, of its first step, and the next must fail."""
    failed = job.checkpoints.failed
    job.start_checkpoint(directory)
    job.train(1)
    assert job.wait().failed == failed + 1
    assert job.checkpoints.started == job.checkpoints.finished
    for expected in (str(directory), *words):
        assert expected in job.checkpoints.failure.decode()
    assert job.checkpoints.step == 1


@pytest.fixture
def saved_job(open_job, tmp_path):
    def start():
        job = open_job(
            LARGE,
            name="saved",
            checkpoint_dir=tmp_path / "own",
            checkpoints_kept=1,
            checkpoint_buffer_mb=8,
        )
        job.train(1).checkpoint()
        return job

    return start


def test_a_limit_on_the_size_of_files(daemon, saved_job, tmp_path):
    job = saved_job()
    runner = daemon.ask("job", "saved")["runner_pid"]
    resource.prlimit(runner, resource.RLIMIT_FSIZE, (10_000_000, resource.RLIM_INFINITY))
    check_failure(job, tmp_path / "own", "state.safetensors: File too large; make room")
    assert listing(tmp_path / "own") == [named(1, 1)]
    assert "File too large" in daemon.log()
    check_failure(job, tmp_path / "own" / named(1, 1) / "manifest.json/x", "Not a directory")


def test_a_failed_write_leaves_the_last_checkpoint(fault_file, saved_job, tmp_path):
    job = saved_job()
    expected = job.bits()
    for fault, words in {"full": "No space left on device", "sync": "Input/output error"}.items():
        fault_file.write_text(fault)
        check_failure(job, tmp_path / "own", f"weights.safetensors: {words}")
        assert listing(tmp_path / "own") == [named(1, 1)]
    assert not differences(job.load().bits(), expected)
    fault_file.unlink()
    assert job.checkpoint().name == named(2, 1)


@pytest.mark.parametrize("fault", ["not direct", "slow"])
def test_a_disk_that_is_only_awkward(fault_file, saved_job, fault):
    job = saved_job().train(1)
    expected = job.bits()
    fault_file.write_text(fault)
    job.checkpoint()
    assert not differences(job.train(1).load().bits(), expected)


def test_training_goes_on_past_a_stuck_disk(fault_file, saved_job, tmp_path):
    job = saved_job()
    fault_file.write_text("stuck")
    check_failure(job, tmp_path / "own", "no progress for 0.75 s")
    check_failure(job, tmp_path / "own", "still stuck")
    fault_file.unlink()
    wait_until(lambda: listing(tmp_path / "own") == [named(1, 1)], "the writer to clean up")

    def writes():
        job.start_checkpoint()
        return job.wait().step == 3

    wait_until(writes, "the writer to end")
