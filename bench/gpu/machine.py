"""Whether both gradd and torch have a GPU, and what the figures are from."""

import json
import subprocess
from importlib.metadata import version

import torch

from ..harness import Result, cpu_name, proc_bytes
from .setting import SIMULATED, THREADS, gigabytes


def measure() -> Result:
    status = json.loads(subprocess.check_output(["gradctl", "--json", "status"]))
    gpus = [level for level in status["levels"] if level["kind"] == "device"]
    if not gpus:
        return {"skipped": f"gradd finds no GPU: {status['gpu_problem']}"}
    if not (SIMULATED or torch.cuda.is_available()):
        return {"skipped": f"torch {torch.__version__} finds no GPU"}
    return {
        "gpu": "a simulated GPU" if SIMULATED else torch.cuda.get_device_name(),
        "gpu_bytes": gpus[0]["capacity_bytes"],
        "cpu": cpu_name(),
        "threads": THREADS,
        "isa": status["isa"],
        "available_ram_bytes": proc_bytes("meminfo", "MemAvailable"),
        "torch": str(torch.__version__),
        "transformers": version("transformers"),
    }


def describe(result: Result) -> str:
    return (
        "{gpu}; torch {torch}, transformers {transformers}\n"
        "{cpu}, {threads} thread(s), {isa} kernels, {ram} of RAM available"
    ).format(**result, ram=gigabytes(result["available_ram_bytes"]))
