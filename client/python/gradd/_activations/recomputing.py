"""Measuring blocks, and choosing those that backward computes again."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._compile import _disable_dynamo

from .. import _cuda
from . import replay
from .blocks import Block, Function
from .saving import Saver, hooks_in_force
from .tally import Tally

# The first run of a kernel is slow, so each block's time is the best of a few.
_TIMED_RUNS = 3
# Blocks this close to the best count as equal, and the earliest is taken: what a late block saves
# is back in memory as soon as backward starts.
_AS_GOOD = 0.75


@dataclass
class Cost:
    saved_bytes: int = 0
    """What recomputing frees: all that the block saves, but for weights and its own input."""
    seconds: float = math.inf
    runs: int = 0


def choose(blocks: Sequence[Block], ratio: float, costs: dict[str, Cost] | None) -> list[str]:
    """That share of the blocks, rounded up: the best by ``costs``, or the first without any."""
    names = [block.name for block in blocks]
    left = {
        name: costs[name].saved_bytes / costs[name].seconds if costs and name in costs else 0.0
        for name in names
    }
    for _ in range(math.ceil(ratio * len(names) - 1e-9)):
        enough = _AS_GOOD * max(left.values())
        del left[next(name for name, gain in left.items() if gain >= enough)]
    return [name for name in names if name not in left]


class _Meter:
    """Counts what one run of a block saves, on its way to the hook that was in force."""

    def __init__(
        self, pack: Function, saver: Saver, inputs: list[torch.Tensor], timed: bool
    ) -> None:
        self._pack, self._saver, self._timed = pack, saver, timed
        self.own = Tally.without(inputs)
        self.start = self.now()

    def now(self) -> float:
        if self._timed:
            _cuda.synchronize()
        return time.perf_counter()

    @_disable_dynamo
    def pack(self, tensor: torch.Tensor) -> Any:
        paused = self.now()
        if self._saver.tally.is_activation(tensor):
            self._saver.count(tensor)
            self.own.add(tensor)
        packed = self._pack(tensor)
        self.start += self.now() - paused  # recomputing would not spend this
        return packed


class Recomputer:
    """Runs the blocks of one forward pass."""

    def __init__(self, chosen: Sequence[str], costs: dict[str, Cost], saver: Saver) -> None:
        self._chosen = set(chosen)
        self._costs = costs
        self._saver = saver
        self.recomputed: dict[str, None] = {}

    def wrap(self, block: Block, forward: Function) -> Function:
        chosen = block.name in self._chosen

        def intercepted(*arguments: Any, **keywords: Any) -> Any:
            if not torch.is_grad_enabled() or (torch.compiler.is_compiling() and not chosen):
                return forward(*arguments, **keywords)
            return self._run(block, forward, arguments, keywords)

        return intercepted

    @_disable_dynamo
    def _run(
        self, block: Block, forward: Function, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        chosen = block.name in self._chosen

        def measured(*arguments: Any, **keywords: Any) -> Any:
            inputs = [x for x in (*arguments, *keywords.values()) if isinstance(x, torch.Tensor)]
            if chosen:
                self._saver.keep_exact(inputs)
            return self._measure(block.name, inputs, lambda: forward(*arguments, **keywords))

        # Inside another checkpoint, the block must save what it will save when that replays it.
        if self._saver.is_in_force():
            if chosen:
                self.recomputed[block.name] = None
                return replay.run(block, measured, forward, dict(enumerate(arguments)) | keywords)
            if self._costs.get(block.name, Cost()).runs < _TIMED_RUNS:
                return measured(*arguments, **keywords)
        return forward(*arguments, **keywords)

    def _measure(self, name: str, inputs: list[torch.Tensor], run: Callable[[], Any]) -> Any:
        cost = self._costs.setdefault(name, Cost())
        timed = cost.runs < _TIMED_RUNS and not self._saver.is_capturing
        hooks = hooks_in_force()
        assert hooks is not None
        meter = _Meter(hooks[0], self._saver, inputs, timed)
        with torch.autograd.graph.saved_tensors_hooks(meter.pack, hooks[1]):
            result = run()
        cost.saved_bytes = meter.own.bytes
        if timed:
            cost.seconds = min(cost.seconds, meter.now() - meter.start)
            cost.runs += 1
        return result
