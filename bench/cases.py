"""A benchmark that is a set of cases: modules with NAME, measure() and describe(result)."""

import importlib
from typing import Any

from .harness import Result, progress


class Cases:
    """Modules of a package, which are imported only when they are wanted."""

    def __init__(self, package: str, *modules: str) -> None:
        self._package, self._modules = package, modules

    def _by_name(self) -> dict[str, Any]:
        modules = (importlib.import_module(f".{name}", self._package) for name in self._modules)
        return {module.NAME: module for module in modules}

    def run(self, only: str) -> Result:
        results = {}
        for name, case in self._by_name().items():
            if only in name:
                progress(name)
                results[name] = case.measure()
        return results

    def report(self, results: Result) -> str:
        cases = self._by_name()
        return "\n\n".join(
            f"{name}\n{result.get('skipped') or cases[name].describe(result)}"
            for name, result in results.items()
        )
