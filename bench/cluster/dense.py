"""Whole iterations on two nodes, beside DDP on Gloo with torch's fused AdamW."""

from ..harness import Result, duration, table, verdict
from .nodes import Tell, launched, network

NAME = "dense, beside DDP"

_WIDTH = 256
_LINKS = {"unshaped": None, "1 Gbit/s": "1gbit"}


def _race(rank: int, tell: Tell) -> None:
    import torch

    import gradd

    from .training import PARALLEL, Training, race

    torch.distributed.init_process_group("gloo")
    own, peer = Training(PARALLEL, _WIDTH), Training(None, _WIDTH)
    peer.wrap()
    seconds = race(own, peer, "DDP", rank, rounds=7)
    assert isinstance(own.optimizer, gradd.AdamW)
    stats, gradients = own.optimizer.stats(), own.steps * own.weights().nbytes
    early = (stats["early_bytes"] - stats["resent_bytes"]) / gradients
    tell({"seconds": seconds, "parameters": own.weights().numel(), "early": early})


def measure() -> Result:
    results = {}
    for name, rate in _LINKS.items():
        with network(2, rate) as nodes, launched(nodes, _race) as ranks:
            result = ranks[0].hear()
        speedup = result["seconds"]["DDP"] / result["seconds"]["gradd"]
        results[name] = result | {"speedup": speedup, "targets": {"1.0x": speedup >= 1}}
    return results


def describe(results: Result) -> str:
    rows = [["link", "gradd", "DDP", "speed-up", "sent in backward", "target"]]
    for name, result in results.items():
        times = map(duration, result["seconds"].values())
        figures = f"{result['speedup']:.2f}x", f"{result['early']:.0%}"
        rows.append([name, *times, *figures, verdict(result["targets"])])
    return table(rows)
