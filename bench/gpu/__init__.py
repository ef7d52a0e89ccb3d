"""./dev bench gpu: the resident step, the offloaded iteration, and a large model in little memory.

Each case has a process of its own, so one that crashes or hangs costs only its own result. Where
GRADD_SIM_LIBRARY names the simulated driver, cases run at tiny sizes and give no figures.
"""

import json
import os
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from ..harness import Result, progress, run_within


@dataclass(frozen=True)
class Case:
    name: str
    module: str  # in this package; it has measure(**arguments) and describe(result)
    seconds: float  # about what it should take
    arguments: Result = field(default_factory=dict)


MACHINE = Case("the machine", "machine", 60)
CASES = [
    *(
        Case(f"resident {kind}: {shapes}", "resident", 20, {"half": half, "whole": whole})
        for kind, half in (("fp32", False), ("bf16, clipped", True))
        for shapes, whole in (("2^28", True), ("transformer", False))
    ),
    Case(
        "resident bf16, int8 state, clipped: 2^28",
        "resident",
        20,
        {"half": True, "whole": True, "state": "int8"},
    ),
    Case("offloaded iteration: 1B", "offloaded", 60),
    Case("within 24 GB: 7B", "large", 120),  # last: its memory takes a while to come back
]
_PATIENCE = 5


def is_simulated() -> bool:
    return bool(os.environ.get("GRADD_SIM_LIBRARY"))


def run_case(case: Case, seconds: float) -> Result:
    """The case's figures with their "text", or why it was "skipped". It may also have "failed"."""
    with tempfile.TemporaryDirectory(prefix="gradd-bench-") as directory:
        file = Path(directory, "result.json")
        problem = run_within(seconds, [sys.executable, "-m", f"{__name__}.worker", case.name, file])
        result = {"case": case.name} | (json.loads(file.read_text()) if file.exists() else {})
    if problem:
        result.setdefault("failed", problem)
    return result


def outcome(result: Result) -> str:
    labels = {"text": "", "skipped": "skipped: ", "failed": "FAILED: "}
    return "\n".join(label + result[key] for key, label in labels.items() if key in result)


def paragraph(result: Result) -> str:
    return "\n  ".join([result["case"], *outcome(result).splitlines()])


def run(only: str) -> Result:
    machine = run_case(MACHINE, _PATIENCE * MACHINE.seconds)
    if "skipped" in machine:
        return {"skipped": machine["skipped"]}
    cases = []
    for case in CASES:
        if only in case.name and "failed" not in machine:
            progress(case.name)
            cases.append(run_case(case, _PATIENCE * case.seconds))
            progress(paragraph(cases[-1]))
    return {"machine": machine, "cases": cases}


def has_failed(result: Result) -> bool:
    return "cases" in result and any(
        "failed" in own for own in (result["machine"], *result["cases"])
    )


def report(result: Result) -> str:
    if "skipped" in result:
        return f"The GPU benchmarks are skipped: {result['skipped']}"
    return "\n\n".join([outcome(result["machine"]), *map(paragraph, result["cases"])])
