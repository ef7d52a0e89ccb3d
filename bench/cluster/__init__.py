"""./dev bench cluster: daemons in network namespaces. It needs root."""

import os

from ..harness import Result, progress
from . import dense, eight, losses

_CASES = {case.NAME: case for case in (dense, losses, eight)}


def run(only: str) -> Result:
    if os.geteuid() != 0:
        return {"skipped": "only root can make network namespaces"}
    results = {}
    for name, case in _CASES.items():
        if only in name:
            progress(name)
            results[name] = case.measure()
    return results


def report(results: Result) -> str:
    if "skipped" in results:
        return f"cluster: {results['skipped']}"
    return "\n\n".join(
        f"{name}\n{_CASES[name].describe(result)}" for name, result in results.items()
    )
