"""A step on 1% of the rows of a large embedding, beside the same optimizer of torch.optim."""

import os
import statistics
import time
from typing import Any

from ..harness import Result, daemon, duration, progress, table, take_turns, verdict, worker

NAME = "embedding: 1% of 1M x 64"

_ROWS, _WIDTH, _LOOKUPS = 1_000_000, 64, 10_000
_SPEEDUP = 2
_ROUNDS = 30
_RULES: dict[str, tuple[str, dict[str, Any]]] = {
    "SparseAdam": ("SparseAdam", {}),
    "Adagrad": ("Adagrad", {}),
    "SGD": ("SGD", {"lr": 0.1}),
    "SGD, momentum": ("SGD", {"lr": 0.1, "momentum": 0.9}),
}


class _Trainer:
    """Each step looks new rows up, in no order and with repeats, as a batch of tokens does."""

    def __init__(self, library: Any, rule: str, options: dict[str, Any]) -> None:
        import torch

        self._generator = torch.Generator().manual_seed(0)
        weights = torch.randn(_ROWS, _WIDTH, generator=self._generator)
        self.table = torch.nn.Embedding.from_pretrained(weights, freeze=False, sparse=True)
        self.optimizer = getattr(library, rule)(self.table.parameters(), **options)
        self.step_seconds: list[float] = []

    def iterate(self) -> float:
        """The seconds of backward, where gradd has a hook, and of the step."""
        import torch

        indices = torch.randint(_ROWS, (_LOOKUPS,), generator=self._generator)
        incoming = torch.randn(_LOOKUPS, _WIDTH, generator=self._generator)
        self.optimizer.zero_grad()
        output = self.table(indices)
        start = time.perf_counter()
        output.backward(incoming)
        middle = time.perf_counter()
        self.optimizer.step()
        end = time.perf_counter()
        self.step_seconds.append(end - middle)
        return end - start


def _measure_rule(name: str) -> Result:
    import torch

    import gradd

    torch.sparse.check_sparse_tensor_invariants.disable()
    trainers = {
        "gradd": _Trainer(gradd, *_RULES[name]),
        "torch": _Trainer(torch.optim, *_RULES[name]),
    }
    seconds = take_turns({who: each.iterate for who, each in trainers.items()}, _ROUNDS)
    # Equal work: the same steps from the same start must reach the same weights.
    torch.testing.assert_close(*(each.table.weight for each in trainers.values()))
    trainers["gradd"].optimizer.close()
    speedup = seconds["torch"] / seconds["gradd"]
    return {
        "rule": name,
        "seconds": seconds,
        "step_seconds": {
            who: statistics.median(each.step_seconds[-_ROUNDS:]) for who, each in trainers.items()
        },
        "speedup": speedup,
        "targets": {f"{_SPEEDUP}x": speedup >= _SPEEDUP} if name == "SparseAdam" else {},
    }


def measure() -> Result:
    cases = []
    for threads in sorted({1, len(os.sched_getaffinity(0))}):
        with daemon(threads) as socket, worker(threads, socket) as process:
            for name in _RULES:
                progress(f"{name}, on {threads} thread(s)")
                cases.append(process.submit(_measure_rule, name).result() | {"threads": threads})
    return {"cases": cases}


def describe(result: Result) -> str:
    rows = [["backward and step", "threads", "gradd", "torch", "speed-up", "step alone", "target"]]
    for case in result["cases"]:
        times = map(duration, case["seconds"].values())
        alone = " / ".join(map(duration, case["step_seconds"].values()))
        speedup, met = f"{case['speedup']:.2f}x", verdict(case["targets"])
        rows.append([case["rule"], str(case["threads"]), *times, speedup, alone, met])
    return table(rows)
