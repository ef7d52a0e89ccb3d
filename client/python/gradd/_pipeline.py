"""Cutting a model into the stages of a plan, with torch.distributed.pipelining."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ._errors import InvalidArgumentError, UnsupportedError
from ._plan import Plan
from ._plan.example import Example, restoring


def _arguments(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(batch, Mapping):
        return (), dict(batch)
    return tuple(batch) if isinstance(batch, list | tuple) else (batch,), {}


@dataclass(frozen=True)
class PipelinePart:
    """One rank's stage."""

    module: nn.Module
    """Its parameters have the whole model's names."""
    tied: list[tuple[str, ...]] | None
    """For the optimizer's ``tied=``."""
    replica: int
    """The stages of one replica take the same batches."""
    batch_size: int
    """Of one replica, with all of its micro-batches."""
    stage: Any
    schedule: Any

    def run(self, inputs: Any, target: torch.Tensor) -> torch.Tensor | None:
        """Forward and backward of a whole batch. The last stage gets its mean loss."""
        if len(target) != self.batch_size:
            raise InvalidArgumentError(
                f"the stages were cut for batches of {self.batch_size}, but this one has "
                f"{len(target)}; give the loader that batch_size, and drop_last=True"
            )
        arguments, keywords = _arguments(inputs) if self.stage.is_first else ((), {})
        losses: list[torch.Tensor] = []
        if "return_outputs" in inspect.signature(self.schedule.step).parameters:
            keywords["return_outputs"] = False  # or the last stage keeps every micro-batch's
        self.schedule.step(*arguments, target=target, losses=losses, **keywords)
        return torch.stack(losses).detach().mean() if losses else None


def _mend_aliases(stage: nn.Module, parameter: nn.Parameter, aliases: list[str]) -> None:
    """torch gives a stage copies of a tied parameter, some under names that it never reads."""
    read = {
        f"{prefix}.{node.target}".lstrip(".")
        for prefix, module in stage.named_modules()
        for node in getattr(getattr(module, "graph", None), "nodes", ())
        if node.op == "get_attr"
    }
    for name in dict(stage.named_parameters(remove_duplicate=False)).keys() & aliases:
        path, _, leaf = name.rpartition(".")
        setattr(stage.get_submodule(path), leaf, parameter if name in read else None)


def _ties(model: nn.Module, stages: list[nn.Module]) -> list[tuple[str, ...]] | None:
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    for parameter, aliases in names.items():
        for stage in stages if aliases[1:] else ():
            _mend_aliases(stage, parameter, aliases)
    held = [dict(stage.named_parameters()) for stage in stages]
    ties = []
    for aliases in names.values():
        own = [name for stage in held for name in aliases if name in stage]
        if len(set(own)) < len(own):
            raise UnsupportedError(
                f"parameter {own[0]!r} is used by two stages under one name; let the second "
                "module that uses it hold it too, or split the model yourself"
            )
        if own[1:]:
            ties.append(tuple(own))
    return ties or None


def _check(plan: Plan) -> None:
    layout = plan.parallelization
    if used := {"gradient_checkpointing", "activation_compression"} & {*plan.memory_strategy}:
        raise UnsupportedError(
            f"the plan has {min(used)}, which traced stages cannot; rule it out in the plan's "
            "config=, or split the model yourself and use gradd.activations"
        )
    if layout["strategy"] not in ("pipeline_parallel", "hybrid") or layout["tensor_ranks"] > 1:
        raise InvalidArgumentError(
            f"the plan is {layout['strategy']}, with {layout['stages']} stage(s) and tensors on "
            f'{layout["tensor_ranks"]} rank(s); plan with strategies=["pipeline_parallel"], or '
            "split the model yourself"
        )
    ranks = layout["replicas"] * layout["stages"]
    if not dist.is_initialized() or dist.get_world_size() != ranks:
        raise InvalidArgumentError(
            f"the plan is for {ranks} ranks; start as many, and call init_process_group() first"
        )


def split_pipeline(
    model: nn.Module,
    example_inputs: Any,
    plan: Plan,
    loss: Callable[[Any, torch.Tensor], torch.Tensor],
) -> PipelinePart:
    """On every rank: its stage of the plan, and a schedule with the plan's micro-batches.

    ``example_inputs`` is what the model is called with, and ``loss(output, target)`` a
    micro-batch's mean. The model must be one that torch.export can trace.
    """
    from torch.distributed import pipelining  # slow, and some builds of torch lack it

    layout = plan.parallelization
    _check(plan)
    count, micro_batches = layout["stages"], layout["micro_batches"]
    device = next(model.parameters()).device
    example = Example(example_inputs, None).resized(plan.batch_size, lambda it: it.to(device))
    points = dict.fromkeys(layout["split_points"], pipelining.SplitPoint.BEGINNING)
    with restoring(model):  # torch leaves its marks on the modules
        pipe = pipelining.pipeline(model, *_arguments(example), split_spec=points)
    tied = _ties(model, [pipe.get_stage_module(index) for index in range(count)])

    replica, index = divmod(dist.get_rank(), count)
    every = (list(range(first, first + count)) for first in range(0, dist.get_world_size(), count))
    groups = [dist.new_group(ranks) for ranks in every]
    stage = pipe.build_stage(index, device, groups[replica])
    kind = pipelining.Schedule1F1B if micro_batches >= count else pipelining.ScheduleGPipe
    schedule = kind(stage, micro_batches, loss_fn=loss)
    return PipelinePart(
        stage.submod, tied, replica, micro_batches * plan.batch_size, stage, schedule
    )
