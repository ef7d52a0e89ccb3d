"""Fine-tune a language model while its trainer and its daemon are killed, and lose nothing.

`train` is the whole pattern. The rest starts it, kills it, and compares it with a calm run.
"""

import argparse
import contextlib
import hashlib
import multiprocessing
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import torch
import transformers
from finetune import MAX_NORM, fail, prepare

import gradd


def train(arguments: argparse.Namespace, job: str, report: Connection) -> None:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model, windows, _ = prepare(arguments)
    started = time.perf_counter()

    optimizer = gradd.AdamW(
        model.named_parameters(), lr=arguments.lr, max_grad_norm=MAX_NORM, job=job
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
    optimizer.track(model, scheduler)
    if optimizer.resumed:
        report.send(("resumed", optimizer.completed_steps, time.perf_counter() - started))
    for step in range(optimizer.completed_steps, arguments.steps):
        batch = windows[torch.randint(len(windows), (arguments.batch,))]
        loss = model.train()(batch, labels=batch).loss
        loss.backward()
        report.send(("stepping", step + 1, 0))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        report.send(("loss", step + 1, loss.item()))

    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().numpy().data)
    optimizer.close()
    report.send(("done", arguments.steps, digest.hexdigest()[:16]))


class Daemon:
    """One of the demo's own, so that nobody else's is killed."""

    def __init__(self, socket: str) -> None:
        self._command = ["gradd", "--socket", socket]
        self._start()

    def _start(self) -> None:
        self._process = subprocess.Popen(self._command, stderr=subprocess.PIPE, text=True)
        assert self._process.stderr is not None
        if not any("listening" in line for line in self._process.stderr):
            fail("gradd did not start; run `./dev exec gradd` to see why")

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def replace(self) -> None:
        self.stop()
        self._start()


@contextlib.contextmanager
def launch(arguments: argparse.Namespace, job: str) -> Iterator[Connection]:
    """A trainer, which is killed at the end of the block."""
    context = multiprocessing.get_context("spawn")
    reading, writing = context.Pipe(duplex=False)
    trainer = context.Process(target=train, args=(arguments, job, writing))
    trainer.start()
    writing.close()
    try:
        yield reading
    except EOFError:
        fail("the trainer stopped; its error is above")
    finally:
        trainer.kill()
        trainer.join()


def run(arguments: argparse.Namespace, job: str, mishaps: dict[int, Callable[[], bool]]) -> str:
    """Returns the weights' digest. A mishap strikes inside its step, and may kill the trainer."""
    while True:
        with launch(arguments, job) as reports:
            while True:
                kind, step, value = reports.recv()
                if kind == "done":
                    return str(value)
                if kind == "resumed":
                    print(f"        a new trainer has the job back in {value * 1e3:.0f} ms")
                elif kind == "loss":
                    print(f"{f'{step}/{arguments.steps}':>7} loss {value:.4f}", flush=True)
                elif step in mishaps:
                    time.sleep(0.03)
                    if mishaps.pop(step)():
                        break


def main(arguments: argparse.Namespace) -> None:
    if arguments.steps < 3:
        fail("--crash needs at least 3 --steps")
    with tempfile.TemporaryDirectory(prefix="gradd-demo-") as folder:
        socket = os.environ["GRADD_SOCKET"] = f"{folder}/gradd.sock"
        daemon = Daemon(socket)

        def kill_trainer() -> bool:
            print("        kill -9 the trainer, in opt.step()", flush=True)
            return True

        def kill_daemon() -> bool:
            print("        kill -9 the daemon, in opt.step(), and start another", flush=True)
            daemon.replace()
            return False

        third = arguments.steps // 3
        try:
            print("With crashes:")
            crashed = run(
                arguments, "crashed", {third + 1: kill_trainer, 2 * third + 1: kill_daemon}
            )
            print("\nWithout:")
            calm = run(arguments, "calm", {})
        finally:
            daemon.stop()
    print(f"\nweights with crashes  {crashed}\nweights without       {calm}")
    if crashed != calm:
        fail("the two runs differ")
    print("Every bit is the same.")
