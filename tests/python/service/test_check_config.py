"""How configuration files are read, as `gradctl check-config` shows it."""

import json
import subprocess

import pytest

from daemons import program


def level(**fields):
    return {"memory": {"hierarchical_memory": {"levels": [fields]}}}


def accumulation(steps):
    return {"memory": {"gradient_accumulation": {"accumulation_steps": steps}}}


def pools(host, device, threshold):
    levels = [{"kind": "host"} | host, {"kind": "device"} | device]
    offloading = {"offload_threshold": threshold}
    return {"memory": {"hierarchical_memory": {"levels": levels}, "cpu_offloading": offloading}}


GPU = {
    "acceleration": "cpu",
    "gpu_cpu_load_balance": 0,
    "release_gradients": True,
    "stream_count": 2,
    "memory_limit_mb": 100,
    "segment_elements": 8192,
}
NODE = {
    "socket": "/somewhere/gradd.sock",
    "state_dir": "/somewhere/état",
    "threads": 3,
    "max_jobs": 9,
    "retention": 5400,
    "runner_timeout": 2.5,
    "idle_exit": 0.1,
} | pools({"name": "dram", "capacity_mb": 512}, {"name": "hbm", "capacity_mb": 64}, 0.5)
JOB = {"strategy": "single", "precision": {"loss_scale": 128, "state": "fp32"}} | accumulation(4)
JOB["gpu"] = GPU
JOB["fault_tolerance"] = {
    "checkpoint_dir": "runs/a",
    "checkpoint_interval": 50,
    "checkpoints_kept": 2,
    "checkpoint_buffer_mb": 64,
    "max_retries": 1,
}


@pytest.fixture
def check(tmp_path):
    """Returns the file as understood, or the error."""

    def run(content):
        path = tmp_path / "config.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        command = [program("gradctl"), "--socket", tmp_path / "none", "check-config", path]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        if result.returncode == 0:
            return json.loads(result.stdout)
        assert (result.returncode, result.stdout) == (1, "")
        assert result.stderr.startswith(f"gradctl: {path}: ")
        assert result.stderr.count("\n") == 1
        return result.stderr

    return run


def test_defaults_are_filled_in(check):
    assert check({}) == {
        "socket": "",
        "state_dir": "",
        "threads": 0,
        "max_jobs": 256,
        "retention": 86400,
        "runner_timeout": 60,
        "idle_exit": 0,
    } | pools({"name": "ram", "capacity_mb": 0}, {"name": "gpu", "capacity_mb": 0}, 0.9)
    assert check({"strategy": "single"}) == {
        "strategy": "single",
        "precision": {"loss_scale": "none", "state": "fp32"},
        "gpu": {
            "acceleration": "auto",
            "gpu_cpu_load_balance": "auto",
            "release_gradients": False,
            "stream_count": 4,
            "memory_limit_mb": 0,
            "segment_elements": 1 << 22,
        },
        "fault_tolerance": {
            "checkpoint_dir": "",
            "checkpoint_interval": "off",
            "checkpoints_kept": 3,
            "checkpoint_buffer_mb": 1024,
            "max_retries": 3,
        },
    } | accumulation(1)


@pytest.mark.parametrize("config", [NODE, JOB], ids=["node", "job"])
def test_every_setting_is_read(check, config):
    assert check(config) == config


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"retention": 0.1 + 0.2},
        {"precision": {"loss_scale": "dynamic"}},
        {"precision": {"loss_scale": 2.0**60}},
        {"precision": {"loss_scale": 2.0**-60}},
    ],
)
def test_the_output_parses_back_to_itself(check, config):
    understood = check(config)
    assert check(understood) == understood
    assert all(
        understood[key].items() >= value.items() if key == "precision" else understood[key] == value
        for key, value in config.items()
    )


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        ({"MaxJobs": 9, "IDLE-EXIT": 2}, {"max_jobs": 9, "idle_exit": 2}),
        ({"Precision": {"LossScale": "Dynamic"}}, {"precision": {"loss_scale": "dynamic"}}),
        ({"memory": [{"GradientAccumulation": {"accumulation_steps": 4}}]}, accumulation(4)),
        ({"memory": [{"HierarchicalMemory": {"levels": [{"kind": "Host"}]}}]}, {}),
        ({"threads": "3", "max_jobs": 9.0}, {"threads": 3, "max_jobs": 9}),
        ({"precision": {"loss_scale": "1e3"}}, {"precision": {"loss_scale": 1000}}),
        ({"retention": "1.5h", "idle_exit": "250 ms"}, {"retention": 5400, "idle_exit": 0.25}),
        ({"retention": {"secs": 30, "nanos": 500_000_000}}, {"retention": 30.5}),
        ({"GPU": {"Acceleration": "Cpu"}}, {"gpu": {"acceleration": "cpu"}}),
        ({"gpu": {"release_gradients": "True"}}, {"gpu": {"release_gradients": True}}),
        ({"threads": None, "tls": None, "peers": []}, {}),
        ({"sparse": {"enabled": "False", "block_size": 32}}, {"strategy": "single"}),
        (b'\xef\xbb\xbf{\r\n\t"threads": 3\r\n}\r\n', {"threads": 3}),
    ],
)
def test_other_spellings_mean_the_same(check, written, plain):
    assert isinstance(check(plain), dict)
    assert check(written) == check(plain)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"retension": 1}, 'unknown key "retension"; did you mean "retention"?'),
        ({"precison": {}}, 'did you mean "precision"?'),
        ({"precision": {"los_scale": 1}}, '"precision.los_scale"; did you mean "loss_scale"?'),
        (level(capacity=1), 'levels[0].capacity"; did you mean "capacity_mb"?'),
        ({"accumulation_steps": 2}, '"memory.gradient_accumulation.accumulation_steps", as nested'),
        ({"\x1b[2J": 1}, r'unknown key "\x1b[2J"'),
        ({"threads": 1, "Threads": 2}, "threads is set twice"),
        (b'{"threads": 1, "threads": 2}', "duplicate"),
        ({"threads": 1.5}, "threads must be a whole number from 0 to 1024, not 1.5"),
        ({"threads": True}, "whole number"),
        ({"threads": "1,000"}, "whole number"),
        ({"max_jobs": 0}, "from 1 to 4096"),
        ({"gpu": {"acceleration": "cuda"}}, 'one of ["auto", "gpu", "cpu"], not "cuda"'),
        ({"gpu": {"gpu_cpu_load_balance": 70}}, '"auto" or a number from 0 to 1, not 70'),
        ({"gpu": {"acceleration": "gpu", "release_gradients": True}}, "leave one out"),
        (pools({"name": "a"}, {"name": "a"}, 1), 'both named "a"'),
        ({"fault_tolerance": {"checkpoint_interval": 100}}, "needs a checkpoint_dir"),
        (pools({}, {}, "auto"), "offload_threshold must be a number from 0 to 1"),
        ({"retention": "1h30m"}, "must be a duration"),
        ({"retention": -1}, "must be a duration"),
        ({"retention": {"seconds": 1}}, "must be a duration"),
        ({"socket": 5}, "printable text"),
        ({"precision": {"loss_scale": 0}}, '"none", "dynamic" or a number'),
        ({"precision": "fp32"}, "precision must be an object"),
        (accumulation(0), "from 1 to"),
        ([], "the configuration must be an object"),
        (b"", "line 1"),
        (b'{\n"threads": 1,\n}', "line 3"),
        ("{}".encode("utf-16"), "save it as UTF-8"),
        pytest.param(b"{}".ljust((1 << 20) + 1), "at most 1.0 MiB", id="huge"),
    ],
)
def test_mistakes_are_named(check, content, message):
    assert message in check(content)


@pytest.mark.parametrize(
    "config",
    [
        level(kind="disk"),
        level(path="/scratch"),
        {"memory": {"hierarchical_memory": {"levels": [{}, {}]}}},
        {"memory": [{"SmartGC": {"gc_interval": "30s"}}]},
        {"listen": "node1:7443"},
        {"peers": ["node2:7443"]},
        {"tls": {"ca": "ca.pem"}},
        {"metrics": "localhost:9743"},
        {"strategy": "data_parallel"},
        {"precision": {"state": "int8"}},
        {"memory": ["ParameterSharding"]},
        {"sparse": {"enabled": True}},
        {"communication": {"compression": {"method": "top_k"}}},
        {"gpu": {"tile_size": 32}},
        {"fault_tolerance": {"min_ranks": 2}},
    ],
)
def test_what_is_not_built_is_refused(check, config):
    assert "not supported by gradd" in check(config)
