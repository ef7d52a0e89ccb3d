"""Snapshots of state that cost no memory unless they are kept past a change."""

import mmap
import os
import sys
import warnings
import weakref

import torch

from ._job import Job
from ._memory import Buffer

_all: "weakref.WeakSet[Snapshots]" = weakref.WeakSet()


def _freeze_all() -> None:
    for snapshots in list(_all):
        snapshots.freeze()


# A child that saves a snapshot in the background must not see the parent's later steps.
os.register_at_fork(before=_freeze_all)


class Snapshots:
    """Hands out copy-on-write views of a job's state.

    Writes to a view never reach the job. The job's own writes would show through, so `freeze`
    must come before them.
    """

    def __init__(self) -> None:
        self._taken: list[tuple[torch.Tensor, int]] = []  # each with its version
        self._outlived = self._short_of_ram = False
        _all.add(self)

    def __del__(self) -> None:
        if self._outlived and not sys.is_finalizing():  # another trainer may step the job
            self.freeze()

    def take(self, job: Job, buffers: list[Buffer]) -> list[torch.Tensor]:
        views = job.snapshot(buffers)
        self._outlived, self._short_of_ram = not job.name.startswith("@"), job.short_of_ram
        self._taken += [(view, view._version) for view in views]
        return views

    def watch(self, copy: torch.Tensor) -> torch.Tensor:
        """Warn of writes to a copy, as of those to a view, without keeping its memory alive."""
        with torch.inference_mode(False):
            probe = copy.detach()  # which shares the version, whatever its data becomes
            probe.data = copy.new_empty(0)
        self._taken.append((probe, probe._version))
        return copy

    def forget(self) -> None:
        """The job is ending, so its state will not change again."""
        self._taken = []

    def accept_changes(self) -> None:
        """Whatever was written to the views so far has been loaded."""
        self._taken = [(view, view._version) for view, _ in self._taken]

    def freeze(self) -> None:
        """Give the views that are still held their own pages."""
        if not self._taken:
            return
        changed = any(view._version != version for view, version in self._taken)
        storages = [weakref.ref(view.untyped_storage()) for view, _ in self._taken]
        self._taken = []
        if self._short_of_ram and any(reference() is not None for reference in storages):
            warnings.warn(
                "gradd: a state_dict() is still held, so state that did not fit in RAM is now "
                "copied there; delete it once it is saved, or use opt.checkpoint()",
                stacklevel=2,
            )
        for reference in storages:
            if (storage := reference()) is not None:
                pages = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
                pages[:: mmap.PAGESIZE].bitwise_or_(0)
                pages[-1:].bitwise_or_(0)
        if changed:
            warnings.warn(
                "gradd: tensors from state_dict() were changed in place, which does not change "
                "the optimizer; if it should, call load_state_dict()",
                stacklevel=2,
            )
