"""A result depends neither on the instruction set nor on the number of threads."""

import pytest
import torch
from twins import STATEFUL, accumulating, assert_same, drive, ours, parameters

SHAPES = [(300_007,), (130,), (3, 5), ()]


def train_everything():
    """The weights and norms of each rule and dtype, and the daemon's view of the last job."""
    results = []
    for rule, options in STATEFUL.items():
        dtypes = torch.float32, torch.bfloat16, torch.float16
        params = [p for dtype in dtypes for p in parameters(SHAPES, dtype)]
        optimizer = ours(rule)(params, max_grad_norm=1.0, config=accumulating(2), **options)
        drive(optimizer, range(4))
        results += [*params, torch.tensor(optimizer.last_step.grad_norm, dtype=torch.float64)]
    return results, optimizer.stats()


@pytest.mark.parametrize(
    ("isa", "threads"), [("scalar", 3), ("avx2", 1), ("avx512", 3), ("neon", 3)]
)
def test_same_bits_as_one_scalar_thread(start_daemon, daemon, isa, threads):
    best = daemon.ask("status")["isa"]
    if isa not in {"scalar", best, "avx2" if best == "avx512" else best}:
        pytest.skip(f"this processor has no {isa}")
    start_daemon("--threads", "1", env={"GRADD_ISA": "scalar"}, sanitized=False)
    expected, _ = train_everything()
    start_daemon("--threads", str(threads), env={"GRADD_ISA": isa}, sanitized=False)
    actual, stats = train_everything()
    assert stats["isa"] == isa
    assert stats["threads"] == threads
    assert_same(actual, expected)
