"""The bundle of ./dev gpu-check, away from the build that made it."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
GLIBC = re.compile(r"lib(c|m|mvec|dl|rt|pthread|resolv)\.so")
# Python and torch need these themselves, so they cannot be hidden.
EVERYWHERE = ("libstdc++.so.6", "libgcc_s.so.1", "libz.so.1", "libssl.so.3", "libcrypto.so.3")
# As on another machine: nothing of ./dev's but its Python.
BARE = {
    "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
    "PYTHON": sys.executable,
    "CUDA_VISIBLE_DEVICES": "",
}


def run(*command, env=BARE):
    return subprocess.run(
        command, env=env, cwd="/", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def libraries(binary):
    """Where the loader finds each library."""
    return dict(re.findall(r"(\S+) => (.+?)(?: \(0x\w+\))?\n", run("ldd", binary).stdout))


def stages(out):
    return {s["case"]: s for s in json.loads((out / "gpu-check.json").read_text())["stages"]}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("packed") / "gpu-check.tar.gz"
    packed = run(ROOT / "dev", "gpu-check", "--bundle", path, env=os.environ)
    assert packed.returncode == 0, packed.stdout
    return path


@pytest.fixture(scope="module")
def bundle(archive, tmp_path_factory):
    directory = tmp_path_factory.mktemp("a folder")
    subprocess.run(["tar", "--extract", "--file", archive, "-C", directory], check=True)
    return directory / "gradd-gpu-check"


@pytest.fixture(scope="module")
def hidden(bundle):
    """Goes before a command, to hide the checkout and the build's libraries from it.

    It is empty where namespaces are not allowed. The loader's trace is then the only proof.
    """
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if run(*unshare, "mount", "-t", "tmpfs", "none", ROOT).returncode:
        return []
    build = Path(os.environ["GRADD_BUILD"])
    found = libraries(build / "daemon/gradd") | libraries(build / "tests/gpu/test_gpu_kernels")
    mounts = [
        ["mount", "--bind", "/dev/null", path]
        for name, path in found.items()
        if not (GLIBC.match(name) or name in EVERYWHERE)
    ]
    if not Path(sys.executable).is_relative_to(ROOT):
        mounts.append(["mount", "-t", "tmpfs", "none", str(ROOT)])
    prefix = [*unshare, "sh", "-c", " && ".join([*map(shlex.join, mounts), 'exec "$@"']), "sh"]
    assert run(*prefix, bundle / "bin/gradd", "--help").returncode == 0
    return prefix


def test_it_is_small_and_has_every_test(archive):
    assert archive.stat().st_size <= 50e6
    with tarfile.open(archive) as contents:
        names = {Path(name).name for name in contents.getnames()}
    sources = ROOT / "tests/gpu"
    assert {file.name for file in sources.glob("*.py")} <= names
    assert {
        file.stem.replace("test_", "test_gpu_", 1) for file in sources.glob("test_*.c")
    } <= names


def test_the_loader_takes_only_glibc_from_outside(bundle):
    binaries = [*bundle.glob("bin/*"), *bundle.glob("programs/*"), *bundle.glob("*/*.so.*")]
    assert bundle / "lib/libgradd.so.0" in binaries
    for binary in binaries:
        for name, path in libraries(binary).items():
            inside = Path(path).resolve().is_relative_to(bundle)
            assert inside != bool(GLIBC.match(name)), f"{binary.name} finds {name} in {path}"


def test_hiding_stops_a_program_that_is_not_bundled(hidden, tmp_path):
    if not hidden:
        pytest.skip("this machine allows no mount namespace")
    gradd = shutil.copy(shutil.which("gradd"), tmp_path)
    assert run(gradd, "--help").returncode == 0
    assert "error while loading shared libraries" in run(*hidden, gradd, "--help").stdout


@pytest.mark.slow
def test_a_checkout_that_cannot_build_runs_it_and_installs_nothing(archive, hidden, tmp_path):
    checkout, out = tmp_path / "checkout", tmp_path / "out"
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    shutil.copy(ROOT / "dev", checkout)
    (checkout / ".build").mkdir()
    shutil.copy(archive, checkout / ".build")

    chosen = ["fingerprints", "pytest", "fp32: 2^28", "clipped: transformer", "1B", "7B"]
    arguments = ["--simulate", "--out", out, "-k", "test_by_hand", *(f"--only={s}" for s in chosen)]
    home = {"HOME": str(tmp_path / "home")}
    result = run(*hidden, checkout / "dev", "gpu-check", *arguments, env=BARE | home)

    assert result.returncode == 0, result.stdout
    assert "the sources have changed" in result.stdout  # most of them are missing
    assert not (tmp_path / "home/.cache/gradd").exists()
    assert os.listdir(checkout / ".build") == [archive.name]
    assert "7 stages" in (out / "gpu-check.log").read_text().splitlines()[-1]
    _, *ran = stages(out).values()
    assert [stage.keys() for stage in ran] == [{"case", "text", "stage_seconds"}] * len(chosen)


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_fails(bundle, hidden, tmp_path):
    result = run(*hidden, bundle / "gpu-check", "--out", tmp_path)
    assert result.returncode == 1
    assert "gradd finds no GPU" in result.stdout
    assert list(stages(tmp_path)) == ["the machine"]


@pytest.mark.slow
def test_it_goes_on_after_a_stage_fails_or_hangs(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "bundle")
    for name, body in {"a": "exit 3", "b": "sleep 600", "c": "true"}.items():
        program = copy / "programs" / f"made_up_{name}"
        program.write_text(f"#!/bin/sh\n{body}\n")
        program.chmod(0o755)

    started = time.monotonic()
    arguments = ["--simulate", "--only=made_up", "--seconds=25", "--out", tmp_path]
    result = run(copy / "gpu-check", *arguments)

    assert time.monotonic() - started < 60
    assert result.returncode == 1
    found = stages(tmp_path)
    assert found["C made_up_a"]["failed"] == "exit status 3"
    assert found["C made_up_b"]["failed"].startswith("not done after")
    assert found["C made_up_c"]["text"] == "passed"


@pytest.mark.slow
def test_stages_run_side_by_side_but_those_that_watch_the_gpu_run_alone(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "bundle")
    meet = "touch {0}; until [ -e {1} ]; do sleep 0.1; done; sleep 1; touch {0}.done"
    bodies = {"made_up_a": meet.format("a", "b"), "made_up_b": meet.format("b", "a")}
    for name, body in (bodies | {"test_gpu_pools": "[ -e a.done ] && [ -e b.done ]"}).items():
        program = copy / "programs" / name
        program.write_text(f"#!/bin/sh\n{body}\n")
        program.chmod(0o755)

    arguments = ["--simulate", "--only=made_up", "--only=pools", "--jobs=3", "--seconds=60"]
    result = run(copy / "gpu-check", *arguments)

    assert result.returncode == 0, result.stdout
    assert "4 stages" in result.stdout.splitlines()[-1]
