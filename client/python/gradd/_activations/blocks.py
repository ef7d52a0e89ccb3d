"""Finding a model's repeated blocks, and running something else in their place for a while."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from .._errors import InvalidArgumentError

Function = Callable[..., Any]


@dataclass(frozen=True)
class Block:
    name: str
    modules: tuple[nn.Module, ...]
    chain: nn.Module | None = None
    """The flat Sequential of which ``modules`` is a run; None if the block is one module."""


def _is_chain(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward and "forward" not in vars(module)


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_composite(module: nn.Module) -> bool:
    return bool(module._modules.keys() - {"parametrizations"}) and _has_weights(module)


def _is_stage(module: nn.Module) -> bool:
    """Whether it only holds blocks, like the four parts of a ResNet."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return True
    kinds = [type(child) for child in module.children() if _is_composite(child)]
    return _is_chain(module) and len(set(kinds)) < len(kinds)


def _members(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that stand in a list and have parts of their own."""
    for name, child in module.named_children():
        if _is_list(module) and _is_composite(child) and not _is_stage(child):
            yield prefix + name, child
        else:
            yield from _members(child, f"{prefix}{name}.")


def _repeated(module: nn.Module, prefix: str) -> Iterator[Block]:
    members = {member: name for name, member in _members(module, prefix)}
    counts = collections.Counter(map(type, members))
    for member, name in members.items():
        if counts[type(member)] > 1:
            yield Block(name, (member,))
        else:
            yield from _repeated(member, f"{name}.")


def _runs(module: nn.Module, name: str) -> Iterator[Block]:
    """In a list of plain layers, a block starts at each layer of the first kind that repeats."""
    prefix = f"{name}." if name else ""
    layers = [layer for layer in module._modules.values() if layer is not None]
    kinds = [type(layer) for layer in layers if _has_weights(layer)] if _is_list(module) else []
    kind = next((kind for kind in kinds if kinds.count(kind) > 1), None)
    if kind is not None and _is_chain(module):
        starts = [i for i, layer in enumerate(layers) if type(layer) is kind]
        for start, end in itertools.pairwise([*starts, len(layers)]):
            yield Block(f"{name}[{start}:{end}]", tuple(layers[start:end]), module)
        return
    for child_name, child in module.named_children():
        if type(child) is kind and not _is_list(child):
            yield Block(prefix + child_name, (child,))
        else:
            yield from _runs(child, prefix + child_name)


def find(model: nn.Module, named: Sequence[nn.Module] | None) -> list[Block]:
    """In the order of their definition. ``named`` are the user's own choice."""
    if named is None:
        return list(_repeated(model, "")) or list(_runs(model, ""))
    names = {id(module): name for name, module in model.named_modules()}
    for module in named:
        if id(module) not in names or type(module).forward is nn.Module.forward:
            raise InvalidArgumentError(
                f"blocks has a {type(module).__name__} that is not a part of the model with a "
                "forward(); pass modules such as list(model.layers)"
            )
    return [Block(names[id(module)], (module,)) for module in dict.fromkeys(named)]


def _in_turn(functions: Sequence[Function]) -> Function:
    def run(input: Any) -> Any:
        for function in functions:
            input = function(input)
        return input

    return run


def _replace_forward(module: nn.Module, forward: Function, undo: contextlib.ExitStack) -> None:
    """Not ``__call__``, so that the module's own hooks, such as FSDP's, run only once."""
    own = vars(module)
    if "forward" in own:
        undo.callback(own.__setitem__, "forward", own["forward"])
    else:
        undo.callback(own.pop, "forward")
    own["forward"] = forward


def intercept(
    blocks: Sequence[Block], wrap: Callable[[Block, Function], Function], undo: contextlib.ExitStack
) -> None:
    """Until ``undo`` is closed, each block's forward is what ``wrap`` makes of it."""
    for chain, members in itertools.groupby(blocks, lambda block: block.chain):
        if chain is None:
            for block in members:
                _replace_forward(block.modules[0], wrap(block, block.modules[0].forward), undo)
            continue
        runs = list(members)
        layers = [layer for layer in chain._modules.values() if layer is not None]
        before = layers[: len(layers) - sum(len(run.modules) for run in runs)]
        wrapped = (wrap(run, _in_turn(run.modules)) for run in runs)
        _replace_forward(chain, _in_turn([*before, *wrapped]), undo)
