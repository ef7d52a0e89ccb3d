"""Learning of calls to one object's method, without a trace in the object.

The wrapper goes on the class: a scheduler's ``state_dict()`` is its ``__dict__``, and a function
there would keep it from being saved.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

_watches: "weakref.WeakSet[Watch]" = weakref.WeakSet()
_inside: set[int] = set()  # the ids of watched objects whose method is running


def _wrap(method: Any) -> Any:
    @functools.wraps(method)
    def watched(self: object, *args: Any, **kwargs: Any) -> Any:
        watches = [watch for watch in _watches if watch.target is self]
        if not watches or id(self) in _inside:
            return method(self, *args, **kwargs)
        _inside.add(id(self))
        try:
            result = method(self, *args, **kwargs)
        finally:
            _inside.discard(id(self))
        if not _inside:  # a call by another watched object is part of that one's
            with_arguments = any(each is not None for each in (*args, *kwargs.values()))
            for watch in watches:
                watch.after(with_arguments)
        return result

    watched.__dict__["_gradd_watches"] = watched
    return watched


class Watch:
    """While it lives, ``after`` follows each call, and is told whether it had arguments."""

    def __init__(self, target: object, name: str, after: Callable[[bool], None]) -> None:
        self.target = target
        self.after = after
        method = getattr(type(target), name)
        if getattr(method, "_gradd_watches", None) is not method:
            setattr(type(target), name, _wrap(method))
        _watches.add(self)
