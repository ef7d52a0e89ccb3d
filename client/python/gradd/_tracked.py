"""The kinds of object that ``opt.track`` takes."""

import inspect
from collections.abc import Set
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from . import _tree
from ._errors import InvalidArgumentError
from ._shards import is_dtensor, local

_EXTRA = "_extra_state"


class Tracked:
    """Anything with ``state_dict`` and ``load_state_dict``."""

    # The method that a script calls after opt.step(), if it is known.
    follows_with: str | None = None
    schedules = False  # whether it holds a scheduler's state

    def __init__(self, target: Any) -> None:
        self.target = target
        self.kind = type(target).__name__
        self.signature: dict[str, str] = {}  # what must be the same on resuming

    def save(self) -> Any:
        return self.target.state_dict()

    def load(self, state: Any) -> None:
        self.target.load_state_dict(state)


class Buffers(Tracked):
    """What a module's ``state_dict()`` holds besides parameters that the job has, or never changes.

    A module that the optimizer does not train at all, such as an average of the model, is changed
    by something else, so its parameters count too.
    """

    def __init__(self, target: torch.nn.Module, trained: Set[int]) -> None:
        super().__init__(target)
        self._is_trained = any(id(parameter) in trained for parameter in target.parameters())
        self.kind = "module"
        self._modules = {f"{name}." if name else "": each for name, each in target.named_modules()}
        self._with_extra_state = {
            prefix + _EXTRA: module
            for prefix, module in self._modules.items()
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state
        }
        held = self._buffers() | self._parameters()
        self.signature = {name: str(list(it.shape)) for name, it in held.items()}

    @property
    def has_shards(self) -> bool:
        return not self._is_trained and any(map(is_dtensor, self.target.parameters()))

    def _parameters(self) -> dict[str, torch.Tensor]:
        named = () if self._is_trained else self.target.named_parameters()
        return {name: local(each).detach() for name, each in named if not is_lazy(each)}

    def _buffers(self) -> dict[str, torch.Tensor]:
        return {
            prefix + name: buffer
            for prefix, module in self._modules.items()
            if module._buffers
            for name, buffer in module._buffers.items()
            if not (buffer is None or name in module._non_persistent_buffers_set or is_lazy(buffer))
        }

    def save(self) -> Any:
        extra = {key: module.get_extra_state() for key, module in self._with_extra_state.items()}
        return self._buffers() | self._parameters() | extra

    def load(self, state: Any) -> None:
        for key, value in state.items():
            if key in self._with_extra_state:
                self._with_extra_state[key].set_extra_state(value)
                continue
            prefix, dot, name = key.rpartition(".")
            module = self._modules[prefix + dot]
            if (parameter := module._parameters.get(name)) is not None:
                local(parameter).detach().copy_(value)
                continue
            held = module._buffers.get(name)
            if held is None or is_lazy(held):
                module.register_buffer(name, value)
            elif held.shape == value.shape and held.dtype == value.dtype:
                held.detach().copy_(value)
            else:
                module._buffers[name] = value.to(held.device)


class Scheduler(Tracked):
    follows_with = "step"
    schedules = True

    def drives(self, other: object) -> bool:
        """Whether ``other`` is nested in this one, as in a SequentialLR."""
        inner = getattr(self.target, "_schedulers", ())
        return any(each is other or Scheduler(each).drives(other) for each in inner)

    def needs_arguments(self) -> bool:
        try:
            inspect.signature(self.target.step).bind()
        except TypeError:
            return True
        return False


class Scaler(Tracked):
    follows_with = "update"

    def update(self, overflow: bool) -> None:
        """What ``update()`` would have done. It needs findings that died with their process."""
        if not (state := self.save()):
            return
        scale = torch.full((), state["scale"], dtype=torch.float32, device="cpu")
        count = scale.new_full((), state["_growth_tracker"], dtype=torch.int32)
        factors = (state[key] for key in ("growth_factor", "backoff_factor", "growth_interval"))
        torch._amp_update_scale_(scale, count, scale.new_full((), overflow), *factors)
        self.load(state | {"scale": scale.item(), "_growth_tracker": count.item()})


def _choose(target: Any) -> type[Tracked]:
    if isinstance(target, torch.amp.GradScaler):
        return Scaler
    drives_an_optimizer = hasattr(target, "optimizer") or hasattr(target, "optimizers")
    is_optimizer = isinstance(target, torch.optim.Optimizer)
    if drives_an_optimizer and not is_optimizer and hasattr(type(target), "step"):
        return Scheduler
    return Tracked


def adapt(target: Any, trained: Set[int]) -> Tracked:
    """Refuse now whatever a step could not commit. ``trained`` has the ids of the parameters."""
    if isinstance(target, Tracked):
        return target
    name = type(target).__name__
    if hasattr(getattr(target, "optimizer", target), "_session") and hasattr(target, "zero_grad"):
        raise InvalidArgumentError(
            f"cannot track a {name}: a gradd optimizer's state is in its own job; give it a name"
        )
    if not all(callable(getattr(target, each, None)) for each in ("state_dict", "load_state_dict")):
        raise InvalidArgumentError(
            f"cannot track a {name}: it needs state_dict() and load_state_dict()"
        )
    is_module = isinstance(target, torch.nn.Module)
    tracked = Buffers(target, trained) if is_module else _choose(target)(target)
    _tree.encode(tracked.save(), f"{name}.state_dict()")
    return tracked
