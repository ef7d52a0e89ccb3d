"""When a script calls a scheduler, learnt from its calls so far."""

from dataclasses import dataclass
from typing import Any


@dataclass
class _Clock:
    """The guess that a call follows every `period` ticks."""

    period: int | None = 1
    ticks: int = 0  # since the last call
    streak: int = 0  # of steps that it has foretold

    def expects(self, ticked: bool) -> bool:
        return ticked and self.ticks + 1 == self.period

    def observe(self, ticked: bool, called: bool) -> None:
        foretold = self.expects(ticked) == called
        self.streak = self.streak + 1 if foretold else 0
        self.ticks += ticked
        if called:
            self.period, self.ticks = (self.ticks if ticked else None), 0
        elif not foretold:
            self.period = None


class Cadence:
    """Calls follow every so many steps, or updates: whichever has been right for longer."""

    def __init__(self, saved: list[Any] | None = None) -> None:
        steps, updates, self._times = saved or [(), (), 1]
        self._steps, self._updates = _Clock(*steps), _Clock(*updates)

    def saved(self) -> list[Any]:
        clocks = self._steps, self._updates
        return [*([each.period, each.ticks, each.streak] for each in clocks), self._times]

    def observe(self, updated: bool, calls: int) -> None:
        self._steps.observe(True, calls > 0)
        self._updates.observe(updated, calls > 0)
        self._times = calls or self._times

    def due(self, updated: bool) -> int:
        """How many calls should follow the step that has just been taken."""
        by_updates = self._updates.streak > self._steps.streak
        expected = self._updates.expects(updated) if by_updates else self._steps.expects(True)
        return int(self._times) if expected else 0

    def is_sure(self, updated: bool) -> bool:
        """Whether `due` rests on calls that were seen."""
        steps, updates = self._steps, self._updates
        if steps.streak == updates.streak and steps.expects(True) != updates.expects(updated):
            return False
        best = updates if updates.streak > steps.streak else steps
        return best.period is not None and best.streak > 0
