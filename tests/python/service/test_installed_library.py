"""libgradd as a C programmer finds it: installed, through pkg-config."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from generated_client import ROOT


def output(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def pkg_config(*options):
    return shlex.split(output("pkg-config", *options, "gradd"))


def test_the_example_builds_and_learns_on_both_paths(tmp_path):
    spiral = tmp_path / "spiral"
    flags = pkg_config("--cflags", "--libs")
    output("cc", "-O2", ROOT / "examples/spiral.c", "-o", spiral, *flags, "-lm")
    shared = output(spiral)
    assert output(spiral, "--stream") == shared
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", shared)]
    assert losses[-1] < losses[0] / 10
    assert shared.endswith("right 200 of 200\n")

    nowhere = os.environ | {"GRADD_SOCKET": str(tmp_path / "none")}
    assert subprocess.run(spiral, env=nowhere, capture_output=True).returncode == 1


def test_the_library_exports_the_headers_functions_and_nothing_else():
    library = Path(*pkg_config("--variable=libdir"), "libgradd.so")
    symbols = [line.split() for line in output("nm", "-D", "--defined-only", library).splitlines()]
    exported = {name.partition("@")[0] for _, kind, name in symbols if kind != "A"}
    header = output("cc", "-E", *pkg_config("--cflags"), "-", input="#include <gradd.h>")
    assert exported == set(re.findall(r"\b(gradd_\w+)\(", header))


@pytest.mark.parametrize("compiler", ["cc -xc -std=c99", "c++ -xc++ -std=c++11"])
def test_the_header_stands_alone(tmp_path, compiler):
    source = "#include <gradd.h>\n#include <stdio.h>\nint main(void) { puts(gradd_version()); }"
    strict = [*compiler.split(), "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    output(*strict, "-", "-o", tmp_path / "a", *pkg_config("--cflags", "--libs"), input=source)
    assert output(tmp_path / "a").split() == pkg_config("--modversion")
