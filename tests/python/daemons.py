"""Real daemons for tests, each on a socket of its own."""

import json
import os
import resource
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path


def program(name, *, sanitized=True):
    """The path of gradd or gradctl: the build with ASan and UBSan, where there is one."""
    build = os.environ.get("GRADD_BUILD_SANITIZED")
    if build and sanitized:
        return str(Path(build, {"gradd": "daemon", "gradctl": "client"}[name], name))
    found = shutil.which(name)
    assert found, f"{name} is not on PATH; run the tests with ./dev test"
    return found


def with_asan(options):
    """The variable for these options, and those that the other tests have."""
    return {"ASAN_OPTIONS": f"{os.environ.get('ASAN_OPTIONS', '')}:{options}"}


def wait_until(condition, what, seconds=20):
    """Return the first true value of condition()."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, f"gave up waiting for {what}"
        time.sleep(min(max(0.01, waited / 10), 0.1))  # many a condition starts a gradctl
    return value


def answers(path):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


def has_ended(connection):
    """Whether the other end has hung up, whatever is left to read."""
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    return bool(poller.poll(0))


class Daemon:
    """A gradd process. Stopping it checks that it exits cleanly, with no sanitizer's report."""

    def __init__(self, *arguments, config=None, env=None, sanitized=True, gpus=False):
        # pytest's own directories are too deep for a socket, and closed to other users.
        self.directory = Path(tempfile.mkdtemp(prefix="gradd-test-"))
        self.directory.chmod(0o755)
        self.socket = str(self.directory / "gradd.sock")
        if config is not None:
            (self.directory / "node.json").write_text(json.dumps(config))
            arguments += ("--config", str(self.directory / "node.json"))
        self._command = [program("gradd", sanitized=sanitized), "--socket", self.socket, *arguments]
        self._environment = (
            os.environ | ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""}) | (env or {})
        )
        self._start()

    def _start(self):
        with (self.directory / "log").open("ab") as log:
            self.process = subprocess.Popen(self._command, stderr=log, env=self._environment)
        wait_until(lambda: answers(self.socket) or self.process.poll() is not None, "the daemon")
        assert self.process.poll() is None, self.log()

    def restart(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        self.process.wait(60)
        self._start()

    def cap_memory(self, more=256 << 20):
        """For a daemon without a sanitizer, and its later runners: allocations past it fail."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        cap = (int(status.partition("VmData:")[2].split()[0]) << 10) + more
        resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (cap, cap))

    def log(self):
        return (self.directory / "log").read_text()

    def gradctl(self, *arguments):
        command = [program("gradctl"), "--socket", self.socket, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    def ask(self, *arguments):
        """What gradctl prints with --json."""
        result = self.gradctl("--json", *arguments)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def used(self):
        """By level. None may ever be over its capacity."""
        levels = self.ask("pools")
        assert all(level["used_bytes"] <= level["capacity_bytes"] for level in levels), levels
        return {level["name"]: level["used_bytes"] for level in levels}

    def stop(self):
        ended_by_test = self.process.poll() is not None
        try:
            self.process.terminate()
            status = self.process.wait(30)
            log = self.log()
        finally:
            self.process.kill()
            shutil.rmtree(self.directory)
        assert "Sanitizer" not in log, log
        assert "runtime error" not in log, log
        assert "Illegal instruction" not in log, log  # UBSan's trap, if ASan did not report it
        assert ended_by_test or status == 0, log
