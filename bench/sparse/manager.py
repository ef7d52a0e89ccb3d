"""An AdamW step with the sparse manager in it, beside the same in torch and the plain step."""

from collections.abc import Callable

from ..harness import Result, daemon, duration, table, take_turns, timed, worker

NAME = "the manager in the step"

_THRESHOLD = 0.1  # five standard deviations of a gradient, so most of it waits for several steps


def _measure() -> Result:
    import torch

    import gradd

    from .. import models
    from ..contenders import GRADD, SETTINGS, TORCH, Contender

    shapes = models.shapes("distilgpt2")
    plain, peer = (Contender(name, shapes, torch.float32, False) for name in (GRADD, TORCH))
    weights = [weight.detach().clone().requires_grad_() for weight in peer.weights]
    for weight, other in zip(weights, peer.weights, strict=True):
        weight.grad = torch.as_tensor(other.grad).clone()
    config = {"sparse": {"enabled": True, "sparsity_threshold": _THRESHOLD}}
    optimizer = gradd.AdamW(weights, config=config, **SETTINGS)
    residuals = [torch.zeros_like(weight) for weight in weights]

    def in_torch() -> None:
        """Without statistics or the check for NaN, which flatters it."""
        for weight, other, residual in zip(weights, peer.weights, residuals, strict=True):
            residual.add_(torch.as_tensor(weight.grad))
            torch.hardshrink(residual, _THRESHOLD, out=other.grad)
            residual.sub_(torch.as_tensor(other.grad))
        peer.step()

    steps: dict[str, Callable[[], object]] = {
        GRADD: optimizer.step,
        TORCH: in_torch,
        "plain step": plain.step,
    }
    seconds = take_turns({name: timed(step) for name, step in steps.items()}, rounds=15)
    torch.testing.assert_close(weights, peer.weights)
    return {
        "seconds": seconds,
        "speedup": seconds[TORCH] / seconds[GRADD],
        "compression_ratio": optimizer.sparse.get_overall_statistics()["average_compression_ratio"],
    }


def measure() -> Result:
    results = {}
    for threads in 1, 2:
        with daemon(threads) as socket, worker(threads, socket) as process:
            results[str(threads)] = process.submit(_measure).result()
    return results


def describe(results: Result) -> str:
    rows = [["threads", *results["1"]["seconds"], "speed-up"]]
    for threads, result in results.items():
        times = map(duration, result["seconds"].values())
        rows.append([threads, *times, f"{result['speedup']:.2f}x"])
    return table(rows)
