"""One optimizer's job, with its parameters and its state, kept in step with each other."""

import contextlib
from collections.abc import Mapping
from typing import Any

from ._errors import Error
from ._job import Job
from ._native import Progress
from ._parameters import Parameters
from ._rule import Group, Rule
from ._store import Store

Entries = Mapping[Any, Mapping[str, Any]]


class Session:
    """Everything that an optimizer does to its job. The groups stay the optimizer's."""

    def __init__(
        self, rule: Rule, name: str | None, config: bytes, offload: object, start: float | None
    ) -> None:
        """``start`` is Adagrad's initial_accumulator_value, which holds for every group."""
        self._rule = rule
        self._constants = {} if start is None else {"initial_accumulator_value": start}
        self._sent: list[dict[str, float]] = []
        self._options = [option for option in rule.slots.values() if option]
        self._unpublished: int | None = None
        self.job = Job(rule.name, name, config, offload)
        self.parameters = Parameters(self.job)
        self.store = Store(rule, start or 0.0)

    def send(self, groups: list[Group]) -> None:
        """Set the hyperparameters of the next request, which is when the daemon checks them."""
        wanted = [self._rule.values(group) | self._constants for group in groups]
        if wanted == self._sent:
            return
        # libgradd goes on sending a group that was refused or removed, so it is made harmless.
        wanted += [dict.fromkeys(values, 0.0) for values in self._sent[len(wanted) :]]
        self._sent += [{} for _ in wanted[len(self._sent) :]]
        for index, (values, sent) in enumerate(zip(wanted, self._sent, strict=True)):
            for name, value in values.items():
                if sent.get(name) != value:
                    sent.pop(name, None)  # unknown, should a signal come between these lines
                    self.job.set(index, name, value)
                    sent[name] = value

    def _note_options(self) -> None:
        """The daemon has accepted what was sent, and keeps the optional state that it needs."""
        for option in self._options:
            for index, values in enumerate(self._sent):
                if values.get(option):
                    self.store.options[index].add(option)

    def bind(self, groups: list[Group], also: frozenset[int] = frozenset()) -> None:
        self.settle()
        self.send(groups)
        self.parameters.bind(groups, also)
        self._note_options()

    def step(
        self, ready: list[int], max_grad_norm: float, gradient_scale: float, overflow: bool
    ) -> None:
        self._unpublished = self.job.progress.completed_updates
        try:
            self.job.step(ready, max_grad_norm, gradient_scale, overflow)
        finally:
            if not self.job.interrupted:
                self._publish()

    def settle(self) -> None:
        """Finish the last step, which a signal may have cut short."""
        self.job.check()
        if self.job.interrupted:
            self.job.wait()
        if self._unpublished is not None:
            self._publish()

    def _publish(self) -> None:
        if self.job.progress.completed_updates != self._unpublished:
            self._note_options()
            self.parameters.publish()
        self._unpublished = None

    def is_untouched(self) -> bool:
        """Whether a new job would serve as well as this one."""
        return not (self.job.progress.completed_steps or self.store.holds_state(self.parameters))

    def load(
        self,
        groups: list[Group],
        entries: Entries,
        *,
        merge: bool = False,
        saved_groups: list[Group] | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Write entries of state, or else refuse them and change nothing.

        ``saved_groups``, which are to replace ``groups``, and ``progress`` are checked with them.
        """
        self.settle()
        roomy = [dict(group) for group in saved_groups or groups]
        self.send(roomy)
        self.parameters.bind(groups, frozenset(id(key) for key, entry in entries.items() if entry))
        found = [
            (binding, entry)
            for parameter, entry in entries.items()
            if (binding := self.parameters.find(parameter))
        ]
        for binding, entry in found:
            self.store.check(binding, entry, merge=merge)
            if binding.group < len(roomy):
                roomy[binding.group].update(dict.fromkeys(self.store.options_needed(entry), 1))
        self.send(roomy)
        self.job.declare([])
        if progress is not None:
            self.job.restore(progress)
            self.store.snapshots.accept_changes()
            self.store.extras.clear()
        self._note_options()
        for binding, entry in found:
            self.store.write(binding, entry, merge=merge)

    def close(self) -> None:
        # If the job is lost there is nothing to finish, and the rest must still be freed.
        with contextlib.suppress(Error):
            self.settle()
        self.store = Store(self._rule, 0.0)
        try:
            self.job.close()
        finally:
            self.parameters.release()
