"""Checkpoints under FSDP, where the ranks' jobs may know nothing of each other."""

from pathlib import Path

import torch.distributed as dist

from . import _resume
from ._checkpoints import Directory
from ._errors import Error, InvalidArgumentError
from ._job import Job


def own_directory(directory: Directory) -> Path:
    return Path(directory, f"rank{dist.get_rank()}")


def find(job: Job, directory: Directory | None) -> _resume.Source:
    """On every rank, whose newest must be of one step."""
    if directory is not None and own_directory(directory).is_dir():
        directory = own_directory(directory)
    steps: list[object] = [None] * dist.get_world_size()
    try:
        source = _resume.find_checkpoint(job, directory)
    except Error:
        dist.all_gather_object(steps, "none")
        raise
    assert source.checkpoint
    dist.all_gather_object(steps, source.checkpoint.completed_steps)
    if len(set(steps)) > 1:
        raise InvalidArgumentError(
            f"the ranks' newest whole checkpoints are of the steps {', '.join(map(str, steps))}; "
            "give each rank the path of its checkpoint of one step"
        )
    return source
