"""`gradctl probe` on a node without GPUs or peers. No test judges a speed."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import grpc
import pytest
from generated_client import Code, ask, connect, fill, pb, pool_use, stubs
from test_users import ALICE, BOB, as_user, needs_root

from daemons import program, wait_until

MIB = 1 << 20
CPUS = sorted(os.sched_getaffinity(0))
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="there is only one CPU")


def levels(*all_levels, **config):
    return {"memory": {"hierarchical_memory": {"levels": list(all_levels)}}, **config}


def disk(name, path, **more):
    return {"name": name, "kind": "disk", "path": str(path), "capacity_mb": 16, **more}


ONLY_RAM = levels({"capacity_mb": 100})


def measurements(daemon):
    return daemon.log().count("measured the node")


def probe(daemon, *arguments, before=(), gradctl=None, **options):
    command = [*before, gradctl or program("gradctl"), "--socket", daemon.socket, "--json", "probe"]
    result = subprocess.run([*command, *arguments], capture_output=True, timeout=60, **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def on_one_cpu():
    return ["taskset", "--cpu-list", str(CPUS[0])]


def stopped_prober(daemon):
    """Catches the daemon's prober, and keeps it from going on."""

    def find():
        for children in Path(f"/proc/{daemon.process.pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                for pid in children.read_text().split():
                    if Path(f"/proc/{pid}/comm").read_text() == "gradd-prober\n":
                        return int(pid)
        return None

    pid = wait_until(find, "the prober")
    os.kill(pid, signal.SIGSTOP)
    return pid


def test_it_describes_the_node_and_reads_what_is_free_each_time(start_daemon, new_session, scratch):
    config = levels(
        {"capacity_mb": 100},
        disk("slow", scratch / "slow", bandwidth_mb_per_s=0.001, latency_us=5000),
        disk("fast", scratch / "fast"),
        quotas={"per_user_mb": {"ram": 60}, "per_job_mb": {"slow": 5}},
    )
    daemon = start_daemon("--threads", "3", config=config)
    first = probe(daemon)
    cpu = first["cpu"]
    listed = subprocess.check_output(["lscpu", "--parse=socket,core,node"], text=True)
    rows = [line.rsplit(",", 1) for line in listed.splitlines() if not line.startswith("#")]
    assert cpu["cores"] == len({core for core, _ in rows})
    assert cpu["numa_nodes"] >= len({node for _, node in rows})
    assert cpu["usable"] == len(CPUS) or cpu["usable"] < cpu["cgroup"]["cpus"] + 1
    assert cpu["isa"] == ask(daemon, "Status").isa
    assert cpu["isa"] in cpu["isas"]
    assert cpu["job_threads"] == 3
    assert [trial["threads"] for trial in cpu["update_scaling"]] == [1, 2, 3]
    assert cpu["update_scaling"][-1]["elements_per_s"] == cpu["update_elements_per_s"]["fp32"]
    assert list(cpu["update_elements_per_s"]) == ["fp32", "bf16", "int8"]
    assert list(cpu["codec_elements_per_s"]) == ["bf16", "int8", "top_k"]
    rates = [*cpu["update_elements_per_s"].values(), *cpu["codec_elements_per_s"].values()]
    assert min(*rates, cpu["flops"], cpu["copy_bytes_per_s"]) > 0
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    assert 0 < first["memory"]["available_bytes"] <= first["memory"]["limit_bytes"] <= total
    assert 0 < cpu["sample_bytes"] <= first["memory"]["limit_bytes"] / 16
    assert (first["gpus"], first["peers"], first["note"]) == ([], [], "")

    assert [
        (it["name"], it["kind"], it["capacity_bytes"] / MIB, it["free_bytes"] / MIB, it["reason"])
        for it in first["levels"]
    ] == [("ram", "host", 100, 60, ""), ("fast", "disk", 16, 16, ""), ("slow", "disk", 16, 5, "")]
    _, fast, slow = first["levels"]
    assert 0 < fast["read_bytes_per_s"] != fast["write_bytes_per_s"] > 0
    assert slow["read_bytes_per_s"] == slow["write_bytes_per_s"] == 0.001 * MIB
    assert slow["latency_us"] == 5000
    assert not list((scratch / "fast").iterdir())

    session = new_session()
    session.open()
    fill(session, 500_000)
    second = probe(daemon)
    assert second["levels"][0]["free_bytes"] == 60 * MIB - pool_use(daemon) < 55 * MIB
    assert second["cpu"] == cpu
    assert ask(daemon, "ListJobs").jobs[0].threads == 3
    text = daemon.gradctl("probe").stdout
    assert "a job gets 3 thread(s)" in text
    assert "slow disk 16.0 MiB 5.0 MiB" in " ".join(text.split())
    assert measurements(daemon) == 1

    (scratch / "fast").rename(scratch / "moved")
    fresh = probe(daemon, "--fresh")
    assert fresh["measured_at"] > first["measured_at"]
    assert fresh["cpu"]["update_elements_per_s"] != cpu["update_elements_per_s"]
    assert "cannot open" in fresh["levels"][1]["reason"]
    assert fresh["levels"][1]["read_bytes_per_s"] > 0


def test_a_disk_is_timed_as_its_blocks_are_written_again(start_daemon, scratch):
    config = levels({"capacity_mb": 100}, disk("fast", scratch, capacity_mb=4))
    config["memory"]["hierarchical_memory"]["io_uring"] = False  # whose bytes are not counted
    daemon = start_daemon("--threads", "1", config=config, sanitized=False)

    def pages_written_beyond_those_read():  # with those of its ended children
        counts = Path(f"/proc/{daemon.process.pid}/io").read_text().split()
        return round((int(counts[3]) - int(counts[1])) / MIB)

    probe(daemon)  # which takes a quarter of the level
    wait_until(lambda: pages_written_beyond_those_read() == 1, "two writes and a read of one page")


def test_the_cache_outlives_the_daemon_unless_it_is_damaged_or_stale(start_daemon, scratch):
    def start(config=ONLY_RAM):
        return start_daemon("--threads", "1", "--state-dir", str(scratch), config=config)

    daemon = start()
    first = probe(daemon)
    daemon.restart()
    assert probe(daemon)["cpu"] == first["cpu"]
    assert measurements(daemon) == 1

    file = scratch / "probe.json"
    damaged = json.loads(file.read_text())
    next(iter(damaged["entries"].values()))["flops"] = 1.0
    for count, text in enumerate([json.dumps(damaged), file.read_text()[:100]], 2):
        file.write_text(text)
        daemon.restart()
        assert probe(daemon)["cpu"]["flops"] > 1
        assert measurements(daemon) == count

    last = probe(daemon)
    daemon.process.terminate()
    daemon.process.wait()
    other = start(levels({"capacity_mb": 100}, disk("new", scratch / "new")))
    assert probe(other)["measured_at"] > last["measured_at"]


def test_it_notices_others_on_its_cpus(start_daemon):
    daemon = start_daemon("--threads", "1", config=ONLY_RAM)
    with subprocess.Popen([*on_one_cpu(), "yes"], stdout=subprocess.DEVNULL) as other:
        try:
            assert probe(daemon, before=on_one_cpu())["busy"]
        finally:
            other.kill()
    assert probe(daemon, before=on_one_cpu())["busy"]
    assert measurements(daemon) == 1


def test_callers_share_a_measurement_and_the_daemon_serves_meanwhile(start_daemon, new_session):
    daemon = start_daemon("--threads", "1", config=ONLY_RAM)
    with connect(daemon.socket) as channel:
        operator = stubs.OperatorStub(channel)
        calls = [operator.Probe.future(pb.ProbeRequest(fresh=True), timeout=60) for _ in range(6)]
        prober = stopped_prober(daemon)
        session = new_session()
        session.open()
        fill(session)
        calls.pop(0).cancel()
        assert not any(call.done() for call in calls)
        os.kill(prober, signal.SIGCONT)
        assert len({call.result().measured_at for call in calls}) == 1
        assert measurements(daemon) == 1

        call = operator.Probe.future(pb.ProbeRequest(fresh=True), timeout=60)
        os.kill(stopped_prober(daemon), signal.SIGKILL)
        assert "cannot measure the processors" in call.exception().details()
        assert operator.Probe(pb.ProbeRequest(gpus=["none"])).cpu == calls[0].result().cpu
        with pytest.raises(grpc.RpcError, match="up to 64 GPUs"):
            operator.Probe(pb.ProbeRequest(gpus=["none"] * 65))

        call = operator.Probe.future(pb.ProbeRequest(fresh=True), timeout=60)
        prober = stopped_prober(daemon)
        daemon.process.terminate()
        assert daemon.process.wait(20) == 0
        assert call.exception().code() in (Code.UNAVAILABLE, Code.CANCELLED)
        assert not Path(f"/proc/{prober}").exists()


@pytest.fixture
def tight_cgroup():
    """The file that admits a process to a new cgroup of 256 MiB, within this process's own."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    old = "memory" in groups
    parent = f"memory{groups['memory']}" if old else f".{groups.get('', '')}"
    group = Path("/sys/fs/cgroup", parent, f"gradd-test-{os.getpid()}")
    with contextlib.ExitStack() as stack:
        try:
            group.mkdir()
            stack.callback(group.rmdir)
            (group / ("memory.limit_in_bytes" if old else "memory.max")).write_text(str(256 * MIB))
        except OSError as cause:
            pytest.skip(f"it cannot make a memory cgroup: {cause}")
        yield group / "cgroup.procs"


def test_memory_is_the_callers_and_a_trial_fits_the_daemons(tight_cgroup, start_daemon):
    daemon = start_daemon("--threads", "1", config=ONLY_RAM)
    inside = probe(daemon, before=["sh", "-c", 'echo $$ >"$0" && exec "$@"', tight_cgroup])
    assert inside["memory"]["limit_bytes"] == inside["cpu"]["cgroup"]["memory_bytes"] == 256 * MIB
    assert 0 < inside["memory"]["available_bytes"] <= 256 * MIB
    assert inside["cpu"]["sample_bytes"] > 16 * MIB

    tight_cgroup.write_text(str(daemon.process.pid))
    outside = probe(daemon, "--fresh")
    assert outside["memory"]["limit_bytes"] > 256 * MIB
    assert outside["cpu"]["sample_bytes"] <= 16 * MIB


@needs_root
@needs_two_cpus
def test_ordinary_users_cannot_have_it_measured_again_and_again(start_daemon, scratch):
    daemon = start_daemon(config=ONLY_RAM)

    def probe_as(uid, *arguments, **options):
        options |= as_user(uid, scratch, "gradctl")
        return probe(daemon, *arguments, gradctl=scratch / "gradctl", **options)

    first = probe_as(ALICE)
    assert (first["note"], first["cpu"]["job_threads"]) == ("", len(CPUS))
    again = probe_as(BOB, "--fresh")
    assert "only an operator" in again["note"]
    assert again["cpu"] == first["cpu"]
    narrow = probe_as(ALICE, before=on_one_cpu())
    assert "only an operator" in narrow["note"]
    alone = first["cpu"]["update_scaling"][0]
    assert narrow["cpu"]["update_scaling"] == [alone]
    assert narrow["cpu"]["update_elements_per_s"]["fp32"] == pytest.approx(alone["elements_per_s"])
    assert measurements(daemon) == 1

    measured = probe(daemon, before=on_one_cpu())
    assert (measured["cpu"]["usable"], measured["cpu"]["job_threads"]) == (1, 1)
    assert (measured["note"], measurements(daemon)) == ("", 2)
    assert probe_as(ALICE, before=on_one_cpu())["cpu"] == measured["cpu"]
