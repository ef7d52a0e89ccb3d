"""What each part of a model computes, moves and keeps alive, counted operation by operation."""

import contextlib
import dataclasses
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._activations import blocks as _blocks
from .._errors import Error, InvalidArgumentError
from .answer import Json
from .example import Example, floats_in, standing_in

_GROWING = ("flops", "traffic", "saved", "output", "working")


@dataclasses.dataclass
class _Part:
    name: str = ""
    parameters: int = 0
    trainable: int = 0
    borrowed: int = 0  # elements that train, and that the first part has used too
    operations: int = 0
    flops: int = 0
    traffic: int = 0
    output: int = 0
    saved: int = 0
    peak: int = 0
    alive: int = 0  # at the end of its forward

    @property
    def working(self) -> int:
        return max(self.peak - self.alive, 0)


def _tensors(value: Any) -> list[torch.Tensor]:
    leaves = tree_leaves(value)
    return [it for it in leaves if isinstance(it, torch.Tensor) and it.layout is torch.strided]


class _Counter(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        from torch.utils.flop_counter import flop_registry  # slow to import

        super().__init__()  # type: ignore[no-untyped-call]
        self._formulas = flop_registry
        self._names = {module: name for name, module in model.named_modules()}
        self.parts = [_Part()]
        self._part = self.parts[0]
        self._alive = 0
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._unused: dict[int, list[torch.Tensor]] = {}
        for parameter in model.parameters():
            self._unused.setdefault(parameter.untyped_storage()._cdata, []).append(parameter)
        self._all = dict(self._unused)
        self._of_first_part: set[int] = set()
        self._last_uses: dict[int, _Part] = {}
        self.written: dict[torch.Tensor, torch.Tensor] = {}  # with the values that each had

    def _free(self, size: int) -> None:
        self._alive -= size

    def _own(self, parameters: list[torch.Tensor]) -> None:
        self._part.parameters += sum(it.numel() for it in parameters)
        self._part.trainable += sum(it.numel() for it in parameters if it.requires_grad)

    def _use(self, storage: int) -> None:
        if storage in self._unused and not self.parts[1:]:
            self._of_first_part.add(storage)
        if storage in self._of_first_part:
            self._last_uses[storage] = self._part
        self._own(self._unused.pop(storage, []))

    def _note_writes(self, func: Any, args: Any) -> None:
        for formal, actual in zip(func._schema.arguments, args, strict=False):
            for tensor in (
                _tensors(actual) if formal.alias_info and formal.alias_info.is_write else ()
            ):
                for parameter in self._all.get(tensor.untyped_storage()._cdata, ()):
                    if parameter not in self.written:
                        self.written[parameter] = parameter.detach().clone()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._note_writes(func, args)
        result = func(*args, **(kwargs or {}))
        inputs, outputs, part = _tensors((args, kwargs)), _tensors(result), self._part
        for storage in (it.untyped_storage() for it in inputs):
            self._use(storage._cdata)
            self._known.add(storage)
        for storage in (it.untyped_storage() for it in outputs):
            if storage not in self._known:
                self._known.add(storage)
                self._alive += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        part.peak = max(part.peak, self._alive)
        if outputs and not func.is_view:
            part.operations += 1
            part.traffic += sum(it.numel() * it.element_size() for it in (*inputs, *outputs))
        if formula := self._formulas.get(func.overloadpacket):
            part.flops += formula(*args, **(kwargs or {}), out_val=result)
        return result

    def _end_part(self, results: list[torch.Tensor]) -> None:
        """Its backward begins when its results have their gradient."""
        part = self._part
        part.alive = self._alive
        part.saved = part.alive - (self.parts[-2].alive if self.parts[1:] else 0)
        part.output = sum(it.numel() * it.element_size() for it in results)
        for result in results[:1]:
            result.register_hook(lambda _: setattr(self, "_part", part))

    def _next_part(self, results: list[torch.Tensor]) -> None:
        self._end_part(results)
        self.parts.append(_Part())
        self._part = self.parts[-1]

    def wrap(self, block: _blocks.Block, forward: _blocks.Function) -> _blocks.Function:
        def counted(*arguments: Any, **keywords: Any) -> Any:
            if self._part is not self.parts[-1] or self._part.name:  # recomputed, or nested
                return forward(*arguments, **keywords)
            if not self.parts[1:]:
                self._next_part(floats_in((arguments, keywords)))
            self._part.name = self._names[block.modules[0]]
            result = forward(*arguments, **keywords)
            self._next_part(floats_in(result))
            return result

        return counted

    def end_forward(self) -> None:
        if not self.parts[1:]:
            self._next_part([])
        self._own([it for unused in self._unused.values() for it in unused])
        self._unused.clear()
        for storage, part in self._last_uses.items():
            if part is not self.parts[0]:
                part.borrowed += sum(it.numel() for it in self._all[storage] if it.requires_grad)
        self._end_part([])


def _drop(parameter: torch.Tensor) -> None:
    parameter.grad = None  # as gradd's optimizers take it away


def _put_back(written: dict[torch.Tensor, torch.Tensor]) -> None:
    for parameter, before in written.items():
        parameter.detach().copy_(before)


def _count(model: nn.Module, example: Example, batch: Any, written: set[str]) -> list[_Part]:
    """Adds the names of the parameters that the pass writes, such as an embedding with max_norm."""
    counter = _Counter(model)
    with contextlib.ExitStack() as undo:
        undo.callback(_put_back, counter.written)
        _blocks.intercept(_blocks.find(model, None), counter.wrap, undo)
        for parameter in filter(lambda it: it.requires_grad, model.parameters()):
            undo.callback(parameter.register_post_accumulate_grad_hook(_drop).remove)
        with counter:
            loss = example.loss(model, batch)
            counter.end_forward()
            loss.backward()
    written |= {
        name for name, parameter in model.named_parameters() if parameter in counter.written
    }
    return counter.parts


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """torch logs a traceback for an operation that fake tensors fail at."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was


def _count_without_memory(
    model: nn.Module,
    example: Example,
    sizes: tuple[int, int],
    device: torch.device,
    written: set[str],
) -> list[list[_Part]]:
    from torch._subclasses.fake_tensor import FakeTensorMode

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    with _quietly(), FakeTensorMode(allow_non_fake_inputs=True), standing_in(model, fake):
        return [_count(model, example, example.resized(size, fake), written) for size in sizes]


def real_twins(written: Iterable[torch.Tensor] = ()) -> Callable[[torch.Tensor], torch.Tensor]:
    """Only buffers and these parameters are copied."""
    copied = set(written)
    return lambda it: (
        it.detach() if isinstance(it, nn.Parameter) and it not in copied else it.detach().clone()
    )


class Trace(NamedTuple):
    parts: list[Json]  # as the planner takes them
    blocks: list[str]  # in the order in which they run
    written: list[str]  # the parameters that a pass changes


def trace(model: nn.Module, example: Example, least: int, most: int, device: torch.device) -> Trace:
    sizes = least, max(most, least + 1)
    written: set[str] = set()
    try:
        small, large = _count_without_memory(model, example, sizes, device, written)
    except Error:
        raise
    except Exception as cause:  # the model looks at its values; or it fails, and will again below
        if any(it.is_meta for it in model.parameters()):
            raise InvalidArgumentError(
                f"the model cannot run without real values ({cause!r:.300}); give one that is not "
                "on the meta device, or use `gradctl plan`"
            ) from cause
        sizes, small, large = (least, least + 1), [], []
    if not small:
        with standing_in(model, real_twins()):
            batches = (example.resized(size, lambda it: it.to(device)) for size in sizes)
            small, large = (_count(model, example, batch, written) for batch in batches)
    if len(small) != len(large):
        raise InvalidArgumentError(
            "the model ran other blocks in a second pass, as with layer drop; turn that off to plan"
        )
    parts = []
    for first, second in zip(small, large, strict=True):
        part: Json = {
            it: getattr(first, it) for it in ("parameters", "trainable", "borrowed", "operations")
        }
        for key in _GROWING:
            each = (getattr(second, key) - getattr(first, key)) / (sizes[1] - sizes[0])
            part[key] = {"fixed": getattr(first, key) - each * sizes[0], "each": each}
        parts.append(part)
    return Trace(parts, [part.name for part in small[1:-1]], sorted(written))
