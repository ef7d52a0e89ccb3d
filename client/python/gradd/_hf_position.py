"""Where Hugging Face's Trainer is in its loop, as each step commits it.

A step is committed before Trainer has counted it, stepped the scheduler, logged, evaluated or
saved. So a resumed loop *rehearses* that step: it fetches the batches and computes nothing, and in
place of the optimizer's step all is put back as it was then. The rest is Trainer's own code.
"""

import dataclasses
import json
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState

from . import _groups, _random, _tree
from ._errors import InvalidArgumentError
from ._tracked import Tracked

# What decides the batches, the schedule or the updates, and is not the optimizer's argument.
_ARGUMENTS = (
    "gradient_accumulation_steps",
    "max_grad_norm",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "seed",
    "data_seed",
    "dataloader_drop_last",
)
_COUNTERS = (
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "current_flos",
)
_NOT_KEPT = ("log_history", "stateful_callbacks", "trial_name", "trial_params")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


class Position(Tracked):
    schedules = True

    def __init__(self, trainer: transformers.Trainer) -> None:
        super().__init__(trainer)
        self.kind = "gradd.hf.Trainer"
        self.rehearsal: dict[str, Any] | None = None  # the step that was committed last
        self._settings: dict[str, str] = {}
        self._epoch: dict[str, Any] = {}
        self._random_before_batches = b""
        self._captured = b""
        self._logs = bytearray()  # a line of JSON each, so that a step encodes only the new ones
        self._logged = 0

    def save(self) -> Any:
        return [self._captured, self._logs]

    def load(self, state: Any) -> None:
        self._captured, self._logs = state
        self._logged = self._logs.count(b"\n")
        self.rehearsal = _tree.decode(self._captured) if self._captured else None

    def begin_training(self, max_steps: int, updates_per_epoch: int) -> tuple[int, int] | None:
        """Returns the epoch to resume in, and how many of its batches to skip."""
        args = self.target.args
        settings = {name: getattr(args, name, None) for name in _ARGUMENTS} | {
            "the batch size": self.target._train_batch_size,
            "the number of steps": max_steps,
            "the number of steps in an epoch": updates_per_epoch,
        }
        self._settings = {name: str(getattr(it, "value", it)) for name, it in settings.items()}
        if self.rehearsal is None:
            self._logs, self._logged = bytearray(), 0
            return None
        for name, before in self.rehearsal["settings"].items():
            if (now := self._settings.get(name, before)) != before:
                raise InvalidArgumentError(f"{name} is {now}, but was {before}")
        self._restore_state(self.rehearsal)
        self._epoch = self.rehearsal["epoch"]
        updates = self.target.state.global_step - self._epoch["first_step"]
        batches = 0 if args.ignore_data_skip else updates * args.gradient_accumulation_steps
        return self._epoch["number"], batches

    def begin_epoch(self, number: int, batches_skipped: int) -> None:
        """A sampler may draw the epoch's order from the global generators."""
        if self.rehearsal is not None:
            _random.load(_tree.decode(self._epoch["random"]))
            return
        updates = batches_skipped // self.target.args.gradient_accumulation_steps
        first_step = self.target.state.global_step - updates
        random = _tree.encode(_random.save())
        self._epoch = {"number": number, "first_step": first_step, "random": random}

    def begin_batches(self) -> None:
        self._random_before_batches = _tree.encode(_random.save())

    def rewind_to_batches(self) -> None:
        assert self.rehearsal
        _random.load(_tree.decode(self.rehearsal["random_before_batches"]))

    def _callbacks(self) -> list[Any]:
        callbacks = self.target.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, ExportableState)]

    def capture(self) -> None:
        """Just before the optimizer's step."""
        trainer, state = self.target, self.target.state
        for entry in state.log_history[self._logged :]:
            self._logs += json.dumps(entry, default=_plain).encode() + b"\n"
        self._logged = len(state.log_history)
        fields = (field.name for field in dataclasses.fields(state))
        position = {
            "settings": self._settings,
            "epoch": self._epoch,
            "state": {name: getattr(state, name) for name in fields if name not in _NOT_KEPT},
            "counters": {name: getattr(trainer, name) for name in _COUNTERS},
            "loss": trainer._tr_loss,
            "scheduler": trainer.lr_scheduler.state_dict(),
            "groups": [_groups.values(group) for group in trainer.optimizer.param_groups],
            "callbacks": {type(it).__name__: it.state()["attributes"] for it in self._callbacks()},
            "random_before_batches": self._random_before_batches,
            "random": _random.save(),
        }
        self._captured = _tree.encode(position, "Trainer's position")

    def _restore_state(self, position: dict[str, Any]) -> None:
        state = self.target.state
        vars(state).update(position["state"])
        state.log_history = [json.loads(line) for line in self._logs.splitlines()]

    def end_rehearsal(self) -> None:
        """In place of the optimizer's step."""
        trainer, position, self.rehearsal = self.target, self.rehearsal, None
        assert position
        self._restore_state(position)
        vars(trainer).update(position["counters"])
        trainer._tr_loss.copy_(position["loss"])
        trainer.lr_scheduler.load_state_dict(position["scheduler"])
        for group, saved in zip(trainer.optimizer.param_groups, position["groups"], strict=True):
            _groups.assign(group, saved)
        for callback in self._callbacks():
            vars(callback).update(position["callbacks"].get(type(callback).__name__, {}))
        _random.load(position["random"])
