"""The statistics and thresholds of a job's sparse manager."""

import abc
import json
from collections import Counter
from collections.abc import Mapping
from ctypes import byref, c_double, c_void_p
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch

from . import _native
from ._errors import InvalidArgumentError, NotFoundError
from ._job import Job

if TYPE_CHECKING:
    from ._optimizer import Optimizer

ParameterId = str | torch.Tensor
Statistics = dict[str, Any]


def encode_id(name: object) -> bytes:
    if not (isinstance(name, str) and name and "\0" not in name):
        raise InvalidArgumentError(f"a parameter's id must be a name, not {name!r:.200}")
    return name.encode(errors="surrogatepass")


def report(job: Job, name: bytes | None = None) -> dict[str, Any]:
    text = c_void_p()
    job.call("describe_sparse", name, text)
    described: dict[str, Any] = json.loads(_native.take_string(text))
    return described


def own_thresholds(job: Job) -> dict[bytes, float]:
    parameters = report(job)["parameters"]
    return {p["name"].encode(): p["threshold"] for p in parameters if p["overridden"]}


def set_threshold(job: Job, name: bytes, threshold: float | None) -> None:
    job.call("set_threshold", name, None if threshold is None else byref(c_double(threshold)))


def replace_thresholds(job: Job, thresholds: Mapping[bytes, float]) -> None:
    """Those of names that the job lacks are left out."""
    for parameter in report(job)["parameters"]:
        name = parameter["name"].encode()
        if parameter["overridden"] or name in thresholds:
            set_threshold(job, name, thresholds.get(name))


class SparseCalls(abc.ABC):
    """What a manager offers, on its own or in an optimizer's step. See docs/sparse.md."""

    @abc.abstractmethod
    def _settled_job(self) -> Job: ...

    def _id(self, parameter_id: ParameterId) -> bytes:
        return encode_id(parameter_id)

    def _namesakes(self, parameter_id: ParameterId) -> list[bool]:
        """Whether each parameter that has this tensor's name is the tensor, in the job's order."""
        return []

    def set_parameter_threshold(self, parameter_id: ParameterId, threshold: float | None) -> None:
        """Override the threshold, adaptive or not, from the next gradient on. None undoes that."""
        if isinstance(threshold, torch.Tensor) and threshold.numel() == 1:
            threshold = threshold.item()
        if threshold is not None and not isinstance(threshold, Real):
            raise InvalidArgumentError(f"a threshold is a number, or None, not {threshold!r:.200}")
        job, name = self._settled_job(), self._id(parameter_id)
        if (count := len(self._namesakes(parameter_id))) > 1:
            raise InvalidArgumentError(
                f"{count} parameters are named {name.decode()!r}, and a threshold goes by name; "
                "pass the name to set all of them, or give named_parameters() a prefix"
            )
        set_threshold(job, name, None if threshold is None else float(threshold))

    def get_parameter_statistics(self, parameter_id: ParameterId) -> Statistics | None:
        """Of the last 100 patterns; None if none has been tracked for that id."""
        try:
            found = report(self._settled_job(), self._id(parameter_id))["parameters"]
        except NotFoundError:
            return None
        meant = self._namesakes(parameter_id) or [True]
        if len(found) != len(meant):
            raise InvalidArgumentError(
                f"{len(found)} parameters are named {parameter_id!r}; pass the parameter itself"
            )
        patterns: Statistics | None = found[meant.index(True)]["patterns"]
        return patterns

    def get_compression_statistics(self) -> dict[str, Statistics]:
        """By id, of the parameters that have had an update. A name's second use is "NAME#2"."""
        found = {}
        uses: Counter[str] = Counter()
        for parameter in report(self._settled_job())["parameters"]:
            name, compression = parameter["name"], parameter["compression"]
            uses[name] += 1
            if compression["total_updates"]:
                found[name if uses[name] == 1 else f"{name}#{uses[name]}"] = compression
        return found

    def get_overall_statistics(self) -> Statistics:
        overall: Statistics = report(self._settled_job())["overall"]
        return overall


class StepManager(SparseCalls):
    """``opt.sparse``. An id is a parameter, or its name."""

    def __init__(self, optimizer: "Optimizer") -> None:
        self._optimizer = optimizer

    def _settled_job(self) -> Job:
        self._optimizer._session.settle()
        self._optimizer._follow_model()
        return self._optimizer._session.job

    def _id(self, parameter_id: ParameterId) -> bytes:
        if not isinstance(parameter_id, torch.Tensor):
            return encode_id(parameter_id)
        binding = self._optimizer._session.parameters.find(parameter_id)
        if binding is None:
            raise NotFoundError(
                "the optimizer does not train this tensor; pass one of its own, and one that was "
                "frozen only after its first step"
            )
        return binding.declared.native_name

    def _namesakes(self, parameter_id: ParameterId) -> list[bool]:
        parameters = self._optimizer._session.parameters
        if (binding := parameters.find(parameter_id)) is None:
            return []
        own = binding.declared
        name = own.native_name
        return [each is own for each in parameters.declared if each.native_name == name]
