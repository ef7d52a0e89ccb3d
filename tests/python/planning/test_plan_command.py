"""gradctl plan."""

import json
import os
import subprocess

import pytest
import torch
from safetensors.torch import save_file

from daemons import program


@pytest.fixture
def cluster(tmp_path):
    (tmp_path / "cluster.json").write_text(json.dumps({"ram_mb": 1 << 20, "cores": 8}))
    return "--cluster", str(tmp_path / "cluster.json")


@pytest.mark.parametrize("count", ["124M", "0.124b", "1.24e8", "124,000,000", "124_000k"])
def test_counts_as_people_write_them(daemon, cluster, count):
    assert daemon.ask("plan", count, *cluster)["job_bytes"] == pytest.approx(16 * 124e6, rel=1e-3)


def test_each_option_counts(daemon, cluster, tmp_path):
    (tmp_path / "job.json").write_text('{"precision": {"state": "int8"}}')
    plain = daemon.ask("plan", "1B", *cluster)
    for option, key in [
        (("--dtype", "bf16"), "job_bytes"),
        (("--optimizer", "Lion"), "job_bytes"),
        (("--config", str(tmp_path / "job.json")), "job_bytes"),
        (("--sequence", "4096"), "activation_bytes"),
        (("--layers", "7"), "activation_bytes"),
        (("--width", "999"), "activation_bytes"),
        (("--vocabulary", "99"), "activation_bytes"),
        (("--batch", "3"), "global_batch"),
        (("--nodes", "2"), "bytes_sent"),
        (("--nodes", "2", "--strategies", "pipeline_parallel"), "job_bytes"),
        (("--nodes", "2", "--allow", "compression,state"), "communication"),
        (("--nodes", "300", "--ignore-limits"), "meeting_bytes"),
    ]:
        assert daemon.ask("plan", "1B", *cluster, *option)[key] != plain[key], option
    assert daemon.gradctl("status", "--nodes", "2").returncode == 2


def test_a_folder_of_safetensors(daemon, cluster, tmp_path):
    layers = {f"h.{i}.weight": torch.zeros(64, 256, dtype=torch.bfloat16) for i in range(3)}
    save_file(layers, tmp_path / "a.safetensors", {"format": "pt"})
    others = {"wte": torch.zeros(500, 64, dtype=torch.bfloat16), "ids": torch.arange(99999)}
    save_file(others, tmp_path / "b.safetensors")
    answer = daemon.ask("plan", tmp_path, *cluster)
    assert answer["precision"]["weights"] == "bf16"
    assert answer["job_bytes"] == 14 * (3 * 64 * 256 + 500 * 64) + 4 * 1024
    assert "3 layers, a width of 64, a vocabulary of 500" in " ".join(answer["reasons"])
    assert (
        daemon.ask("plan", tmp_path / "a.safetensors", *cluster)["job_bytes"] < answer["job_bytes"]
    )


@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs", b"\2\0\0\0\0\0\0\0[]", b"\x09" + bytes(7) + b"{}"]
)
def test_a_file_that_is_something_else(daemon, cluster, tmp_path, content):
    (tmp_path / "model").write_bytes(content)
    result = daemon.gradctl("plan", tmp_path / "model", *cluster)
    assert (result.returncode, "has no safetensors header" in result.stderr) == (1, True)


def test_for_a_person_and_for_this_node(daemon):
    shown = daemon.gradctl("plan", "10M", "--sequence", "64").stdout
    for label in "batch size", "memory strategy", "parallelization", "precision", "runners-up":
        assert f"\n{label}  " in shown
    assert "usual values" not in shown
    result = daemon.gradctl("plan", "900T")
    assert (result.returncode, "nothing fits" in result.stderr) == (1, True)
    assert "neither a count" in daemon.gradctl("plan", "7 billion").stderr


def test_a_described_cluster_needs_no_daemon(cluster, tmp_path):
    if os.path.exists("/run/gradd/gradd.sock"):
        pytest.skip("this machine has a daemon of its own")
    variables = {"XDG_RUNTIME_DIR": str(tmp_path), "LD_LIBRARY_PATH": ""}
    command = [program("gradctl"), "--json", "plan", "1B", *cluster]
    answer = json.loads(subprocess.check_output(command, env=variables))
    assert "usual values stand in for the cluster's core_gflops" in answer["reasons"][-1]
