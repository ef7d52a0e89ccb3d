"""``opt.state``."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

import torch

from ._binding import COUNTS
from ._errors import Error
from ._held import read_whole
from ._session import Session
from ._shards import spread_like
from ._store import Store

if TYPE_CHECKING:
    from ._optimizer import Optimizer


class State(MutableMapping[Any, Any]):
    """``opt.state``: for each parameter, live views of what the daemon keeps.

    Like torch's, it lists a parameter from its first update on. Whatever else is stored in it, as
    wrappers such as Lookahead do, stays in this process. What other ranks hold comes as a copy.
    """

    def __init__(self, optimizer: "Optimizer") -> None:
        self._optimizer = optimizer

    @property
    def _session(self) -> Session:
        return self._optimizer._session

    @property
    def _store(self) -> Store:
        return self._session.store

    def __bool__(self) -> bool:
        # torch.distributed.checkpoint asks this to learn whether it must run a step to bring the
        # state into being. It exists already, so from now on all of it is listed.
        self._store.list_all = True
        return True

    def __getitem__(self, key: Any) -> Any:
        self._session.settle()
        if self._session.parameters.find(key) is None:
            return self._store.extras[key]
        return _Entry(self._optimizer, key)

    def __setitem__(self, key: Any, value: Mapping[str, Any]) -> None:
        if isinstance(key, torch.Tensor) and (value or key in self):
            self._session.load(self._optimizer.param_groups, {key: dict(value)})
        else:
            self._store.extras[key] = value

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        self._reset([key])

    def _reset(self, keys: list[Any]) -> None:
        self._session.load(self._optimizer.param_groups, {key: {} for key in keys})
        for key in keys:
            self._store.extras.pop(key, None)
            self._store.deletions[id(key)] += 1

    def __contains__(self, key: object) -> bool:
        self._session.settle()
        binding = self._session.parameters.find(key)
        return bool(self._store.has_extras(key) or (binding and self._store.names(binding)))

    def __iter__(self) -> Iterator[Any]:
        bound = (binding.parameter for binding in self._session.parameters.bindings.values())
        return iter([key for key in dict.fromkeys([*bound, *self._store.extras]) if key in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr({key: self[key] for key in self})

    def get(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            return default
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self and default:
            return default[0]
        entry = self._store.export({key: self._session.parameters.find(key)})[key]
        del self[key]
        return entry

    def clear(self) -> None:
        self._reset(list(self))

    def replace(self, entries: Mapping[Any, Any]) -> None:
        """``opt.state = entries``, which may be views of the state that they replace."""
        copies = {
            key: {name: _detached(value) for name, value in entry.items()}
            for key, entry in entries.items()
            if isinstance(key, torch.Tensor)
        }
        others = {key: entries[key] for key in entries if not isinstance(key, torch.Tensor)}
        self._session.load(self._optimizer.param_groups, {key: {} for key in self} | copies)
        extras = self._store.extras
        for key in [key for key in extras if self._session.parameters.find(key) is None]:
            del extras[key]
        extras.update(others)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain dict, as torch's would be, and not a second job."""
        bindings = {key: self._session.parameters.find(key) for key in self}
        return defaultdict, (dict, self._store.export(bindings))


def _detached(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


class _Entry(MutableMapping[str, Any]):
    """``opt.state[p]``."""

    def __init__(self, optimizer: "Optimizer", parameter: torch.Tensor) -> None:
        self._optimizer = optimizer
        self._session = optimizer._session
        self._store = self._session.store
        self._parameter = parameter
        self._binding = self._session.parameters.bindings[id(parameter)]
        self._deletions = self._store.deletions[id(parameter)]

    def _check(self) -> None:
        self._session.settle()
        if self._deletions != self._store.deletions[id(self._parameter)]:
            raise Error(
                f"the state for parameter {self._binding.declared.name!r} was deleted, and this "
                "view of it with it; to keep it, use opt.state.pop(p) instead of del"
            )

    def _load(self, entry: Mapping[str, Any], *, merge: bool) -> None:
        self._check()
        self._session.load(self._optimizer.param_groups, {self._parameter: entry}, merge=merge)

    def __getitem__(self, name: str) -> Any:
        self._check()
        if name not in self._store.names(self._binding):
            return self._store.extras.get(self._parameter, {})[name]
        if self._binding.lacks_some(name):
            return self._store.snapshots.watch(read_whole(self._binding, name))
        self._store.snapshots.freeze()  # the caller may write to it
        buffer = self._binding.buffer(name)
        view = self._store.mirrors.view(self._binding, name) if buffer.is_coded else buffer.view()
        return (
            view if name in COUNTS else spread_like(self._session.job.lend(view), self._parameter)
        )

    def __setitem__(self, name: str, value: Any) -> None:
        if self._store.is_reserved(name):
            self._load({name: value}, merge=True)
        else:
            self._store.extras[self._parameter][name] = value

    def __delitem__(self, name: str) -> None:
        if name in self._store.names(self._binding):
            self[name] = None
        else:
            del self._store.extras[self._parameter][name]

    def __iter__(self) -> Iterator[str]:
        self._check()
        extras = self._store.extras.get(self._parameter, ())
        return iter([*self._store.names(self._binding), *extras])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def clear(self) -> None:
        self._load({}, merge=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain dict, as torch's would be, and not a second job."""
        self._check()
        return dict, (self._store.export({self._parameter: self._binding})[self._parameter],)
