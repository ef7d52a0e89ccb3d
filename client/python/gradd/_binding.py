"""One parameter, bound to its tensor in the job."""

import weakref
from typing import Any

import torch

from ._errors import InvalidArgumentError
from ._job import Declaration, Job
from ._memory import SCALAR, TRAINABLE, Buffer, Layout, Loan

MASTERS = {torch.bfloat16: "master_remainder", torch.float16: "master"}
COUNTS = ("step", "accumulated")


def _gradient_dtype(parameter: torch.Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def describe(parameter: torch.Tensor, name: str, group: int) -> Declaration:
    """What to declare for a parameter, or the reason why gradd cannot train it."""
    if type(parameter.data) is not torch.Tensor or parameter.layout is not torch.strided:
        problem = f"is a {type(parameter.data).__name__} with layout {parameter.layout}"
    elif not parameter.is_cpu:
        problem = f"is on {parameter.device}"
    else:
        gradient_dtype = _gradient_dtype(parameter)
        if parameter.dtype in TRAINABLE and gradient_dtype in TRAINABLE:
            return Declaration(name, Layout.like(parameter), parameter.dtype, gradient_dtype, group)
        problem = f"is {parameter.dtype} with {gradient_dtype} gradients"
    raise InvalidArgumentError(
        f"parameter {name!r} {problem}, but gradd trains plain, dense CPU tensors of float32, "
        "bfloat16 or float16; convert it, or give it to a torch.optim optimizer"
    )


def _on_gradient(reference: "weakref.ref[Binding]") -> Any:
    def hook(parameter: torch.Tensor) -> None:
        binding = reference()
        if binding is not None and parameter.grad is not None:
            binding.offer_gradient(parameter.grad)

    return hook


class Binding:
    """Keeps a parameter's weights and gradient in the job's memory."""

    def __init__(
        self, job: Job, number: int, parameter: torch.Tensor, declared: Declaration
    ) -> None:
        self.job = job
        self.number = number
        self.parameter = parameter
        self.declared = declared
        self._buffers: dict[str, Buffer | None] = {}
        self.weights = Loan(self.buffer("weights"))
        self.gradient = Loan(self.buffer("gradient"))
        # What each step compares, at hand.
        self.group = declared.group
        self.stride = declared.layout.stride
        self.weights_address = self.weights.buffer.address
        self.gradient_address = self.gradient.buffer.address

        self.master = MASTERS.get(declared.dtype)
        self.version = parameter._version
        self._moved = False
        self.written_last_time = False
        self.copied = False
        if parameter.requires_grad and parameter.is_leaf:
            hook = parameter.register_post_accumulate_grad_hook(_on_gradient(weakref.ref(self)))
            weakref.finalize(self, hook.remove).atexit = False

    def find(self, name: str) -> Buffer | None:
        if name not in self._buffers:
            layout = SCALAR if name in COUNTS else self.declared.layout
            self._buffers[name] = self.job.buffer(self.number, name, layout)
        return self._buffers[name]

    def buffer(self, name: str) -> Buffer:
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
        parameter = self.parameter
        return (
            parameter.dtype is self.declared.dtype
            and _gradient_dtype(parameter) is self.declared.gradient_dtype
            and parameter.shape == self.declared.layout.shape
            and parameter.stride() == self.stride
        )

    def bring_weights(self) -> None:
        """Move the weights in, or else copy them: then `return_weights` must follow the step."""
        if self.weights.holds(self.parameter):
            self.copied = False
            return
        self._moved = not self.copied
        self.copied = not self.weights.take(self.parameter, foreign=True)
        if self.copied:
            self.weights.fill(self.parameter)

    def return_weights(self) -> None:
        self.parameter.data.copy_(self.weights.buffer.view())

    def drop_stale_master(self) -> None:
        """Forget the low bits of 16-bit weights that have been replaced.

        Weights written before two steps in a row are being clamped or masked, not loaded, and keep
        them. Either way the written values are what the step starts from.
        """
        written = self._moved or self.parameter._version != self.version
        if written and not self.written_last_time and self.master:
            self.buffer(self.master).view().zero_()
        self.written_last_time = written
        self._moved = False
        self.version = self.parameter._version

    def _matches(self, gradient: torch.Tensor) -> bool:
        return (
            gradient.layout is torch.strided
            and gradient.is_cpu
            and gradient.dtype is self.declared.gradient_dtype
            and gradient.shape == self.declared.layout.shape
        )

    def offer_gradient(self, gradient: torch.Tensor) -> None:
        """Move a fresh gradient in during backward, so that all of them never exist twice."""
        if (
            self._matches(gradient)
            and not (gradient.requires_grad or self.job.interrupted)
            and not self.gradient.holds(gradient)
        ):
            self.gradient.take(gradient)

    def bring_gradient(self, gradient: torch.Tensor) -> None:
        """Make sure that the job has the values that ``gradient`` holds now."""
        if not self._matches(gradient):
            advice = "for an embedding, pass sparse=False" if gradient.is_sparse else "convert it"
            raise InvalidArgumentError(
                f"the gradient of {self.declared.name!r} is {gradient.layout}, {gradient.dtype}, "
                f"{tuple(gradient.shape)}, but gradd needs a dense one of "
                f"{self.declared.gradient_dtype}, {self.declared.layout.shape}; {advice}"
            )
        if self.gradient.holds(gradient):
            return
        if gradient.requires_grad or not self.gradient.take(gradient):
            self.gradient.fill(gradient)

    def release(self) -> None:
        self.weights.give_back(self.parameter)
        self.gradient.give_back(self.parameter.grad)
