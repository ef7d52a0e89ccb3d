"""Indices past 2^31."""

import re
from pathlib import Path

import pytest
import torch

import gradd

COUNT = 2**31 + 77
NEEDED = 6 * COUNT  # weights, their remainders and the gradient


def available_bytes():
    return int(re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[1]) * 1024


@pytest.mark.slow
def test_a_huge_tensor_is_updated_to_its_end(start_daemon):
    if available_bytes() < NEEDED + 2**31:
        pytest.skip(f"needs {NEEDED / 2**30 + 2:.0f} GiB of free memory")
    level = {"name": "ram", "kind": "host", "capacity_mb": NEEDED // 2**20 + 256}
    start_daemon(config={"memory": {"hierarchical_memory": {"levels": [level]}}}, sanitized=False)
    # Pages that are never written read as zeros, and take no memory outside the job.
    p = torch.nn.Parameter(torch.empty(COUNT, dtype=torch.bfloat16))
    optimizer = gradd.SGD([p], lr=0.5, max_grad_norm=100.0)
    p.grad = torch.empty_like(p)
    marks = [0, 2**30, 2**31 - 1, 2**31, COUNT - 1]
    p.data[marks] = 8
    p.grad[marks] = torch.tensor([2, 4, 4, 8, 24], dtype=torch.bfloat16)
    optimizer.step()
    assert optimizer.last_step.grad_norm == 26
    assert p.data[marks].tolist() == [7, 6, 6, 4, -4]
    assert optimizer.stats()["parameters"] == COUNT
    p.data, p.grad = torch.empty(0, dtype=p.dtype), None  # or closing would copy them
    optimizer.close()
