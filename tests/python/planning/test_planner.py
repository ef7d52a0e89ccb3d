"""libgradd's planner on described machines, where nothing is measured."""

import itertools
import json
import random
import re

import pytest

import gradd
from gradd._plan.answer import ask

MIB = 1 << 20
CPU = {"ram_mb": 16384, "cores": 8}
GPUS = {"ram_mb": 1 << 20, "cores": 64, "gpus": 8, "gpu_mb": 81000}


def plan(parameters, cluster, model=None, **request):
    return ask({"model": {"parameters": parameters} | (model or {}), "cluster": cluster} | request)


def is_lossy(answer):
    communication, memory = answer["communication"], answer["memory_strategy"]
    return {
        "state": answer["precision"]["state"] != "fp32",
        "weights": answer["precision"]["weights"] != "fp32",
        "activations": "activation_compression" in memory,
        "compression": communication.get("compression", "lossless") != "lossless",
        "local_steps": communication.get("local_steps", 1) > 1
        and communication["strategy"] != "gossip",
        "gossip": communication["strategy"] == "gossip",
    }


def test_a_model_with_room_gets_the_defaults():
    answer = plan(1e8, CPU, batch=4)
    assert (answer["config"], answer["batch_size"]) == ({}, 4)
    assert answer["memory_strategy"] == ["standard"]
    assert answer["parallelization"]["strategy"] == "single"
    assert answer["communication"] == {"strategy": "none"}
    assert answer["job_bytes"] == pytest.approx(16e8, rel=0.01)
    assert answer["step_seconds"] == pytest.approx(sum(answer["seconds"].values()))
    assert all(it["step_seconds"] > answer["step_seconds"] for it in answer["runners_up"])


def test_less_memory_brings_in_one_technique_after_another():
    seen, slowest = [], 0
    for ram_mb in 65536, 16384, 8192, 6144, 4096:
        answer = plan(3.5e8, CPU | {"ram_mb": ram_mb, "disk_mb": 1e5}, batch=16)
        assert answer["memory"]["ram"] <= 0.9 * ram_mb * MIB
        assert answer["step_seconds"] >= slowest
        assert answer["batch_size"] * answer["accumulation_steps"] == 16
        slowest = answer["step_seconds"]
        seen += answer["memory_strategy"]
    assert {"standard", "gradient_accumulation", "disk_offloading"} <= set(seen)
    assert any("short" in reason for reason in answer["reasons"])


def test_the_config_carries_out_each_field():
    """Only the config reaches the job, so a field that it lacked would be an empty promise."""

    def config_of(parameters, cluster, model=None, **request):
        answer = plan(parameters, cluster, model, **request)
        return answer, answer["config"], answer["config"].get("memory")

    answer, _, memory = config_of(3.5e8, CPU | {"ram_mb": 16384}, batch=16)
    assert memory["gradient_accumulation"]["accumulation_steps"] == 16 / answer["batch_size"] > 1

    answer, _, memory = config_of(1e8, CPU | {"ram_mb": 8192}, {"sequence": 10000})
    assert "gradient_checkpointing" in answer["memory_strategy"]
    assert memory["activation_checkpointing"]["checkpoint_ratio"] > 0

    answer, config, memory = config_of(1e9, CPU | {"nodes": 8}, {"sequence": 256})
    assert config["strategy"] == answer["parallelization"]["strategy"] == "data_parallel"
    assert "parameter_sharding" in answer["memory_strategy"]
    assert memory["parameter_sharding"] is True
    assert config["communication"]["load_balancing"] is False

    answer, config, _ = config_of(1e9, CPU, {"sequence": 256}, allow=["state"])
    assert answer["job_bytes"] < 14e9
    assert config["precision"]["state"] == answer["precision"]["state"] != "fp32"

    answer, config, _ = config_of(7e9, GPUS | {"gpus": 1}, {"dtype": "bf16"})
    assert 0 < config["gpu"]["gpu_cpu_load_balance"] == answer["optimizer_params"]["gpu_share"] < 1

    slow = CPU | {"nodes": 4, "link_gbit_per_s": 0.1}
    answer, config, _ = config_of(1e7, slow | {"ranks_per_node": 4}, allow=["compression"])
    assert config["communication"]["compression"]["method"] == "int8"
    answer, config, _ = config_of(1e8, slow, allow=["gossip"])
    assert config["communication"]["strategy"] == answer["communication"]["strategy"] == "gossip"


def test_a_mapped_job_s_frames_follow_its_room_in_the_pool_alone():
    def frames(sequence, **memory):
        cluster = CPU | {"ram_mb": 4096, "disk_mb": 1e5}
        answer = plan(1e9, cluster, {"sequence": sequence}, config={"memory": memory})
        assert "memory_mapping" in answer["memory_strategy"]
        return answer["job_bytes"] // MIB

    assert frames(16) == frames(64) == int(0.9 * 4096 / 16)
    assert [frames(64, host_limit_mb=limit) for limit in (1000, 200, 16)] == [64, 50, 12]


def test_long_samples_are_checkpointed():
    answer = plan(1e8, CPU | {"ram_mb": 8192}, {"sequence": 10000})
    assert answer["memory_strategy"] == ["gradient_checkpointing"]
    assert answer["config"]["memory"]["activation_checkpointing"]["checkpoint_ratio"] > 0


def test_what_is_short_is_named_and_is_enough():
    with pytest.raises(gradd.FullError, match=r'nothing fits: "ram" is .* short.*state') as raised:
        plan(1e9, CPU, {"sequence": 256})
    short = float(re.search(r"([\d.]+) GiB short", str(raised.value))[1]) * 1024 / 0.9
    assert plan(1e9, CPU | {"ram_mb": 16384 + short + 60}, {"sequence": 256})
    with pytest.raises(gradd.FullError):
        plan(1e9, CPU | {"ram_mb": 16384 + short - 60}, {"sequence": 256})
    assert plan(1e9, CPU, {"sequence": 256}, allow=["state"])["precision"]["state"] != "fp32"


def test_a_slow_link_is_compressed_only_if_allowed():
    cluster = CPU | {"nodes": 4, "link_gbit_per_s": 0.1}
    exact, coded = (plan(1e8, cluster, allow=allow) for allow in ([], ["compression"]))
    assert exact["communication"]["compression"] == "lossless"
    assert coded["config"]["communication"]["compression"]["method"] == "int8"
    assert exact["bytes_sent"] / coded["bytes_sent"] == pytest.approx(3.9, rel=0.02)
    assert plan(1e8, cluster, allow="local_steps")["communication"]["local_steps"] > 1
    assert not any(is_lossy(plan(1e8, cluster | {"link_gbit_per_s": 400}, allow="all")).values())


def test_a_gpu_keeps_as_much_state_as_it_can():
    one = GPUS | {"gpus": 1}
    answers = [plan(7e9, one | {"gpu_mb": it}, {"dtype": "bf16"}) for it in (2e5, 8e4, 2.4e4)]
    whole, some, none = (it["optimizer_params"]["gpu_share"] for it in answers)
    assert whole == 1 > some > none == 0
    assert answers[1]["config"]["gpu"] == {"gpu_cpu_load_balance": some}
    assert answers[2]["config"]["gpu"] == {"release_gradients": True}
    assert plan(1e9, one, {"dtype": "fp16"})["precision"]["loss_scale"] == "dynamic"


def test_a_model_is_split_only_if_it_must_be_or_that_is_asked_for():
    cluster, model = GPUS | {"nodes": 4}, {"dtype": "bf16"}
    assert plan(7e9, cluster, model, batch=64)["parallelization"]["replicas"] == 32
    large = plan(7e10, cluster, model, batch=64)["parallelization"]
    assert large["replicas"] * large["stages"] * large["tensor_ranks"] == 32 > large["replicas"]
    asked = plan(7e9, GPUS, model, batch=64, strategies=["pipeline_parallel"])
    assert asked["config"]["strategy"] == "pipeline_parallel"
    assert asked["parallelization"]["micro_batches"] * asked["batch_size"] == 64
    assert asked["parallelization"]["micro_batches"] >= 16  # or the stages would mostly wait


@pytest.mark.parametrize("seed", range(20))
def test_no_other_cut_has_a_faster_slowest_stage(seed):
    draw = random.Random(seed)
    costs = [draw.choice([0, 1, 2, 3, 20]) + draw.random() for _ in range(draw.randint(4, 9))]
    stages = draw.randint(2, 4)
    blocks = [{"flops": {"each": cost * 1e12}} for cost in costs]
    model = {"parts": [{"parameters": 1, "trainable": 1}, *blocks, {}]}
    cluster = CPU | {"ranks_per_node": stages}
    answer = ask(
        {"model": model, "cluster": cluster, "batch": 8, "strategies": "pipeline_parallel"}
    )

    def slowest(first):
        return max(sum(costs[a:b]) for a, b in itertools.pairwise([*first, len(costs)]))

    every = itertools.combinations(range(1, len(costs)), stages - 1)
    best = min(slowest([0, *cuts]) for cuts in every)
    assert slowest(answer["parallelization"]["first_blocks"]) == pytest.approx(best)


def test_the_users_settings_are_kept():
    config = {
        "Memory": [{"GradientAccumulation": {"accumulation_steps": 2}}, "ParameterSharding"],
        "communication": {"overlap": True, "compression": {"method": "top_k"}},
        "fault_tolerance": {"max_retries": 9},
    }
    answer = plan(1e8, CPU | {"nodes": 2}, batch=8, config=config)
    assert answer["batch_size"] == 2
    for each in answer, *answer["runners_up"]:
        assert each["config"]["memory"]["parameter_sharding"] is True
        assert each["config"]["fault_tolerance"] == {"max_retries": 9}
        assert each["communication"]["compression"] == "top_k"
        assert each["communication"]["overlap"]


@pytest.mark.parametrize(
    ("config", "more"),
    [({"sparse": {"enabled": True}}, 4e8), ({"fault_tolerance": {"checkpoint_dir": "/x"}}, 2**30)],
)
def test_what_the_users_settings_take_is_counted(config, more):
    assert plan(1e8, CPU, config=config)["job_bytes"] - plan(1e8, CPU)["job_bytes"] == more


def test_a_frozen_model_that_is_on_its_gpu_already_is_counted_once():
    gpu = {"memory_bytes": 80e9, "free_bytes": 39e9}
    parts = [{"parameters": 2e10, "trainable": 1e6}, {}]
    model = {"parts": parts, "frozen_size": 2, "gpu_resident_bytes": 40e9, "device": "gpu"}
    answer = ask({"model": model, "probe": {"gpus": [gpu]}, "cluster": CPU})
    assert answer["memory"]["gpu"] == pytest.approx(41e9, rel=0.02)


def test_more_ranks_than_a_job_can_have_are_only_a_what_if():
    with pytest.raises(gradd.Error, match="at most 256 ranks, and the cluster has 1000"):
        plan(1e8, CPU | {"nodes": 1000})
    answer = plan(1e8, CPU | {"nodes": 1000}, ignore_limits=True)
    assert "gradd cannot run this" in " ".join(answer["reasons"])


def test_one_process_takes_more_gpus_when_one_cannot_hold_the_model():
    answer = plan(7e10, GPUS | {"ranks_per_node": 1}, {"dtype": "bf16"})
    assert answer["config"]["strategy"] == "model_parallel"
    assert answer["parallelization"]["stages"] >= 3  # 140 GB of weights, on GPUs of 80
    assert "gradd cannot run this" not in " ".join(answer["reasons"])

    cluster = GPUS | {"ranks_per_node": 2, "nodes": 2}
    across = plan(7e9, cluster, {"dtype": "bf16"}, strategies=["model_parallel"])
    assert across["parallelization"]["replicas"] == 4
    assert 2 <= across["parallelization"]["stages"] <= 4
    assert across["bytes_sent"] > 2 * 7e9


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"cluster": {"ram": 1}}, 'did you mean "ram_mb"'),
        ({"cluster": {}}, "give the cluster a ram_mb"),
        ({"cluster": CPU | {"nodes": 0}}, "cluster.nodes must be a whole number from 1"),
        ({"cluster": []}, "cluster must be an object"),
        ({"allow": ["speed"]}, "allow must be one of"),
        ({"optimizer": "lamb"}, "use one of adamw"),
        ({"batch": 0}, "batch must be a whole number from 1"),
        ({"strategies": ["hybrid"]}, "none of those strategies can use 1 rank"),
        ({"config": {"memory": {"parameter_sharding": True}}}, 'needs the strategy "data_par'),
        ({"config": {"precison": {}}}, 'did you mean "precision"'),
        ({"model": {}}, 'needs "parameters" or "parts"'),
        ({"model": {"parts": [{}]}}, "a list of 2 to 1024"),
        ({"model": {"parts": [{}, {}]}}, "no parameter that trains"),
        ({"model": {"parameters": 9, "width": 8, "vocabulary": 8}}, "correct one of them"),
    ],
)
def test_bad_requests_name_the_cause(request_, message):
    with pytest.raises(gradd.InvalidArgumentError, match=message):
        ask({"model": {"parameters": 1e6}, "cluster": CPU} | request_)


def test_any_plan_fits_is_valid_and_loses_only_what_was_allowed(daemon, tmp_path):
    draw, planned = random.Random(0), 0
    for _ in range(60):
        cluster = {
            "nodes": draw.choice([1, 1, 2, 6]),
            "ram_mb": 2 ** draw.uniform(10, 18),
            "disk_mb": draw.choice([0, 1e4, 1e6]),
            "gpus": draw.choice([0, 0, 1, 4]),
            "gpu_mb": draw.choice([8e3, 8e4]),
            "link_gbit_per_s": 10 ** draw.uniform(-2, 2),
        }
        allow = draw.sample(list(is_lossy(plan(1e6, CPU))), draw.choice([0, 0, 1, 3]))
        batch = draw.randint(1, 200)
        try:
            answer = plan(10 ** draw.uniform(3, 10), cluster, allow=allow, batch=batch)
        except gradd.FullError:
            continue
        planned += 1
        for each in answer, *answer["runners_up"]:
            assert {name for name, used in is_lossy(each).items() if used} <= set(allow)
            for level, size in each["memory"].items():
                assert size <= cluster[f"{level}_mb"] * MIB + 1
            assert batch <= each["global_batch"] < batch + each["parallelization"]["replicas"]
        (tmp_path / "job.json").write_text(json.dumps({"precision": {}} | answer["config"]))
        understood = daemon.ask("check-config", tmp_path / "job.json")
        assert understood["strategy"] == answer["parallelization"]["strategy"]
    assert 30 < planned < 60
