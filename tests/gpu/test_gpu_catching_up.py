"""Ranks on GPUs that get the state from each other."""

import pytest
import torch
from gpu_ranks import close, make, start_ranks, train
from launcher import evaluate
from resuming import new_name


@pytest.mark.parametrize("arrangement", [["split", "resident"], ["offloaded", "split"]])
def test_each_fills_the_other(nodes, arrangement):
    settings = {"rule": "AdamW", "dtype": torch.bfloat16}
    ranks = start_ranks([(nodes[0], 0), (nodes[1], 0)])
    try:
        ranks.run(make, arrangement, **settings)
        undisturbed = ranks.run(train, 3)
        ranks.run(make, arrangement, job=(job := new_name()), **settings)
        for loser in 0, 1:
            ranks.run(train, loser + 1)
            ranks.run(evaluate, f"optimizer.close() if rank == {loser} else optimizer._leave()")
            ranks.run(make, arrangement, job=job, resume="must", **settings)
            assert ranks.run(evaluate, "optimizer.completed_steps") == [loser + 1] * 2
        torch.testing.assert_close(ranks.run(train, 3), undisturbed, rtol=0, atol=0)
        ranks.run(close)
    finally:
        ranks.kill()
