"""Checkpoints in a peer's RAM, from which a node with an empty disk resumes."""

import os
import shutil
import signal

import pytest

import gradd
from clusters import MIB, SMALL, alone, assert_same, drive, free_address, parameters
from daemons import wait_until

COPY = 2 * MIB  # of a SMALL job


def periodic(name="run", **more):
    return {"job": name, "config": {"fault_tolerance": {"checkpoint_interval": 2} | more}}


def train(optimizer, steps):
    drive(optimizer, steps)._session.checkpoints.finish()
    return optimizer


def test_a_replaced_node_resumes_without_a_disk(start_lender, start_borrower, caplog):
    lender = start_lender()
    old = start_borrower(lender)
    lost = train(old.optimizer(SMALL, **periodic()), range(5))
    assert lost.stats()["checkpoint"] == f"peer://{lender.address}/step-000000004"
    lender.await_used(COPY)
    old.kill()

    node = start_borrower(lender)
    assert not node.optimizer(SMALL, **periodic("another")).resumed
    with pytest.raises(gradd.Error, match="cannot resume"):  # which must not cost the copy
        node.optimizer([(3,)], **periodic())
    optimizer = node.optimizer(SMALL, **periodic(), resume="must")
    assert f"after step 4, from the checkpoint peer://{lender.address}/" in caplog.text
    assert_same(train(optimizer, range(4, 7)), alone(SMALL, 7))
    lender.await_used(COPY)
    optimizer.close()
    lender.await_used(0)


def test_a_copy_is_whole_or_absent(start_lender, start_borrower, tmp_path):
    lender, crash = start_lender(), tmp_path / "crash"
    old = start_borrower(lender, env={"GRADD_CRASH_FILE": str(crash)})
    optimizer = train(old.optimizer(SMALL, **periodic(max_retries=0)), range(3))
    crash.write_text("checkpoint-copying 1")  # all of its bytes have arrived
    with pytest.raises(gradd.Error, match="max_retries"):
        train(optimizer, [3])
    optimizer.close()
    optimizer = old.optimizer(SMALL, **periodic(max_retries=0))
    assert optimizer.completed_steps == 2

    train(optimizer, [2])._session.close(keep=True)  # it fails again, with no trainer to tell
    wait_until(lambda: "lost its trainer" in old.log(), "the trainer to be missed")
    os.kill(old.ask("jobs")[0]["runner_pid"], signal.SIGKILL)
    wait_until(lambda: old.log().count('job "run" failed') == 2, "the job to fail")
    optimizer = old.optimizer(SMALL, **periodic(max_retries=0))
    assert optimizer.completed_steps == 2
    assert_same(train(optimizer, [2]), alone(SMALL, 3))

    old.process.send_signal(signal.SIGTERM)  # a node that is drained leaves its last step
    assert old.process.wait(60) == 0
    node = start_borrower(lender)
    resumed = node.optimizer(SMALL, **periodic())
    assert_same(resumed, alone(SMALL, 3))
    assert node.gradctl("rm", "run").returncode == 0
    lender.await_used(0)


def test_a_leftover_leaves_its_successors_copy_alone(start_lender, start_borrower):
    lender, names = start_lender(), ("removed", "drained")
    old, node = start_borrower(lender), start_borrower(lender)
    for name in names:
        train(old.optimizer(SMALL, **periodic(name)), range(3))._session.close(keep=True)
    removed, drained = (node.optimizer(SMALL, **periodic(name)) for name in names)
    train(drained, range(2, 5))  # the other has yet to write a copy of its own

    assert old.gradctl("rm", "removed").returncode == 0
    old.process.send_signal(signal.SIGTERM)
    assert old.process.wait(60) == 0
    assert "could NOT be saved" in old.log()
    for optimizer, steps in (removed, 2), (drained, 4):
        optimizer.restore()
        assert optimizer.completed_steps == steps
        assert node.gradctl("rm", optimizer.stats()["name"]).returncode == 0
    lender.await_used(0)


def test_a_copy_that_moves_leaves_none_behind(start_lender, start_borrower, caplog):
    small, lender = start_lender(COPY // MIB), start_lender()
    optimizer = start_borrower(small, lender).optimizer(SMALL, **periodic())
    for step, lent in (0, (COPY, 0)), (2, (0, COPY)), (4, (COPY, 0)):
        train(optimizer, [step, step + 1])
        assert (small.bytes_lent(), lender.bytes_lent()) == lent
    lender.kill()
    optimizer.restore()
    assert f"a peer may have a newer one, but the peer {lender.address}" in caplog.text
    optimizer.close()


def test_a_copy_stands_beside_the_disk(start_lender, start_borrower, tmp_path, caplog):
    full, lender = start_lender(1), start_lender()
    options = periodic(checkpoint_dir=str(tmp_path / "saved"))
    old = start_borrower(full, lender)
    lost = train(old.optimizer(SMALL, **options), range(4))
    newest = lost.stats()["checkpoint"]
    assert (full.bytes_lent(), lender.bytes_lent()) == (0, COPY)
    old.kill()

    shutil.rmtree(newest)
    node = start_borrower(full, lender)
    assert not node.optimizer(SMALL, **periodic(checkpoint_dir=str(tmp_path / "new"))).resumed
    optimizer = node.optimizer(SMALL, **options)
    assert "after step 4, from the checkpoint peer://" in caplog.text

    lender.kill()
    with pytest.warns(UserWarning, match="whole there, but no peer has a copy.*left to lend"):
        train(train(optimizer, range(4, 6)), [6])
    reference = alone(SMALL, 6)
    optimizer.restore()
    assert_same(optimizer, reference)
    optimizer.close()


def test_a_job_is_told_when_it_has_no_copy(start_node, caplog):
    with pytest.raises(gradd.Error, match="needs a checkpoint_dir, or a daemon with peers"):
        gradd.AdamW(parameters(SMALL), **periodic())
    absent = free_address()
    node = start_node(peers=[absent])
    with pytest.raises(gradd.Error, match="only a named job"):
        node.optimizer(SMALL, **periodic(None))
    with pytest.raises(gradd.Error, match=f"must.*the peer {absent} is down"):
        node.optimizer(SMALL, **periodic(), resume="must")
    optimizer = node.optimizer(SMALL, **periodic())
    assert f"unless a copy is out of reach: the peer {absent} is down" in caplog.text
    with pytest.warns(UserWarning, match=f"step 2 in a peer's RAM: the peer {absent} is down"):
        train(train(optimizer, range(2)), [2])
    optimizer.close()
