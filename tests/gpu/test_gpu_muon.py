"""Muon on a GPU, through cuBLAS."""

import ctypes.util

import gpu_ranks
import launcher
import pytest
import torch
from arrangements import backward, on_cpu, options, parameters
from gpu_ranks import parallel, reused, simulated_only
from posing import DEVICE, SIMULATED
from torch import nn
from twins import accumulating, assert_same, noise

import gradd
from daemons import Daemon
from muons import Reference, grouped

# The first and the fourth span segments, and no side is a multiple of a tile.
SHAPES = [(20, 450), (33,), (0, 3), (700, 13), (17, 17), (1, 5)]
if not SIMULATED:
    SHAPES += [(1030, 4200)]
two_ranks = reused((0, 0), (0, 1))


def make(params, arrangement="resident", config=None, gpu=None, **settings):
    chosen = options(arrangement, config)
    chosen["config"]["gpu"] |= gpu or {}
    return gradd.Muon(grouped(params), lr=0.02, **chosen, **settings)


def train(params, optimizer, *references, steps=2):
    for step in range(steps):
        optimizer.zero_grad()
        backward(params, step)
        for reference in references:
            reference.step([gradient(p, step, i) for i, p in enumerate(params)])
        optimizer.step()
    return on_cpu(params)


def gradient(parameter, step, i):
    return (
        noise(parameter.shape, 1000 * step + i).to(parameter.dtype) if parameter.numel() else None
    )


def test_tensor_cores_follow_torch_and_fp32_is_closer():
    for tensor_cores in True, False:
        params = parameters(shapes=SHAPES)
        exact = Reference(params, lr=0.02, weight_decay=0)
        optimizer = make(params, gpu={"use_tensor_cores": tensor_cores}, weight_decay=0)
        train(params, optimizer, exact)
        exact.assert_followed(params, within=0.06 if tensor_cores else 1e-3)
        if tensor_cores:
            with pytest.raises(AssertionError):
                exact.assert_followed(params)


@pytest.mark.parametrize(
    ("dtype", "state", "within"),
    [(torch.float32, "fp32", 1e-3), (torch.float32, "int8", 0.2), (torch.bfloat16, "bf16", 0.5)],
)
def test_a_matrix_whose_state_is_partly_on_the_host(dtype, state, within):
    config, results = accumulating(2) | {"precision": {"state": state}}, []
    for share in 1, 0.3, 0.7:
        params = parameters(dtype, shapes=SHAPES)
        reference = Reference(params, clip=1.0, window=2, lr=0.02)
        gpu = {"gpu_cpu_load_balance": share, "use_tensor_cores": False}
        optimizer = make(params, "split", config, gpu, max_grad_norm=1.0)
        train(params, optimizer, reference, steps=4)
        reference.assert_followed(params, within)
        assert optimizer.stats()["gpu_share"] == pytest.approx(share, abs=0.2)
        results.append((on_cpu(params), optimizer.state_dict()["state"]))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0, check_device=False)


@pytest.mark.skipif(not ctypes.util.find_library("openblas"), reason="there is no OpenBLAS")
@pytest.mark.parametrize("arrangement", ["offloaded", "releasing"])
def test_an_offloaded_job_multiplies_on_the_cpu(arrangement):
    params = parameters(shapes=SHAPES)
    reference = Reference(params, lr=0.02)
    train(params, make(params, arrangement), reference)
    reference.assert_followed(params)


def test_the_scratch_is_charged_to_the_pool():
    def charge(adamw):
        group = {"params": parameters(shapes=[(2, 400_000)]), "adamw": adamw}
        config = {"gpu": {"tile_size": 2}}
        levels = gradd.Muon([group], offload=False, config=config).stats()["bytes_by_level"]
        return sum(size for name, size in levels.items() if name != "ram")

    assert charge(False) >= charge(True) + 2e6  # 8 bytes of scratch against 4 more of state


@simulated_only
def test_the_products_are_padded_to_the_tile_size(driver, monkeypatch, tmp_path):
    log = tmp_path / "products"
    daemon = Daemon(env=driver | {"GRADD_SIM_CUBLAS_LOG": str(log)}, gpus=True)
    monkeypatch.setenv("GRADD_SOCKET", daemon.socket)
    results = []
    try:
        for gpu, (kind, short, long) in (
            ({}, ("bf16", 32, 48)),
            ({"tile_size": 8}, ("bf16", 24, 40)),
            ({"use_tensor_cores": False}, ("fp32", 20, 35)),
        ):
            params = parameters(shapes=[(35, 20)])
            optimizer = make(params, gpu=gpu)
            log.unlink()
            results.append(train(params, optimizer, steps=1))
            optimizer.close()
            sizes = (short, short, long), (short, short, short), (short, long, short)
            assert log.read_text().splitlines() == 5 * [f"{kind} {m} {n} {k}" for m, n, k in sizes]
    finally:
        daemon.stop()
    assert_same(results[0], results[1])


def make_rank(scope, sharding):
    scope.on_cpu = False
    first = launcher.parameters(scope.rank, SHAPES[:2] + SHAPES[3:5])
    scope.params = [nn.Parameter(p.detach().to(DEVICE)) for p in first]
    gpu = {"use_tensor_cores": False}
    scope.optimizer = make(scope.params, "resident", parallel(sharding=sharding), gpu)


@pytest.mark.parametrize("sharding", [False, True])
def test_ranks(use, sharding):
    ranks = use("two_ranks")
    ranks.run(make_rank, sharding)
    results = ranks.run(gpu_ranks.train, 2)
    launcher.assert_replicas(results)
    reference = Reference(launcher.parameters(0, SHAPES[:2] + SHAPES[3:5]), lr=0.02)
    for step in range(2):
        every = enumerate(reference.params)
        reference.step(
            [sum(launcher.gradient(p, r, step, i) for r in (0, 1)) / 2 for i, p in every]
        )
    reference.assert_followed(results[0])
