"""A client of gradd made from gradd.proto alone: it uses neither libgradd nor the gradd package."""

import importlib
import json
import mmap
import os
import queue
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import numpy as np
from grpc_tools import protoc

ROOT = Path(__file__).parents[3]
PIECE = 1 << 20
MAGIC = b"GRADDFD1"


def generate():
    with tempfile.TemporaryDirectory() as out:
        options = [f"-I{ROOT / 'proto'}", f"--python_out={out}", f"--grpc_python_out={out}"]
        assert protoc.main(["protoc", *options, "gradd.proto"]) == 0
        sys.path.insert(0, out)
        try:
            return importlib.import_module("gradd_pb2"), importlib.import_module("gradd_pb2_grpc")
        finally:
            sys.path.remove(out)


pb, stubs = generate()
Code = grpc.StatusCode


class Refused(Exception):
    """An `error` response."""

    def __init__(self, error):
        super().__init__(error.message)
        self.code = next(code for code in Code if code.value[0] == error.code)


def connect(path):
    """A connection of its own: by default, gRPC's channels to one address share one."""
    return grpc.insecure_channel(f"unix://{path}", [("grpc.use_local_subchannel_pool", 1)])


def ask(daemon, method, name=None):
    """Calls a method of the Operator service."""
    plain = {"Status": pb.StatusRequest(), "ListJobs": pb.ListJobsRequest()}
    with connect(daemon.socket) as channel:
        call = getattr(stubs.OperatorStub(channel), method)
        return call(plain.get(method, pb.JobRequest(name=name)), timeout=60)


def pool_use(daemon):
    return ask(daemon, "Status").levels[0].used_bytes


def job_names(daemon):
    return [job.name for job in ask(daemon, "ListJobs").jobs]


def tensor(*shape, dtype=pb.DTYPE_FLOAT32, **fields):
    return pb.Tensor(shape=shape, dtype=dtype, **fields)


def groups(*hypers):
    return [pb.Group(hyper=hyper) for hyper in hypers]


def fetch_files(path, greeting):
    """The fds that the daemon answers a greeting with: none for a refusal."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(60)
        connection.connect(path)
        connection.sendall(greeting)
        data, fds, _, _ = socket.recv_fds(connection, 1, 16)
    assert data == (b"\0" if fds else b"")
    return fds


def written_spans(fd):
    """The parts of a sparse file that are not holes."""
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError:
            return
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, end


def hand_back(path, job_id, fds):
    """The daemon's status and message."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(60)
        connection.connect(path)
        socket.send_fds(connection, [b"GRADDFD2" + job_id], fds)
        answer = connection.recv(2048)
    return next(code for code in Code if code.value[0] == answer[0]), answer[1:].decode()


class Session:
    """A Trainer.Session stream. write() and read() use the job's memory if it is shared."""

    def __init__(self, path, **call_options):
        self.path = path
        self.channel = connect(path)
        self.requests = queue.SimpleQueue()
        call = self.channel.stream_stream(
            "/gradd.v1.Trainer/Session", response_deserializer=pb.Response.FromString
        )
        self.responses = call(iter(self.requests.get, None), timeout=240, **call_options)
        self.buffers = []
        self.fds = []
        self.hypers = [{}]
        self.steps = 0

    def send(self, raw=None, **kind):
        self.requests.put(pb.Request(**kind).SerializeToString() if raw is None else raw)

    def receive(self):
        response = next(self.responses)
        if response.HasField("error"):
            raise Refused(response.error)
        return getattr(response, response.WhichOneof("kind"))

    def call(self, raw=None, **kind):
        self.send(raw, **kind)
        return self.receive()

    def open(self, name="", rule="adamw", config=None, *, share=False, **fields):
        text = json.dumps(config) if config else ""
        opened = self.call(
            open=pb.Open(name=name, rule=rule, config=text, share_memory=share, **fields)
        )
        self.opened, self.name, self.steps = opened, opened.name, opened.progress.completed_steps
        if share:
            fds = fetch_files(self.path, MAGIC + opened.ticket)
            *self.fds, self.control, self.door = fds[: len(fds) - opened.disk_files]
            self.disks = fds[len(fds) - opened.disk_files :]
            assert len(self.fds) == len(pb.Region.keys())
        return self

    def files(self):
        return [*self.fds, self.control]

    def declare(self, *tensors):
        declared = self.call(declare=pb.Declare(groups=groups(*self.hypers), tensors=tensors))
        for layout in declared.tensors:
            assert layout.tensor == len(self.buffers)
            self.buffers.append({buffer.name: buffer for buffer in layout.buffers})
        self.maps = [mmap.mmap(fd, 0) for fd in self.fds]
        return declared

    def write(self, number, name, values):
        data = bytes(values)
        buffer = self.buffers[number][name]
        if self.fds:
            self.maps[buffer.region][buffer.offset : buffer.offset + buffer.size] = data
            return
        for offset in range(0, len(data), PIECE):
            piece = data[offset : offset + PIECE]
            self.call(write=pb.Write(tensor=number, buffer=name, offset=offset, data=piece))

    def read(self, number, name):
        buffer = self.buffers[number][name]
        if self.fds:
            return self.maps[buffer.region][buffer.offset : buffer.offset + buffer.size]
        offsets = range(0, buffer.size, PIECE)
        self.call(read=pb.Read(tensor=number, buffer=name))  # one refusal, and not one for each
        for offset in offsets:
            size = min(PIECE, buffer.size - offset)
            self.send(read=pb.Read(tensor=number, buffer=name, offset=offset, size=size))
        return b"".join(self.receive().data for _ in offsets)

    def floats(self, number, name="weights"):
        return np.frombuffer(self.read(number, name), np.float32).copy()

    def next_step(self, **fields):
        usual = {
            "number": self.steps + 1,
            "groups": groups(*self.hypers),
            "ready": range(len(self.buffers)),
        }
        return pb.Step(**usual | fields)

    def step(self, **fields):
        stepped = self.call(step=self.next_step(**fields))
        self.steps = stepped.progress.completed_steps
        return stepped

    def contents(self):
        """Every buffer that can be read."""
        found = {}
        for number, buffers in enumerate(self.buffers):
            for name in buffers:
                try:
                    found[number, name] = self.read(number, name)
                except Refused as refusal:
                    if refusal.code != Code.NOT_FOUND:
                        raise
        return found

    def close(self):
        self.call(close=pb.Close())

    def cut(self):
        """Drops the stream, as a dying client would."""
        self.responses.cancel()
        self.requests.put(None)
        self.channel.close()
        for fd in [*self.files(), *self.disks, self.door] if self.fds else ():
            os.close(fd)
        self.fds = []


def noise(count, seed=0):
    return np.random.default_rng(seed).standard_normal(count, np.float32)


def fill(session, count=100):
    """Gives an open job one tensor, with weights and a gradient."""
    session.declare(tensor(count, name="w"))
    session.write(0, "weights", noise(count, 1))
    session.write(0, "gradient", noise(count, 2))
    return session


def assert_serves(daemon):
    """A new job takes a correct step."""
    session = Session(daemon.socket)
    try:
        fill(session.open(rule="sgd")).step(groups=groups({"lr": 1}))
        assert np.array_equal(session.floats(0), noise(100, 1) - noise(100, 2))
        session.close()
    finally:
        session.cut()


TRAINER = """
import os, sys
import grpc._channel, numpy.random  # now, because another user may be unable to read them
from generated_client import Session, fill
exec(sys.argv[3])
session = fill(Session(sys.argv[1]).open(sys.argv[2], share=True))
session.step()
print(session.name, flush=True)
for line in sys.stdin:
    print(eval(line), flush=True)
os._exit(0)
"""


def spawn_trainer(path, name, prelude=""):
    """Another process, which runs `prelude`, steps a job once, and evaluates each line of input."""
    process = subprocess.Popen(
        [sys.executable, "-c", TRAINER, path, name, prelude],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parent), "OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        bufsize=1,
    )
    process.job = process.stdout.readline().strip()
    return process
