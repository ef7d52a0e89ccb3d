"""What every benchmark needs: a daemon, worker processes, fair timing and tables."""

import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

Result = dict[str, Any]

# OpenMP's threads spin for a while after their work, which would slow the next contender down.
_SETTLE_SECONDS = 0.02


def built(name: str) -> Path:
    return Path(os.environ["GRADD_BUILD"], "bench", name)


def progress(text: str) -> None:
    print(f"bench: {text}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def daemon(threads: int) -> Iterator[str]:
    """A daemon of the benchmark's own. Yields its socket."""
    with tempfile.TemporaryDirectory(prefix="gradd-bench-") as directory:
        socket = f"{directory}/gradd.sock"
        command = ["gradd", "--socket", socket, "--threads", str(threads)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr is not None
            try:
                if "listening" not in (line := process.stderr.readline()):
                    raise RuntimeError(f"the daemon did not start: {line}")
                yield socket
            finally:
                process.terminate()


def _enter_worker(threads: int, socket: str) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # DeepSpeed prints, and --json must stay JSON
    os.environ.update(GRADD_SOCKET=socket, DS_ACCELERATOR="cpu")
    import torch

    torch.set_num_threads(threads)


def worker(threads: int, socket: str) -> ProcessPoolExecutor:
    """A fresh process in which torch and DeepSpeed get as many threads as the daemon gives."""
    os.environ["OMP_NUM_THREADS"] = str(threads)
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _enter_worker, (threads, socket))


def timed(action: Callable[[], object], repeats: int = 1) -> Callable[[], float]:
    """A measurement: the median seconds of ``repeats`` calls in a row."""

    def measure() -> float:
        seconds = []
        for _ in range(repeats):
            start = time.perf_counter()
            action()
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds)

    return measure


def take_turns(measurements: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each one's median. They take turns, so that a noisy moment hits all of them alike."""
    warm_up = 2
    seconds: dict[str, list[float]] = {name: [] for name in measurements}
    for _ in range(warm_up + rounds):
        for name, measure in measurements.items():
            time.sleep(_SETTLE_SECONDS)
            seconds[name].append(measure())
    return {name: statistics.median(values[warm_up:]) for name, values in seconds.items()}


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds * 1e3:.0f} ms"


def table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Aligned columns: the first ``left`` to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )
