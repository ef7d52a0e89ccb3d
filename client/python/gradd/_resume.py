"""What a named job resumes from."""

import os
from dataclasses import dataclass

from . import _native, _record
from ._checkpoints import Directory
from ._errors import log
from ._job import Job


@dataclass(frozen=True)
class Source:
    """The job in the daemon's memory, a checkpoint, or the other ranks' jobs."""

    record: bytes
    checkpoint: _native.Found | None = None
    donor: int | None = None  # the rank whose job had the record, if not this one
    behind: bool = False  # whether all else comes from the other ranks too

    @property
    def is_live(self) -> bool:
        """Whether this rank's job has its tensors already."""
        return self.checkpoint is None and not self.behind

    @property
    def is_ours(self) -> bool:
        return _record.is_ours(self.record)

    def __str__(self) -> str:
        if self.behind:
            return f"the memory of rank {self.donor}"
        if self.checkpoint is None:
            return "the daemon's memory"
        return f"the checkpoint {os.fsdecode(self.checkpoint.path)}"


def find_checkpoint(
    job: Job, directory: Directory | None, least: int = 0, below: int = 0
) -> Source:
    found, record = job.find_checkpoint(directory, least, below)
    source = Source(record, found)
    if found.skipped:
        log.warning("gradd: falling back to %s: %s", source, found.skipped.decode())
    return source


def find_live(job: Job) -> Source:
    with job.record() as record:
        return Source(bytes(record or b""))


def find_among_ranks(job: Job) -> Source:
    """For a job that has joined others, some of which have the newest step."""
    return fetch(job) if job.standing.behind or job.standing.record_size else find_live(job)


def fetch(job: Job) -> Source:
    record, standing = job.fetch_record(), job.standing
    if standing.behind or standing.record_size:
        return Source(record, donor=standing.donor, behind=standing.behind)
    return find_live(job)
