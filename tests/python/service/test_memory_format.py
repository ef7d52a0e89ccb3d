"""A job that an earlier release's daemon left behind goes on under this one.

Each JOB_MEMORY_VERSION has a fixture. To add one, run this file with a daemon at GRADD_SOCKET.
"""

import base64
import fcntl
import json
import os
import struct
import zlib
from pathlib import Path

import pytest
from generated_client import Code, Session, hand_back, noise, pb, tensor, written_spans

FIXTURES = Path(__file__).with_name("fixtures")
CONFIG = {
    "precision": {"loss_scale": "dynamic"},
    "memory": {"gradient_accumulation": {"accumulation_steps": 2}},
}


def declare(session):
    session.hypers = [{"amsgrad": 1}, {"lr": 0.1}]
    session.declare(tensor(100, name="w"))
    session.declare(tensor(4, 5, dtype=pb.DTYPE_BFLOAT16, order=[1, 0], group=1))


def train(session, steps):
    for step in steps:
        session.write(0, "gradient", noise(100, step) * 65536)
        session.write(1, "gradient", noise(20, step).view("u2")[1::2].copy())
        answer = session.step()
    return answer


def begin(session, name):
    declare(session.open(name, config=CONFIG, share=True))
    session.write(0, "weights", noise(100))
    train(session, range(3))
    return session


@pytest.mark.parametrize("version", [1])
def test_it_goes_on_with_the_same_bits(start_daemon, new_session, version):
    daemon = start_daemon()
    fds = []
    for file in json.loads((FIXTURES / f"job_memory_v{version}.json").read_text()):
        fds.append(fd := os.memfd_create("fixture", os.MFD_ALLOW_SEALING))
        os.ftruncate(fd, file["size"])
        for start, data in file["spans"]:
            os.pwrite(fd, zlib.decompress(base64.b64decode(data)), start)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
    assert hand_back(daemon.socket, bytes(16), fds) == (Code.OK, "")
    for fd in fds:
        os.close(fd)

    old, twin = new_session().open("old", config=CONFIG, share=True), begin(new_session(), "twin")
    declare(old)
    assert old.contents() == twin.contents()
    assert train(old, range(3, 6)) == train(twin, range(3, 6))
    assert old.contents() == twin.contents()


def write_fixture():
    session = begin(Session(os.environ["GRADD_SOCKET"]), "old")
    files = []
    for fd in session.files():
        spans = [(start, os.pread(fd, end - start, start)) for start, end in written_spans(fd)]
        packed = [(start, base64.b64encode(zlib.compress(data)).decode()) for start, data in spans]
        files.append({"size": os.fstat(fd).st_size, "spans": packed})
    (version,) = struct.unpack("<I", os.pread(session.control, 4, 8))
    (FIXTURES / f"job_memory_v{version}.json").write_text(json.dumps(files, indent=1) + "\n")
    session.close()
    session.cut()


if __name__ == "__main__":
    write_fixture()
