"""PyTorch's checkpointing, for blocks that change more than their result.

A second run of a block must see its buffers and its key-value cache as the first did, and must
leave the real ones alone.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from .._errors import Error
from .blocks import Block, Function

# BatchNorm and the observers write their statistics without counting a version. A larger buffer
# whose version has not moved is taken for a constant.
_MOST_STATISTICS = 1 << 16

_Buffers = list[tuple[torch.nn.Module, str, torch.Tensor]]


def _is_cache(value: object) -> bool:
    return any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__)


def _copy_structure(value: Any, tensors: list[torch.Tensor], cached: bool = False) -> Any:
    """New containers around the same tensors. Those that caches hold are added to ``tensors``."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind(_copy_structure(item, tensors, cached) for item in value)
    if kind is dict:
        return {key: _copy_structure(item, tensors, cached) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        if cached:
            tensors.append(value)
    elif kind.__module__ != "builtins" and _is_cache(value):
        twin = copy.copy(value)
        vars(twin).update(_copy_structure(vars(value), tensors, cached=True))
        return twin
    return value


def _buffers(block: Block) -> _Buffers:
    return [
        (module, name, buffer)
        for top in block.modules
        for module in top.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and not torch.nn.parameter.is_lazy(buffer)
    ]


@contextlib.contextmanager
def _standing_in(earlier: _Buffers) -> Iterator[None]:
    real = [(module, name, module._buffers[name]) for module, name, _ in earlier]
    try:
        for module, name, buffer in earlier:
            module._buffers[name] = buffer.clone()
        yield
    finally:
        for module, name, own in real:
            module._buffers[name] = own


class _Call:
    """One call of a block. Its tensors are not kept here, because the checkpoint saves them."""

    def __init__(
        self, block: Block, first: Function, again: Function, given: dict[Any, Any]
    ) -> None:
        self._block = block
        self._first: Function | None = first
        self._again = again
        self.places = [key for key, value in given.items() if isinstance(value, torch.Tensor)]
        self._given = given | dict.fromkeys(self.places)
        self._earlier: _Buffers = []

    def _invoke(self, function: Function, given: dict[Any, Any], tensors: tuple[Any, ...]) -> Any:
        given = given | dict(zip(self.places, tensors, strict=True))
        positional = [given.pop(key) for key in list(given) if isinstance(key, int)]
        return function(*positional, **given)

    def __call__(self, *tensors: torch.Tensor) -> Any:
        first, self._first = self._first, None
        if first is None:
            with _standing_in(self._earlier):
                return self._invoke(self._again, _copy_structure(self._given, []), tensors)

        cached: list[torch.Tensor] = []
        real, self._given = self._given, _copy_structure(self._given, cached)
        versions = [tensor._version for tensor in (*tensors, *cached)]
        buffers = _buffers(self._block)
        before = [(buffer._version, buffer.detach().clone()) for _, _, buffer in buffers]
        result = self._invoke(first, real, tensors)
        if versions != [tensor._version for tensor in (*tensors, *cached)]:
            raise Error(
                f"block {self._block.name} changes its input or its cache in place, so it cannot "
                "be computed again; use inplace=False or use_cache=False, or name other blocks="
            )
        for (module, name, buffer), (version, twin) in zip(buffers, before, strict=True):
            constant = module._buffers[name] is buffer and buffer._version == version
            if not constant or buffer.numel() <= _MOST_STATISTICS:
                self._earlier.append((module, name, twin))
        return result


def run(block: Block, first: Function, again: Function, given: dict[Any, Any]) -> Any:
    """Call ``first`` now, and ``again`` in backward. ``given`` has positional arguments by number.

    Every tensor is passed by position, because only then does the checkpoint keep the random state
    of its device, and save it through the hooks.
    """
    call = _Call(block, first, again, given)
    return checkpoint(call, *(given[place] for place in call.places), use_reentrant=False)
