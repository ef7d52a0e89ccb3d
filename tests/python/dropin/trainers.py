"""Trainers that need a process of their own: python trainers.py NAME [ARGUMENT...]."""

import contextlib
import importlib
import os
import signal
import subprocess
import sys


@contextlib.contextmanager
def launched(name, *arguments, **environment):
    """Run one of the functions below. A variable that is None is unset."""
    variables = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    with subprocess.Popen(
        [sys.executable, __file__, name, *map(str, arguments)],
        env={key: str(value) for key, value in variables.items() if value is not None},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def check_training():
    """Train beside torch.optim. The imports are late so that a caller can choose their order."""
    from twins import assert_drop_in, train

    assert_drop_in(lambda model, make: train(model, make(model.parameters()), range(3)))


def ddp(rank, store):
    import torch
    import torch.distributed as dist
    from twins import assert_drop_in, assert_same, loss_of, train

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=2)
    # Buckets of a few bytes hold one gradient each.
    for options in (
        {},
        {"gradient_as_bucket_view": True},
        {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-6},
    ):
        for optimizer_first in False, True:

            def script(model, make, options=options, optimizer_first=optimizer_first):
                optimizer = make(model.parameters()) if optimizer_first else None
                wrapped = torch.nn.parallel.DistributedDataParallel(model, **options)
                optimizer = optimizer or make(model.parameters())
                train(wrapped, optimizer, range(int(rank), 8, 2))
                optimizer.zero_grad(set_to_none=False)
                with wrapped.no_sync():
                    loss_of(wrapped, 8 + int(rank)).backward()
                loss_of(wrapped, 10 + int(rank)).backward()
                optimizer.step()
                replicas = [torch.empty(9, 6) for _ in range(2)]
                dist.all_gather(replicas, model[0].weight.detach())
                assert_same(replicas[:1], replicas[1:])

            assert_drop_in(script, "SGD")
    dist.destroy_process_group()


def leave_a_child():
    """Print a line once there is a job and a forked child, which waits for a line of input."""
    from twins import drive, parameters

    import gradd

    optimizer = gradd.AdamW(parameters())
    drive(optimizer, [0])
    if os.fork() == 0:
        print("forked", flush=True)
        sys.stdin.readline()
        print("alive", flush=True)
        os._exit(0)
    os.wait()


def beside_grpcio(first):
    def ask_status():
        grpc = importlib.import_module("grpc")
        with grpc.insecure_channel(f"unix://{os.environ['GRADD_SOCKET']}") as channel:
            assert channel.unary_unary("/gradd.v1.Operator/Status")(b"", timeout=30)

    if first == "grpcio":
        ask_status()
    from twins import drive, parameters

    import gradd

    optimizer = gradd.AdamW(parameters())
    for step in range(2):
        ask_status()
        check_training()
        drive(optimizer, [step])
    optimizer.close()
    ask_status()


def autostart():
    """On a line of input, open a job and print its name. End on another."""
    from twins import drive, parameters

    import gradd

    gradd._daemon.IDLE_EXIT_SECONDS = 1.0
    importlib.import_module("torch._dynamo")  # or the first optimizer would, and spoil the race
    print("ready", flush=True)
    sys.stdin.readline()
    optimizer = gradd.AdamW(parameters())
    drive(optimizer, [0])
    print(optimizer.stats()["name"], flush=True)
    sys.stdin.readline()


def killed(job, step, part):
    """Train until that part of that step, and die there."""
    from resuming import CrashError, Run

    try:
        Run(job).train((int(step), part))
    except CrashError:
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
