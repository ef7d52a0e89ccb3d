"""Daemons as each other's peers: who is let in, and what `gradctl peers` shows."""

import importlib
import json
import mmap
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from grpc_tools import protoc

from clusters import MIB, SMALL, Authority, drive, free_address
from daemons import program, wait_until

Code = grpc.StatusCode
DIRECT = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


def generate():
    with tempfile.TemporaryDirectory() as out:
        source = Path(__file__).parents[3] / "proto"
        assert protoc.main(["protoc", f"-I{source}", f"--python_out={out}", "peer.proto"]) == 0
        sys.path.insert(0, out)
        try:
            return importlib.import_module("peer_pb2")
        finally:
            sys.path.remove(out)


pb = generate()


def pems(tls, *names):
    return [Path(tls[name]).read_bytes() for name in names]


def connect(address, *files):
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(*files), DIRECT)


def call(channel, path, message):
    """The status, and the answer or the reason."""
    try:
        return Code.OK, channel.unary_unary(path)(message.SerializeToString(), timeout=60)
    except grpc.RpcError as refusal:
        return refusal.code(), refusal.details()


def greet(channel, protocol=1):
    return call(channel, "/gradd.v1.Peer/Greet", pb.Greeting(protocol=protocol))


def listening_ports(node):
    sockets = {fd.readlink().name for fd in Path(f"/proc/{node.process.pid}/fd").iterdir()}
    tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
    rows = [row.split() for it in tables if it.exists() for row in it.read_text().splitlines()]
    ours = (row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets)
    return {int(row[1].rpartition(":")[2], 16) for row in ours}


def resident(node):
    pages = Path(f"/proc/{node.process.pid}/statm").read_text().split()[1]
    return int(pages) * mmap.PAGESIZE


def test_peers_see_each_other_come_and_go(start_node, daemon):
    both = [free_address(), free_address()]
    first = start_node("--listen", both[0], peers=both, peer_call_timeout=2)
    first.await_peer(both[1], "down: nothing listens there")
    second = start_node(listen=both[1], peers=both, pooling={"pool_size_mb": 8})
    first.await_peer(both[1])
    first.await_peer(both[0], "this daemon")
    own, other = first.peers().values()
    assert (own["state"], other["state"], other["pool_bytes"]) == ("self", "up", 8 * MIB)
    assert other["version"] == second.ask("status")["version"]
    assert other["round_trip_seconds"] > 0
    assert listening_ports(first) == {int(both[0].split(":")[1])}
    assert listening_ports(daemon) == set()
    assert daemon.gradctl("peers").stdout.split("\n\n") == ["no peers", "no job spans ranks\n"]

    second.process.send_signal(signal.SIGSTOP)
    try:
        job = drive(first.optimizer(SMALL, config={"strategy": "data_parallel"}), range(2))
        first.await_peer(both[1], "down: it did not answer within 2")
        table = first.gradctl("peers").stdout
        doctor = first.gradctl("doctor")
    finally:
        second.process.send_signal(signal.SIGCONT)
    assert [both[1], "down", other["version"], "-"] in [it.split()[:4] for it in table.split("\n")]
    assert "(this job)" in table
    assert (doctor.returncode, f"{both[1]} is down" in doctor.stdout) == (1, True)
    [rank] = first.ask("peers")["jobs"]
    assert (rank["name"], rank["rank"], rank["world_size"]) == (job.stats()["name"], 0, 1)
    assert rank["coordinator"].startswith("127.0.0.1:")
    first.await_peer(both[1], times=2)
    job.close()


def test_a_peer_needs_the_credential_and_the_version(start_node, authority, tls, tmp_path):
    foreign = Authority(tmp_path, "foreign").issue()
    node = start_node(listen=free_address())
    with connect(node.address, *pems(tls, "ca", "key", "cert")) as channel:
        code, welcome = greet(channel)
        assert (code, pb.Welcome.FromString(welcome).protocol) == (Code.OK, 1)
        code, reason = greet(channel, protocol=2)
        assert code == Code.FAILED_PRECONDITION
        assert "speaks version 1 of the peer protocol, not 2" in reason
        for path in ("Operator/Status", "Operator/ListPeers", "Trainer/Session"):
            code, reason = call(channel, f"/gradd.v1.{path}", pb.LoanAnswer())
            assert (code, "only gradd.v1.Peer" in reason) == (Code.UNIMPLEMENTED, True)
    for channel in (
        grpc.insecure_channel(node.address, DIRECT),
        connect(node.address, *pems(tls, "ca")),
        connect(node.address, *pems(tls, "ca"), *pems(foreign, "key", "cert")),
    ):
        with channel:
            assert greet(channel)[0] == Code.UNAVAILABLE

    stranger = start_node(tls=foreign, peers=[node.address])
    stranger.await_peer(node.address, "refused: its certificate has expired, or is not from")
    distrusted = start_node(tls=foreign | {"ca": tls["ca"]}, peers=[node.address])
    distrusted.await_peer(node.address, "refused: it hangs up")

    def serve(credential, answer):
        server = grpc.server(ThreadPoolExecutor(1))
        methods = {"Greet": grpc.unary_unary_rpc_method_handler(lambda *_: answer)}
        handler = grpc.method_handlers_generic_handler("gradd.v1.Peer", methods)
        server.add_generic_rpc_handlers([handler])
        secure = grpc.ssl_server_credentials([pems(credential, "key", "cert")])
        port = server.add_secure_port("127.0.0.1:0", secure)
        server.start()
        return server, f"127.0.0.1:{port}"

    newer = pb.Welcome(protocol=2, version="9.0").SerializeToString()
    servers = dict([serve(tls, newer), serve(authority.issue("DNS:elsewhere.invalid"), b"")])
    try:
        future, misnamed = servers.values()
        node = start_node(peers=[future, misnamed])
        node.await_peer(future, "incompatible: it speaks version 2 of the peer protocol, not 1")
        node.await_peer(misnamed, "refused: its certificate is not for that host")
        assert node.peers()[future]["version"] == "9.0"
    finally:
        for server in servers:
            server.stop(0)


def test_loans_are_bounded_and_kept_apart(start_lender, tls):
    lender = start_lender(4, loan_timeout=3, quotas={"per_user_mb": {"ram": 3}})
    mine = {"uid": 7, "id": b"a" * 16, "series": 1}

    def ask(method, job=mine, stamp=5, **fields):
        fields.setdefault("size", len(fields.get("data", "")) or MIB)
        request = pb.LoanRequest(protocol=1, job=job, stamp=stamp, node="tester", **fields)
        code, answer = call(channel, f"/gradd.v1.Peer/{method}", request)
        return pb.LoanAnswer.FromString(answer).data if code == Code.OK else code

    with connect(lender.address, *pems(tls, "ca", "key", "cert")) as channel:
        assert ask("Reserve") == ask("Write", data=b"new", stamp=9) == b""
        for late in ("Reserve", "Discard"):
            assert ask(late, stamp=8) == b""
        assert ask("Write", data=b"old", stamp=8) == b""
        assert ask("Read", size=4) == b"new\0"
        for other in (mine | {"uid": 8}, mine | {"id": b"b" * 16}):
            assert ask("Read", other) == ask("Write", other, data=b"x") == Code.NOT_FOUND
        assert ask("Write", offset=MIB, data=b"x") == Code.NOT_FOUND
        last = (16 << 40) - MIB
        before = resident(lender)
        assert ask("Reserve", offset=last) == ask("Write", offset=last, data=b"far") == b""
        assert resident(lender) - before < 64 * MIB  # it keeps nothing for the pages between
        assert ask("Discard", offset=last) == b""

        assert ask("Reserve", copy=1) == ask("Write", copy=1, data=b"saved") == b""
        assert ask("Find") == Code.NOT_FOUND
        assert ask("Commit", copy=1, data=b"label") == b""
        successor = mine | {"id": b"b" * 16}
        assert ask("Find", successor) == b"label"
        assert ask("Read", successor, copy=1, size=5) == b"saved"
        assert ask("Find", successor, yields=True) == Code.ALREADY_EXISTS
        assert ask("Forget", stamp=4) == b""  # which comes too late
        assert ask("Write", copy=1, data=b"x") == Code.NOT_FOUND
        for other in (mine | {"uid": 8}, mine | {"series": 2}):
            assert ask("Find", other) == ask("Read", other, copy=1) == Code.NOT_FOUND

        assert ask("Reserve", offset=MIB, size=2 * MIB) == Code.RESOURCE_EXHAUSTED  # the quota
        assert ask("Reserve", mine | {"uid": 8}, size=3 * MIB) == Code.RESOURCE_EXHAUSTED
        for method, fields in [
            ("Reserve", {"offset": 1}),
            ("Reserve", {"size": 65 * MIB}),
            ("Reserve", {"offset": last + MIB}),
            ("Reserve", {"offset": (1 << 64) - MIB}),
            ("Reserve", {"job": {"id": b"short"}}),
            ("Reserve", {"stamp": 0}),
            ("Read", {"offset": 1}),
            ("Write", {"size": 2, "data": b"x"}),
            ("Commit", {"data": b"x"}),
            ("Commit", {"copy": 2, "data": bytes(257)}),
        ]:
            assert ask(method, **fields) == Code.INVALID_ARGUMENT, (method, fields)

        wait_until(lambda: "took back 1.0 MiB from a job of user 7" in lender.log(), "the end", 60)
        assert ask("Read") == Code.NOT_FOUND
        assert ask("Find") == b"label"
    assert lender.used() == {"ram": MIB}
    assert lender.peers()["tester"]["lent_bytes"] == MIB


def test_a_node_that_is_set_up_wrongly_does_not_start(start_node, authority, tls, tmp_path):
    taken = start_node(listen=free_address()).address
    lending = {"memory": {"cross_node_pooling": {"pool_size_mb": 1 << 30}}, "tls": tls}
    (large := tmp_path / "large.pem").write_bytes(bytes(MIB + 1))
    for config, message in [
        ({"listen": taken}, "listen needs tls.ca"),
        ({"listen": taken, "tls": tls}, f"cannot listen on {taken}"),
        ({"listen": taken, "tls": tls | {"ca": str(tmp_path / "none")}}, "cannot read tls.ca"),
        ({"listen": taken, "tls": tls | {"ca": str(large)}}, "is over 1 MiB"),
        ({"listen": taken, "tls": tls | {"cert": tls["key"]}}, "holds no certificate"),
        ({"listen": taken, "tls": tls | {"key": tls["cert"]}}, "holds no key"),
        ({"listen": taken, "tls": tls | {"cert": authority.ca}}, "is not the key of"),
        (lending, "needs an address for peers to borrow at"),
        (lending | {"listen": taken}, "is more than the host's pool"),
    ]:
        (tmp_path / "node.json").write_text(json.dumps(config))
        with tempfile.TemporaryDirectory() as short:
            command = [program("gradd", sanitized=False), "--socket", f"{short}/s"]
            command += ["--state-dir", short, "--config", tmp_path / "node.json"]
            result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert (result.returncode, message in result.stderr) == (1, True), result.stderr
