"""Files that an earlier gradd wrote must go on loading."""

from pathlib import Path

import pytest
import torch
from twins import accumulating

import gradd

# Never rewrite it: a new format gets a new file.
VERSION_1 = Path(__file__).parent / "fixtures" / "state_dict_v1.pt"
CONFIG = accumulating(2) | {"precision": {"loss_scale": "dynamic"}}
OPTIONS = {"lr": 0.01, "betas": (0.5, 0.75), "weight_decay": 0.1}
START = [1.0, -2.0, 0.5]
# The first window overflows. The file was saved after five steps, in the middle of the third.
GRADIENTS = [[torch.inf, 0, 0], [1, 1, 1], [1, -2, 4], [3, 0, -1], [-5, 2, 0.5], [1, 1, 2]]


def build(weights, **options):
    p = torch.nn.Parameter(torch.as_tensor(weights, dtype=torch.bfloat16))
    return p, gradd.AdamW([("w", p)], config=CONFIG, **options)


def advance(p, optimizer, stop):
    for gradient in GRADIENTS[optimizer.completed_steps : stop]:
        p.grad = optimizer.scale(torch.tensor(gradient, dtype=torch.bfloat16))
        optimizer.step()


def checkpoint():
    p, optimizer = build(START, **OPTIONS)
    advance(p, optimizer, 5)
    return {"weights": p.detach(), "optimizer": optimizer.state_dict()}


def test_version_1_loads_and_goes_on():
    saved = torch.load(VERSION_1, weights_only=True)
    p, optimizer = build(saved["weights"])
    optimizer.load_state_dict(saved["optimizer"])
    assert (optimizer.completed_steps, optimizer.scale(1.0)) == (5, 32768)
    advance(p, optimizer, 6)
    assert optimizer.completed_updates == 2

    master = torch.nn.Parameter(torch.tensor(START))
    reference = torch.optim.AdamW([master], **OPTIONS)
    for window in GRADIENTS[2:4], GRADIENTS[4:]:
        master.grad = torch.tensor(window, dtype=torch.float32).mean(0)
        reference.step()
    entry = optimizer.state[p]
    assert entry["exp_avg"].tolist() == [-0.5, 0.5, 1.0]
    assert entry["exp_avg_sq"].tolist() == [1.75, 0.75, 0.8125]
    bits = (p.detach().view(torch.int16).int() << 16) + entry["master_remainder"]
    assert bits.view(torch.float32).tolist() == pytest.approx(master.tolist(), rel=1e-6)


def test_version_1_is_still_what_is_written():
    now, then = checkpoint()["optimizer"], torch.load(VERSION_1, weights_only=True)["optimizer"]
    torch.testing.assert_close(now.pop("state"), then.pop("state"), rtol=0, atol=0)
    assert now == then
