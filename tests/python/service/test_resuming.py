"""A named job outlives its trainer, and a new one takes it up."""

import os
import signal

import pytest
from generated_client import Code, Refused, ask, fill, groups, job_names, pb, pool_use, tensor

from daemons import wait_until


def leave(daemon, session):
    session.cut()
    wait_until(lambda: ask(daemon, "GetJob", session.name).state != "attached", "the job's trainer")


@pytest.mark.parametrize("share", [False, True])
def test_a_resumed_job_goes_on_like_one_that_was_never_left(start_daemon, new_session, share):
    daemon = start_daemon()
    config = {
        "precision": {"loss_scale": "dynamic"},
        "memory": {"gradient_accumulation": {"accumulation_steps": 2}},
    }
    first, twin = (fill(new_session().open(name, config=config, share=share)) for name in "ab")
    gradient = first.read(0, "gradient")
    for session in first, twin:
        for step in range(3):
            session.write(0, "gradient", gradient)
            answer = session.step(overflow=step == 0)
    first.call(write=pb.Write(buffer="gradient", data=bytes(40)))  # half delivered
    leave(daemon, first)

    second = new_session().open("a", config=config, share=share)
    assert (second.opened.resumed, second.opened.progress) == (True, answer.progress)
    second.declare(tensor(100, name="w"))
    if not share:
        with pytest.raises(Refused, match="only 0 of the 400 bytes"):
            second.step()
    for session in second, twin:
        session.write(0, "gradient", gradient)
    assert second.step() == twin.step()
    assert second.contents() == twin.contents()
    assert "is resumed after 3 steps" in daemon.log()


@pytest.mark.parametrize(
    ("tensors", "difference"),
    [
        ([tensor(4, 5, name="v"), tensor(3, name="b")], 'tensor 0 is "v", but was "w"'),
        ([tensor(5, 4, name="w"), tensor(4, name="b")], r"the shape \[5, 4\], but had \[4, 5\]"),
        ([tensor(4, 5, name="w", order=[1, 0])], '"w" has its dimensions in another order'),
        ([tensor(4, 5, name="w", dtype=pb.DTYPE_BFLOAT16)], '"w" is bfloat16 .* was float32'),
        ([tensor(4, 5, name="w", group=1)], '"w" is in group 1, but was in 0'),
        ([tensor(4, 5, name="w")], '"b" is missing'),
        ([tensor(4, 5, name="w"), tensor(3, name="b"), tensor(1, name="c")], '"c" is new'),
    ],
)
def test_a_different_model_is_refused_with_its_first_difference(
    start_daemon, new_session, tensors, difference
):
    daemon = start_daemon()
    right = [tensor(4, 5, name="w"), tensor(3, name="b")]
    first = new_session().open("run", share=True)
    first.declare(*right)
    first.step()
    before = first.contents()
    leave(daemon, first)

    second = new_session().open("run", share=True)
    second.hypers = [{}, {}]
    with pytest.raises(Refused, match=f'cannot resume job "run": .*{difference}'):
        second.declare(*tensors)
    with pytest.raises(Refused, match='"w" has not been declared'):
        second.step()
    second.declare(*right)
    assert second.contents() == before


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"rule": "adam"}, "the rule is adam, but was adamw"),
        ({"config": {"precision": {"loss_scale": 8}}}, 'loss_scale is 8, but was "none"'),
        ({"share": False}, "share_memory has changed"),
    ],
)
def test_changed_settings_are_refused(start_daemon, new_session, options, difference):
    daemon = start_daemon()
    first = fill(new_session().open("run", share=True))
    first.step()
    leave(daemon, first)
    with pytest.raises(Refused, match=difference):
        new_session().open("run", **{"share": True} | options)
    assert new_session().open("run", share=True).opened.resumed


@pytest.mark.parametrize("why", ["asked", "never stepped", "half loaded"])
def test_what_cannot_or_must_not_be_resumed_is_replaced(start_daemon, new_session, why):
    daemon = start_daemon()
    first = fill(new_session().open("run"))
    if why != "never stepped":
        first.step()
    if why == "half loaded":
        first.call(restore=pb.Progress(completed_steps=7))
    leave(daemon, first)
    opened = new_session().open("run", rule="sgd", start_afresh=why == "asked").opened
    assert (opened.resumed, opened.progress.completed_steps) == (False, 0)
    assert (job_names(daemon), pool_use(daemon)) == (["run"], 0)


@pytest.mark.parametrize("afresh", [False, True])
def test_a_second_live_trainer_is_refused(start_daemon, new_session, new_trainer, afresh):
    start_daemon()
    trainer = new_trainer("run")
    with pytest.raises(Refused, match=rf"live trainer \(pid {trainer.pid}\)") as refusal:
        new_session().open("run", share=True, start_afresh=afresh)
    assert refusal.value.code == Code.ALREADY_EXISTS


def test_a_new_trainer_waits_for_a_dead_ones_last_step(start_daemon, new_session, new_trainer):
    daemon = start_daemon()
    trainer = new_trainer("run")
    runner, before = ask(daemon, "GetJob", "run").runner_pid, pool_use(daemon)
    os.kill(runner, signal.SIGSTOP)
    trainer.stdin.write("session.hypers[0].update(amsgrad=1) or session.step()\n")
    wait_until(lambda: pool_use(daemon) > before, "the step to begin")
    trainer.kill()
    trainer.wait()
    second = new_session()
    second.send(open=pb.Open(name="run", rule="adamw", share_memory=True))
    assert ask(daemon, "GetJob", "run").completed_steps == 1
    os.kill(runner, signal.SIGCONT)
    assert second.receive().progress.completed_steps == 2


def test_a_record_is_committed_with_its_step(start_daemon, new_session):
    daemon = start_daemon()
    first = fill(new_session().open("run", share=True))
    before = pool_use(daemon)
    room = first.call(reserve=pb.Reserve(size=64))
    assert (pool_use(daemon) - before, first.call(reserve=pb.Reserve(size=8))) == (64, room)
    os.pwrite(first.fds[pb.REGION_STATE], b"mine", room.offset)
    first.step(record=pb.Span(offset=room.offset, size=4))
    for wrong in (0, 4), (room.offset + 61, 4), (room.offset, 2**64 - 1):
        with pytest.raises(Refused, match="send Reserve first"):
            first.step(record=pb.Span(offset=wrong[0], size=wrong[1]))
    with pytest.raises(Refused, match="is full"):
        first.call(reserve=pb.Reserve(size=2**63))
    first.call(declare=pb.Declare(groups=groups({}), tensors=[tensor(9)]))
    leave(daemon, first)

    second = new_session().open("run", share=True)
    record = second.opened.progress.record
    assert os.pread(second.fds[pb.REGION_STATE], record.size, record.offset) == b"mine"
    second.declare(tensor(100, name="w"))
    assert second.step().updated  # the later declaration was never stepped, and is not needed


def test_gradctl_shows_how_long_a_job_is_kept(start_daemon, new_session):
    daemon = start_daemon(config={"retention": "3h"})
    first = fill(new_session().open("run"))
    first.step()
    assert daemon.ask("job", "run")["retention_seconds"] == 0
    leave(daemon, first)
    assert daemon.ask("job", "run")["retention_seconds"] == pytest.approx(3 * 3600, abs=100)
    heading, row = daemon.gradctl("jobs").stdout.splitlines()
    assert (heading.endswith("KEPT FOR"), row.endswith((" 3 h", " 2.99 h"))) == (True, True)
    new_session().open("run")
    assert daemon.ask("job", "run")["retention_seconds"] == 0


@pytest.mark.parametrize("ending", ["retention", "SIGTERM"])
@pytest.mark.parametrize("writable", [True, False])
def test_a_job_is_saved_before_it_is_let_go(start_daemon, new_session, tmp_path, ending, writable):
    daemon = start_daemon(config={"retention": 0 if ending == "retention" else 100})
    folder = tmp_path / "saved"
    if not writable:
        folder.write_text("in the way")
    config = {"fault_tolerance": {"checkpoint_dir": str(folder)}}
    session = fill(new_session().open("run", config=config))
    session.step()
    session.cut()
    if ending == "SIGTERM":
        daemon.process.terminate()
        assert daemon.process.wait(60) == 0
    outcome = "is saved in" if writable else "could NOT be saved in"
    wait_until(lambda: f"{outcome} {folder}" in daemon.log(), "the last checkpoint")
    if writable:
        assert [path.name.endswith("1") for path in folder.iterdir()] == [True]
    else:
        assert 'a checkpoint of job "run"' in daemon.log()
