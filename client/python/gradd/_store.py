"""Reading and writing a job's state under torch.optim's names."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from . import _served
from ._binding import COUNTS, MASTERS, Binding
from ._codes import Codes, Mirrors
from ._errors import InvalidArgumentError
from ._held import fetch_whole, own_part, read_whole
from ._memory import same_bits
from ._parameters import Parameters
from ._rule import Rule
from ._shards import is_cut_like, is_dtensor, local, local_state, spread_like
from ._snapshots import Snapshots

_ACCUMULATION = ("accumulator", "accumulated")
_OF_REPLICAS = ("residual", "anchor", "snapshot", "outer_momentum")  # as far as their settings need
_FROM_WEIGHTS = ("anchor", "snapshot")  # at the next step, if they are NaN


def read_count(value: object) -> int | None:
    """The count that a number or a tensor holds, if it is one."""
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_meta:
        value = value.item()
    if isinstance(value, int | float) and 0 <= value < 2**53 and value % 1 == 0:
        return int(value)
    return None


def _as_dense(value: Any) -> Any:
    """After sparse gradients, torch.optim.SGD's momentum is sparse too."""
    return value.to_dense() if isinstance(value, torch.Tensor) and value.is_sparse else value


def _holds(live: torch.Tensor | Codes, value: torch.Tensor) -> bool:
    return live.holds(value) if isinstance(live, Codes) else same_bits(live, value.to(live.device))


def _loads_guests(binding: Binding) -> bool:
    """Whether what this rank loads is also what the servers without a trainer get."""
    return bool(binding.job.standing.served) and binding.job.progress.rank == 0


class Store:
    """Reads and writes the state of one job's bindings."""

    def __init__(self, rule: Rule, start: float, *, sifts: bool, replica: bool) -> None:
        self._replica = replica
        self._sifts = sifts and rule.takes_dense
        self._rule = rule
        self._all_slots = [name for each in (rule, *rule.others.values()) for name in each.slots]
        self.rules: dict[int, Rule] = {}  # by group, where a rule has others
        self._step_is_int = rule.step_is_int
        self._start = start
        self.options: defaultdict[int, set[str]] = defaultdict(set)  # ever on, by group
        self.list_all = rule.starts_listed
        self.deletions: Counter[int] = Counter()  # by the id of the parameter
        self._assigned: set[Binding] = set()
        self.extras: defaultdict[Any, Any] = defaultdict(dict)
        self.snapshots = Snapshots()
        self.mirrors = Mirrors()

    def _rule_of(self, binding: Binding) -> Rule:
        return self.rules.get(binding.group, self._rule)

    def is_reserved(self, name: str) -> bool:
        own = (*self._all_slots, *COUNTS, *_ACCUMULATION, *MASTERS.values())
        if self._replica:
            own += _OF_REPLICAS
        return name in own or (self._sifts and name == "residual")

    def _beside_slots(self, binding: Binding) -> list[str]:
        """The state that gradd keeps whatever the rule."""
        master = [binding.master] if binding.master else []
        if self._replica:
            has_buffer = binding.job.has_buffer
            return master + [name for name in _OF_REPLICAS if has_buffer(binding.number, name)]
        return master + ["residual"] * self._sifts

    def _slots_in_use(self, binding: Binding) -> list[str]:
        on = self.options[binding.group]
        slots = self._rule_of(binding).slots
        return [name for name, option in slots.items() if option is None or option in on]

    def names(self, binding: Binding) -> list[str]:
        """What the parameter's entry lists now."""
        rule = self._rule_of(binding)
        slots = self._slots_in_use(binding)
        beside = self._beside_slots(binding)
        names = []
        # Merges change a parameter that only other ranks have gradients for.
        merged = "anchor" in beside and binding.job.progress.completed_updates
        if self.list_all or merged or binding in self._assigned or binding.buffer("step").view():
            names = ["step"] * rule.lists_step + slots + beside
        elif not rule.lists_step and binding.job.progress.completed_updates:
            names = beside
        accumulated = binding.find("accumulated")
        if accumulated and (self.list_all or accumulated.view()):
            if not names and rule.lists_step:
                names = ["step", *slots]  # torch.optim takes an entry that is not empty to be whole
            names += _ACCUMULATION
        return names

    def forget_assignments(self) -> None:
        """The job's state has been replaced."""
        self._assigned.clear()

    def has_extras(self, key: object) -> bool:
        return key in self.extras and (not isinstance(key, torch.Tensor) or bool(self.extras[key]))

    def holds_state(self, parameters: Parameters) -> bool:
        """Whether anything has been updated, loaded or assigned."""
        started = (binding.buffer("step").view() for binding in parameters.bindings.values())
        return bool(self._assigned) or any(map(self.has_extras, self.extras)) or any(started)

    def export(self, bindings: Mapping[Any, Binding | None]) -> dict[Any, dict[str, Any]]:
        """A snapshot of each key's entry."""
        self.mirrors.flush()
        entries: dict[Any, dict[str, Any]] = {key: {} for key in bindings}
        arrays = []
        for key, binding in bindings.items():
            for name in self.names(binding) if binding else ():
                assert binding is not None
                job, buffer = binding.job, binding.buffer(name, for_snapshot=True)
                if name == "step" and self._step_is_int:
                    entries[key][name] = int(buffer.view())
                elif name in COUNTS:
                    count = buffer.view()
                    entries[key][name] = count.float() if count < 2**24 else count.clone()
                elif binding.lacks_some(name):
                    entries[key][name] = self.snapshots.watch(read_whole(binding, name))
                elif buffer.is_coded:
                    codes = Codes(binding, name)
                    entries[key][name] = self.snapshots.watch(codes.view(codes.read()))
                else:
                    arrays.append((entries[key], name, buffer))
        views = self.snapshots.take(job, [buffer for _, _, buffer in arrays]) if arrays else []
        for (entry, name, _), view in zip(arrays, views, strict=True):
            entry[name] = view
        for key in filter(is_dtensor, entries):
            for name in entries[key].keys() - COUNTS:
                own = entries[key][name]  # neither Gloo nor NCCL can gather int16
                entries[key][name] = spread_like(
                    own.int() if own.dtype is torch.int16 else own, key
                )
        for key in entries.keys() & self.extras.keys():
            extra = self.extras[key]
            entries[key] = entries[key] | dict(extra) if isinstance(key, torch.Tensor) else extra
        return entries

    def options_needed(self, binding: Binding, entry: Mapping[str, Any]) -> set[str]:
        """The options without which the daemon would have no room for this entry."""
        rule = self._rule_of(binding)
        return {o for name, o in rule.slots.items() if o and entry.get(name) is not None}

    def check(self, binding: Binding, entry: Mapping[str, Any], *, merge: bool) -> None:
        """Refuse an entry that `write` could not take."""
        where = f"the state for parameter {binding.declared.name!r}"
        parameter, rule = binding.parameter, self._rule_of(binding)
        shape = tuple(parameter.shape) if is_dtensor(parameter) else binding.declared.layout.shape
        for name, value in entry.items():
            if value is None or not self.is_reserved(name):
                continue
            if name in COUNTS:
                if read_count(value) is None:
                    raise InvalidArgumentError(f"{where} has {name} = {value!r}, not a count")
            elif not (
                isinstance(value, torch.Tensor)
                and value.shape == shape
                and value.layout in (torch.strided, torch.sparse_coo)
                and not (value.is_complex() or value.is_meta)
            ):
                found = tuple(value.shape) if torch.is_tensor(value) else type(value).__name__
                raise InvalidArgumentError(
                    f"{where} has {name} of {found}, not a real tensor of shape {shape}; is it "
                    "from another model?"
                )
            elif not is_cut_like(value, parameter):
                raise InvalidArgumentError(
                    f"{where} has {name} as a DTensor that is cut in another way than the "
                    "parameter; load its full_tensor()"
                )
        if foreign := rule.foreign_slots.intersection(entry):
            raise InvalidArgumentError(
                f"{where} has {min(foreign)}; is it from another kind of optimizer?"
            )
        required = [name for name, option in rule.slots.items() if option is None]
        required += ["step"] * rule.lists_step
        missing = [name for name in required if entry.get(name) is None]
        if not merge and missing and len(missing) < len(required):
            raise InvalidArgumentError(
                f"{where} lacks {', '.join(missing)}; is it from another kind of optimizer?"
            )

    def _assignments(
        self, binding: Binding, entry: Mapping[str, Any], merge: bool, *, whole: bool = False
    ) -> Iterator[tuple[str, torch.Tensor | Codes, torch.Tensor]]:
        """Each buffer that loading the entry writes: its name, its view and its new value.

        With ``whole``, that is for all of the parameter's elements, or else one for each of them.
        """
        rule = self._rule_of(binding)
        values = {name: _as_dense(value) for name, value in entry.items()}
        if not rule.lists_step and (not merge or values.keys() & rule.slots.keys()):
            held = [values[name] for name in rule.slots if values.get(name) is not None]
            started = any(local(v).any() or binding.job.progress.completed_updates for v in held)
            values["step"] = int(started)
        beside = self._beside_slots(binding)
        accumulation = _ACCUMULATION if binding.find("accumulated") else ()
        for name in ("step", *self._slots_in_use(binding), *beside, *accumulation):
            if merge and name not in values:
                continue
            if name not in COUNTS and values.get(name) is None and binding.job.state_is_unplaced:
                continue
            buffer, value = binding.buffer(name), values.get(name)
            if value is not None and name not in COUNTS:
                value = local_state(value, binding.parameter)
                if binding.lacks_some(name) and not whole:
                    value = own_part(binding, value.detach())
            if buffer.is_coded:
                start = torch.tensor(self._start, dtype=torch.float32, device="cpu")
                yield name, Codes(binding, name), start if value is None else value
                continue
            live = buffer.view()
            if name in COUNTS:
                yield name, live, live.new_full((), 0 if value is None else float(value))
                continue
            if value is not None and (value.dtype, live.dtype) == (torch.int32, torch.int16):
                value = value.short()
            # torch.optim casts what it loads, which turns the low bits of weights into noise.
            if value is None or (name == binding.master and value.dtype != live.dtype):
                fresh = (
                    self._start if name in rule.slots else math.nan if name in _FROM_WEIGHTS else 0
                )
                value = live.new_full((), fresh).expand(() if whole else live.shape)
            yield name, live, value.detach()

    def would_change(self, binding: Binding, entry: Mapping[str, Any], *, merge: bool) -> bool:
        self.mirrors.flush()
        ignored = set() if self._rule_of(binding).lists_step else {"step"}
        if not ((count := binding.find("accumulated")) and count.view()):
            ignored.add("accumulator")  # between windows it holds only leftovers
        if any(
            not _holds(live, value)
            for name, live, value in self._assignments(binding, entry, merge)
            if name not in ignored
        ):
            return True
        return _loads_guests(binding) and any(
            not _holds(fetch_whole(binding, name), value.expand(binding.declared.layout.shape))
            for name, _, value in self._assignments(binding, entry, merge, whole=True)
            if name not in ignored and binding.lacks_some(name)
        )

    def write(self, binding: Binding, entry: Mapping[str, Any], *, merge: bool) -> None:
        """Load a checked entry. Without ``merge``, whatever it leaves out starts afresh."""
        if _loads_guests(binding):
            for name, _, value in self._assignments(binding, entry, merge, whole=True):
                if binding.lacks_some(name):
                    _served.write_array(binding, name, value)
        for name, live, value in self._assignments(binding, entry, merge):
            if isinstance(live, Codes):
                live.write(value)
            elif name in COUNTS:
                live.copy_(value)
            elif not same_bits(live, value):  # a round trip through state_dict() copies nothing
                self.snapshots.freeze()
                live.copy_(value)
        if merge:
            self._assigned.add(binding)
        else:
            self._assigned.discard(binding)
            self.extras[binding.parameter] = {
                name: value for name, value in entry.items() if not self.is_reserved(name)
            }
        # These low bits belong to weights that may be loaded before or after them.
        binding.master_is_loaded = True
