"""A 7B transformer that trains with only its weights and some activations on the GPU."""

import os
import statistics

import torch

import gradd

from .. import models
from ..harness import Result, duration, proc_bytes, progress, pss, sampled, verdict
from .setting import DEVICE, SIMULATED, Training, gigabytes, stated_ram, timed_to_the_end

_MODEL = "tiny" if SIMULATED else "7B"
_STEPS = 5
_GPU_LIMIT = 24e9
# A weight, its master's remainder and its gradient have 2 bytes each, and both moments 4.
_HOST_BYTES_PER_PARAMETER = 14
# For torch, CUDA and the page tables.
_HOST_ALLOWANCE = 0 if SIMULATED else 5e9


def _gpu_bytes_in_use() -> int:
    """As the driver counts them: every process's, with their contexts and torch's cache."""
    free, total = (0, 0) if SIMULATED else torch.cuda.mem_get_info()
    return total - free


def _lack_of_ram(parameters: int) -> str:
    needed = parameters * _HOST_BYTES_PER_PARAMETER + _HOST_ALLOWANCE
    available = stated_ram() or proc_bytes("meminfo", "MemAvailable")
    if needed <= available:
        return ""
    return (
        f"it needs {gigabytes(needed)} of RAM, and {gigabytes(available)} is available; if this "
        "machine's RAM grows on demand, give its size in GRADD_BENCH_RAM_GB"
    )


def measure() -> Result:
    parameters = models.llama(_MODEL, "meta").num_parameters()
    if reason := _lack_of_ram(parameters):
        return {"skipped": reason}

    # The driver keeps no peak. Samples catch it, because torch's cache does not shrink.
    with sampled(_gpu_bytes_in_use, 0.01) as gpu_bytes:
        model = models.llama(_MODEL, DEVICE)
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        progress("making the optimizer")
        config = {"gpu": {"release_gradients": True}}
        optimizer = gradd.AdamW(model.named_parameters(), lr=3e-5, max_grad_norm=1.0, config=config)
        training = Training(model, optimizer, rows=2)
        iterate = timed_to_the_end(training.iterate)
        seconds = []
        for step in range(1, _STEPS + 1):
            seconds.append(iterate())
            took = "" if SIMULATED else f", after {seconds[-1]:.1f} s"
            progress(f"step {step}: loss {training.losses[-1]:.3f}{took}")

    stats, losses = optimizer.stats(), training.losses
    result: Result = {
        "parameters": parameters,
        "tokens": training.tokens.numel(),
        "losses": losses,
        "seconds": statistics.median(seconds[1:]),
        "peak_gpu_bytes": max(gpu_bytes),
        "job_host_bytes": sum(stats["bytes_by_level"].values()),
        "host_pss_bytes": pss(os.getpid()) + pss(stats["runner_pid"]),
        "targets": {f"{_GPU_LIMIT / 1e9:.0f} GB": max(gpu_bytes) <= _GPU_LIMIT},
        "stats": stats,
    }
    if stats["completed_updates"] != _STEPS or not losses[-1] < losses[0]:
        result["failed"] = f"it does not train: {stats['completed_updates']} updates, and {losses}"
    return result


def describe(result: Result) -> str:
    losses = result["losses"]
    return (
        f"{result['parameters'] / 1e9:.2f}B parameters in bf16, {result['tokens']} tokens: loss "
        f"{losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps of "
        f"{duration(result['seconds'])}\n"
        f"GPU {gigabytes(result['peak_gpu_bytes'])} at the peak; host RAM "
        f"{gigabytes(result['host_pss_bytes'])}, of which the job has "
        f"{gigabytes(result['job_host_bytes'])}; {verdict(result['targets'])}"
    )
