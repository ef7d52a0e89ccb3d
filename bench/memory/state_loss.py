"""The validation loss that AdamW reaches with bf16 and int8 state, beside fp32's."""

import statistics
from typing import Any

from ..harness import Result, daemon, progress, table, verdict, worker

NAME = "small state: validation loss"

_SMALL = ("bf16", "int8")
_MOST_EXCESS = 0.01
# With short windows, the model gets well past counting pairs of bytes in this many steps.
_STEPS, _CONTEXT = 700, 16


def _losses(state: str) -> list[float]:
    import gradd

    from . import language

    def train(seed: int) -> float:
        def make(model: Any) -> gradd.AdamW:
            config = {"precision": {"state": state, "seed": seed}}
            return gradd.AdamW(model.parameters(), config=config, **language.SETTINGS)

        progress(f"{state} state, seed {seed}")
        return language.train(seed, make, steps=_STEPS, context=_CONTEXT)

    return [train(seed) for seed in language.SEEDS]


def measure() -> Result:
    with daemon(1) as socket, worker(1, socket) as process:
        losses = {state: process.submit(_losses, state).result() for state in ("fp32", *_SMALL)}
    excess = {
        state: [own / exact - 1 for own, exact in zip(losses[state], losses["fp32"], strict=True)]
        for state in _SMALL
    }
    targets = {
        f"{state} within {_MOST_EXCESS:.0%} on each seed": max(map(abs, each)) <= _MOST_EXCESS
        for state, each in excess.items()
    }
    return {"losses": losses, "excess": excess, "targets": targets}


def describe(result: Result) -> str:
    seeds = range(len(result["losses"]["fp32"]))
    rows = [["state", *(f"seed {seed}" for seed in seeds), "mean", "over fp32: mean", "furthest"]]
    for state, losses in result["losses"].items():
        excess = result["excess"].get(state)
        shares = [statistics.fmean(excess), max(excess, key=abs)] if excess else []
        cells = [f"{loss:.4f}" for loss in (*losses, statistics.fmean(losses))]
        rows.append([state, *cells, *([f"{share:+.2%}" for share in shares] or ["", ""])])
    return f"{table(rows)}\n{verdict(result['targets'])}"
