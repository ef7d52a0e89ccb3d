"""./dev bench memory: disk levels, small state, activations, and what they let a machine train."""

import importlib
from typing import Any

from ..harness import Result, progress

# Each has NAME, measure() and describe(result).
_MODULES = ("disk", "small_state", "state_loss", "activations", "largest", "neighbours")


def _cases() -> dict[str, Any]:
    modules = (importlib.import_module(f".{name}", __name__) for name in _MODULES)
    return {module.NAME: module for module in modules}


def run(only: str) -> Result:
    results = {}
    for name, case in _cases().items():
        if only in name:
            progress(name)
            results[name] = case.measure()
    return results


def report(results: Result) -> str:
    cases = _cases()
    return "\n\n".join(
        f"{name}\n{result.get('skipped') or cases[name].describe(result)}"
        for name, result in results.items()
    )
