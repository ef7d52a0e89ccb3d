"""./dev bench sparse: the codecs, and steps on sparse gradients."""

import importlib
import pkgutil
from typing import Any

from ..harness import Result, progress


def _cases() -> dict[str, Any]:
    """Every module here has NAME, measure() and describe(result)."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    modules = (importlib.import_module(f".{name}", __name__) for name in names)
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
        f"{name}\n{cases[name].describe(result)}" for name, result in results.items()
    )
