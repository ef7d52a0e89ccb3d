"""The largest model that trains in a cgroup with a fixed amount of RAM.

Each trial is a process of its own, with its own daemon, that the kernel kills if it needs more.
Usage of one: python -m bench.memory.largest CONTENDER LAYERS
"""

import os
import signal
import subprocess
import sys
import tempfile
import time

from ..cgroups import cgroup, inside, why_not
from ..harness import Result, daemon, duration, progress, table, verdict

NAME = "largest model under a RAM cap"

_CAP = 2 << 30
_WIDTH = 1024
_TORCH, _GRADD, _MAPPED = "torch fused", "gradd", "gradd, mapped"
_TARGETS = {_GRADD: 1.8, _MAPPED: 3.0}
# Only the disk bounds a mapped model, so one of this many times torch's is tried.
_MAPPED_RATIO = 5


def _train(contender: str, layers: int) -> None:
    import torch

    import gradd

    torch.manual_seed(0)
    # A model that RAM cannot hold gets its first values once it is in its files.
    with torch.device("meta" if contender == _MAPPED else "cpu"):
        model = torch.nn.Sequential(*(torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(layers)))
    optimizer: torch.optim.Optimizer
    if contender == _TORCH:
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    elif contender == _GRADD:
        optimizer = gradd.AdamW(model.parameters())
    else:
        config = {"memory": {"memory_mapping": {"page_size": 4 << 20}}}
        optimizer = gradd.AdamW(model.to_empty(device="cpu").parameters(), config=config)
        for layer in model:
            layer.reset_parameters()  # type: ignore[operator]
    first = next(model.parameters())
    before = first.detach().clone()
    for _ in range(3):
        started = time.perf_counter()
        hidden = torch.randn(4, _WIDTH)
        for layer in model:
            hidden = torch.nn.functional.layer_norm(hidden + layer(hidden), (_WIDTH,))
        (hidden - torch.randn_like(hidden)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert first.isfinite().all()
    assert not torch.equal(first, before)
    print(time.perf_counter() - started)


def _trial(contender: str, layers: int) -> Result:
    # Not pipes, which the daemon of a killed trial would keep open.
    with cgroup(_CAP) as group, tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-m", __name__, contender, str(layers)]
        status = subprocess.call([*inside(group), *command], stdout=output, stderr=output)
        output.seek(0)
        text = output.read()
    refused = "FullError" in text
    if status not in (0, -signal.SIGKILL) and not refused:
        raise RuntimeError(f"{contender} with {layers} layers failed:\n{text}")
    outcome = "trained" if status == 0 else "refused" if refused else "killed"
    progress(f"{contender}, {layers} layers: {outcome}")
    seconds = float(text.split()[-1]) if outcome == "trained" else None
    return {"layers": layers, "outcome": outcome, "seconds": seconds}


def _largest(contender: str, bytes_per_parameter: int) -> Result:
    """To within 1%, below the size at which the model's own arrays fill the cap."""
    above: Result = {"layers": _CAP // (bytes_per_parameter * _WIDTH**2), "outcome": "untried"}
    best: Result = {"layers": above["layers"] // 2, "seconds": None}
    while above["layers"] - best["layers"] > max(1, best["layers"] // 100):
        trial = _trial(contender, (best["layers"] + above["layers"]) // 2)
        best, above = (trial, above) if trial["outcome"] == "trained" else (best, trial)
    if best["seconds"] is None:
        raise RuntimeError(f"{contender} trained at no size that was tried")
    return best | {"beyond": above["outcome"]}


def measure() -> Result:
    if cause := why_not():
        return {"skipped": cause}
    found = {_TORCH: _largest(_TORCH, 16), _GRADD: _largest(_GRADD, 8)}
    mapped = _trial(_MAPPED, _MAPPED_RATIO * found[_TORCH]["layers"])
    found[_MAPPED] = mapped | {"beyond": "untried"} | ({} if mapped["seconds"] else {"layers": 0})
    for own in found.values():
        own["parameters"] = own["layers"] * (_WIDTH + 1) * _WIDTH
        own["ratio"] = own["layers"] / found[_TORCH]["layers"]
    targets = {
        f"{least}x ({name})": found[name]["ratio"] >= least for name, least in _TARGETS.items()
    }
    return {"cap_bytes": _CAP, "contenders": found, "targets": targets}


def describe(result: Result) -> str:
    rows = [
        [
            name,
            f"{own['parameters'] / 1e6:.0f}M",
            f"{own['ratio']:.2f}x",
            duration(own["seconds"] or 0),
            own["beyond"],
        ]
        for name, own in result["contenders"].items()
    ]
    head = [
        f"in {result['cap_bytes'] >> 20} MiB",
        "parameters",
        "ratio",
        "iteration",
        "a larger one",
    ]
    return f"{table([head, *rows])}\n{verdict(result['targets'])}"


if __name__ == "__main__":
    if sys.argv[1] == _TORCH:
        _train(_TORCH, int(sys.argv[2]))
    else:
        with daemon(0) as os.environ["GRADD_SOCKET"]:
            _train(sys.argv[1], int(sys.argv[2]))
