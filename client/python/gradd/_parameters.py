"""An optimizer's parameters, and what must happen to them around each step."""

import itertools
import warnings
from collections.abc import Iterator

import torch
from torch.nn.parameter import is_lazy

from . import _cuda
from ._binding import Binding, describe
from ._errors import InvalidArgumentError, UnsupportedError
from ._job import Declaration, Job
from ._memory import Layout
from ._native import MAX_DECLARED
from ._offloaded import OffloadedBinding
from ._rule import Group
from ._shared import SharedBinding


def _named(groups: list[Group]) -> Iterator[tuple[int, str, torch.Tensor]]:
    for index, group in enumerate(groups):
        names = group.get("param_names", ())
        for position, parameter in enumerate(group["params"]):
            given = position < len(names)
            name = names[position] if given else f"param_groups[{index}]['params'][{position}]"
            yield index, str(name), parameter


class Parameters:
    """The bindings of one job."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.bindings: dict[int, Binding] = {}  # by the id of the parameter, which each keeps alive
        self._in_step: list[Binding] = []
        self._warned = False
        self._may_overlap = False

    def find(self, parameter: object) -> Binding | None:
        return self.bindings.get(id(parameter))

    def bind(self, groups: list[Group], also: frozenset[int] = frozenset()) -> None:
        """Declare the parameters that can train, and those whose ids are in ``also``.

        The others cost nothing until they get a gradient, as in torch.optim.
        """
        new = {
            id(parameter): (parameter, describe(parameter, name, index))
            for index, name, parameter in _named(groups)
            if id(parameter) not in self.bindings
            and (
                (parameter.requires_grad and not (parameter.is_meta or is_lazy(parameter)))
                or parameter.grad is not None
                or id(parameter) in also
            )
        }
        if not new:  # this has the daemon check the groups' hyperparameters
            self._job.declare([])
        for gpu in dict.fromkeys(declared.gpu for _, declared in new.values()):
            pending = [pair for pair in new.values() if pair[1].gpu == gpu]
            for start in range(0, len(pending), MAX_DECLARED):
                self._bind_batch(pending[start : start + MAX_DECLARED], gpu)

    def _bind_batch(self, batch: list[tuple[torch.Tensor, Declaration]], gpu: int | None) -> None:
        try:
            first = self._job.declare([declared for _, declared in batch], gpu)
        except UnsupportedError as cause:
            if gpu is None or not self._job.may_offload:
                raise
            self._warn_of_copying(batch[0][1].name, f"is on a GPU that gradd cannot use ({cause})")
            self._bind_batch(batch, None)
            return
        pooled = gpu is not None and self._job.gpu.pooled
        kind = SharedBinding if gpu is None or pooled else OffloadedBinding
        for number, (parameter, declared) in enumerate(batch, first):
            self.bindings[id(parameter)] = kind(self._job, number, parameter, declared)
        if pooled:
            _cuda.return_cached_memory()  # that of the weights, which the state can now use

    def all_fit(self, groups: list[Group]) -> bool:
        """Whether every parameter still has the shape, dtypes, group and GPU as declared."""
        bound = ((index, self.find(parameter)) for index, _, parameter in _named(groups))
        return all(
            own.group == index and own.fits() and own.declared.gpu == _cuda.index(own.parameter)
            for index, own in bound
            if own
        )

    @property
    def accumulate(self) -> bool:
        return any(binding.find("accumulated") for binding in self.bindings.values())

    def gather(self, groups: list[Group]) -> list[int]:
        """Bring weights and gradients into the job, and list the tensors that have a gradient."""
        find = self.bindings.get
        ready: dict[int, Binding] = {}  # a tied parameter that is listed twice is updated once
        for index, group in enumerate(groups):
            for parameter in group["params"]:
                gradient = parameter.grad
                if gradient is None:
                    continue
                binding = find(id(parameter))
                if binding is None:
                    self.bind(groups)
                    binding = self.bindings[id(parameter)]
                # Anything may have been moved or replaced since the last step, without a word.
                if not (
                    binding.group == index
                    and gradient.stride() == binding.stride  # first: a sparse one has no address
                    and gradient.data_ptr() == binding.gradient_address
                    and parameter.data_ptr() == binding.weights_address
                    and parameter.stride() == binding.stride
                ):
                    self._bring_weights(binding, index)
                    binding.bring_gradient(gradient)
                ready[binding.number] = binding

        self._in_step = list(ready.values())
        if self._job.progress.accumulated_steps:
            for binding in self.bindings.values():
                if binding.number not in ready and binding.buffer("accumulated").view():
                    self._bring_weights(binding, binding.group)
                    self._in_step.append(binding)
        if self._may_overlap:
            self._check_moved_weights()
        for binding in self._in_step:
            if binding.master:
                binding.drop_stale_master()
        return list(ready)

    def publish(self) -> None:
        """Finish a step that has changed the weights."""
        # Autograd then notices a backward pass through the old weights.
        torch.autograd.graph.increment_version([binding.parameter for binding in self._in_step])
        for binding in self._in_step:
            if binding.copied:
                binding.return_weights()
            if binding.master:
                binding.version = binding.parameter._version

    def release(self) -> None:
        """Give the model private memory again."""
        self._in_step = []
        with torch.inference_mode(False):
            while self.bindings:
                self.bindings.popitem()[1].release()

    def _bring_weights(self, binding: Binding, group: int) -> None:
        in_place = binding.parameter.data_ptr() == binding.weights_address
        if in_place and binding.group == group and binding.fits_in_place():
            return
        if binding.group != group or not binding.fits():
            raise InvalidArgumentError(
                f"parameter {binding.declared.name!r} has changed its shape, dtype or group since "
                "the optimizer got state; make a new optimizer, and load this one's state_dict()"
            )
        was_copied = binding.copied
        binding.bring_weights()
        if binding.may_overlap() and not was_copied:
            self._may_overlap = True

    def _refuse_overlaps(self) -> None:
        """Each of two parameters on the same memory would overwrite the other's update."""
        dense = [  # strided views can interleave without touching
            (own.data_ptr(), own.nbytes, binding.declared.name)
            for binding in self.bindings.values()
            if (own := binding.parameter).numel() and Layout.like(own).describes(own)
        ]
        for (start, size, name), (later, _, other) in itertools.pairwise(sorted(dense)):
            if later < start + size:
                raise InvalidArgumentError(
                    f"parameters {name!r} and {other!r} share memory; to tie them, make both "
                    "modules hold the same Parameter"
                )

    def _check_moved_weights(self) -> None:
        self._refuse_overlaps()
        self._may_overlap = False
        if copied := [each.declared.name for each in self._in_step if each.copied]:
            reason = "shares memory with another tensor or process, or has new strides or device"
            self._warn_of_copying(copied[0], reason)

    def _warn_of_copying(self, name: str, reason: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"gradd: parameter {name!r} {reason}, so it is copied in and out at each step, "
                "which is slower",
                stacklevel=2,
            )
