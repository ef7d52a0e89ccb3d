"""A small job's slowest steps, alone and while a large job on the same CPUs steps without pause."""

import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from ..harness import Result, daemon, duration, table, verdict, worker

NAME = "a small job beside a large one"

_SMALL: list[tuple[int, ...]] = [(256, 256)] * 16
_LARGE: list[tuple[int, ...]] = [(1 << 22,)] * 16
_TURNS, _SECONDS = 5, 2.0
_MOST = 3.0
# With the large job's RAM, in MiB: all of its state is in RAM, or most of it is on disk.
_PLACES = {"in RAM": 2048, "on disk": 640}

_jobs: list[Any] = []  # a worker's own


def _start(shapes: list[tuple[int, ...]]) -> None:
    import torch

    from ..contenders import GRADD, Contender

    _jobs.append(Contender(GRADD, shapes, torch.float32, clip=False))
    for _ in range(3):
        _jobs[0].step()


def _step_for(seconds: float, pause: float = 0) -> list[float]:
    times, end = [], time.perf_counter() + seconds
    while (started := time.perf_counter()) < end:
        _jobs[0].step()
        times.append(time.perf_counter() - started)
        time.sleep(pause)
    return times


def _stolen_seconds() -> float:
    """For which a hypervisor kept a CPU from this machine, as its disk's emulation can make it."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def _summary(times: list[float]) -> Result:
    return {"median": statistics.median(times), "p99": statistics.quantiles(times, n=100)[98]}


def _measure(ram_mb: int, directory: str) -> Result:
    levels = [{"capacity_mb": 4096}, {"path": directory}]
    config = {
        "memory": {"hierarchical_memory": {"levels": levels}},
        "quotas": {"per_job_mb": {"ram": ram_mb}},
    }
    alone, beside, large_steps, stolen = [], [], [], 0.0
    with daemon(0, config) as socket, worker(1, socket) as small, worker(1, socket) as large:
        small.submit(_start, _SMALL).result()
        large.submit(_start, _LARGE).result()
        for _ in range(_TURNS):
            # The pause stands for forward and backward.
            alone += small.submit(_step_for, _SECONDS, 0.002).result()
            busy = large.submit(_step_for, _SECONDS + 0.2)
            time.sleep(0.1)
            stolen -= _stolen_seconds()
            beside += small.submit(_step_for, _SECONDS, 0.002).result()
            stolen += _stolen_seconds()
            large_steps += busy.result()
        large_alone = large.submit(_step_for, _SECONDS).result()
    result: Result = {"alone": _summary(alone), "beside": _summary(beside)}
    return result | {
        "ratio": result["beside"]["p99"] / result["alone"]["p99"],
        "stolen_share": stolen / (_TURNS * _SECONDS * (os.cpu_count() or 1)),
        "large_slowdown": statistics.median(large_steps) / statistics.median(large_alone),
    }


def measure() -> Result:
    with tempfile.TemporaryDirectory(prefix="gradd-bench-", dir="/var/tmp") as directory:
        cases = {place: _measure(ram_mb, directory) for place, ram_mb in _PLACES.items()}
    targets = {f"{_MOST:.0f}x ({place})": own["ratio"] <= _MOST for place, own in cases.items()}
    return {"cpus": len(os.sched_getaffinity(0)), "cases": cases, "targets": targets}


def describe(result: Result) -> str:
    head = [
        "the large job",
        "median alone",
        "beside",
        "p99 alone",
        "beside",
        "ratio",
        "its own step",
        "CPU stolen",
    ]
    rows = [
        [
            place,
            *(duration(own[way][key]) for key in ("median", "p99") for way in ("alone", "beside")),
            f"{own['ratio']:.2f}x",
            f"{own['large_slowdown']:.2f}x",
            f"{own['stolen_share']:.0%}",
        ]
        for place, own in result["cases"].items()
    ]
    return f"{table([head, *rows])}\n{verdict(result['targets'])}"
