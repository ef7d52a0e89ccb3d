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
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench import gpu
from bench.harness import Result, run_within

BUNDLE = Path(__file__).parents[1]
# With the start and a last stage that must be stopped, under 8 minutes.
SECONDS = 465
SIMULATED_SECONDS = 3600
# Most of a program's time goes on CUDA contexts, one for each job.
LONG_PROGRAMS = {"test_gpu_same_bits": 30}


@dataclass(frozen=True)
class Stage:
    name: str
    usual_seconds: float
    run: Callable[[float], Result]


def run_tests(command: list[str | Path], seconds: float) -> Result:
    problem = run_within(seconds, command)
    return {"failed": problem} if problem else {"text": "passed"}


def benchmark(case: gpu.Case, kind: str = "bench ") -> Stage:
    return Stage(kind + case.name, case.seconds, functools.partial(gpu.run_case, case))


def list_stages(simulate: bool, keyword: str) -> list[Stage]:
    driver = [BUNDLE / "sim/run.sh", BUNDLE / "sim"] if simulate else []
    programs = [
        Stage(
            f"C {program.name}",
            LONG_PROGRAMS.get(program.name, 12),
            functools.partial(run_tests, [*driver, program]),
        )
        for program in sorted((BUNDLE / "programs").iterdir())
    ]
    pytest: list[str | Path] = [sys.executable, "-m", "pytest", "tests/gpu", "-k", keyword]
    pytest += ["-ra", "--tb=short", "--durations=5", "-p", "no:cacheprovider"]
    if not simulate and importlib.util.find_spec("pytest_timeout"):
        pytest += ["-p", "pytest_timeout", "--timeout=60"]
    python = Stage("pytest", 120, functools.partial(run_tests, pytest))
    return [*programs, python, *map(benchmark, gpu.CASES)]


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


def run_stages(stages: list[Stage], seconds: float, out: Path | None) -> list[Result]:
    """The first stage looks for a GPU. Without one, the others are pointless."""
    deadline = time.monotonic() + seconds
    results: list[Result] = []
    for index, stage in enumerate(stages):
        started = time.monotonic()
        share = stage.usual_seconds / sum(later.usual_seconds for later in stages[index:])
        # It may take three times its share, as long as the later ones keep half of theirs.
        budget = (deadline - started) * min(3 * share, (1 + share) / 2)
        result: Result = {"failed": "no time was left for it"}
        if budget >= 1:
            print(f"\n== {stage.name} (at most {budget:.0f} s)", flush=True)
            result = stage.run(budget)
        no_gpu = index == 0 and "skipped" in result
        if no_gpu:
            result = {"failed": f"{result['skipped']}\n--simulate runs without one"}
        results.append(result | {"case": stage.name, "stage_seconds": time.monotonic() - started})
        print(gpu.outcome(result), flush=True)
        if out:
            whole = {"simulated": gpu.is_simulated(), "stages": results}
            (out / "gpu-check.json").write_text(json.dumps(whole, indent=2) + "\n")
        if no_gpu:
            sys.exit(1)
    return results


def summary(results: list[Result]) -> str:
    failed = sum("failed" in result for result in results)
    skipped = sum("skipped" in result for result in results)
    missed = sum(not met for result in results for met in result.get("targets", {}).values())
    seconds = sum(result["stage_seconds"] for result in results)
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
    arguments = parser.parse_args()

    stages = list_stages(arguments.simulate, arguments.k)
    for text in arguments.only or []:
        if not any(text in stage.name for stage in stages):
            parser.error(f"no stage has {text!r} in its name: {[stage.name for stage in stages]}")
    stages = [s for s in stages if any(text in s.name for text in arguments.only or [""])]
    out = arguments.out and arguments.out.resolve()
    if out:
        out.mkdir(parents=True, exist_ok=True)
        copy_output(out / "gpu-check.log")
    set_environment(arguments.simulate)
    os.chdir(BUNDLE)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the running stage is stopped

    seconds = arguments.seconds or (SIMULATED_SECONDS if arguments.simulate else SECONDS)
    results = run_stages([benchmark(gpu.MACHINE, kind=""), *stages], seconds, out)
    print(summary(results), flush=True)
    sys.exit(any("failed" in result for result in results))


if __name__ == "__main__":
    main()
