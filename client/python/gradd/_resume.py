"""What a named job resumes from."""

import os
from dataclasses import dataclass

from . import _native, _record
from ._checkpoints import Directory
from ._errors import InvalidArgumentError, NotFoundError, log
from ._job import Job, setting


@dataclass(frozen=True)
class Source:
    """The job in the daemon's memory, or a checkpoint."""

    record: bytes
    checkpoint: _native.Found | None = None

    @property
    def is_ours(self) -> bool:
        return _record.is_ours(self.record)

    def __str__(self) -> str:
        if self.checkpoint is None:
            return "the daemon's memory"
        return f"the checkpoint {os.fsdecode(self.checkpoint.path)}"


def find_checkpoint(job: Job, directory: Directory | None) -> Source:
    found, record = job.find_checkpoint(directory)
    source = Source(record, found)
    if found.skipped:
        log.warning("gradd: falling back to %s: %s", source, found.skipped.decode())
    return source


def find(job: Job, config: bytes, *, must: bool) -> Source | None:
    """What a named job that has just been opened should go on from."""
    if job.progress.resumed:
        with job.record() as record:
            return Source(bytes(record or b""))
    where = "the daemon does not have it, and it has no fault_tolerance.checkpoint_dir"
    if setting(config, "faulttolerance", "checkpointdir"):
        try:
            return find_checkpoint(job, None)
        except NotFoundError as cause:
            where = f"the daemon does not have it, and {cause}"
    if must:
        raise InvalidArgumentError(f'resume is "must", but job "{job.name}" is not there: {where}')
    return None
