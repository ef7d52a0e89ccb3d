"""Whole iterations with sharded state, beside DDP with ZeroRedundancyOptimizer and fused AdamW."""

from ..harness import Result, duration, table, verdict
from .nodes import Tell, launched, network

NAME = "sharded, beside ZeroRedundancyOptimizer"

_WIDTH = 256
_CASES = {"2, unshaped": (2, None), "2, 1 Gbit/s": (2, "1gbit"), "4, 1 Gbit/s": (4, "1gbit")}
_ADAM_BYTES = 8


def _race(rank: int, tell: Tell) -> None:
    import torch
    from torch.distributed.optim import ZeroRedundancyOptimizer

    import gradd

    from .training import PARALLEL, Training, race

    torch.distributed.init_process_group("gloo")
    own = Training(PARALLEL | {"memory": {"parameter_sharding": True}}, _WIDTH)
    peer = Training(None, _WIDTH)
    peer.wrap()
    peer.optimizer = ZeroRedundancyOptimizer(
        peer.model.parameters(),
        torch.optim.AdamW,
        parameters_as_bucket_view=True,
        fused=True,
        eps=1e-5,
    )
    seconds = race(own, peer, "ZeRO", rank, rounds=5)
    assert isinstance(own.optimizer, gradd.Optimizer)
    share = own.optimizer.stats()["state_bytes"] / (_ADAM_BYTES * own.weights().numel())
    tell((seconds, share))


def measure() -> Result:
    results = {}
    for name, (count, rate) in _CASES.items():
        with network(count, rate) as nodes, launched(nodes, _race) as ranks:
            (seconds, *_), shares = zip(*(rank.hear() for rank in ranks), strict=True)
        speedup = seconds["ZeRO"] / seconds["gradd"]
        off = max(abs(share * count - 1) for share in shares)
        targets = {"1.0x": speedup >= 1, "1/N within 10%": off <= 0.1}
        results[name] = {"seconds": seconds, "speedup": speedup, "off": off, "targets": targets}
    return results


def describe(results: Result) -> str:
    rows = [["nodes, link", "gradd", "ZeRO", "speed-up", "shards off 1/N by", "targets"]]
    for name, result in results.items():
        times = map(duration, result["seconds"].values())
        figures = f"{result['speedup']:.2f}x", f"{result['off']:.1%}"
        rows.append([name, *times, *figures, verdict(result["targets"])])
    return table(rows)
