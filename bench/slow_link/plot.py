"""Validation loss against bytes."""

from pathlib import Path

from ..harness import Result


def draw(methods: Result, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 4), layout="constrained")
    axes = figure.add_subplot(xscale="log")
    for (name, result), marker in zip(methods.items(), "osD^v<>PX*hpd8H", strict=False):
        loss, losses = result["loss"], result["losses"]
        spread = [[loss - min(losses)], [max(losses) - loss]]
        axes.errorbar(result["bytes"] / 1000, loss, spread, fmt=marker, label=name)
    axes.set_xlabel("kB that a node sends for each step")
    axes.set_ylabel("validation loss (bars: the seeds' range)")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "gradd"}):
        figure.savefig(path, metadata={"Date": None})
