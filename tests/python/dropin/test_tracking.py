"""opt.track, and the calls that follow a step."""

import gc
import io
import pickle

import pytest
import torch
from resuming import PARTS, Run, assert_identical, assert_survives, crash, new_name
from torch import nn
from torch.optim import lr_scheduler
from twins import accumulating, drive, noise, parameters

import gradd

# The second is from inside torch 2.8's SequentialLR.
pytestmark = pytest.mark.filterwarnings("error", "ignore:The epoch parameter")

SCHEDULES = {
    "one cycle": lambda it: lr_scheduler.OneCycleLR(it, 0.1, total_steps=12),
    "multi-step": lambda it: lr_scheduler.MultiStepLR(it, [2, 5, 5]),
    "lambda": lambda it: lr_scheduler.LambdaLR(it, lambda step: 1 / (1 + step)),
    "sequential": lambda it: lr_scheduler.SequentialLR(
        it, [lr_scheduler.LinearLR(it, 0.1), lr_scheduler.CosineAnnealingLR(it, 6)], [4]
    ),
    "chained": lambda it: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ConstantLR(it, 0.5, 3), lr_scheduler.ExponentialLR(it, 0.9)]
    ),
}


@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_scheduler_that_follows_each_step(kind):
    class Scheduled(Run):
        def schedule(self):
            return SCHEDULES[kind](self.optimizer)

        def tracked(self):
            return self.model, self.scheduler, *getattr(self.scheduler, "_schedulers", ())

    assert_survives(Scheduled, (0, "step"), (2, "epilogue"), (3, "step"), (6, "backward"))


def test_a_learning_rate_that_is_a_tensor():
    class Tensorial(Run):
        def make(self, **options):
            return super().make(lr=torch.tensor(0.01), **options)

    assert_survives(Tensorial, (2, "step"), (4, "epilogue"))


class PerUpdate(Run):
    total = 14

    def backward(self, loss):
        super().backward(loss * (torch.inf if self.optimizer.completed_steps == 6 else 1))

    def epilogue(self, step):
        if self.optimizer.last_step.updated:
            self.scheduler.step()


def test_a_scheduler_that_follows_each_update():
    crashes = [(step, "step") for step in range(1, 13)]
    assert_survives(PerUpdate, *crashes, config=accumulating(2), max_grad_norm=1)


class PerEpoch(Run):
    total = 12

    def epilogue(self, step):
        if step % 3 == 2:
            self.scheduler.step()


@pytest.mark.parametrize("part", PARTS)
def test_a_scheduler_that_follows_each_epoch(part):
    first = 1 if part in ("forward", "backward") else 3
    assert_survives(PerEpoch, *((step, part) for step in range(first, 10)))


def test_a_call_that_is_made_for_the_script_is_said_aloud(caplog):
    job = new_name()
    crash(PerEpoch, job, (8, "step"))
    PerEpoch(job).optimizer.close()
    assert "the crash came before ExponentialLR.step() after step 9" in caplog.text


def test_a_module_that_the_optimizer_does_not_train_keeps_its_parameters():
    def run(job, stop):
        torch.manual_seed(0)
        model = nn.Linear(3, 3)
        average = torch.optim.swa_utils.AveragedModel(model)
        optimizer = gradd.SGD(model.parameters(), lr=0.1, job=job)
        optimizer.track(model, average)
        for step in range(optimizer.completed_steps, stop):
            average.update_parameters(model)
            drive(optimizer, [step])
        if stop == 6:
            optimizer.close()
        return average.state_dict()

    run(job := new_name(), 3)
    gc.collect()
    torch.testing.assert_close(run(job, 6), run(new_name(), 6), rtol=0, atol=0)


def test_a_guess_is_said_aloud(caplog):
    job = new_name()
    crash(PerEpoch, job, (1, "step"))
    PerEpoch(job).optimizer.close()
    assert "cannot tell yet whether ExponentialLR.step() after step 2 was due" in caplog.text


def test_a_scheduler_that_comes_between_forward_and_backward():
    class Early(Run):
        def backward(self, loss):
            if self.optimizer.completed_steps:
                self.scheduler.step()
            super().backward(loss)

        def epilogue(self, step):
            pass

    assert_survives(Early, (2, "backward"), (3, "backward"), (5, "step"), (7, "backward"))


class Plateau(Run):
    total = 12

    def __init__(self, *arguments):
        super().__init__(*arguments)
        if self.scheduler in self.optimizer.overdue:
            self.epilogue(self.optimizer.completed_steps - 1)
        assert not self.optimizer.overdue

    def schedule(self):
        return lr_scheduler.ReduceLROnPlateau(self.optimizer, "max", factor=0.5, patience=0)

    def epilogue(self, step):
        if step % 2:
            with torch.no_grad():
                self.scheduler.step(self.model.eval()(noise((8, 6), 99)).square().mean())
            self.model.train()


@pytest.mark.parametrize("part", ["step", "epilogue"])
def test_a_scheduler_that_needs_a_metric(caplog, part):
    assert Plateau().finish()["rates"][0] < 0.005
    assert_survives(Plateau, *((step, part) for step in range(2, 10)))
    assert ("needs an argument" in caplog.text) == (part == "step")


def test_grad_scalers_update_is_neither_lost_nor_repeated():
    class Scaling(Run):
        def tracked(self):
            self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
            return self.model, self.scheduler, self.scaler

        def backward(self, loss):
            overflows = self.optimizer.completed_steps == 4
            self.scaler.scale(loss * (torch.inf if overflows else 1)).backward()

        def step(self):
            self.scaler.step(self.optimizer)

        def epilogue(self, step):
            self.scaler.update()
            self.scheduler.step()

        def finish(self):
            return super().finish() | {"scaler": self.scaler.state_dict()}

    assert_survives(Scaling, (1, "step"), (2, "epilogue"), (4, "step"), (6, "backward"))


class Box:
    def __init__(self, content=0):
        self.content = content

    def state_dict(self):
        return {"content": self.content}

    def load_state_dict(self, state):
        self.content = state["content"]


class Queue(nn.Module):
    """A buffer that grows, one that does not persist, and extra state."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.calls = 0

    def forward(self, x):
        self.seen = torch.cat([self.seen, x.detach().mean()[None]])
        self.calls += 1
        return x * self.calls + self.seen.sum()

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


def test_other_objects_in_several_calls():
    class Boxed(Run):
        def network(self):
            return super().network().append(Queue())

        def tracked(self):
            self.boxes = Box(1), Box(2)
            self.optimizer.track(self.boxes[0], self.model)
            torch.rand(1)
            return self.scheduler, self.boxes[1], self.model

        def loss(self, step):
            self.boxes[step % 2].content += torch.rand(())
            return super().loss(step) * self.boxes[0].content / self.boxes[1].content

    assert_survives(Boxed, (2, "step"), (5, "backward"))


def test_what_cannot_be_tracked_is_refused_by_name():
    optimizer = gradd.AdamW(parameters())
    for target, message in [
        (3, "cannot track a int"),
        (optimizer, "in its own job"),
        (Box([0, {"f": len}]), r"Box.state_dict\(\)\['content'\]\[1\]\['f'\] is a builtin"),
    ]:
        with pytest.raises(gradd.InvalidArgumentError, match=message):
            optimizer.track(target)


def test_state_that_becomes_unfit_refuses_the_step():
    box, optimizer = Box(), gradd.AdamW(parameters(), job=new_name())
    optimizer.track(box)
    box.content = object()
    with pytest.raises(gradd.InvalidArgumentError, match="'content'"):
        drive(optimizer, [0])
    assert optimizer.completed_steps == 0
    optimizer.close()


def test_tracking_must_be_as_it_was():
    def other_buffers(run):
        run.model[1].register_buffer("more", torch.zeros(1))
        return run.model, run.scheduler

    def older_schedule(run):
        older = run.scheduler.state_dict()
        run.optimizer.track(run.model, run.scheduler)
        run.scheduler.load_state_dict(older)
        return ()

    job = new_name()
    crash(Run, job, (3, "epilogue"))
    for tracked, message in [
        (lambda run: (run.model,), "it tracked a ExponentialLR"),
        (lambda run: (run.model, run.scheduler, Box()), "this Box was not tracked"),
        (other_buffers, "buffer '1.more' is new"),
        (older_schedule, "the ExponentialLR was overwritten"),
    ]:
        with pytest.raises(gradd.InvalidArgumentError, match=message):
            type("Other", (Run,), {"tracked": tracked})(job).train()
    assert_identical(Run(job, 1).finish(), Run().finish())


def test_a_scheduler_that_is_not_tracked_is_warned_of():
    class Forgetful(Run):
        def tracked(self):
            return (self.model,)

    job = new_name()
    crash(Forgetful, job, (3, "epilogue"))
    with pytest.warns(UserWarning, match="scheduler is not tracked"):
        Forgetful(job).finish()


def test_a_rate_that_is_not_restored_is_warned_of():
    job = new_name()
    optimizer = gradd.SGD(parameters(), lr=0.1, job=job)
    drive(optimizer, [0])
    optimizer.param_groups[0]["lr"] = 0.01
    drive(optimizer, [1])
    del optimizer
    optimizer = gradd.SGD(parameters(), lr=0.1, job=job)
    with pytest.warns(UserWarning, match=r"lr was 0\.01 when the job stopped, and is 0\.1 again"):
        drive(optimizer, [2])
    optimizer.close()


def test_tracked_objects_can_still_be_saved():
    run = PerEpoch(new_name()).train(stop=1)
    torch.save(run.scheduler.state_dict(), io.BytesIO())
    assert b"gradd" not in pickle.dumps(run.model)
    run.optimizer.close()
    assert not torch.nn.modules.module._global_forward_pre_hooks
