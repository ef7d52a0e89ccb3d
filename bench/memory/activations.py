"""gradd.activations: the bytes that are saved for backward, the loss, the peak and the time.

Bytes are what malloc has handed out and what the kernel counts as resident, never gradd's own
statistics.
"""

import contextlib
import ctypes
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import gradd

from ..harness import Result, daemon, duration, proc_bytes, progress, table, verdict, worker
from . import language

NAME = "activations"

_RATIO = 0.25
_MOST_BYTES = 0.27
_MOST_LOSS = 0.01
_ROWS = 128  # windows in the batch whose memory is measured
_ITERATIONS = 5
_STEPS, _CONTEXT = 700, 16  # in so few steps, the model learns more from short windows
_THREADS = 1


def _config(checkpoint: float = 0, compress: float = 1, level: str = "off") -> Result:
    return {
        "memory": {
            "activation_checkpointing": {"checkpoint_ratio": checkpoint},
            "activation_compression": {"compression_ratio": compress},
            "activation_offloading": {"level": level},
        }
    }


_PLAIN, _COMPRESSED = "torch", f"compressed to {_RATIO}"
_TECHNIQUES: dict[str, Result | None] = {
    _PLAIN: None,
    "half checkpointed": _config(checkpoint=0.5),
    "all checkpointed": _config(checkpoint=1),
    _COMPRESSED: _config(compress=_RATIO),
    "parked on disk": _config(level="disk"),
    "half, compressed and parked": _config(0.5, _RATIO, "disk"),
}


def _context(
    config: Result | None,
) -> Callable[[nn.Module], contextlib.AbstractContextManager[Any]]:
    return lambda model: gradd.activations(model, config) if config else contextlib.nullcontext()


class _Heap(ctypes.Structure):
    _fields_ = (("figures", ctypes.c_size_t * 10),)


def _heap_bytes() -> int:
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _Heap
    figures = mallinfo2().figures
    return int(figures[4] + figures[7])  # mapped on their own, and in the arenas


def _memory_and_time(config: Result | None) -> Result:
    torch.manual_seed(0)
    model, batch = language.Model(), language.windows()[0][:_ROWS]

    def iterate() -> tuple[int, float]:
        before, start = _heap_bytes(), time.perf_counter()
        with _context(config)(model):
            loss = model(batch)
        saved = _heap_bytes() - before
        loss.backward()
        return saved, time.perf_counter() - start

    for _ in range(3):  # blocks are timed in these
        iterate()
    saved, seconds = zip(*(iterate() for _ in range(_ITERATIONS)), strict=True)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    idle = proc_bytes("self/status", "VmRSS")
    iterate()
    return {
        "saved_bytes": max(saved),
        "peak_bytes": proc_bytes("self/status", "VmHWM") - idle,
        "seconds": statistics.median(seconds),
    }


def _validation_loss(seed: int, config: Result | None) -> float:
    def make(model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), fused=True, **language.SETTINGS)

    return language.train(seed, make, _context(config), _STEPS, _CONTEXT)


def measure() -> Result:
    techniques, losses = {}, {}
    # /tmp may be in RAM.
    with tempfile.TemporaryDirectory(prefix="gradd-bench-", dir="/var/tmp") as directory:
        levels = [{"kind": "host"}, {"kind": "disk", "path": directory, "capacity_mb": 1024}]
        with daemon(_THREADS, {"memory": {"hierarchical_memory": {"levels": levels}}}) as socket:
            for name, config in _TECHNIQUES.items():
                progress(f"activations: {name}")
                with worker(_THREADS, socket) as process:
                    techniques[name] = process.submit(_memory_and_time, config).result()
    with worker(1, "") as process:
        for name in (_PLAIN, _COMPRESSED):
            progress(f"activations: training, {name}")
            runs = (process.submit(_validation_loss, s, _TECHNIQUES[name]) for s in language.SEEDS)
            losses[name] = [run.result() for run in runs]
    share = techniques[_COMPRESSED]["saved_bytes"] / techniques[_PLAIN]["saved_bytes"]
    rise = statistics.mean(losses[_COMPRESSED]) / statistics.mean(losses[_PLAIN]) - 1
    return {
        "tokens": _ROWS * language.CONTEXT,
        "techniques": techniques,
        "losses": losses,
        "saved_share": share,
        "loss_rise": rise,
        "targets": {
            f"saved bytes at most {_MOST_BYTES}": share <= _MOST_BYTES,
            f"loss within {_MOST_LOSS:.0%}": abs(rise) <= _MOST_LOSS,
        },
    }


def describe(result: Result) -> str:
    plain = result["techniques"][_PLAIN]
    rows = [["activations", "saved", "", "peak above idle", "", "forward and backward", ""]]
    for name, own in result["techniques"].items():
        rows.append([name])
        for key in ("saved_bytes", "peak_bytes", "seconds"):
            figure = duration(own[key]) if key == "seconds" else f"{own[key] / 1e6:.1f} MB"
            rows[-1] += [figure, f"{own[key] / plain[key]:.3f}x"]
    losses = "; ".join(
        f"{name} {', '.join(f'{loss:.4f}' for loss in own)}"
        for name, own in result["losses"].items()
    )
    return (
        f"{table(rows)}\n{result['tokens']} tokens in fp32, on one thread\n"
        f"validation loss by seed: {losses}; {result['loss_rise']:+.2%} in the mean\n"
        f"{verdict(result['targets'])}"
    )
