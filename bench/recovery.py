"""./dev bench recovery: what a crash and a checkpoint cost, at GPT-2's size."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .harness import Result, daemon, duration, progress, table, verdict, worker

ROUNDS = 5
# The iterations that follow a checkpoint and count towards its cost. It must be on disk by then.
WINDOW = 3
BATCH, LENGTH = 2, 128
NOTHING = "no checkpoint"


def _gpt2() -> Any:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))


def _iterate(model: Any, optimizer: Any) -> None:
    import torch

    tokens = torch.randint(model.config.vocab_size, (BATCH, LENGTH))
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def _seconds(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def _save(model: Any, optimizer: Any, path: Path) -> None:
    import torch

    with path.open("wb") as file:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
        file.flush()
        os.fsync(file.fileno())


def _load(model: Any, path: Path) -> None:
    import torch

    saved = torch.load(path)
    model.load_state_dict(saved["model"])
    torch.optim.AdamW(model.parameters(), fused=True).load_state_dict(saved["optimizer"])


def _forget_cached(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _attach(model: Any) -> Any:
    import gradd

    optimizer = gradd.AdamW(model.named_parameters(), lr=1e-5, job="bench")
    optimizer.track(model)
    return optimizer


def _begin(folder: Path) -> None:
    import torch

    model = _gpt2()
    _iterate(model, _attach(model))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    _iterate(model, optimizer)
    _save(model, optimizer, folder / "torch.pt")


def _restart(folder: Path, how: str) -> tuple[float, float]:
    """In a new process: the time until it can train, and what the first step then takes extra."""
    import torch

    import gradd  # noqa: F401

    model = _gpt2()
    torch.optim.AdamW([torch.zeros(1)], fused=True)  # the first optimizer imports much of torch
    if how != "gradd":
        if how == "torch.load, from disk":
            _forget_cached(folder / "torch.pt")
        return _seconds(_load, model, folder / "torch.pt"), 0
    started = time.perf_counter()
    optimizer = _attach(model)
    attached = time.perf_counter() - started
    assert optimizer.resumed
    steps = []
    for _ in range(2):
        model(tokens := torch.zeros(1, 8, dtype=torch.long), labels=tokens).loss.backward()
        steps.append(_seconds(optimizer.step))
        optimizer.zero_grad()
    return attached, steps[0] - steps[1]


def _reattach(folder: Path, threads: int, socket: str) -> Result:
    with worker(threads, socket) as process:
        process.submit(_begin, folder).result()
    runs: dict[str, list[tuple[float, float]]] = {}
    for _ in range(3):
        for how in ("gradd", "torch.load, from disk", "torch.load, cached"):
            with worker(threads, socket) as process:
                runs.setdefault(how, []).append(process.submit(_restart, folder, how).result())
    seconds = {how: statistics.median(ready for ready, _ in each) for how, each in runs.items()}
    speedup = seconds["torch.load, from disk"] / seconds["gradd"]
    return {
        "seconds": seconds,
        "first_step_extra_seconds": statistics.median(extra for _, extra in runs["gradd"]),
        "speedup": speedup,
        "targets": {"10x": speedup >= 10},
    }


def _checkpoints(folder: Path) -> Result:
    import shutil
    import warnings

    import torch
    import torch.distributed.checkpoint as dcp

    import gradd

    warnings.filterwarnings("ignore", module="torch.distributed")
    own_model, model = _gpt2(), _gpt2()
    own = gradd.AdamW(own_model.named_parameters(), lr=1e-5)
    other = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    target = folder / "checkpoint"

    def async_save() -> Any:
        state = {"model": model.state_dict(), "optimizer": other.state_dict()}
        return dcp.async_save(state, checkpoint_id=target).result  # type: ignore[attr-defined,union-attr]

    # Each starts a checkpoint, and returns what waits for it, if anything must.
    ways: dict[str, tuple[Any, Any, Callable[[], Any]]] = {
        f"gradd, {NOTHING}": (own_model, own, lambda: None),
        "gradd": (own_model, own, lambda: own.checkpoint(target).wait),
        f"torch, {NOTHING}": (model, other, lambda: None),
        "torch.save, synced": (model, other, lambda: _save(model, other, target / "torch.pt")),
        "async_save": (model, other, async_save),
    }

    def window(trained: Any, optimizer: Any, start: Callable[[], Any]) -> None:
        wait = start()
        for _ in range(WINDOW):
            _iterate(trained, optimizer)
        if wait:
            wait()

    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(1 + ROUNDS):
        for name, way in ways.items():
            target.mkdir()
            seconds[name].append(_seconds(window, *way))
            shutil.rmtree(target)
            os.sync()

    def lost(name: str) -> float:
        plain = seconds[f"{'gradd' if name == 'gradd' else 'torch'}, {NOTHING}"]
        return statistics.median(a - b for a, b in zip(seconds[name][1:], plain[1:], strict=True))

    losses = {name: lost(name) for name in ways if NOTHING not in name}
    share = losses["gradd"] / losses["torch.save, synced"]
    return {
        "iteration_seconds": statistics.median(seconds[f"gradd, {NOTHING}"]) / WINDOW,
        "lost_seconds": losses,
        "first_lost_seconds": seconds["gradd"][0] - statistics.median(seconds[f"gradd, {NOTHING}"]),
        "share": share,
        "targets": {"a third": share <= 1 / 3},
    }


def run(only: str) -> Result:
    threads = len(os.sched_getaffinity(0))
    result = {}
    with tempfile.TemporaryDirectory(prefix="gradd-bench-", dir=".") as name:
        folder = Path(name).absolute()  # here, because /tmp may be memory
        if only in "reattach":
            progress("reattaching")
            with daemon(threads) as socket:
                result["reattach"] = _reattach(folder, threads, socket)
        if only in "checkpoint":
            progress("checkpoints")
            with daemon(threads) as socket, worker(threads, socket) as process:
                result["checkpoint"] = process.submit(_checkpoints, folder).result()
    return result


def report(result: Result) -> str:
    parts = []
    if own := result.get("reattach"):
        rows = [[name, duration(seconds)] for name, seconds in own["seconds"].items()]
        parts.append(
            f"{table([['GPT-2, fp32, AdamW', 'ready to train'], *rows])}\n"
            f"Reattaching is {own['speedup']:.1f}x as fast as loading from disk: "
            f"{verdict(own['targets'])}. Its first step takes "
            f"{own['first_step_extra_seconds'] * 1e3:.0f} ms longer than usual."
        )
    if own := result.get("checkpoint"):
        rows = [[name, f"{lost * 1e3:.0f} ms"] for name, lost in own["lost_seconds"].items()]
        parts.append(
            f"{table([['one checkpoint', 'training time lost'], *rows])}\n"
            f"gradd loses {own['share']:.2f} of what torch.save does: {verdict(own['targets'])}. "
            f"A job's first, which also takes its buffer, loses {own['first_lost_seconds']:.1f} s. "
            f"An iteration takes {duration(own['iteration_seconds'])}."
        )
    return "\n\n".join(parts)
