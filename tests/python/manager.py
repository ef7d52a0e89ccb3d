"""A stand-in for a service manager, as sd_notify(3) and sd_listen_fds(3) describe one."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from daemons import program, wait_until

# The files must be at 3, 4, ... and LISTEN_PID must be the daemon's own.
LAUNCH = """
import fcntl, os, sys
count = int(os.environ["LISTEN_FDS"])
fds = [int(fd) for fd in sys.argv[1 : 1 + count]]
moved = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3 + count) for fd in fds]
for fd in fds:
    os.close(fd)
for place, fd in enumerate(moved, 3):
    os.dup2(fd, place)
os.environ["LISTEN_PID"] = str(os.getpid())
os.execv(sys.argv[1 + count], sys.argv[1 + count :])
"""


class Service:
    """One daemon after another on the same socket, with a store between them."""

    def __init__(self, *arguments, capacity=1024, sanitized=True, env=None, activated=False):
        self._folder = tempfile.TemporaryDirectory(prefix="gradd-test-")
        self.directory = Path(self._folder.name)
        self.directory.chmod(0o755)
        self.socket = str(self.directory / "gradd.sock")
        self._command = [program("gradd", sanitized=sanitized), "--socket", self.socket, *arguments]
        self._capacity = capacity
        self._environment = env or {}
        self._store = {}
        self.messages = []  # all but those about the store
        self._lock = threading.Lock()
        self._notifications = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._notifications.bind(str(self.directory / "notify"))
        self._notifications.setblocking(False)
        self.activated = socket.socket(socket.AF_UNIX) if activated else None
        if activated:
            self.activated.bind(self.socket)
            self.activated.listen()
            self._command[1:3] = []
        self._stopped = threading.Event()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        self.start()

    def _listen(self):
        while not self._stopped.wait(0.01):
            self.stored()

    def stored(self):
        """The files by name, with every message so far taken in."""
        with self._lock, contextlib.suppress(BlockingIOError):
            while True:
                message, fds, _, _ = socket.recv_fds(self._notifications, 4096, 8)
                fields = dict(line.split("=", 1) for line in message.decode().splitlines())
                if "FDNAME" not in fields:
                    self.messages.append(fields)
                    continue
                name = fields["FDNAME"]
                if name in self._store:
                    os.close(self._store.pop(name))
                if fields.get("FDSTORE") == "1" and len(self._store) < self._capacity:
                    self._store[name] = fds.pop()
                for fd in fds:
                    os.close(fd)
        return dict(self._store)

    def start(self, *arguments):
        files = dict(reversed(self.stored().items()))  # the store promises no order
        if self.activated:
            files["gradd.socket"] = self.activated.fileno()
        starts = self.count("READY")
        variables = {
            "NOTIFY_SOCKET": str(self.directory / "notify"),
            "LISTEN_FDS": str(len(files)),
            "LISTEN_FDNAMES": ":".join(files),
            "CUDA_VISIBLE_DEVICES": "",
        }
        launch = [sys.executable, "-IS", "-c", LAUNCH, *map(str, files.values())]
        with (self.directory / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [*launch, *self._command, *arguments],
                stderr=log,
                pass_fds=list(files.values()),
                env=os.environ | self._environment | variables,
            )
        wait_until(lambda: self.count("READY") > starts or self.process.poll() is not None, "READY")
        assert self.process.poll() is None, self.log()

    def count(self, key):
        """The messages so far that have this field."""
        self.stored()
        return sum(key in message for message in self.messages)

    def restart(self, *arguments, kill=True):
        (self.process.kill if kill else self.process.terminate)()
        self.process.wait(60)
        self.start(*arguments)

    def log(self):
        return (self.directory / "log").read_text()

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        try:
            self.process.terminate()
            status, log = self.process.wait(60), self.log()
        finally:
            self.process.kill()
            self._stopped.set()
            self._listener.join()
            for fd in self.stored().values():
                os.close(fd)
            self._notifications.close()
            if self.activated:
                self.activated.close()
            self._folder.cleanup()
        assert "Sanitizer" not in log, log
        assert "runtime error" not in log, log
        assert "Illegal instruction" not in log, log  # UBSan's trap, if ASan did not report it
        assert status == 0, log
