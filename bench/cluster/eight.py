"""Eight daemons against one process that takes all eight batches."""

from ..harness import Result, verdict
from .nodes import Tell, launched, network

NAME = "eight daemons"

_NODES, _STEPS = 8, 20
_ROUNDING = 1e-4  # of the distance that the weights have moved


def _train(rank: int, tell: Tell) -> None:
    from .training import PARALLEL, Training

    own = Training(PARALLEL)
    start = own.weights()
    for _ in range(_STEPS):
        own.step([rank])
    tell(own.digest())
    if rank == 0:
        alone = Training(None)
        for _ in range(_STEPS):
            alone.step(range(_NODES))
        tell(float((own.weights() - alone.weights()).norm() / (alone.weights() - start).norm()))


def measure() -> Result:
    with network(_NODES) as nodes, launched(nodes, _train) as ranks:
        agree = len({rank.hear() for rank in ranks}) == 1
        difference = ranks[0].hear()
    targets = {"the same bits on all": agree, "within rounding": difference <= _ROUNDING}
    return {"difference": difference, "targets": targets}


def describe(result: Result) -> str:
    return (
        f"after {_STEPS} steps they differ from one process by {result['difference']:.1e} of the "
        f"way that the weights have moved\n{verdict(result['targets'])}"
    )
