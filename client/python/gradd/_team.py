"""A job's ties to the jobs of the other ranks."""

import contextlib
import gc
import warnings

import torch
from torch.nn.parallel import DistributedDataParallel

from . import _cuda, _native
from ._errors import PeerLostError
from ._job import Job
from ._launch import Launch, Rendezvous
from ._parameters import Parameters


def job_name(name: str | None) -> str | None:
    """Each rank has a job of its own, and several may share a daemon."""
    rank = 0 if name is None else Launch.find().rank
    return f"{name}.rank{rank}" if rank else name


class Team:
    """It does nothing for an unnamed job with the strategy "single", or for a named one alone."""

    def __init__(self, job: Job, parameters: Parameters) -> None:
        self._job, self._parameters = job, parameters
        self._joined = False
        self._synced: int | None = None  # the tensors that every rank is known to have
        self._looked_for_ddp = False

    def join(self, *, named: bool, on_gpu: bool) -> None:
        progress = self._job.progress
        if not (named or progress.replica):
            return
        launch = Launch.find()
        if launch.world_size == 1 and not progress.replica:
            return
        team = _native.Team(launch.rank, launch.world_size, b"127.0.0.1", launch.is_on_one_node)
        if on_gpu:
            team.on_gpu, team.nccl_library = True, _cuda.nccl_library()
        if launch.rank == 0:
            self._job.call("host", team)
            if launch.world_size > 1:
                Rendezvous(launch, progress.step_timeout).announce(team.port, bytes(team.secret))
        else:
            address, team.port, team.secret[:] = Rendezvous(launch, progress.step_timeout).ask()
            team.address = address.encode()
        self._job.call("join", team)
        self._joined = True

    def join_for_norm(self) -> None:
        """On every rank of a sharded model, whose job may have had no need of the others so far."""
        if not self._joined:
            self.join(
                named=True, on_gpu=any(it.gpu is not None for it in self._parameters.declared)
            )
            self.sync_new()

    def wait_for_replicas(self) -> None:
        """Around a load, so that none reads another's state half way through it."""
        if self._job.progress.replica and self._job.progress.world_size > 1:
            with contextlib.suppress(PeerLostError):  # then there is nobody to read it
                self.sync(self._synced or 0)

    def sync_new(self, *, resumed: bool = False) -> None:
        """Give every replica rank 0's weights of the tensors that have been declared since."""
        count, replica = len(self._parameters.declared), self._job.progress.replica
        if self._joined and (self._synced is None or (replica and self._synced < count)):
            self.sync(count if resumed else self._synced or 0)

    def sync(self, first: int = 0) -> None:
        if not self._joined:
            return
        every = self._parameters.bindings.values() if self._job.progress.replica else ()
        bindings = [binding for binding in every if binding.number >= first]
        for binding in bindings:
            self._parameters.bring_weights(binding)
            binding.save_weights()
        if self._job.gpu.pooled:
            _cuda.synchronize()
        self._job.call("sync", first)
        for binding in bindings:
            binding.load_weights()
        self._synced = len(self._parameters.declared)
        self._warn_of_staging()

    def _warn_of_staging(self) -> None:
        if self._job.gpu.pooled and (reason := self._job.describe()["staging_reason"]):
            warnings.warn(
                f"gradd: gradients go through the host, which is slower than NCCL: {reason}; if "
                'that is meant, set communication.gpu_strategy to "staged"',
                stacklevel=1,
            )

    def warn_of_ddp(self) -> None:
        """A parameter does not know its wrapper, so this looks through every object, once."""
        if self._looked_for_ddp or not self._job.progress.replica:
            return
        self._looked_for_ddp = True
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return
        wrappers = (it for it in gc.get_objects() if issubclass(type(it), DistributedDataParallel))
        if any(self._parameters.find(p) for wrapper in wrappers for p in wrapper.parameters()):
            warnings.warn(
                "gradd: the strategy is data_parallel and the model is wrapped in "
                "DistributedDataParallel, so gradients are exchanged twice; leave the wrapper out",
                stacklevel=1,
            )
