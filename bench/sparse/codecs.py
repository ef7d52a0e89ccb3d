"""Encoding and decoding 2^26 floats, beside the memory roof and top-k in torch."""

import functools
import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

import gradd

from ..harness import (
    Result,
    cpu_name,
    duration,
    progress,
    table,
    take_turns,
    timed,
    verdict,
    worker,
)
from ..roof import Roof

NAME = "codecs"

_COUNT = 1 << 26
_CHUNK = 4096
_K = 41  # 1%
_ONE_PERCENT = 2.576  # of a standard normal's magnitudes exceed it
_ROUNDS = 7
_ROOF_TARGET, _TORCH_TARGET = 0.7, 10


@dataclass(frozen=True)
class _Case:
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    feedback: str = ""  # where the new residual goes: "apart" or "in place"
    roof_target: bool = False
    torch_target: bool = False
    decoded: bool = False


_TOP_K = {"codec": "topk", "k": _K}
_THRESHOLD = {"codec": "threshold", "threshold": _ONE_PERCENT}
_BLOCKS = {"codec": "block", "threshold": 9.66}  # the same, for norms of 64
_CASES = (
    _Case("top-k 1%", _TOP_K, "in place", torch_target=True),
    _Case("top-k 1%", _TOP_K, "apart", torch_target=True, decoded=True),
    _Case("top-k 3%, 2 bits", {"codec": "topk", "k": 128, "values": "2bit"}, "apart", decoded=True),
    _Case("threshold 1%", _THRESHOLD, roof_target=True),
    _Case("threshold 1%", _THRESHOLD, "apart", roof_target=True),
    _Case("threshold 1%", _THRESHOLD, "in place"),
    _Case("threshold 50%", {"codec": "threshold", "threshold": 0.674}, decoded=True),
    _Case("int8", {"codec": "int8"}, roof_target=True, decoded=True),
    _Case("int8", {"codec": "int8"}, "apart", roof_target=True),
    _Case("bf16", {"codec": "bf16"}, decoded=True),
    _Case("runs of 64, 1%", {**_BLOCKS, "block_size": 64}),
    _Case("tiles of 8 x 8, 1%", {**_BLOCKS, "block_size": 8, "tiles": True}, decoded=True),
    _Case("lossless, 1% of rows", decoded=True),
)


def _on_huge_pages(like: torch.Tensor) -> torch.Tensor:
    """As the roof's arrays are, and the daemon's pools."""
    memory = mmap.mmap(-1, like.nbytes, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=like.dtype).view(like.shape).copy_(like)


class _Tensors:
    """The gradient is a standard normal, and the old residual changes that but little."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.gradient = _on_huge_pages(torch.randn(_COUNT // _CHUNK, _CHUNK))
        self.old = _on_huge_pages(torch.randn_like(self.gradient) / 16)
        self.new = _on_huge_pages(self.old)
        rows = self.gradient.view(-1, 64)
        self.rows = _on_huge_pages(rows * (torch.rand(len(rows), 1) < 0.01) + 0.0)
        self.payload = _on_huge_pages(torch.ones(4 * _COUNT + 24, dtype=torch.uint8))
        self.magnitudes = _on_huge_pages(self.old)

    def encode(self, case: _Case) -> gradd.Payload:
        feedback: dict[str, Any] = {
            "": {},
            "apart": {"residual": self.old, "new_residual": self.new},
            "in place": {"residual": self.new},
        }[case.feedback]
        source = self.gradient if case.options else self.rows
        return gradd.encode(source, **case.options, **feedback, out=self.payload)

    def torch_top_k(self) -> tuple[torch.Tensor, torch.Tensor]:
        """With nothing large allocated, and no sorting."""
        self.new.add_(self.gradient)
        torch.abs(self.new, out=self.magnitudes)
        indices = self.magnitudes.topk(_K, dim=1, sorted=False).indices
        values = self.new.gather(1, indices)
        self.new.scatter_(1, indices, 0.0)
        return indices.to(torch.int16), values

    def timed_in_place(self, action: Callable[[], object]) -> Callable[[], float]:
        """Each time from the same residual, which would otherwise grow."""

        def measure() -> float:
            self.new.copy_(self.old)
            return timed(action)()

        return measure

    def check_agreement(self) -> None:
        self.new.copy_(self.old)
        self.torch_top_k()
        theirs = self.new.abs().sum(1, dtype=torch.float64)
        self.encode(_Case("", _TOP_K, "apart"))
        torch.testing.assert_close(self.new.abs().sum(1, dtype=torch.float64), theirs)


def _roof_seconds(times: dict[str, float], read: int, written: int) -> float:
    """The roof's update loop reads 4 bytes for each 3 that it writes. The rest is only read."""
    beside_writes = min(read, written * 4 // 3)
    return Roof.seconds(times, read - beside_writes, written + beside_writes)


def _turns(case: _Case, tensors: _Tensors) -> tuple[int, dict[str, Callable[[], float]]]:
    """The payload's size, and what is to be timed."""
    encode = functools.partial(tensors.encode, case)
    in_place = case.feedback == "in place"
    turns = {"encode": tensors.timed_in_place(encode) if in_place else timed(encode)}
    tensors.new.copy_(tensors.old)
    data = encode().data
    if case.decoded:
        payload, total = _on_huge_pages(data), tensors.magnitudes
        turns["decode"] = timed(lambda: gradd.decode(payload, out=total))
        turns["add"] = timed(lambda: gradd.decode(payload, out=total, add=True))
    return data.nbytes, turns


def _result(case: _Case, size: int, times: dict[str, float]) -> Result:
    prefix = f"{case.name}, {case.feedback}: "
    own = {name.removeprefix(prefix): times[name] for name in times if name.startswith(prefix)}
    # Each byte that must move counts once, even if the codec reads it twice.
    residual = 4 * _COUNT if case.feedback else 0
    read, written = 4 * _COUNT + residual, size + residual
    result: Result = {
        "case": case.name,
        "feedback": case.feedback,
        "seconds": own,
        "times_smaller": 4 * _COUNT / size,
        "gb_per_s": (read + written) / own["encode"] / 1e9,
        "roof_share": _roof_seconds(times, read, written) / own["encode"],
        "targets": {},
    }
    if case.roof_target:
        result["targets"][f"{_ROOF_TARGET:.0%} of roof"] = result["roof_share"] >= _ROOF_TARGET
    if case.torch_target:
        own["torch"] = times["torch"]
        result["speedup"] = times["torch"] / own["encode"]
        result["targets"][f"{_TORCH_TARGET}x torch"] = result["speedup"] >= _TORCH_TARGET
    return result


def _measure(threads: int) -> list[Result]:
    tensors, roof = _Tensors(), Roof(threads)
    tensors.check_agreement()
    turns, sizes = roof.measurements(reads=True), []
    turns["torch"] = tensors.timed_in_place(tensors.torch_top_k)
    for case in _CASES:
        size, own = _turns(case, tensors)
        sizes.append(size)
        turns |= {f"{case.name}, {case.feedback}: {name}": turn for name, turn in own.items()}
    times = take_turns(turns, _ROUNDS)
    return [
        {"threads": threads, **_result(case, size, times)}
        for case, size in zip(_CASES, sizes, strict=True)
    ]


def measure() -> Result:
    cases = []
    for threads in sorted({1, min(len(os.sched_getaffinity(0)), 16)}):  # libgradd uses no more
        progress(f"the codecs, on {threads} thread(s)")
        with worker(threads, socket="") as process:
            cases += process.submit(_measure, threads).result()
    return {"cpu": cpu_name(), "elements": _COUNT, "cases": cases}


def describe(result: Result) -> str:
    heads = ["2^26 fp32", "residual", "threads", "smaller", "encode", "GB/s", "of roof", "torch"]
    rows = [[*heads, "speed-up", "decode", "add", "target"]]
    for case in result["cases"]:
        times = {name: duration(seconds) for name, seconds in case["seconds"].items()}
        rows.append(
            [
                case["case"],
                case["feedback"],
                str(case["threads"]),
                f"{case['times_smaller']:.1f}x",
                times["encode"],
                f"{case['gb_per_s']:.0f}",
                f"{case['roof_share']:.0%}",
                times.get("torch", ""),
                f"{case['speedup']:.1f}x" if "speedup" in case else "",
                times.get("decode", ""),
                times.get("add", ""),
                verdict(case["targets"]),
            ]
        )
    return table(rows, left=2)
