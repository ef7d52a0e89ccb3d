"""The process of one case. Usage: python -m bench.gpu.worker CASE RESULT_FILE"""

import faulthandler
import importlib
import json
import os
import signal
import sys
import traceback
from pathlib import Path

import torch

from ..harness import daemon
from . import CASES, MACHINE, is_simulated
from .setting import THREADS, stated_ram


def _simulate(directory: Path) -> None:
    sys.path.append(str(Path(__file__).parents[2] / "tests/gpu"))
    importlib.import_module("posing").pose()
    library = Path(os.environ["GRADD_SIM_LIBRARY"]).parent
    os.environ["GRADD_SIM_DIR"] = str(directory)
    os.environ["LD_LIBRARY_PATH"] = f"{library}:{os.environ.get('LD_LIBRARY_PATH', '')}".strip(":")


def main(name: str, file: Path) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGINT, chain=True)  # a call that hangs in C shows too
    [case] = (case for case in (MACHINE, *CASES) if case.name == name)
    module = importlib.import_module(f".{case.module}", __package__)
    torch.set_num_threads(THREADS)
    if is_simulated():
        _simulate(file.parent)

    levels = [{"capacity_mb": stated_ram() >> 20}]
    with daemon(THREADS, {"memory": {"hierarchical_memory": {"levels": levels}}}) as socket:
        os.environ["GRADD_SOCKET"] = socket
        try:
            result = module.measure(**case.arguments)
        except Exception as cause:
            last_words = traceback.format_exception_only(cause)[0].strip()
            file.write_text(json.dumps({"failed": last_words[:1000]}))
            raise
        if "skipped" not in result:
            result["text"] = module.describe(result)
            if is_simulated() and case is not MACHINE:
                failure = {"failed": result["failed"]} if "failed" in result else {}
                result = {"text": "ran at a tiny size, simulated: no figures"} | failure
        file.write_text(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
