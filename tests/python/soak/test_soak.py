"""Kills of the trainer, the runner and the daemon at random moments change no bit of a run.

GRADD_SOAK_KILLS and GRADD_SOAK_SEED make it longer, or different. The seed fixes what is killed and
after how long; the instruction that a kill meets is up to the machine.
"""

import collections
import contextlib
import json
import os
import queue
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from manager import Service

KILLS = int(os.environ.get("GRADD_SOAK_KILLS", "60"))
SEED = int(os.environ.get("GRADD_SOAK_SEED", "0"))
ENDLESS = 10**9


class Trainer:
    def __init__(self, socket, config):
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("soak_trainer.py"), json.dumps(config)],
            env=os.environ | {"GRADD_SOCKET": socket, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.step = 0
        self._lines = queue.SimpleQueue()
        threading.Thread(target=lambda: [*map(self._lines.put, self.process.stdout)]).start()

    def restart(self, job, total):
        print(job, total, file=self.process.stdin, flush=True)
        self.read_until("born")

    def read_until(self, wanted):
        while True:
            kind, _, rest = self._lines.get(timeout=120).strip().partition(" ")
            assert kind != "failed", rest.encode().decode("unicode_escape")
            if kind == "step":
                assert int(rest) > self.step, "a step was lost, and taken again"
                self.step = int(rest)
            if kind == wanted:
                return rest

    def await_new_step(self):
        while not self._lines.empty():
            self.read_until("step")
        self.read_until("step")

    def close(self):
        self.process.stdin.close()
        self.process.wait(60)


def kill_runners(daemon):
    """Through a pidfd, so that a number that has been reused is never signalled."""
    children = Path(f"/proc/{daemon}/task/{daemon}/children")
    for pid in children.read_text().split():
        with contextlib.suppress(ProcessLookupError):
            fd = os.pidfd_open(int(pid))
            try:
                if pid in children.read_text().split():
                    signal.pidfd_send_signal(fd, signal.SIGKILL)
            finally:
                os.close(fd)


@pytest.mark.timeout(300 + KILLS)
@pytest.mark.parametrize(
    ("config", "kills"),
    [({}, KILLS), ({"sparse": {"enabled": True, "adaptive_threshold": True}}, KILLS // 2)],
    ids=["dense", "sparse"],
)
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(config, kills):
    draw = random.Random(SEED)
    victims = collections.Counter()
    with (
        Service(sanitized=False) as service,
        contextlib.closing(Trainer(service.socket, config)) as trainer,
    ):
        trainer.restart("killed", ENDLESS)
        for _ in range(kills):
            if draw.random() < 0.6:  # the other kills land in the recovery from the last one
                trainer.await_new_step()
            time.sleep(draw.uniform(0, 0.03))
            victims[victim := draw.choice(["trainer", "runner", "daemon"])] += 1
            if victim == "trainer":
                trainer.restart("killed", ENDLESS)
            elif victim == "runner":
                kill_runners(service.process.pid)
            else:
                service.restart("--threads", str(draw.randint(1, 3)))
        trainer.await_new_step()
        trainer.restart("killed", 0)  # only to learn how far it has got
        trainer.read_until("done")
        total = trainer.step + 5
        trainer.restart("killed", total)
        digest = trainer.read_until("done")

        trainer.step = 0
        trainer.restart("undisturbed", total)
        assert trainer.read_until("done") == digest
        print(f"{dict(victims)} in {total} steps")
        assert len(victims) == 3
