"""A model on a GPU, whose state is on a parameter server without a trainer."""

import pytest
import torch
from gpu_ranks import SHAPES
from launcher import gradient, parameters
from posing import DEVICE
from torch import nn

import gradd
from clusters import Authority, free_address
from daemons import Daemon


def test_the_server_follows_weights_that_change_on_the_gpu(driver, tmp_path, monkeypatch, request):
    address, tls = free_address(), Authority(tmp_path, "cluster").issue()
    node = {"listen": address, "peers": [address], "tls": tls, "parameter_server": {"max_jobs": 1}}
    daemon = Daemon(config=node, env=driver, gpus=True)  # which is its own peer
    request.addfinalizer(daemon.stop)
    monkeypatch.setenv("GRADD_SOCKET", daemon.socket)
    servers = {"strategy": "parameter_server", "servers": [address]}
    config = {"strategy": "data_parallel", "communication": servers}
    theirs = parameters(0, SHAPES)
    ours = [nn.Parameter(p.detach().to(DEVICE, copy=True)) for p in theirs]
    with pytest.raises(gradd.InvalidArgumentError, match="updates on its CPU"):
        gradd.AdamW(ours, config=config, offload=False)
    optimizer = gradd.AdamW(ours, config=config)
    for params, each in (ours, optimizer), (theirs, torch.optim.AdamW(theirs)):
        for step in range(3):
            each.zero_grad()
            for i, p in enumerate(params):
                p.backward(gradient(p, 0, step, i).to(p.device))
            each.step()
            with torch.no_grad():
                params[4][1, 4321] = step
    torch.testing.assert_close([p.detach().cpu() for p in ours], [p.detach() for p in theirs])
    assert [job["held_share"] for job in daemon.ask("jobs")] == [0, 1]
    optimizer.close()
