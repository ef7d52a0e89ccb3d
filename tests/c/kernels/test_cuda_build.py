"""What the real CUDA compiler makes of the kernels, and builds that must do without CUDA.

GRADD_BUILD names a native build. None of this needs a GPU.
"""

import json
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
RULES = re.findall(r"^ +X\((\w+),", (ROOT / "kernels/rules/list.h").read_text(), re.MULTILINE)
SMALL = [f"gradd_update_small_{rule}" for rule in RULES]
WRITERS = [*(f"gradd_update_{rule}" for rule in RULES), *SMALL, "gradd_accumulate", "gradd_stage"]
WRITERS += ["gradd_sift_split"]
KERNELS = [*WRITERS, "gradd_sum_squares", "gradd_fingerprint", "gradd_encode", "gradd_decode"]
KERNELS += ["gradd_sift_measure"]
ALIGNED = list(KERNELS)  # the rest take payloads and tensors that may lie anywhere
KERNELS += [f"gradd_payload_{stage}" for stage in ("mark", "measure", "place", "write")]
KERNELS += [f"gradd_payload_{stage}" for stage in ("walk", "check", "read")]
KERNELS += [f"gradd_matrix_{stage}" for stage in ("norm", "pad", "unpad")]

ASKS_FOR_A_GPU = """
#include <stdio.h>
#include "gpu/gpu.h"
int main(void) {
    gradd_error error;
    struct gpu *gpu;
    if (gpu_open(0, &gpu, &error) == GRADD_OK)
        gpu_release(gpu); /* which this build lacks, and must link without */
    puts(error.message);
    return error.code != GRADD_UNIMPLEMENTED;
}
"""


def run(*command: str | Path, **options) -> str:
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False, **options
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


def targets(build: Path) -> list[dict]:
    return json.loads((build / "meson-info/intro-targets.json").read_text())


def has_cuda(build: Path) -> bool:
    return any(target["name"] == "kernels.fatbin" for target in targets(build))


@pytest.fixture(scope="module")
def build() -> Path:
    if not os.environ.get("GRADD_BUILD"):
        pytest.skip("set GRADD_BUILD to a build directory")
    return Path(os.environ["GRADD_BUILD"])


@dataclass
class Compiled:
    log: str
    reports: dict[tuple[str, str], str]  # what ptxas says, by kernel and architecture
    ptx: dict[str, str]  # by kernel


@pytest.fixture(scope="module")
def compiled(build: Path) -> Compiled:
    """What kernels/cuda/keep.sh kept of the build's own run of nvcc."""
    if not has_cuda(build):
        pytest.skip("this build has no CUDA toolkit")
    kept = build / "kernels/cuda/kept"
    log = (kept / "log").read_text()
    reports = re.findall(r"entry function '(\w+)' for '(\w+)'(.*?registers)", log, re.DOTALL)
    [ptx] = kept.glob("*.ptx")
    _, *entries = re.split(r"\.entry (\w+)", ptx.read_text())
    return Compiled(
        log,
        {(kernel, architecture): report for kernel, architecture, report in reports},
        dict(zip(entries[::2], entries[1::2], strict=True)),
    )


def test_every_kernel_is_compiled_for_every_architecture(compiled: Compiled) -> None:
    architectures = {architecture for _, architecture in compiled.reports}
    assert "adamw" in RULES
    assert "sm_80" in architectures
    assert set(compiled.ptx) == set(KERNELS)
    assert set(compiled.reports) == {(k, a) for k in KERNELS for a in architectures}


def test_the_compiler_has_no_warning(compiled: Compiled) -> None:
    assert not re.search(r"\bwarning\b", compiled.log, re.IGNORECASE), compiled.log


def test_everything_stays_in_registers(compiled: Compiled) -> None:
    for where, report in compiled.reports.items():
        assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report, where
    assert [kernel for kernel, ptx in compiled.ptx.items() if ".local" in ptx] == []


@pytest.mark.parametrize("kernel", ALIGNED)
def test_memory_moves_16_bytes_at_a_time(compiled: Compiled, kernel: str) -> None:
    """Only the bulk of the data is marked as streaming; tables and tails are not."""
    streaming = set(re.findall(r"\b(ld|st)\.global\.cs\.(\S+)", compiled.ptx[kernel]))
    codes = {("ld", "v2.u32"), ("st", "v2.u32")} if kernel in SMALL else set()  # 8 of one byte
    ways = ["ld", "st"] if kernel in WRITERS else ["st" if kernel == "gradd_decode" else "ld"]
    assert streaming == {(way, "v4.u32") for way in ways} | codes


@pytest.mark.parametrize("kernel", KERNELS)
def test_arithmetic_is_rounded_as_on_the_cpu(compiled: Compiled, kernel: str) -> None:
    """The simulated driver cannot see this. Without `.rn`, ptxas may fuse or approximate."""
    pattern = r"\b(?:add|sub|mul|mad|fma|div|rcp|sqrt|rsqrt)(\.[\w.]*)?\.f(?:32|64)\b"
    assert set(re.findall(pattern, compiled.ptx[kernel])) <= {".rn"}
    assert ".ftz" not in compiled.ptx[kernel]


def test_no_binary_links_a_cuda_library(build: Path) -> None:
    binaries = [
        file
        for target in targets(build)
        if target["installed"] and target["type"] in ("executable", "shared library")
        for file in target["filename"]
    ]
    assert len(binaries) >= 3
    for binary in binaries:
        dynamic = run("readelf", "--dynamic", "--dyn-syms", "--wide", binary)
        assert not re.findall(r"\[lib(?:cuda|cublas|nv|nccl).*| _*cu(?:da)?[A-Z]\w+", dynamic)


@pytest.mark.slow
def test_a_build_without_cuda_says_why_it_has_no_gpu(tmp_path: Path) -> None:
    build = tmp_path / "build"
    run("meson", "setup", build, ROOT, "-Dcuda=disabled", "--werror", "--optimization=0")
    assert not has_cuda(build)
    libraries = ["gpu/libgpu.a", "common/libcommon.a"]
    run("ninja", *libraries, cwd=build)
    (build / "ask.c").write_text(ASKS_FOR_A_GPU)
    flags = ["-DGRADD_WITHOUT_CUDA", f"-I{ROOT}", f"-I{ROOT}/client/include"]
    run("cc", *flags, "ask.c", *libraries, "-lm", "-o", "ask", cwd=build)
    assert "built without the CUDA toolkit" in run(build / "ask")


@pytest.mark.slow
def test_a_broken_toolkit_is_left_out_unless_it_was_asked_for(tmp_path: Path) -> None:
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho unsupported GNU version >&2\nexit 1\n")
    nvcc.chmod(0o755)
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert "unsupported GNU version" in run("meson", "setup", tmp_path / "a", ROOT, env=environment)
    assert not has_cuda(tmp_path / "a")
    with pytest.raises(AssertionError, match="unsupported GNU version"):
        run("meson", "setup", tmp_path / "b", ROOT, "-Dcuda=enabled", env=environment)
