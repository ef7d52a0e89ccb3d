"""Memory cgroups of the benchmark's own."""

import contextlib
import itertools
import os
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_numbers = itertools.count()


@contextlib.contextmanager
def cgroup(cap: int) -> Iterator[Path]:
    """A child of this process's own, with the cap and no swap."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    if "memory" in groups:
        parent = Path(f"/sys/fs/cgroup/memory{groups['memory']}")
        limits = {"memory.limit_in_bytes": cap, "memory.swappiness": 0}
    else:
        parent = Path(f"/sys/fs/cgroup{groups['']}")
        limits = {"memory.max": cap, "memory.swap.max": 0}
    group = parent / f"gradd-bench-{os.getpid()}-{next(_numbers)}"
    group.mkdir()
    try:
        for name, value in limits.items():
            (group / name).write_text(str(value))
        yield group
    finally:
        while members := (group / "cgroup.procs").read_text().split():
            for member in members:  # what a killed trial has left behind
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(member), signal.SIGTERM)
            time.sleep(0.1)
        group.rmdir()


def why_not() -> str:
    """Empty if this process can make one."""
    try:
        with cgroup(1 << 30):
            return ""
    except (OSError, KeyError) as cause:
        return f"it needs to make a memory cgroup, and cannot: {cause!r}"


def inside(group: Path) -> list[str]:
    """What goes before a command, to run it there."""
    return ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(group / "cgroup.procs")]


@contextlib.contextmanager
def watching(group: Path) -> Iterator[Callable[[], int]]:
    """Yields what gives the kernel's peak since now, without the files that are cached then."""
    is_old = (group / "memory.max_usage_in_bytes").exists()
    file = group / ("memory.max_usage_in_bytes" if is_old else "memory.peak")

    def peak() -> int:
        lines = (group / "memory.stat").read_text().splitlines()
        stat = {name: int(value) for name, value in map(str.split, lines)}
        cached = stat["cache" if is_old else "file"] - stat["shmem"]
        return int(os.pread(opened.fileno(), 64, 0)) - cached

    with file.open("r+b", buffering=0) as opened:
        opened.write(b"0")
        yield peak
