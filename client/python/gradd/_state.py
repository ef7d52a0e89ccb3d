"""``opt.state``."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from ._optimizer import Optimizer


class State(MutableMapping[Any, Any]):
    """``opt.state``: for each parameter, live views of what the daemon keeps.

    Like torch's, it lists a parameter from its first update on. Whatever else is stored in it, as
    wrappers such as Lookahead do, stays in this process.
    """

    def __init__(self, optimizer: "Optimizer") -> None:
        self._optimizer = optimizer
        self._store = optimizer._store

    def __bool__(self) -> bool:
        # torch.distributed.checkpoint asks this to learn whether it must run a step to bring the
        # state into being. It exists already, so from now on all of it is listed.
        self._store.list_all = True
        return True

    def __getitem__(self, key: Any) -> MutableMapping[str, Any]:
        self._optimizer._settle()
        if self._optimizer._parameters.find(key) is None:
            return self._store.extras[key]
        return _Entry(self._optimizer, key)

    def __setitem__(self, key: Any, value: Mapping[str, Any]) -> None:
        if isinstance(key, torch.Tensor) and (value or key in self):
            self._optimizer._load_entries({key: dict(value)})
        else:
            self._store.extras[key] = value

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        self[key] = {}
        self._store.extras.pop(key, None)

    def __contains__(self, key: object) -> bool:
        self._optimizer._settle()
        binding = self._optimizer._parameters.find(key)
        return bool(self._store.extras.get(key) or (binding and self._store.names(binding)))

    def __iter__(self) -> Iterator[Any]:
        bound = (binding.parameter for binding in self._optimizer._parameters.bindings.values())
        return iter([key for key in dict.fromkeys([*bound, *self._store.extras]) if key in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr({key: dict(self[key]) for key in self})

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default

    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self and default:
            return default[0]
        entry = self._store.export({key: self._optimizer._parameters.find(key)})[key]
        del self[key]
        return entry

    def clear(self) -> None:
        for key in self:
            del self[key]


class _Entry(MutableMapping[str, Any]):
    """``opt.state[p]``."""

    def __init__(self, optimizer: "Optimizer", parameter: torch.Tensor) -> None:
        self._optimizer = optimizer
        self._store = optimizer._store
        self._parameter = parameter
        self._binding = optimizer._parameters.bindings[id(parameter)]

    def __getitem__(self, name: str) -> Any:
        self._optimizer._settle()
        if name not in self._store.names(self._binding):
            return self._store.extras.get(self._parameter, {})[name]
        self._store.snapshots.freeze()  # the caller may write to it
        return self._binding.buffer(name).view()

    def __setitem__(self, name: str, value: Any) -> None:
        if self._store.is_reserved(name):
            self._optimizer._load_entries({self._parameter: {name: value}}, merge=True)
        else:
            self._store.extras[self._parameter][name] = value

    def __delitem__(self, name: str) -> None:
        if name in self._store.names(self._binding):
            self[name] = None
        else:
            del self._store.extras[self._parameter][name]

    def __iter__(self) -> Iterator[str]:
        self._optimizer._settle()
        extras = self._store.extras.get(self._parameter, ())
        return iter([*self._store.names(self._binding), *extras])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def clear(self) -> None:
        self._optimizer._load_entries({self._parameter: {}})
