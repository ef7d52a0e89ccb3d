"""One parameter, bound to its tensor in the job."""

import abc
import weakref
from typing import Any

import torch

from . import _cuda
from ._errors import InvalidArgumentError
from ._job import Declaration, Job
from ._memory import SCALAR, TRAINABLE, Buffer, Layout
from ._rows import Rows
from ._shards import local, which_shard

MASTERS = {torch.bfloat16: "master_remainder", torch.float16: "master"}
COUNTS = ("step", "accumulated")
_ON_EVERY_RANK = (*COUNTS, "weights", "gradient", "accumulator", "residual")


def _is_state(name: str) -> bool:
    return name not in (*COUNTS, "weights", "gradient")


def _gradient_dtype(parameter: torch.Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def is_placeholder(gradient: torch.Tensor) -> bool:
    """Whether it stands for a released gradient. Only its value shows a write through ``.data``."""
    return "_gradd_placeholder" in gradient.__dict__ and bool(gradient.as_strided((), ()).isnan())


def describe(parameter: torch.Tensor, name: str, group: int) -> Declaration:
    """What to declare for a parameter, or the reason why gradd cannot train it."""
    own = local(parameter)
    if type(own.data) is not torch.Tensor or own.layout is not torch.strided:
        problem = f"is a {type(own.data).__name__} with layout {own.layout}"
    elif parameter.is_meta:
        problem = f"is on {parameter.device}"
    else:
        gradient_dtype = _gradient_dtype(parameter)
        if parameter.dtype in TRAINABLE and gradient_dtype in TRAINABLE:
            layout, gpu, shard = Layout.like(own), _cuda.index(own), which_shard(parameter)
            return Declaration(name, layout, own.dtype, gradient_dtype, group, gpu, shard)
        problem = f"is {parameter.dtype} with {gradient_dtype} gradients"
    raise InvalidArgumentError(
        f"parameter {name!r} {problem}, but gradd trains plain, dense tensors of float32, "
        "bfloat16 or float16; convert it, or give it to a torch.optim optimizer"
    )


# By the id of the parameter. Only the newest optimizer on it takes its gradients in backward.
_newest: "weakref.WeakValueDictionary[int, Binding]" = weakref.WeakValueDictionary()


def _on_gradient(reference: "weakref.ref[Binding]") -> Any:
    def hook(parameter: torch.Tensor) -> None:
        binding = reference()
        if binding is not None and binding.is_newest() and parameter.grad is not None:
            if binding.job.before_gradient and (listener := binding.job.before_gradient()):
                listener()
            if binding.takes_dense and not binding.declared.shard:  # FSDP has yet to finish it
                binding.offer_gradient(parameter.grad)

    return hook


class Binding(abc.ABC):
    """Gets a parameter's weights and gradient to the job, and its new weights back."""

    def __init__(
        self, job: Job, number: int, parameter: torch.Tensor, declared: Declaration
    ) -> None:
        self.job = job
        self.number = number
        self.parameter = parameter
        self.declared = declared
        self._buffers: dict[str, Buffer | None] = {}
        # What each step compares, at hand.
        self.group = declared.group
        self.stride = declared.layout.stride
        self.weights_address = self.gradient_address = -1
        self.takes_dense = job.has_buffer(number, "gradient")
        self.held = self.buffer("step").held  # the elements whose state this rank has

        self.master = MASTERS.get(declared.dtype)
        self.version = parameter._version
        self._moved = False
        self.rewritten = False
        self.master_is_loaded = False
        self.copied = False
        _newest[id(parameter)] = self
        if parameter.requires_grad and parameter.is_leaf:
            hook = parameter.register_post_accumulate_grad_hook(_on_gradient(weakref.ref(self)))
            weakref.finalize(self, hook.remove).atexit = False

    @property
    def tensor(self) -> torch.Tensor:
        """The parameter, or a DTensor's shard, which FSDP may replace at any time."""
        return local(self.parameter)

    def is_newest(self) -> bool:
        return _newest.get(id(self.parameter), self) is self

    def lacks_some(self, name: str) -> bool:
        """Whether other ranks hold any of that buffer, which here is then flat."""
        return name not in _ON_EVERY_RANK and self.held != slice(0, self.declared.layout.count)

    def find(self, name: str) -> Buffer | None:
        if name not in self._buffers:
            if self.job.gpu.pooled and _is_state(name) and self.job.has_buffer(self.number, name):
                self.job.fetch_state()  # libgradd shows it only on the host
            layout = SCALAR if name in COUNTS else self.declared.layout
            if self.lacks_some(name):
                layout = Layout((self.held.stop - self.held.start,), (1,))
            self._buffers[name] = self.job.buffer(self.number, name, layout)
        return self._buffers[name]

    def buffer(self, name: str, *, for_snapshot: bool = False) -> Buffer:
        """A snapshot needs no writable state, for which that on disk would go unchecked."""
        if _is_state(name) and (self.job.gpu.pooled or not for_snapshot):
            self.job.fetch_state()
        buffer = self.find(name)
        if buffer is None:
            raise KeyError(name)
        return buffer

    def fits(self) -> bool:
        """Whether the parameter still has the shape and dtypes that were declared."""
        now = describe(self.parameter, self.declared.name, self.group)
        was = self.declared
        return (now.layout.shape, now.dtype, now.gradient_dtype) == (
            was.layout.shape,
            was.dtype,
            was.gradient_dtype,
        )

    def fits_in_place(self) -> bool:
        """A quick `fits`, for weights that have not moved."""
        tensor = self.tensor
        return (
            tensor.dtype is self.declared.dtype
            and _gradient_dtype(self.parameter) is self.declared.gradient_dtype
            and tensor.shape == self.declared.layout.shape
            and tensor.stride() == self.stride
        )

    def drop_stale_master(self) -> None:
        """Forget the low bits of 16-bit weights that have been replaced, the first time.

        Weights that are written again are likely being clamped, masked or swapped with an average,
        and dropping their low bits each time would stall them. Low bits that are kept wrongly are
        below the weights' own rounding.
        """
        written = self._moved or self.parameter._version != self.version
        if written and not (self.rewritten or self.master_is_loaded):
            self.job.reloaded(self.number)
            self.rewritten = self.job.progress.completed_updates > 0
        self._moved = self.master_is_loaded = False
        self.version = self.parameter._version

    def _matches(self, gradient: torch.Tensor, layout: torch.layout = torch.strided) -> bool:
        return (
            gradient.layout is layout
            and gradient.dtype is self.declared.gradient_dtype
            and gradient.shape == self.declared.layout.shape
        )

    def _check_gradient(self, gradient: torch.Tensor, layout: torch.layout = torch.strided) -> None:
        if is_placeholder(gradient):
            raise InvalidArgumentError(
                f"the gradient of {self.declared.name!r} was released to another optimizer; close "
                "the one that is no longer used, and call zero_grad()"
            )
        if not self._matches(gradient, layout):
            raise InvalidArgumentError(
                f"the gradient of {self.declared.name!r} is {gradient.layout}, {gradient.dtype}, "
                f"{tuple(gradient.shape)}, but gradd needs a dense or sparse_coo one of "
                f"{self.declared.gradient_dtype}, {self.declared.layout.shape}; convert it"
            )

    def rows_of(self, gradient: torch.Tensor) -> Rows:
        """What the step sends for a sparse gradient, which stays as it is."""
        self._check_gradient(gradient, torch.sparse_coo)
        return Rows.of(gradient, self.number, self.declared.layout)

    def load_weights(self) -> None:
        """Give the parameter the job's weights, whose low bits then belong to it."""
        weights = self.buffer("weights")
        if self.tensor.data_ptr() != weights.address:
            self.tensor.data.copy_(weights.view())
        torch.autograd.graph.increment_version(self.parameter)
        self.version = self.parameter._version
        self.master_is_loaded = True

    def borrow(self, view: torch.Tensor) -> bool:
        """Move the parameter to a private view of the job's weights, if it can be."""
        return False

    def settle_weights(self, *, changed: bool) -> None:
        """End the loan of a resumed job's weights."""
        self._moved, self.master_is_loaded = changed, not changed
        self.version = -1 if changed else self.parameter._version

    @abc.abstractmethod
    def move_in(self) -> None:
        """Give a new tensor its first weights."""

    @abc.abstractmethod
    def save_weights(self) -> torch.Tensor | None:
        """Give the job the parameter's weights. Returns any that must be put back before a step."""

    @abc.abstractmethod
    def bring_weights(self) -> None:
        """Follow weights that have moved. If it sets `copied`, `return_weights` follows a step."""

    @abc.abstractmethod
    def may_overlap(self) -> bool:
        """Whether the weights could share memory with another parameter's."""

    @abc.abstractmethod
    def return_weights(self) -> None: ...

    @abc.abstractmethod
    def offer_gradient(self, gradient: torch.Tensor) -> None:
        """Called during backward, as each gradient is made."""

    @abc.abstractmethod
    def bring_gradient(self, gradient: torch.Tensor) -> None:
        """Make sure that the step uses the values that ``gradient`` holds now."""

    @abc.abstractmethod
    def release(self) -> None:
        """Leave the parameter as it would be without gradd."""
