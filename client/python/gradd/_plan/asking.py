"""gradd.plan: trace the model, ask the planner, rehearse its choice, and ask again."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from .. import _random
from .._config import Config, given, plain, read_config, strategy_of
from .._errors import InvalidArgumentError
from .._launch import Launch
from .._muon_groups import muon_groups
from .._shards import which_shard
from .answer import Json, Plan, ask
from .example import Example, Loss
from .facts import describe_matrices, describe_parameters, describe_process
from .ranks import Ranks
from .rehearsal import Rehearsals
from .tracing import trace

_MOST_REHEARSALS = 5
# Activations that fit a CPU's caches, and a runner-up that is too far behind for that to help.
_CACHED_BYTES, _HOPELESS = 64 << 20, 1.2


def _check(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise InvalidArgumentError(
            f"model must be a torch.nn.Module, not {type(model).__name__}; pass the model first"
        )
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise InvalidArgumentError("plan the model itself, before it is wrapped")
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise InvalidArgumentError(f"parameter {name!r} is lazy; run the model once first")
        if shard := which_shard(parameter):
            raise InvalidArgumentError(f"parameter {name!r} is {shard}; plan before it is sharded")


def _describe_model(
    model: nn.Module, rule: object, strategies: str | list[str], config: bytes
) -> Json:
    has_batch_norm = any(isinstance(it, nn.modules.batchnorm._BatchNorm) for it in model.modules())
    facts = describe_parameters(model.parameters()) | {"least_batch": 2 if has_batch_norm else 1}
    asked = strategies.replace(",", " ").split() if isinstance(strategies, str) else strategies
    may_split = plain("model_parallel") in [*map(plain, asked), strategy_of(config)]
    if may_split and facts["device"] == "cpu":  # which it is on only until it is split
        facts["device"] = "auto"
    if str(rule).lower() == "muon":
        facts |= describe_matrices(muon_groups(model))
    return facts


@contextlib.contextmanager
def _keeping_random_state() -> Iterator[None]:
    saved = _random.save()
    try:
        yield
    finally:
        _random.load(saved)


@_keeping_random_state()
def plan(
    model: nn.Module,
    example_batch: Any,
    *,
    batch: int | None = None,
    loss: Loss | None = None,
    optimizer: str | type[torch.optim.Optimizer] = "AdamW",
    config: Config | None = None,
    allow: Iterable[str] = (),
    strategies: Iterable[str] = (),
    cluster: Config | None = None,
    rehearse: bool = True,
) -> Plan:
    """How to train the model fastest in the memory that is free. See docs/planning.md.

    ``batch`` is the samples to an update over all ranks; by default, the example's on each.
    ``loss(model, example_batch)`` runs the forward pass. What ``config`` sets is kept. Under a
    launcher every rank calls this, unless ``cluster`` says how many nodes there are.

    Raises `FullError`, which says what is short, if nothing fits.
    """
    _check(model)
    example = Example(example_batch, loss)
    kept, described = read_config(config), read_config(cluster)
    settings = _parse(kept, "config"), _parse(described, "cluster")
    is_elsewhere = given(described, "nodes") is not None
    ranks = Ranks(Launch(0, 1) if is_elsewhere else Launch.find(), kept)
    strategies = strategies if isinstance(strategies, str) else list(strategies)
    rule = getattr(optimizer, "__name__", optimizer)
    facts = _describe_model(model, rule, strategies, kept)
    device = next(it.device for it in model.parameters() if it.requires_grad)
    is_real = not any(it.is_meta for it in model.parameters())
    device = device if is_real else torch.device("cpu")

    size = max(ranks.gather(lambda: example.size))
    most = batch // ranks.launch.world_size if isinstance(batch, int) else size
    traced = ranks.gather(lambda: trace(model, example, facts["least_batch"], most, device))
    parts, blocks, written = traced[0]
    rehearsals = Rehearsals(model, example, device, written, ranks.launch.world_size == 1)
    processes = ranks.gather(lambda: describe_process(model.parameters(), rehearsals.before))
    facts |= max(processes, key=lambda it: it["trainer_bytes"]) | {"parts": parts, "rehearsals": []}
    probe, nodes = ranks.survey()
    if is_elsewhere or given(described, "ranks_per_node") is not None:
        nodes = {} if is_elsewhere else {"nodes": nodes["nodes"]}
    request = {
        "model": facts,
        "probe": probe,
        "cluster": nodes | settings[1],
        "config": settings[0],
        "optimizer": rule,
        "allow": allow if isinstance(allow, str) else list(allow),
        "strategies": strategies,
        "batch": batch,
        "batch_per_rank": size,
    }
    room = 0.8 * probe["memory"]["available_bytes"] / nodes.get("ranks_per_node", 1)
    while True:
        answer = ask(request)
        left = _MOST_REHEARSALS - len(facts["rehearsals"]) if rehearse and is_real else 0
        if not (wanted := _next_to_rehearse(answer, left, device.type == "cpu", room)):
            return Plan.of(answer, blocks)
        _rehearse(ranks, rehearsals, wanted, facts)


def _next_to_rehearse(answer: Json, left: int, on_cpu: bool, room: float) -> Json | None:
    """The best plan. After it, a close one with a smaller micro-batch, which a CPU may run faster
    than the cost model knows, since it misses its caches less and takes fewer new pages."""
    if not left or (on_cpu and answer["activation_bytes"] > room):
        return None
    if "rehearse" in answer:
        return answer
    # The last is kept for whichever plan is the best by then.
    if left == 1 or not on_cpu or answer["activation_bytes"] < _CACHED_BYTES:
        return None
    smaller = (
        it
        for it in answer["runners_up"]
        if it["batch_size"] < answer["batch_size"]
        and it["activation_bytes"] < answer["activation_bytes"]
        and it["step_seconds"] < _HOPELESS * answer["step_seconds"]
    )
    nearest: Json = next(smaller, {})
    return nearest if answer["rehearsed"] and "rehearse" in nearest else None


def _parse(text: bytes, name: str) -> Json:
    try:
        found = json.loads(text or "{}")
    except ValueError as cause:
        raise InvalidArgumentError(f"{name} is not JSON: {cause}") from None
    if not isinstance(found, dict):
        raise InvalidArgumentError(f"{name} must be a JSON object, not {found!r:.80}")
    return found


def _rehearse(ranks: Ranks, rehearsals: Rehearsals, answer: Json, facts: Json) -> None:
    """On all ranks at once, as they will train. The slowest and the largest count."""

    def run() -> Json:
        result = rehearsals.run(answer["rehearse"], answer["config"])
        return result | {
            "sparse_elements": rehearsals.sparse_elements,
            "touched_elements": rehearsals.touched_elements,
        }

    results = ranks.gather(run)
    worst = {key: max(result[key] for result in results) for key in results[0]}
    facts |= {key: worst.pop(key) for key in ("sparse_elements", "touched_elements")}
    worst["seconds"] = (
        worst["seconds"] or answer["seconds"]["passes"] / answer["accumulation_steps"]
    )
    facts["rehearsals"].append(worst)
