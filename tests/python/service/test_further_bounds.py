"""The "further bounds" of docs/limits.md are the real ones: the most is taken, and more is not."""

import ctypes
import json
import re
import socket
import struct

import pytest
from generated_client import ROOT, Refused, fill, pb
from test_team_protocol import ENDED, PARALLEL, hello
from test_users import ALICE, needs_root, status_of

LEAVING, UNKNOWN = 6, 999


def most(what):
    """The first number in that row."""
    table = (ROOT / "docs/limits.md").read_text().split("| further bounds |")[1].split("\n\n")[0]
    row = rf"^\| {re.escape(what)} \| ([\d,]+)(?:\^(\d+))?(?: - (\d+))? ?(\w*)"
    number, power, less, unit = re.search(row, table, re.MULTILINE).groups()
    scale = {"MB": 10**6, "MiB": 1 << 20}.get(unit, 1)
    return int(number.replace(",", "")) ** int(power or 1) * scale - int(less or 0)


@pytest.fixture
def plan(daemon, tmp_path):
    (tmp_path / "cluster.json").write_text(json.dumps({"ram_mb": 1 << 20, "cores": 8}))
    return lambda *what: daemon.gradctl("plan", *what, "--cluster", tmp_path / "cluster.json")


def test_a_jobs_steps(new_session):
    session, steps = fill(new_session().open()), most("a job's steps")
    with pytest.raises(Refused, match="not a job's progress"):
        session.call(restore=pb.Progress(completed_steps=steps + 1, loss_scale=1))
    session.call(restore=pb.Progress(completed_steps=steps, loss_scale=1))


def test_elements_in_an_encoded_activation():
    size = ctypes.CDLL("libgradd.so.0").gradd_activations_encoded_size
    size.argtypes, size.restype = (ctypes.c_uint64, ctypes.c_uint32), ctypes.c_uint64
    elements = most("elements in a payload, or in an encoded activation")
    assert size(elements, 8) > elements
    assert size(elements + 1, 8) == 0


def test_the_header_of_a_safetensors_file(plan, tmp_path):
    header = b'{"w": {"dtype": "F32", "shape": [1000, 1000]}}'
    size, model = most("the header of a safetensors file for `gradctl plan`"), tmp_path / "model"
    with model.open("wb") as file:
        file.write(struct.pack("<Q", size + 1) + header.ljust(size + 1))
    assert "has no safetensors header" in plan(model).stderr
    with model.open("r+b") as file:
        file.write(struct.pack("<Q", size))
    assert plan(model).returncode == 0
    model.unlink()


def test_layers_in_a_plan(plan):
    layers = most("layers, and pipeline stages, in a plan")
    assert plan("1B", "--layers", str(layers)).returncode == 0
    assert f"0 to {layers}, not" in plan("1B", "--layers", str(layers + 1)).stderr


def test_a_ranks_message_to_its_coordinator(new_session):
    host = pb.Host(world_size=2, loopback=True)
    hosted = new_session().open(config=PARALLEL, share=True).call(host=host)
    size = most("a rank's message to its coordinator")

    def answer_to(data):
        with socket.create_connection(("127.0.0.1", hosted.port), timeout=60) as connection:
            connection.sendall(hello(hosted.secret) + data)
            return b"".join(iter(lambda: connection.recv(4096), b""))

    assert b"rank 1" not in answer_to(struct.pack("<II", UNKNOWN, size + 1))
    farewell = struct.pack("<II", LEAVING, 8) + b"has left"
    answer = answer_to(struct.pack("<II", UNKNOWN, size) + bytes(size) + farewell)
    assert answer.endswith(struct.pack("<II", ENDED, 15) + b"rank 1 has left")


@needs_root
def test_a_users_supplementary_groups(start_daemon, new_trainer):
    daemon, count = start_daemon(), most("a user's supplementary groups")
    become = f"os.setgroups(range(1, {count + 2})); os.setgid({ALICE}); os.setuid({ALICE})"
    new_trainer("run", become)
    runner = daemon.ask("job", f"{ALICE}/run")["runner_pid"]
    assert status_of(runner)["Groups"] == [str(group) for group in range(1, count + 1)]
