"""The torch.optim.Optimizer that every rule shares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypedDict, TypeVar, overload

import torch
from torch.optim.optimizer import ParamsT

from . import _state_dict
from ._errors import Error, InvalidArgumentError
from ._job import Config, Job, read_config
from ._native import Progress
from ._parameters import ChangedError, Group, Parameters
from ._state import State
from ._store import Store

Loss = TypeVar("Loss", torch.Tensor, float)


class Options(TypedDict, total=False):
    """The keyword arguments that every optimizer takes beside its namesake's."""

    job: str | None
    max_grad_norm: float | None
    config: Config | None
    resume: Literal["auto", "never", "must"]
    offload: bool | Literal["auto"]


@dataclass(frozen=True)
class StepResult:
    """What a step did. One that only accumulates has neither updated nor skipped."""

    grad_norm: float | None
    """After unscaling and before clipping; None unless clipping or loss scaling measured it."""
    updated: bool
    skipped: bool
    loss_scale: float
    """For the next step."""


def _check_options(options: Options) -> None:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    name = options.get("job")
    if name is not None and not (isinstance(name, str) and name and "\0" not in name):
        raise InvalidArgumentError(f"job must be a name, or None, not {name!r}")
    if options.get("offload", "auto") not in ("auto", True, False):
        raise InvalidArgumentError(
            f"offload must be 'auto', True or False, not {options['offload']!r}"
        )
    if options.get("resume", "auto") not in ("auto", "never"):
        raise InvalidArgumentError(
            f"resume must be 'auto' or 'never', not {options['resume']!r}: this version of gradd "
            "cannot resume a job; use load_state_dict()"
        )


class Optimizer(torch.optim.Optimizer):
    """An optimizer whose state and arithmetic live in the daemon. See docs/pytorch.md."""

    _rule: ClassVar[str]
    _hypers: ClassVar[tuple[str, ...]]  # a group's keys; "betas" stands for beta1 and beta2
    _slots: ClassVar[Mapping[str, str | None]]  # each with the option that needs it, if any
    _lists_step: ClassVar[bool] = True

    # GradScaler then calls step() even after an overflow, so completed_steps follows the data.
    _step_supports_amp_scaling = True

    resumed = False

    def __init__(self, params: ParamsT, defaults: dict[str, Any], options: Options) -> None:
        _check_options(options)
        self.max_grad_norm = options.get("max_grad_norm")
        self._name = options.get("job")
        self._config = read_config(options.get("config"))
        try:
            super().__init__(params, defaults)
        except ValueError as cause:
            raise InvalidArgumentError(*cause.args) from None
        self._open()

    def _open(self) -> None:
        self._job = Job(self._rule, self._name, self._config)
        self._parameters = Parameters(self._job)
        start = self.defaults.get("initial_accumulator_value", 0)
        self._store = Store(self._slots, self._lists_step, start)
        self._sent: dict[int, dict[str, float]] = {}
        self._unpublished: int | None = None
        try:
            self._bind(self.param_groups)
        except BaseException:
            self.close()
            raise

    @property
    def max_grad_norm(self) -> float | None:
        """The global norm that gradients are clipped to. It may be changed between steps."""
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        if value is not None and not (isinstance(value, int | float) and value > 0):
            raise InvalidArgumentError(f"max_grad_norm must be above 0, or None, not {value!r}")
        self._max_grad_norm = value

    def _values(self, group: Group) -> dict[str, float]:
        """A group's hyperparameters, under the daemon's names."""
        values = {}
        for key in self._hypers:
            try:
                if key == "betas":
                    values["beta1"], values["beta2"] = map(float, group[key])
                else:
                    values[key] = float(group[key])
            except (KeyError, TypeError, ValueError, RuntimeError):
                wanted = "two numbers" if key == "betas" else "a number"
                raise InvalidArgumentError(
                    f"{key} must be {wanted}, not {group.get(key)!r}"
                ) from None
        if group.get("differentiable") or group.get("capturable"):
            raise InvalidArgumentError(
                "a step in another process is neither differentiable nor capturable; leave both "
                "False, or use torch.optim"
            )
        return values

    def _send(self, groups: list[Group]) -> None:
        for index, group in enumerate(groups):
            values, sent = self._values(group), self._sent.get(index, {})
            if values != sent:
                for name, value in values.items():
                    if sent.get(name) != value:
                        self._job.set(index, name, value)
                self._sent[index] = values

    def _note_options(self) -> None:
        """The daemon has accepted what was sent, and keeps the optional state that it needs."""
        for option in filter(None, self._slots.values()):
            for index, values in self._sent.items():
                if values[option]:
                    self._store.options[index].add(option)

    def _bind(self, groups: list[Group], also: frozenset[int] = frozenset()) -> None:
        self._send(groups)
        self._parameters.bind(groups, also)
        self._note_options()

    def _settle(self) -> None:
        """Finish the last step, which a signal may have cut short."""
        self._job.check()
        if self._job.interrupted:
            self._job.wait()
        if self._unpublished is not None:
            if self._job.progress.completed_updates != self._unpublished:
                self._parameters.publish()
            self._unpublished = None

    def _gather(self) -> list[int]:
        self._send(self.param_groups)
        try:
            return self._parameters.gather(self.param_groups)
        except ChangedError:
            if self.completed_steps or self._store.holds_state(self._parameters):
                raise
        # The model was converted after the optimizer was made. There is nothing to lose yet.
        self.close()
        self._open()
        return self._parameters.gather(self.param_groups)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @torch._disable_dynamo
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Take one step with whatever each ``p.grad`` holds now. Gradients are only read."""
        self._settle()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._store.snapshots.freeze()
        ready = self._gather()

        overflow = bool(getattr(self, "found_inf", False))
        scale = None if overflow else getattr(self, "grad_scale", None)
        # To the daemon, 0 means no scale: one that has collapsed to 0 must be refused instead.
        gradient_scale = 0.0 if scale is None else float(scale) or float("nan")
        self._unpublished = self._job.progress.completed_updates
        try:
            self._job.step(ready, self._max_grad_norm or 0.0, gradient_scale, overflow)
            self._note_options()
        finally:
            if not self._job.interrupted:
                self._settle()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._job.interrupted:
            self._settle()
        super().zero_grad(set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if hasattr(self, "_job"):
            try:
                self._settle()
                self._bind(self.param_groups)
            except Error:
                self.param_groups.pop()
                self._forget_group(len(self.param_groups))
                raise

    def _forget_group(self, index: int) -> None:
        """libgradd keeps sending a refused group's values, so they are made harmless."""
        if index in self._sent:
            self._send([*self.param_groups[:index], self.param_groups[0]])

    def scale(self, loss: Loss) -> Loss:
        """Multiply a loss by the job's present loss scale."""
        self._settle()
        scale: float = self._job.progress.loss_scale
        return loss * scale

    @property
    def completed_steps(self) -> int:
        """Committed calls of `step`, skipped and accumulating ones included."""
        return int(self._progress().completed_steps)

    @property
    def completed_updates(self) -> int:
        """The steps that changed the weights."""
        return int(self._progress().completed_updates)

    @property
    def last_step(self) -> StepResult:
        progress = self._progress()
        norm = progress.grad_norm if progress.inspected else None
        return StepResult(norm, progress.updated, progress.skipped, progress.loss_scale)

    def _progress(self) -> Progress:
        if self._job.interrupted:
            self._settle()
        return self._job.progress

    def _accumulates(self) -> bool:
        return any(binding.find("accumulated") for binding in self._parameters.bindings.values())

    def stats(self) -> dict[str, Any]:
        """What ``gradctl job NAME --json`` prints."""
        return self._job.describe()

    def close(self) -> None:
        """End the job and free its memory. The model keeps its weights."""
        try:
            self._settle()
        except Error:
            pass  # there is then nothing to finish, and the rest must still be freed
        self._job.close()
        self._store = Store(self._slots, self._lists_step, 0)
        self._parameters.release()

    @property  # type: ignore[override]
    def state(self) -> State:
        return State(self)

    @state.setter
    def state(self, entries: Mapping[Any, Any]) -> None:
        if hasattr(self, "_job"):
            replacement = {key: dict(entry) for key, entry in entries.items()}
            self.state.update({key: {} for key in self.state} | replacement)

    def _prepare_entries(
        self, groups: list[Group], entries: Mapping[Any, Mapping[str, Any]], *, merge: bool
    ) -> None:
        """Check the entries and make room for them, without changing any state."""
        self._settle()
        self._bind(groups, frozenset(id(key) for key, entry in entries.items() if entry))
        roomy = [dict(group) for group in groups]
        for parameter, entry in entries.items():
            if binding := self._parameters.find(parameter):
                self._store.check(binding, entry, merge=merge)
                roomy[binding.group].update(dict.fromkeys(self._store.options_needed(entry), 1))
        self._bind(roomy)

    def _write_entries(self, entries: Mapping[Any, Mapping[str, Any]], *, merge: bool) -> None:
        for parameter, entry in entries.items():
            if binding := self._parameters.find(parameter):
                self._store.write(binding, entry, merge=merge)

    def _load_entries(self, entries: Mapping[Any, Any], *, merge: bool = False) -> None:
        self._prepare_entries(self.param_groups, entries, merge=merge)
        self._write_entries(entries, merge=merge)

    @torch._disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        """A snapshot that the namesake can load. It is copied only if kept past the next step."""
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        self._settle()
        keys = [parameter for group in self.param_groups for parameter in group["params"]]
        keys += [key for key in self._store.extras if not isinstance(key, torch.Tensor)]
        entries = self._store.export({key: self._parameters.find(key) for key in keys})
        saved = _state_dict.pack(self.param_groups, entries, self._job.progress)
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            saved = post_hook(self, saved) or saved
        return saved

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this optimizer's or its namesake's state, all or nothing. It stays in fp32."""
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = dict(state_dict)
            state_dict = pre_hook(self, state_dict) or state_dict
        saved = _state_dict.unpack(state_dict, self.param_groups)
        groups = [self.defaults | group | self._loaded_overrides() for group in saved.groups]
        self._prepare_entries(groups, saved.entries, merge=False)
        self._job.restore(_state_dict.unpack_progress(state_dict, self._job.progress.loss_scale))

        self._store.snapshots.accept_changes()
        self._store.extras.clear()
        self._store.extras.update(saved.others)
        self._write_entries(saved.entries, merge=False)
        self.param_groups = groups
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _loaded_overrides(self) -> Group:
        """Saved settings that say how an optimizer ran rather than what it computed."""
        return {key: False for key in ("capturable", "differentiable") if key in self.defaults}

    def __getstate__(self) -> dict[str, Any]:
        """A copy, or an unpickled optimizer, gets an unnamed job of its own."""
        kept = ("defaults", "param_groups", "_max_grad_norm", "_config")
        return {name: getattr(self, name) for name in kept} | {"_saved": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "_saved"})
        self._name = None
        self._open()
        self.load_state_dict(state["_saved"])
