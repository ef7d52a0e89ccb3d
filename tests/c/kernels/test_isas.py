"""Every instruction set gives the same bits, on this processor and on emulated ones.

GRADD_BUILD names a native build with -Dtests=true and no sanitizer, which QEMU could not run.
GRADD_BUILD_AARCH64 names one made with tests/c/aarch64.ini.
"""

import os
import platform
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
