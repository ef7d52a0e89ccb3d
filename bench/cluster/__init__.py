"""./dev bench cluster: daemons in network namespaces. It needs root."""

import os

from ..cases import Cases
from ..harness import Result

_cases = Cases(__name__, "dense", "sharded", "losses", "eight")


def run(only: str) -> Result:
    return _cases.run(only) if os.geteuid() == 0 else {"skipped": True}


def report(results: Result) -> str:
    if "skipped" in results:
        return "cluster: only root can make network namespaces"
    return _cases.report(results)
