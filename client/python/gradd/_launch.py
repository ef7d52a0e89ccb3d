"""Which rank this process is, and how it finds rank 0 through the launcher's store."""

import datetime
import ipaddress
import itertools
import json
import os
import socket
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from ._errors import InvalidArgumentError, PeerLostError

_POLL_SECONDS = 0.005

# Ranks make their optimizers in the same order, which pairs them up.
_serials = itertools.count()
_own_store: Any = None


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _master() -> str:
    return os.environ.get("MASTER_ADDR") or socket.gethostname()


@dataclass(frozen=True)
class Launch:
    rank: int
    world_size: int

    @staticmethod
    def find() -> "Launch":
        if _is_distributed():
            return Launch(dist.get_rank(), dist.get_world_size())
        for names in ("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"):
            rank, size = (os.environ.get(name, "").strip() for name in names)
            if size.isdecimal() and int(size) > 1:
                if not (rank.isdecimal() and int(rank) < int(size)):
                    raise InvalidArgumentError(
                        f"{names[1]} is {size}, but {names[0]} is {rank!r}; start the script with "
                        "torchrun or srun"
                    )
                return Launch(int(rank), int(size))
            if size:
                break
        return Launch(0, 1)

    @property
    def is_on_one_node(self) -> bool:
        """As far as the launcher says."""
        return (
            self.world_size == 1
            or os.environ.get("LOCAL_WORLD_SIZE") == str(self.world_size)
            or os.environ.get("SLURM_STEP_NUM_NODES") == "1"
            or _master() in ("localhost", "127.0.0.1", "::1")
        )


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError) as cause:
        raise InvalidArgumentError(f"cannot find {host!r} ({cause}); check MASTER_ADDR") from None
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return family, str(address[0])


def _outer_address() -> str:
    """This node's on its way to the store. Empty if it is the store's, by a name for loopback."""
    family, master = _resolve(_master())
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((master, 1))  # which only picks the route
        address: str = probe.getsockname()[0]
    return "" if ipaddress.ip_address(address).is_loopback else address


class Rendezvous:
    """A store can outlive a restart, so rank 0 answers each rank's own fresh question."""

    def __init__(self, launch: Launch, seconds: float) -> None:
        self._launch, self._seconds = launch, seconds
        self._deadline = time.monotonic() + seconds
        self._prefix = f"gradd/{next(_serials)}"

    def _store(self) -> Any:
        global _own_store
        if _is_distributed():
            return dist.distributed_c10d._get_default_store()
        if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
            raise InvalidArgumentError(
                "the ranks cannot find each other; set MASTER_ADDR and MASTER_PORT"
            )
        if _own_store is None:  # rank 0 may be its server, which the others go on using
            from torch.distributed.rendezvous import rendezvous  # some builds of torch lack it

            timeout = datetime.timedelta(seconds=self._seconds)
            meeting = rendezvous(
                "env://", self._launch.rank, self._launch.world_size, timeout=timeout
            )
            _own_store = next(meeting)[0]
        return _own_store

    def _until(self, missing: Callable[[Any], list[int]]) -> Any:
        try:
            store = self._store()
            while ranks := missing(store):
                if time.monotonic() > self._deadline:
                    raise PeerLostError(
                        f"rank {ranks[0]} made no optimizer within fault_tolerance.step_timeout "
                        f"({self._seconds:g} s); every rank must make the same ones"
                    )
                time.sleep(_POLL_SECONDS)
        except dist.DistError as cause:
            raise PeerLostError(
                f"the ranks did not meet at {_master()} ({cause}); see the other ranks' logs"
            ) from None
        return store

    def announce(self, port: int, secret: bytes) -> None:
        """For rank 0."""
        address = "127.0.0.1" if self._launch.is_on_one_node else _outer_address()
        receipt = f"{self._prefix}/{uuid.uuid4()}"
        answer = json.dumps([address, port, secret.hex(), receipt])
        waiting = list(range(1, self._launch.world_size))

        def answer_all(store: Any) -> list[int]:
            waiting[:] = [rank for rank in waiting if not store.check([f"{receipt}/{rank}"])]
            for question in (f"{self._prefix}/{rank}" for rank in waiting):
                if store.check([question]):
                    store.set(store.get(question).decode(), answer)
            return waiting

        self._until(answer_all)

    def ask(self) -> tuple[str, int, bytes]:
        """For the others: rank 0's address, port and secret."""
        key, rank, answers = f"{self._prefix}/{uuid.uuid4()}", self._launch.rank, []

        def look(store: Any) -> list[int]:
            store.set(f"{self._prefix}/{rank}", key)
            if not store.check([key]):
                return [0]
            answers.append(json.loads(store.get(key)))
            store.set(f"{answers[0][3]}/{rank}", "")
            return []

        self._until(look)
        address, port, secret, _ = answers[0]
        return address or _resolve(_master())[1], port, bytes.fromhex(secret)
