"""gradctl's commands that talk to a daemon, and its command line."""

import os
import re
import signal
import subprocess

import pytest
from generated_client import ask, fill, pb, pool_use, tensor

from daemons import program


def gradctl(*arguments, stdout=subprocess.PIPE, **environment):
    result = subprocess.run(
        [program("gradctl"), *arguments],
        env=os.environ | environment,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        timeout=60,
    )
    assert not re.search("Sanitizer|runtime error", result.stderr), result.stderr
    return result


def cells(result):
    assert (result.returncode, result.stderr) == (0, "")
    return [re.split(r"  +", line) for line in result.stdout.splitlines()]


def test_status(start_daemon, new_session):
    daemon = start_daemon("--threads", "2")
    fill(new_session().open(), 1 << 16)
    status = daemon.ask("status")
    assert status.keys() == set(pb.DaemonInfo.DESCRIPTOR.fields_by_name)
    assert (status["pid"], status["jobs"], status["threads"]) == (daemon.process.pid, 1, 2)
    assert status["levels"][0]["used_bytes"] == pool_use(daemon)
    table = dict(reversed(cells(gradctl("status"))))  # with the first pool
    assert table["pid"] == str(daemon.process.pid)
    assert table["threads"] == "2 per job"
    assert table["pool"].startswith("ram: 1.0 MiB of ")
    assert gradctl("--version").stdout == f"gradctl {table['version']}\n"


def test_jobs_job_and_rm(start_daemon, new_session):
    daemon = start_daemon()
    assert (daemon.ask("jobs"), cells(gradctl("jobs"))) == ([], [["no jobs"]])
    session = new_session().open("run-7", config={"precision": {"loss_scale": 8}}, share=True)
    session.declare(tensor(64, 16), tensor(1024, dtype=pb.DTYPE_BFLOAT16))
    session.step()
    session.step(overflow=True)

    job = daemon.ask("job", "run-7")
    assert daemon.ask("jobs") == [job]
    expected = {
        "name": "run-7",
        "state": "attached",
        "completed_steps": 2,
        "completed_updates": 1,
        "parameters": 2048,
        "state_bytes": 1024 * (8 + 10),
        "bytes_by_level": {"ram": pool_use(daemon)},
        "bytes_sent": 0,
        "early_bytes": 0,
        "resent_bytes": 0,
        "trainer_pid": os.getpid(),
    }
    assert {key: job[key] for key in expected} == expected
    assert pool_use(daemon) >= 1024 * (16 + 14)
    assert 0 < job["last_step_seconds"] < job["total_step_seconds"]

    heading, row = cells(gradctl("jobs"))
    assert heading[:6] == ["NAME", "USER", "STATE", "RULE", "PARAMETERS", "STEPS"]
    assert row[:6] == ["run-7", job["user"], "attached", "adamw", "2048", "2"]
    table = dict(cells(gradctl("job", "run-7")))
    assert table["parameters"] == "2048 in 2 tensors"
    assert table["loss scale"] == "8"
    assert (table["bottleneck"], table["what to do"]) == (job["bottleneck"], job["advice"])
    assert table["on disk"].endswith(" 0%")
    assert table["memory"].endswith("of which 18.0 KiB is state")

    assert cells(gradctl("rm", "run-7")) == [["removed run-7"]]
    unnamed = new_session().open().name
    assert daemon.ask("rm", unnamed) == {"removed": unnamed}
    assert (daemon.ask("jobs"), pool_use(daemon)) == ([], 0)


def test_a_failed_job_says_why(daemon, new_session):
    session = new_session().open("broken", config={"fault_tolerance": {"max_retries": 0}})
    os.kill(ask(daemon, "GetJob", "broken").runner_pid, signal.SIGKILL)
    session.send(declare=pb.Declare())
    assert next(session.responses).HasField("error")
    table = dict(cells(gradctl("job", "broken")))
    assert table["state"] == "failed"
    assert "killed by signal 9" in table["failure"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--help"], 0, "check-config FILE"),
        (["job", "absent"], 1, 'no job "absent"'),
        (["rm", "absent", "--json"], 1, 'no job "absent"'),
        (["job", "\x1b[2J"], 1, r'no job "\x1b[2J"'),
        (["job", b"\xff"], 1, "must be UTF-8"),
        ([], 2, "Usage: gradctl"),
        (["jbos\x07"], 2, r'"jbos\x07" is not a command'),
        (["job"], 2, "takes one argument"),
        (["jbos"], 2, "did you mean `jobs`?"),
        (["docter", "--interval", "1"], 2, "did you mean `doctor`?"),
        (["xyzzy"], 2, "is not a command; see"),
        (["top", "--help"], 0, "Usage: gradctl top"),
        (["help", "job"], 0, "Usage: gradctl job [OPTION...] NAME"),
        (["job", "a\u200fb\u202e"], 1, r"a\xe2\x80\x8fb\xe2\x80\xae"),
        (["rm", "a", "b"], 2, "takes one argument"),
        (["status", "now"], 2, "takes no argument"),
        (["status", "--bogus"], 2, "is not an option"),
        (["status", "--socket"], 2, "needs a value"),
    ],
)
def test_exit_codes(arguments, status, message):
    result = gradctl(*arguments)
    said, other = (result.stderr, result.stdout) if status else (result.stdout, result.stderr)
    assert (result.returncode, other) == (status, "")
    assert message in said


def test_a_result_that_cannot_be_written_is_a_failure():
    with open("/dev/full", "w") as full:
        result = gradctl("status", stdout=full)
    assert result.returncode == 1
    assert "cannot write" in result.stderr


def test_no_daemon(scratch):
    for result in [
        gradctl("--socket", scratch / "none", "status"),
        gradctl("status", GRADD_SOCKET=str(scratch / "none")),
    ]:
        assert result.returncode == 1
        assert f"start one with `gradd --socket {scratch}/none`" in result.stderr


def test_a_stopped_daemon(start_daemon):
    daemon = start_daemon()
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        result = gradctl("jobs", GRADD_TIMEOUT="1")
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    assert result.returncode == 1
    assert "no sign of life for 1 s" in result.stderr
    assert "GRADD_TIMEOUT must be" in gradctl("jobs", GRADD_TIMEOUT="soon").stderr


def test_odd_names_stay_text(start_daemon, new_session):
    daemon = start_daemon()
    widths = {'say "hi" \\x1b': 13, "%s%n": 4, "模型训练": 8, "e\u0301 $(x)": 6, "--json": 6}
    for name in widths:
        new_session().open(name)
    assert [job["name"] for job in daemon.ask("jobs")] == list(widths)
    lines = gradctl("jobs", LC_ALL="C.UTF-8").stdout.splitlines()[1:]
    assert gradctl("jobs", LC_ALL="C").stdout.splitlines()[1:] == lines
    user = daemon.ask("jobs")[0]["user"]
    for line, (name, width) in zip(lines, widths.items(), strict=True):
        assert line.startswith(name + " " * (15 - width) + user)
        assert daemon.ask("rm", "--", name) == {"removed": name}
        assert f'job "{name}" of user {os.geteuid()} was removed' in daemon.log()
    assert all(re.match(r"\S+Z gradd: ", line) for line in daemon.log().splitlines())
