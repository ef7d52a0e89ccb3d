"""Every instruction set gives the same bits, on this processor and on emulated ones.

GRADD_BUILD names a native build with -Dtests=true and no sanitizer, which QEMU could not run.
GRADD_BUILD_AARCH64 names one made with tests/c/aarch64.ini.
"""

import json
import os
import platform
import shlex
import subprocess
from pathlib import Path

import pytest

# What each instruction set needs in /proc/cpuinfo, narrowest first.
CPU_FLAGS = {
    "scalar": set(),
    "neon": {"asimd"},
    "avx2": {"avx2", "fma", "f16c"},
    "avx512": {"avx512f"},
}

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 build")


def native_isas() -> list[str]:
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return [isa for isa, needed in CPU_FLAGS.items() if needed <= flags]


def program(variable: str) -> str:
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to a build directory")
    return str(Path(os.environ[variable], "tests/c/kernels/kernel_digest"))


def run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def digest(*command: str) -> tuple[str, list[str]]:
    """The instruction set that ran, and its line for each case."""
    result = run(*command)
    assert result.returncode == 0, result.stderr
    isa, *lines = result.stdout.splitlines()
    return isa, lines


@pytest.fixture(scope="module")
def scalar() -> list[str]:
    return digest(program("GRADD_BUILD"), "scalar")[1]


def assert_prints(command: list[str], isa: str, expected: list[str]) -> None:
    chosen, lines = digest(*command)
    assert chosen == isa
    different = [line for line, wanted in zip(lines, expected, strict=True) if line != wanted]
    assert not different, f"{len(different)} of {len(lines)} cases differ from native scalar"


def test_every_case_has_its_own_hash(scalar: list[str]) -> None:
    assert len({line.split()[0] for line in scalar}) == len(scalar) > 1000


@pytest.mark.parametrize("isa", ["neon", "avx2", "avx512"])
def test_native_set_matches_scalar_or_is_refused(isa: str, scalar: list[str]) -> None:
    command = [program("GRADD_BUILD"), isa]
    if isa in native_isas():
        assert_prints(command, isa, scalar)
    else:
        result = run(*command)
        assert (result.returncode, result.stdout) == (1, "")
        assert f"{isa} is not supported" in result.stderr


def test_best_is_the_widest_that_this_processor_has(scalar: list[str]) -> None:
    assert_prints([program("GRADD_BUILD"), "best"], native_isas()[-1], scalar)


@pytest.mark.parametrize(
    ("asked", "isa"), [pytest.param("scalar", "scalar", marks=pytest.mark.slow), ("best", "neon")]
)
def test_aarch64_matches(asked: str, isa: str, scalar: list[str]) -> None:
    assert_prints(["qemu-aarch64", program("GRADD_BUILD_AARCH64"), asked], isa, scalar)


@x86_only
@pytest.mark.parametrize(("cpu", "isa"), [("Haswell", "avx2"), ("Nehalem", "scalar")])
@pytest.mark.slow
def test_older_processor_falls_back_and_matches(cpu: str, isa: str, scalar: list[str]) -> None:
    assert_prints(["qemu-x86_64", "-cpu", cpu, program("GRADD_BUILD"), "best"], isa, scalar)


def avx512_on_avx2(build: Path, into: Path) -> list[Path]:
    """Objects that take the place of the build's own, made by its own commands."""
    stand_in = Path(__file__).with_name("avx512_stand_in.h")
    objects = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        command = shlex.split(entry["command"].partition(" -MD ")[0])
        if "-mavx512f" in command:
            command += ["-mno-avx512f", "-mavx2", "-mfma", "-mf16c", "-O1", "-include", stand_in]
        elif entry["file"].endswith("kernels/kernels.c"):
            command += ["-D__builtin_cpu_supports(name)=1"]
        else:
            continue
        objects.append(into / f"{len(objects)}.o")
        command += ["-w", "-c", entry["file"], "-o", objects[-1]]
        subprocess.run(command, cwd=build, check=True)
    return objects


@pytest.mark.skipif("avx2" not in native_isas(), reason="the stand-in needs AVX2")
@pytest.mark.slow
def test_avx512_matches_on_a_stand_in(scalar: list[str], tmp_path: Path) -> None:
    tests = Path(program("GRADD_BUILD")).parent
    build = tests.parents[2]
    objects = avx512_on_avx2(build, tmp_path)
    archives = [*build.glob("kernels/**/*.a"), *tests.glob("*.a")]
    libraries = ["-Wl,--start-group", *archives, "-Wl,--end-group", "-lcmocka", "-lm"]

    def linked(name: str) -> str:
        own = tests.glob(f"{name}.p/*.o")
        subprocess.run(["cc", *own, *objects, *libraries, "-o", tmp_path / name], check=True)
        return str(tmp_path / name)

    assert_prints([linked("kernel_digest"), "best"], "avx512", scalar)
    for name in "bounds", "gradients", "sparse":  # what the digest leaves out
        result = run(linked(f"test_kernel_{name}"))
        assert result.returncode == 0, result.stdout + result.stderr
