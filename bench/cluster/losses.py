"""One of three nodes is killed, stopped or cut off at a random moment, again and again."""

import os
import random
import signal
import time

from ..harness import Result, duration, table, verdict
from .nodes import Node, Rank, Tell, launched, network

NAME = "a lost node"

_TRIALS = int(os.environ.get("GRADD_BENCH_LOSSES", "100"))
_PEER_TIMEOUT, _ALLOWANCE = 1, 2
_FAULTS = ("killed", "stopped", "cut off")
_WIDTH = 128


def _train(rank: int, tell: Tell) -> None:
    import gradd

    from .training import PARALLEL, Training

    tolerance = {"min_ranks": 2, "peer_timeout": _PEER_TIMEOUT}
    own = Training(PARALLEL | {"fault_tolerance": tolerance}, _WIDTH)
    assert isinstance(own.optimizer, gradd.Optimizer)
    own.step([rank])
    tell(own.optimizer.stats()["runner_pid"])
    try:
        while own.optimizer.world_size == 3:
            own.step([rank])
        went_on_at = time.monotonic()
        own.step([rank])
    except gradd.Error as error:
        tell(str(error))
    else:
        tell((went_on_at, own.steps, own.digest()))


def _strike(fault: str, node: Node, rank: Rank, runner: int) -> None:
    assert node.daemon
    assert rank.process.pid
    if fault == "cut off":
        node.set_link("down")
        return
    for process in runner, node.daemon.pid, rank.process.pid:
        os.kill(process, signal.SIGSTOP)  # all three first, or the daemon would say goodbye
    if fault == "killed":
        node.stop_daemon()
        rank.process.kill()


def measure() -> Result:
    draw = random.Random(0)
    delays: dict[str, list[float]] = {fault: [] for fault in _FAULTS}
    failures = []
    with network(3, "1gbit") as nodes:
        for trial in range(_TRIALS):
            fault, victim = _FAULTS[trial % len(_FAULTS)], draw.choice([1, 2])
            with launched(nodes, _train) as ranks:
                runners = [rank.hear() for rank in ranks]
                time.sleep(draw.uniform(0, 0.3))
                struck_at = time.monotonic()
                _strike(fault, nodes[victim], ranks[victim], runners[victim])
                first, second = ranks[0].hear(), ranks[3 - victim].hear()
            if isinstance(first, str) or first[1:] != second[1:]:
                failures.append(f"trial {trial}, {fault}: {first} and {second}")
            else:
                delays[fault].append(max(first[0], second[0]) - struck_at)
            nodes[victim].set_link("up")
            nodes[victim].start_daemon()
    longest = max((delay for each in delays.values() for delay in each), default=0)
    bound = _PEER_TIMEOUT + _ALLOWANCE
    targets = {f"within {bound} s": longest <= bound, "replicas agree": not failures}
    return {"seconds": delays, "failures": failures, "targets": targets}


def describe(result: Result) -> str:
    rows = [["node", "times", "the others' next step ends after at most"]]
    for fault, delays in result["seconds"].items():
        rows.append([fault, str(len(delays)), duration(max(delays, default=0))])
    return "\n".join([table(rows), *result["failures"], verdict(result["targets"])])
