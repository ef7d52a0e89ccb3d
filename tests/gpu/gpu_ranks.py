"""Ranks whose models are on GPUs, and the nodes that they run on."""

import os
import tempfile
from pathlib import Path

import launcher
import pytest
import torch
from arrangements import options
from launcher import Ranks, alone, gradient
from posing import DEVICE, SIMULATED, on_the_host, pose
from torch import nn

import gradd
from daemons import Daemon

SHAPES = [(70, 100), (33,), (), (0,), (2, 5000), (9,)]
SGD = {"rule": "SGD", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
GPUS_PER_NODE = 2

simulated_only = pytest.mark.skipif(not SIMULATED, reason="it needs the simulators' controls")
with_faults = pytest.mark.skipif(
    not os.environ.get("GRADD_BUILD_SANITIZED"), reason="this gradd has no crash points"
)


class Node(Daemon):
    """A daemon. On real GPUs, the nodes divide this machine's between them."""

    def __init__(self, number, driver, **variables):
        self.number = number
        self._files = tempfile.TemporaryDirectory(prefix="gradd-sim-")
        self.files = Path(self._files.name)
        self.crash, self.fault = self.files / "crash", self.files / "fault"
        self.simulation = {"GRADD_SIM_DIR": str(self.files), "GRADD_SIM_NODE": str(number)}
        variables |= driver | self.simulation
        variables |= {"GRADD_CRASH_FILE": str(self.crash), "GRADD_FAULT_FILE": str(self.fault)}
        super().__init__("--threads", "1", env=variables, gpus=True)

    def stop(self):
        with self._files:
            super().stop()

    def collectives(self):
        """Since the last call: (call, ranks, algorithm, interface), with the bytes of each."""
        file, found = self.files / "collectives", {}
        for line in file.read_text().splitlines() if file.exists() else ():
            _, call, size, ranks, *rest = line.split()
            key = (call, int(ranks), *rest)
            found[key] = found.get(key, 0) + int(size)
        file.unlink(missing_ok=True)
        return found

    def fail(self, runner, order):
        (self.files / f"fail.{runner}").write_text(order)


def _take_gpu(scope, simulation, index):
    if SIMULATED:
        os.environ.update(simulation, CUDA_VISIBLE_DEVICES=str(index % GPUS_PER_NODE))
        pose()
    else:
        torch.cuda.set_device(index)


def start_ranks(places, store=None):
    """A rank for each (node, GPU of that node)."""
    indices = [node.number * GPUS_PER_NODE + gpu for node, gpu in places]
    if not SIMULATED and max(indices) >= torch.cuda.device_count():
        pytest.skip(f"it needs {max(indices) + 1} GPUs")
    ranks = Ranks([node.socket for node, _ in places], store)
    for rank, (node, _), index in zip(ranks, places, indices, strict=True):
        rank.begin(_take_gpu, node.simulation, index)
    assert [rank.outcome() for rank in ranks] == [None] * len(ranks)
    return ranks


def relaunch(ranks, rank, node, gpu):
    ranks.relaunch(rank, node)
    ranks.run(_take_gpu, node.simulation, node.number * GPUS_PER_NODE + gpu, only=[rank])


def reused(*places):
    """Ranks that a module's tests share, since starting them takes longer than training."""

    @pytest.fixture(scope="module")
    def processes(nodes):
        ranks = start_ranks([(nodes[node], gpu) for node, gpu in places])
        yield ranks
        ranks.kill()

    return processes


def parallel(gpu_strategy="direct", window=1, sharding=False, algorithm="auto", **fault_tolerance):
    return {
        "strategy": "data_parallel",
        "communication": {"gpu_strategy": gpu_strategy, "bucket_mb": 1, "algorithm": algorithm},
        "memory": {
            "gradient_accumulation": {"accumulation_steps": window},
            "parameter_sharding": sharding,
        },
        "fault_tolerance": fault_tolerance,
    }


def expected(members, **settings):
    return alone(members, **{"shapes": SHAPES} | SGD | settings)


# ---- What the ranks do ----


def make(scope, arrangement, config=None, dtype=torch.float32, shapes=SHAPES, **settings):
    """`arrangement` may be "cpu", or a list with each rank's. Returns gradd's warnings."""
    own = arrangement if isinstance(arrangement, str) else arrangement[scope.rank]
    scope.on_cpu = own == "cpu"
    device = "cpu" if scope.on_cpu else DEVICE
    first = launcher.parameters(scope.rank, shapes, dtype)
    scope.params = [nn.Parameter(p.detach().to(device)) for p in first]
    config = parallel() if config is None else config
    chosen = {"config": config} if scope.on_cpu else options(own)
    if not scope.on_cpu:
        chosen["config"] = config | {"gpu": chosen["config"]["gpu"] | config.get("gpu", {})}
    settings = SGD | settings | chosen
    rule = getattr(gradd, settings.pop("rule"))
    if rule is not gradd.SGD:
        del settings["momentum"]
    with on_the_host(scope.on_cpu):
        scope.optimizer = rule([(f"p{i}", p) for i, p in enumerate(scope.params)], **settings)
    return [str(warning.message) for warning in scope.warnings]


def backward(scope, step, missing=(), scale=1.0):
    scope.optimizer.zero_grad()
    for i, p in reversed(list(enumerate(scope.params))):
        if (scope.rank, step, i) not in missing:
            p.backward((gradient(p, scope.rank, step, i) * scale).to(p.device))


def train(scope, until, missing=()):
    with on_the_host(scope.on_cpu):
        for step in range(scope.optimizer.completed_steps, until):
            backward(scope, step, missing, scope.optimizer.scale(1.0))
            scope.optimizer.step()
    return weights(scope)


def weights(scope):
    return [p.detach().to("cpu", copy=True) for p in scope.params]


def stat(scope, key):
    return scope.optimizer.stats()[key]


def close(scope):
    if optimizer := vars(scope).pop("optimizer", None):
        optimizer.close()
