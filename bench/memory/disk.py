"""A step whose state is four times the RAM level, beside the disk's own speed and DeepSpeed."""

import mmap
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..harness import (
    Result,
    daemon,
    duration,
    proc_bytes,
    progress,
    sampled,
    take_turns,
    timed,
    verdict,
    worker,
)

NAME = "disk: state 4x the RAM level"

_MIB = 1 << 20
_RAM_MB = 256
_SHAPES: list[tuple[int, ...]] = [(4 * _MIB,)] * 32
_STATE_BYTES = 4 * _RAM_MB * _MIB
_ROOF_SHARE = 0.8
# Threads, and the bytes that each has in flight.
_SWEEPS = ((4, 16 * _MIB), (16, _MIB), (16, 4 * _MIB))
_DEEPSPEED = "DeepSpeed NVMe"


def _sweep(fd: int, threads: int, size: int, *, read: bool = True) -> Callable[[], None]:
    """Reads every block of the file and writes it back, with direct I/O and no arithmetic."""
    buffers = [mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) for _ in range(threads)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(os.urandom(size))

    def serve(index: int) -> None:
        for offset in range(index * size, _STATE_BYTES, threads * size):
            if read:
                os.preadv(fd, [buffers[index]], offset)
            os.pwrite(fd, buffers[index], offset)

    def sweep() -> None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(serve, range(threads)))

    return sweep


def _held(runner: int) -> int:
    """The job's shared memory, whoever maps it, and the runner's own."""
    files = [fd for fd in Path(f"/proc/{runner}/fd").iterdir() if "memfd:gradd" in os.readlink(fd)]
    shared = sum(file.stat().st_blocks * 512 for file in files)
    return shared + proc_bytes(f"{runner}/status", "RssAnon")


def _deepspeed_step(directory: str) -> Callable[[], float]:
    """ZeRO-3 with the optimizer on NVMe. Only ``step()`` is timed."""
    import deepspeed
    import torch

    from ..contenders import SETTINGS

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    store = torch.distributed.HashStore()  # type: ignore[attr-defined]
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    pairs = ((torch.nn.Linear(2048, 2048, bias=False), torch.nn.Tanh()) for _ in _SHAPES)
    model = torch.nn.Sequential(*(layer for pair in pairs for layer in pair))
    offload = {"device": "nvme", "nvme_path": directory, "pipeline_read": True}
    config = {
        "train_batch_size": 1,
        "optimizer": {"type": "AdamW", "params": SETTINGS},
        "zero_optimization": {
            "stage": 3,
            "sub_group_size": 8 * _MIB,
            "offload_optimizer": offload | {"pipeline_write": True, "buffer_count": 16},
        },
        "aio": {"block_size": _MIB, "queue_depth": 32, "intra_op_parallelism": 2},
    }
    engine: Any = deepspeed.initialize(model=model, config=config)[0]

    def measure() -> float:
        engine.backward((engine(torch.randn(1, 2048)) - torch.randn(1, 2048)).square().mean())
        seconds = timed(engine.step)()
        assert not engine.optimizer.overflow, "it skipped the step"
        return seconds

    for _ in range(2):  # the second is the first to read
        measure()
    return measure


def _measure(directory: str, socket_with_room: str) -> Result:
    import torch

    import gradd

    from ..contenders import GRADD, SETTINGS, TORCH, Contender

    weights = Contender(TORCH, _SHAPES, torch.float32, clip=False).weights
    config = {"memory": {"memory_mapping": {"page_size": 4 * _MIB}}}
    optimizer = gradd.AdamW(weights, config=config, **SETTINGS)
    runner = optimizer.stats()["runner_pid"]
    with sampled(lambda: _held(runner), 0.05) as held:
        for _ in range(3):
            optimizer.step()
    os.environ["GRADD_SOCKET"] = socket_with_room
    in_ram = Contender(GRADD, _SHAPES, torch.float32, clip=False)
    ram_seconds = timed(in_ram.step, 3)()
    same_bits = all(map(torch.equal, weights, in_ram.weights))
    del in_ram
    os.sync()

    fd = os.open(f"{directory}/roof", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    _sweep(fd, *_SWEEPS[0], read=False)()
    turns = {f"roof {way}": timed(_sweep(fd, *way)) for way in _SWEEPS}
    turns[GRADD] = timed(optimizer.step)
    problem = ""
    try:
        progress(f"starting {_DEEPSPEED}")
        turns[_DEEPSPEED] = _deepspeed_step(directory)
    except Exception as cause:  # it needs libaio, a compiler, and support for this device
        problem = repr(cause)[:300]
    seconds = take_turns(turns, rounds=7)
    roof = min(seconds.pop(f"roof {way}") for way in _SWEEPS)
    stats = optimizer.stats()
    return {
        "state_bytes": stats["state_bytes"],
        "spilled_bytes": stats["spilled_bytes"],
        "mapped_bytes": stats["mapped_bytes"],
        "peak_bytes": max(held),
        "seconds": seconds,
        "in_ram_seconds": ram_seconds,
        "roof_seconds": roof,
        "roof_share": roof / seconds[GRADD],
        "deepspeed_problem": problem,
        "targets": {
            "same bits": same_bits,
            "within the cap": max(held) <= _RAM_MB * _MIB,
            f"{_ROOF_SHARE:.0%} of the roof": roof / seconds[GRADD] >= _ROOF_SHARE,
        },
    }


def measure() -> Result:
    threads = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory(prefix="gradd-bench-", dir="/var/tmp") as directory:
        levels = [{"capacity_mb": _RAM_MB}, {"path": directory}]
        with (
            daemon(threads, {"memory": {"hierarchical_memory": {"levels": levels}}}) as socket,
            daemon(threads) as with_room,
            worker(threads, socket) as process,
        ):
            return process.submit(_measure, directory, with_room).result()


def describe(result: Result) -> str:
    own, roof = result["seconds"]["gradd"], result["roof_seconds"]
    peer = result["seconds"].get(_DEEPSPEED)
    return "\n".join(
        [
            f"{result['state_bytes'] >> 20} MiB of state and {result['mapped_bytes'] >> 20} MiB of "
            f"mapped weights and gradients, in {result['peak_bytes'] >> 20} of {_RAM_MB} MiB",
            f"step {duration(own)} ({duration(result['in_ram_seconds'])} in RAM): "
            f"{result['roof_share']:.0%} of the roof of {2 * _STATE_BYTES / roof / 1e9:.2f} GB/s",
            f"{_DEEPSPEED} {duration(peer)}: {peer / own:.2f}x"
            if peer
            else f"{_DEEPSPEED} does not run here: {result['deepspeed_problem']}",
            verdict(result["targets"]),
        ]
    )
