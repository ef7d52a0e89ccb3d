"""The hooks through which one forward pass saves its tensors.

A pack hook is not told what a tensor is saved for, and the node that could tell is not finished
yet. So each tensor is held until a later one leads back to its node, usually an operation or two
on. Only then is it quantised or parked.

An exact storage is parked only once the model has let go of it, because not every write counts a
version: a recurrent cell's gates, RReLU's noise and ``.data`` all change one that is saved already.
"""

import collections
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_leaves

from .. import _cuda
from .._memory import TRAINABLE
from . import parking
from .budget import Budget
from .device import Device, Verdict
from .heap import Heap
from .held import Held
from .settings import Settings
from .stored import Codes, Region, Stored, View, channels_of, region_of
from .tally import Tally, is_plain, storage_of
from .tolerance import Node, Tolerance, finished_parents, saved_by

Hooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]

_FEWEST_ELEMENTS = 1024
# A GPU's verdict is read this many tensors later, so that the GPU has work while the host waits.
_VERDICT_LAG = 4
# Beyond this many storages that are still in use, such as a cache's, the oldest is parked anyway.
_MOST_IN_USE = 16
_NOT_A_NUMBER = 1 << 63  # a leaf's node has the highest sequence number


def hooks_in_force() -> Hooks | None:
    hooks: Hooks | None = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks


def is_saving() -> bool:
    """Whether this thread is inside some model's context."""
    hooks = hooks_in_force()
    return hooks is not None and isinstance(getattr(hooks[0], "__self__", None), Saver)


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _views_of(node: Node) -> list[tuple[View, Tolerance]]:
    views = []
    for view, tolerance, may_be_mask in saved_by(node):
        if isinstance(view, View):
            if view.is_constant:  # data, a table or a mask
                tolerance = Tolerance.MASK if may_be_mask else Tolerance.EXACT
            view.by_channel = "BatchNorm" in type(node).__name__
            views.append((view, tolerance))
    for view, tolerance in views:
        if tolerance is Tolerance.SCORES:
            view.stored.amplified += (
                weakref.ref(other.stored) for other, its in views if its is Tolerance.SENSITIVE
            )
    return views


class Saver:
    def __init__(
        self, settings: Settings, tally: Tally, lots: dict[int | None, parking.Lot], capturing: bool
    ) -> None:
        self.tally = tally
        self.budget = Budget(settings.compression_ratio)
        self.is_capturing = capturing
        self.bytes = (0, 0, 0)
        """As of Stored.bytes()."""
        self._compresses = settings.compresses
        self._lots = lots
        self._heap = Heap() if settings else None
        # With nothing of its own to do to tensors, it stays out of the way of the user's hooks.
        self._outer = None if settings.compresses or settings.parks else hooks_in_force()
        self._seed = torch.initial_seed()
        self._views = self._encodings = 0
        self._stored: weakref.WeakValueDictionary[object, Stored] = weakref.WeakValueDictionary()
        self._undecided: weakref.WeakValueDictionary[int, View] = weakref.WeakValueDictionary()
        self._leaving: weakref.WeakValueDictionary[int, Stored] = weakref.WeakValueDictionary()
        self._first_node = torch._C._autograd._get_sequence_nr()
        self._visited: set[int] = set()
        self._verdicts: collections.deque[tuple[Stored, Region, Codes, Verdict]]
        self._verdicts = collections.deque()

    def is_in_force(self) -> bool:
        hooks = hooks_in_force()
        return hooks is not None and hooks[0] == self.pack and not _in_backward()

    @_disable_dynamo
    def pack(self, tensor: torch.Tensor) -> object:
        if _in_backward() or not self.tally.is_activation(tensor):
            return self._outer[0](tensor) if self._outer else Held(tensor)
        self.count(tensor)
        if self._outer:
            return self._outer[0](tensor)
        view = self._view(tensor)
        if self._compresses and tensor.grad_fn is not None:
            self._visit(finished_parents(tensor.grad_fn))
        if not self._compresses or tensor.dtype not in TRAINABLE or view.stored.is_exact:
            self._decide(view, Tolerance.EXACT)
        self._park_exact(_MOST_IN_USE)
        return view

    @_disable_dynamo
    def unpack(self, packed: Any) -> torch.Tensor:
        if self._outer:
            return self._outer[1](packed)
        if self._undecided or self._verdicts:  # backward has begun inside the context
            self.finish()
        tensor: torch.Tensor = packed.get()
        if isinstance(packed, View):
            self._watch_heap(tensor)
        return tensor

    def count(self, activation: torch.Tensor) -> None:
        self.tally.add(activation)
        self._watch_heap(activation)

    def _watch_heap(self, tensor: torch.Tensor) -> None:
        if self._heap and tensor.is_cpu:
            self._heap.passed(tensor.nbytes)

    def _view(self, tensor: torch.Tensor) -> View:
        gpu = _cuda.index(tensor)
        key = (storage_of(tensor), tensor._version, tensor.dtype)
        stored = self._stored.get(key)
        if stored is None:
            stored = self._stored[key] = Stored(tensor, gpu)
            stored.stream = 0 if gpu is None else _cuda.stream(gpu)
        stored.hold(tensor)
        stored.undecided += 1
        # A small part of a tensor without a history is a batch of a data set that stays anyway.
        stored.may_leave |= tensor.grad_fn is not None or 2 * tensor.nbytes >= stored.size
        self._views += 1
        view = self._undecided[self._views] = View(tensor, stored, self._views)
        return view

    @_disable_dynamo
    def reach(self, results: object) -> None:
        """Decide on all that was saved on the way to these finished results."""
        if self._compresses:
            self._visit(x.grad_fn for x in tree_leaves(results) if isinstance(x, torch.Tensor))

    def keep_exact(self, inputs: list[torch.Tensor]) -> None:
        """A checkpoint has just saved these. From any others it would compute something else."""
        self.reach(inputs)
        storages = {storage_of(tensor) for tensor in inputs if is_plain(tensor)}
        for view in list(self._undecided.values()):
            whole = view.stored.whole
            if isinstance(whole, Held) and storage_of(whole.tensor) in storages:
                self._decide(view, Tolerance.EXACT)

    def _visit(self, nodes: Iterable[Node | None]) -> None:
        found: list[tuple[View, Tolerance]] = []
        stack = list(nodes)
        while stack:
            node = stack.pop()
            number = -1 if node is None else node._sequence_nr()
            if not self._first_node <= number < _NOT_A_NUMBER or number in self._visited:
                continue
            assert node is not None
            self._visited.add(number)
            stack += (parent for parent, _ in node.next_functions)
            found += _views_of(node)
        for view, tolerance in sorted(found, key=lambda pair: pair[0].number):
            self._decide(view, tolerance)

    def _decide(self, view: View, tolerance: Tolerance) -> None:
        if self._undecided.get(view.number) is not view:
            return
        del self._undecided[view.number]
        stored = view.stored
        stored.undecided -= 1
        # A last dimension of 1 marks a statistic of each row, which a whole row is multiplied by.
        cover = channels_of if view.by_channel else region_of
        covered = cover(view.own) if tolerance and view.own.sizes[-1:] != (1,) else None
        if covered is None or math.prod(covered[0].sizes) < _FEWEST_ELEMENTS:
            stored.is_exact = True
        else:
            view.region, view.strides = covered
            stored.wanted[view.region] = min(tolerance, stored.wanted.get(view.region, tolerance))
        self._settle(stored)
        lags = any(waiting[0].gpu is not None for waiting in self._verdicts)
        self._read_verdicts(_VERDICT_LAG if lags else 0)

    def _settle(self, stored: Stored) -> None:
        """Bring it as near to its last form as what is known so far allows."""
        whole = stored.whole
        if isinstance(whole, Held):
            on_its_stream = stored.gpu is None or stored.stream == _cuda.stream(stored.gpu)
            if not (whole.is_intact and on_its_stream):
                stored.is_exact, stored.may_leave = True, False
            if stored.is_exact:
                stored.codes.clear()
                lot = self._lots.get(stored.gpu) if stored.size >= parking.SMALLEST else None
                if stored.may_leave and lot is not None and stored.turn is None:
                    stored.turn = lot.take_turn()
                    self._leaving[id(stored)] = stored
            elif not stored.undecided:
                self._encode(stored, whole.tensor)
                if not any(stored is waiting[0] for waiting in self._verdicts):
                    stored.whole = None
        self._count(stored)

    def _encode(self, stored: Stored, tensor: torch.Tensor) -> None:
        for region, tolerance in stored.wanted.items():
            if region in stored.codes and stored.codes[region].tolerance <= tolerance:
                continue
            values = tensor.as_strided(*region)
            bits, widest = self.budget.grant(values.numel(), values.dtype, tolerance)
            self._encodings += 1
            key = (self._seed * 0x100000001B3 + (self._encodings << 40)) % (1 << 64)
            encoded, verdict = Device.shared(stored.gpu).encode(values, bits, widest, key)
            codes = Codes(Held(encoded), encoded.nbytes, bits, values.numel(), tolerance)
            stored.codes[region] = codes
            self._verdicts.append((stored, region, codes, verdict))

    def _read_verdicts(self, leave: int) -> None:
        while len(self._verdicts) > leave:
            stored, region, codes, verdict = self._verdicts.popleft()
            if verdict.is_refusal():
                stored.is_exact = True
                for other in (reference() for reference in stored.amplified):
                    if other is not None and other.whole is not None:
                        other.is_exact = True
            elif stored.codes.get(region) is codes:
                codes.encoded = self._park(stored, codes.encoded.get())
            self._settle(stored)

    def _park_exact(self, leave: int) -> None:
        """Park the storages that wait, but for the newest ``leave`` of those that are in use."""
        if not self._leaving:
            return
        waiting = list(self._leaving.values())
        in_use = [it for it in waiting if isinstance(it.whole, Held) and it.whole.is_in_use]
        staying = in_use[::-1][:leave]
        for stored in (it for it in waiting if it not in staying):
            del self._leaving[id(stored)]
            if isinstance(stored.whole, Held) and stored.whole.is_intact:
                stored.whole = self._park(stored, stored.flat(), stored.turn)
                self._count(stored)

    def _park(
        self, stored: Stored, flat: torch.Tensor, turn: int | None = None
    ) -> Held | parking.Parcel:
        lot = self._lots.get(stored.gpu)
        if lot is None or flat.nbytes < parking.SMALLEST or lot.device.stream() != stored.stream:
            return Held(flat)
        return lot.park(flat, turn)

    def _count(self, stored: Stored) -> None:
        now = stored.bytes()
        self.bytes = (
            self.bytes[0] + now[0] - stored.counted[0],
            self.bytes[1] + now[1] - stored.counted[1],
            self.bytes[2] + now[2] - stored.counted[2],
        )
        stored.counted = now

    def finish(self) -> None:
        """What no result has led back to stays exact."""
        for view in list(self._undecided.values()):
            self._decide(view, Tolerance.EXACT)
        for stored in list(self._stored.values()):
            if stored.undecided:  # those views were dropped with their part of the graph
                stored.undecided = 0
                self._settle(stored)
        self._read_verdicts(0)
        self._park_exact(0)

    def abandon(self) -> None:
        """After an error. Whatever is unsettled still has its whole storage."""
        self._undecided.clear()
        self._leaving.clear()
        while self._verdicts:
            stored, _, _, verdict = self._verdicts.popleft()
            stored.is_exact = True
            verdict.is_refusal()

    def forget_lots(self) -> None:
        self._lots = {}
