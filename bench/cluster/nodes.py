"""Nodes that are network namespaces of this benchmark's own, each with a daemon and a rank."""

import contextlib
import ctypes
import itertools
import multiprocessing
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ..cgroups import inside

_CLONE_NEWNET = 0x40000000
_PATIENCE_SECONDS = 300

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "gradd"])
_ports = itertools.count(20000)


def _ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True)


class Node:
    def __init__(self, namespace: str, directory: Path) -> None:
        self.namespace, self._directory = namespace, directory
        self.socket = str(directory / f"{namespace}.sock")
        self.cgroup: Path | None = None
        self.daemon: subprocess.Popen[bytes] | None = None

    @property
    def entry(self) -> list[str]:
        """What goes before a command, to run it here. `ip netns exec` would hide the cgroups."""
        limited = inside(self.cgroup) if self.cgroup else []
        return [*limited, "nsenter", f"--net=/run/netns/{self.namespace}"]

    def start_daemon(self) -> None:
        self.stop_daemon()
        log = self._directory / f"{self.namespace}.log"
        command = [*self.entry, "gradd", "--socket", self.socket]
        with log.open("wb") as output:
            self.daemon = subprocess.Popen([*command, "--threads", "1"], stderr=output)
        while "listening" not in log.read_text():
            if self.daemon.poll() is not None:
                raise RuntimeError(f"the daemon did not start: {log.read_text()}")
            time.sleep(0.01)

    def stop_daemon(self) -> None:
        if self.daemon:
            self.daemon.kill()
            self.daemon.wait()

    def set_link(self, state: str) -> None:
        _ip("-n", self.namespace, "link", "set", "eth0", state)


@contextlib.contextmanager
def network(count: int, rate: str | None = None) -> Iterator[list[Node]]:
    """Nodes on one switch. ``rate``, such as "1gbit", bounds what each sends."""
    switch, *names = (f"gradd-{os.getpid()}-{index}" for index in range(count + 1))
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gradd-bench-")))
        for name in switch, *names:
            _ip("netns", "add", name)
            stack.callback(_ip, "netns", "delete", name)
        _ip("-n", switch, "link", "add", "switch", "up", "type", "bridge")
        nodes = [Node(name, directory) for name in names]
        for index, node in enumerate(nodes):
            inside, port = ("-n", node.namespace), f"port{index}"
            _ip(*inside, "link", "add", "eth0", "type", "veth", "peer", port, "netns", switch)
            _ip("-n", switch, "link", "set", port, "master", "switch", "up")
            _ip(*inside, "address", "add", f"10.0.0.{index + 1}/24", "dev", "eth0")
            _ip(*inside, "link", "set", "lo", "up")
            node.set_link("up")
            if rate:
                shape = ["root", "tbf", "rate", rate, "burst", "256k", "latency", "50ms"]
                subprocess.run(["tc", *inside, "qdisc", "add", "dev", "eth0", *shape], check=True)
            stack.callback(node.stop_daemon)
            node.start_daemon()
        yield nodes


def _live(namespace: str, variables: dict[str, str], script: Any, pipe: Connection) -> None:
    import torch

    with open(f"/run/netns/{namespace}") as handle:
        if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), _CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), "cannot enter the node")
    os.environ.update(variables)
    torch.set_num_threads(1)
    script(int(variables["RANK"]), pipe.send)


class Rank:
    def __init__(self, node: Node, variables: dict[str, str], script: Any) -> None:
        self._pipe, theirs = _context.Pipe()
        arguments = (node.namespace, variables, script, theirs)
        self.process = _context.Process(target=_live, args=arguments)
        self.process.start()
        theirs.close()

    def hear(self) -> Any:
        if not self._pipe.poll(_PATIENCE_SECONDS):
            raise TimeoutError("a rank hangs")
        return self._pipe.recv()


Tell = Callable[[Any], None]


def launcher_variables(nodes: list[Node]) -> list[dict[str, str]]:
    """For a rank on each node."""
    shared = {
        "WORLD_SIZE": str(len(nodes)),
        "MASTER_ADDR": "10.0.0.1",
        "MASTER_PORT": str(next(_ports)),
        "GLOO_SOCKET_IFNAME": "eth0",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }
    return [shared | {"RANK": str(i), "GRADD_SOCKET": node.socket} for i, node in enumerate(nodes)]


@contextlib.contextmanager
def launched(nodes: list[Node], script: Callable[[int, Tell], None]) -> Iterator[list[Rank]]:
    """Runs ``script(rank, tell)`` on each node."""
    with contextlib.ExitStack() as stack:
        ranks = []
        for node, variables in zip(nodes, launcher_variables(nodes), strict=True):
            ranks.append(Rank(node, variables, script))
            stack.callback(ranks[-1].process.join)
            stack.callback(ranks[-1].process.kill)
        yield ranks
