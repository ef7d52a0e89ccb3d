"""./dev bench slow-link: loss, bytes and time of each way to train at 100 Mbit/s. It needs root.

No method's result depends on the link's speed, so the losses and bytes are from an unshaped link,
and only the time of a step is from the shaped one.
"""

import functools
import math
import os
import statistics
from pathlib import Path

from ..cluster.nodes import Tell, launched, network
from ..harness import Result, duration, progress, table, verdict
from . import plot
from .methods import DENSE, HOOKS, INT8, METHODS, SPARSE_LOCAL

_STEPS, _MORE_STEPS = 560, 644
_SEEDS = (0, 1, 2)


def _learn(name: str, seed: int, steps: int, rank: int, tell: Tell) -> None:
    from . import training

    training.learn(name, seed, steps, rank, tell)


def _race(name: str, rank: int, tell: Tell) -> None:
    from . import training

    training.race(name, rank, tell)


def _time(name: str) -> float:
    progress(f"{name}: a step's time")
    with network(2, "100mbit") as nodes, launched(nodes, functools.partial(_race, name)) as ranks:
        return float(max(rank.hear() for rank in ranks))


def _train(name: str, steps: int) -> Result:
    curves, sent = [], []
    with network(2) as nodes:
        for seed in _SEEDS:
            with launched(nodes, functools.partial(_learn, name, seed, steps)) as ranks:
                (curve, first), (_, second) = (rank.hear() for rank in ranks)
            progress(f"{name}, {steps} steps, seed {seed}: {curve[steps]:.4f}")
            curves.append(curve)
            sent.append((first + second) / 2)
    return {
        "curve": {step: statistics.mean(each[step] for each in curves) for step in curves[0]},
        "losses": [each[steps] for each in curves],
        "loss": statistics.mean(each[steps] for each in curves),
        "bytes": statistics.mean(sent),
    }


def _seconds_to(loss: float, curve: dict[int, float], step_seconds: float) -> float:
    return min((step for step in curve if curve[step] <= loss), default=math.inf) * step_seconds


def _give_more_steps(name: str, result: Result, loss: float) -> None:
    """How soon a method that ends just short gets there on a longer schedule. No target uses it."""
    curve = _train(name, _MORE_STEPS)["curve"]
    seconds = _seconds_to(loss, curve, result["step_seconds"])
    result["longer"] = {"curve": curve, "seconds": None if math.isinf(seconds) else seconds}


def _judge(methods: Result) -> dict[str, bool]:
    dense = methods[DENSE]
    for result in methods.values():
        result["seconds"] = _seconds_to(dense["loss"], result["curve"], result["step_seconds"])
    own = [result["seconds"] for name, result in methods.items() if METHODS[name].communication]
    best = min(own, default=math.inf)
    targets = {"5x DDP's speed to its loss": 5 * best <= dense["seconds"]}
    if all(hook in methods for hook in HOOKS):  # one that never gets there is given its whole run
        hooks = (min(methods[it]["seconds"], _STEPS * methods[it]["step_seconds"]) for it in HOOKS)
        targets["ahead of both hooks"] = best < min(hooks)
    for name, fewer, worse in (INT8, 3.8, 0.01), (SPARSE_LOCAL, 100, 0.03):
        if result := methods.get(name):
            targets[f"{name}: {fewer}x fewer bytes"] = fewer * result["bytes"] <= dense["bytes"]
            targets[f"{name}: loss within {worse:.0%}"] = (
                result["loss"] <= (1 + worse) * dense["loss"]
            )
    for result in methods.values():
        result["seconds"] = None if math.isinf(result["seconds"]) else result["seconds"]
    return targets


def run(only: str) -> Result:
    if os.geteuid() != 0:
        return {"skipped": True}
    times = {name: _time(name) for name in METHODS if only in name or name == DENSE}
    methods = {name: _train(name, _STEPS) | {"step_seconds": times[name]} for name in times}
    for name in INT8, SPARSE_LOCAL:
        if name in methods and methods[name]["loss"] > methods[DENSE]["loss"]:
            _give_more_steps(name, methods[name], methods[DENSE]["loss"])
    picture = Path(os.environ["GRADD_BUILD"], "slow-link.svg")
    plot.draw(methods, picture)
    return {"methods": methods, "targets": _judge(methods), "plot": str(picture)}


def _speed(dense: Result, result: Result) -> str:
    return f"{dense['seconds'] / result['seconds']:.1f}x" if result["seconds"] else "never"


def report(results: Result) -> str:
    if "skipped" in results:
        return "slow-link: only root can make network namespaces"
    dense = results["methods"][DENSE]
    rows = [["method", "loss", "to DDP's", "fewer bytes", "step", "speed to DDP's loss"]]
    for name, result in results["methods"].items():
        rows.append(
            [
                name,
                f"{result['loss']:.3f}",
                f"{result['loss'] / dense['loss'] - 1:+.1%}",
                f"{dense['bytes'] / result['bytes']:.2f}x",
                duration(result["step_seconds"]),
                _speed(dense, result),
            ]
        )
    lines = [table(rows), verdict(results["targets"])]
    for name, result in results["methods"].items():
        if longer := result.get("longer"):
            lines.append(f"{name}, given {_MORE_STEPS} steps: {_speed(dense, longer)}")
    return "\n".join([*lines, f"plot: {results['plot']}"])
