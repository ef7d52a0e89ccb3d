"""Runs every test and benchmark that needs a GPU, each within its share of the time.

It fails without a GPU, or if a stage fails or runs out of time. Missed targets are only reported.
"""

import argparse
import atexit
import contextlib
import functools
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench import gpu
from bench.harness import Result, run_within

BUNDLE = Path(__file__).parents[1]
# With the start and a last stage that must be stopped, under 8 minutes.
SECONDS = 465
SIMULATED_SECONDS = 3600
# Most of a program's time goes on CUDA contexts, one for each job.
LONG_PROGRAMS = {"test_gpu_same_bits": 40}
# These fill the GPU, or watch its free memory.
LONE_PROGRAMS = {
    "test_gpu_deaths",
    "test_gpu_full_gpu",
    "test_gpu_offload",
    "test_gpu_pools",
}
PYTEST_SECONDS = 360
# What each of the stages that run side by side may need: a few processes, each with a context.
CORES_PER_JOB = 2
GPU_BYTES_PER_JOB = 4 << 30

stopping = threading.Event()


@dataclass(frozen=True)
class Stage:
    name: str
    usual_seconds: float
    run: Callable[[float], Result]
    alone: bool = True


def run_tests(command: list[str | Path], seconds: float) -> Result:
    """What they print is kept for the end, since others may be running."""
    with tempfile.TemporaryFile() as output:
        problem = run_within(seconds, command, output, stopping)
        output.seek(0)
        printed = output.read().decode(errors="replace")
    return {"printed": printed} | ({"failed": problem} if problem else {"text": "passed"})


def benchmark(case: gpu.Case, kind: str = "bench ") -> Stage:
    return Stage(kind + case.name, case.seconds, functools.partial(gpu.run_case, case))


def pytest_stages(simulate: bool, keyword: str, shares: int) -> list[Stage]:
    pytest: list[str | Path] = [sys.executable, "-m", "pytest", "tests/gpu", "-k", keyword]
    pytest += ["-ra", "--tb=short", "--durations=3", "-p", "no:cacheprovider"]
    if not simulate and importlib.util.find_spec("pytest_timeout"):
        pytest += ["-p", "pytest_timeout", "--timeout=60"]
    return [
        Stage(
            f"pytest {share}",
            PYTEST_SECONDS / shares,
            functools.partial(run_tests, ["env", f"GRADD_TEST_SHARE={share}", *pytest]),
            alone=False,
        )
        for share in (f"{number + 1}/{shares}" for number in range(shares))
    ]


def list_stages(simulate: bool, keyword: str, jobs: int) -> list[Stage]:
    """Those that can share the machine come first, and the longest of them first of all."""
    driver = [BUNDLE / "sim/run.sh", BUNDLE / "sim"] if simulate else []
    programs = [
        Stage(
            f"C {program.name}",
            LONG_PROGRAMS.get(program.name, 15),
            functools.partial(run_tests, [*driver, program]),
            alone=program.name in LONE_PROGRAMS,
        )
        for program in sorted((BUNDLE / "programs").iterdir())
    ]
    # A share without a test would fail, and each pays for importing torch.
    shares = 1 if keyword else max(1, jobs * 3 // 4)
    tests = [*pytest_stages(simulate, keyword, shares), *programs]
    tests.sort(key=lambda stage: (stage.alone, -stage.usual_seconds))
    return [*tests, *map(benchmark, gpu.CASES)]


def usable_jobs(machine: Result) -> int:
    cores = len(os.sched_getaffinity(0))
    return max(1, min(cores // CORES_PER_JOB, machine.get("gpu_bytes", 0) // GPU_BYTES_PER_JOB))


def set_environment(simulate: bool) -> None:
    for name in list(os.environ):
        if name.startswith("GRADD_") and name != "GRADD_BENCH_RAM_GB":
            del os.environ[name]
    os.environ.update(HF_HUB_OFFLINE="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTHONUNBUFFERED="1")
    if simulate:
        os.environ["GRADD_SIM_LIBRARY"] = str(BUNDLE / "sim/libcuda.so.1")
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)


def copy_output(log: Path) -> None:
    """From here on, what any stage prints goes to the log too."""
    tee = subprocess.Popen(["tee", "--ignore-interrupts", log], stdin=subprocess.PIPE)
    assert tee.stdin is not None
    for stream in (sys.stdout, sys.stderr):
        os.dup2(tee.stdin.fileno(), stream.fileno())
    tee.stdin.close()
    atexit.register(finish_output, tee)


def finish_output(tee: subprocess.Popen[bytes]) -> None:
    """Whoever started this may stop what outlives it, and the summary would be lost."""
    with open(os.devnull, "wb") as nowhere:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(nowhere.fileno(), stream.fileno())
    with contextlib.suppress(subprocess.TimeoutExpired):
        tee.wait(2)


class Check:
    """Runs stages before a deadline, and keeps their results."""

    def __init__(self, seconds: float, out: Path | None) -> None:
        self.results: list[Result] = []
        self.started = time.monotonic()
        self._deadline = self.started + seconds
        self._out = out
        self._lock = threading.Lock()

    def run(self, stage: Stage, later_seconds: float) -> Result:
        started = time.monotonic()
        share = stage.usual_seconds / (stage.usual_seconds + later_seconds)
        # It may take three times its share, as long as the later ones keep half of theirs.
        budget = (self._deadline - started) * min(3 * share, (1 + share) / 2)
        heading = f"\n== {stage.name} (at most {budget:.0f} s)\n"
        if stage.alone:
            print(heading, end="", flush=True)
        result = stage.run(budget) if budget >= 1 else {"failed": "no time was left for it"}
        printed = ("" if stage.alone else heading) + result.pop("printed", "")
        result |= {"case": stage.name, "stage_seconds": time.monotonic() - started}
        with self._lock:
            print(printed + gpu.outcome(result), flush=True)
            self.results.append(result)
            if self._out:
                whole = {"simulated": gpu.is_simulated(), "stages": self.results}
                (self._out / "gpu-check.json").write_text(json.dumps(whole, indent=2) + "\n")
        return result

    def run_all(self, stages: list[Stage], jobs: int) -> None:
        seconds = [stage.usual_seconds / (1 if stage.alone else jobs) for stage in stages]
        plan = [(stage, sum(seconds[index + 1 :])) for index, stage in enumerate(stages)]
        with ThreadPoolExecutor(jobs) as threads:
            try:
                list(threads.map(lambda pair: self.run(*pair), (p for p in plan if not p[0].alone)))
            except BaseException:
                stopping.set()
                raise
        for stage, later_seconds in plan:
            if stage.alone:
                self.run(stage, later_seconds)


def summary(results: list[Result], seconds: float) -> str:
    failed = sum("failed" in result for result in results)
    skipped = sum("skipped" in result for result in results)
    missed = sum(not met for result in results for met in result.get("targets", {}).values())
    total = f"{len(results)} stages in {seconds:.0f} s: {failed} failed, {skipped} skipped; " + (
        "simulated, so nothing was measured" if gpu.is_simulated() else f"{missed} targets missed"
    )
    return "\n".join(["\n== summary", *map(gpu.paragraph, results), total])


def main() -> None:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="write gpu-check.log and gpu-check.json there")
    add("--simulate", action="store_true", help="use the simulated driver, and tiny benchmarks")
    add(
        "--only", action="append", metavar="TEXT", help="the stages whose name has TEXT; repeatable"
    )
    add("-k", default="", metavar="EXPRESSION", help="which of pytest's tests to run")
    add("--seconds", type=float, help=f"the time for all stages; default: {SECONDS} on a GPU")
    add("--jobs", type=int, help="tests to run side by side; default: what the machine can hold")
    arguments = parser.parse_args()

    def choose_stages(jobs: int) -> list[Stage]:
        stages = list_stages(arguments.simulate, arguments.k, jobs)
        return [s for s in stages if any(text in s.name for text in arguments.only or [""])]

    if arguments.jobs is not None and arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    names = [
        stage.name for stage in list_stages(arguments.simulate, arguments.k, arguments.jobs or 1)
    ]
    for text in arguments.only or []:
        if not any(text in name for name in names):
            parser.error(f"no stage has {text!r} in its name: {names}")
    out = arguments.out and arguments.out.resolve()
    if out:
        out.mkdir(parents=True, exist_ok=True)
        copy_output(out / "gpu-check.log")
    set_environment(arguments.simulate)
    os.chdir(BUNDLE)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the running stage is stopped

    seconds = arguments.seconds or (SIMULATED_SECONDS if arguments.simulate else SECONDS)
    check = Check(seconds, out)
    later_seconds = sum(stage.usual_seconds for stage in choose_stages(1))
    machine = check.run(benchmark(gpu.MACHINE, kind=""), later_seconds)
    if "skipped" in machine:
        sys.exit("FAILED: there is no GPU to check; --simulate runs without one")
    jobs = arguments.jobs or usable_jobs(machine)
    check.run_all(choose_stages(jobs), jobs)
    print(summary(check.results, time.monotonic() - check.started), flush=True)
    sys.exit(any("failed" in result for result in check.results))


if __name__ == "__main__":
    main()
