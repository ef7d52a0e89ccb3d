"""The format of ``state_dict()``: torch.optim's, with the job's progress under one more key."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ._errors import InvalidArgumentError
from ._native import Progress
from ._parameters import Group

KEY = "gradd"
VERSION = 1
_PROGRESS = {
    "completed_steps": int,
    "completed_updates": int,
    "loss_scale": float,
    "good_updates": int,
    "accumulated_steps": int,
    "accumulated_overflow": bool,
}


def pack(groups: list[Group], entries: Mapping[Any, Any], progress: Progress) -> dict[str, Any]:
    numbers: dict[int, int] = {}
    packed, count = [], 0
    for group in groups:
        for parameter in group["params"]:
            numbers.setdefault(id(parameter), count)
            count += 1
        packed.append({**group, "params": [numbers[id(p)] for p in group["params"]]})
    return {
        "state": {numbers.get(id(key), key): entry for key, entry in entries.items() if entry},
        "param_groups": packed,
        KEY: {"version": VERSION} | {name: getattr(progress, name) for name in _PROGRESS},
    }


@dataclass
class Unpacked:
    groups: list[Group]  # the saved settings with the optimizer's own parameters
    entries: dict[Any, dict[str, Any]]  # for every parameter; empty if none was saved
    others: dict[Any, Any]  # state that belongs to no parameter


def unpack(saved: Mapping[str, Any], groups: list[Group]) -> Unpacked:
    if not (isinstance(saved, Mapping) and {"state", "param_groups"} <= saved.keys()):
        raise InvalidArgumentError(
            'this is not an optimizer\'s state_dict(): it needs "state" and "param_groups"'
        )
    sizes = [len(group["params"]) for group in groups]
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    if sizes != saved_sizes:
        raise InvalidArgumentError(
            f"the saved parameter groups have the sizes {saved_sizes}, but this optimizer's have "
            f"{sizes}; build it as the saved one was built"
        )
    result = Unpacked([], {}, dict(saved["state"]))
    for group, saved_group in zip(groups, copy.deepcopy(saved["param_groups"]), strict=True):
        for key, parameter in zip(saved_group["params"], group["params"], strict=True):
            result.entries[parameter] = dict(saved["state"].get(key, {}))
            result.others.pop(key, None)
        names = {"param_names": group["param_names"]} if "param_names" in group else {}
        result.groups.append(names | saved_group | {"params": group["params"]})
    return result


def unpack_progress(saved: Mapping[str, Any], loss_scale: float) -> Progress:
    """The saved progress. torch.optim keeps none, so there it is the highest step count."""
    own = saved.get(KEY)
    if own is None:
        entries = [entry for entry in saved["state"].values() if isinstance(entry, Mapping)]
        steps = int(max((float(entry.get("step") or 0) for entry in entries), default=0))
        return Progress(completed_steps=steps, completed_updates=steps, loss_scale=loss_scale)
    if own.get("version") != VERSION:
        raise InvalidArgumentError(
            f"the state was saved in format {own.get('version')!r}, and this gradd reads format "
            f"{VERSION}; upgrade gradd"
        )
    for name, kind in _PROGRESS.items():
        if not isinstance(own.get(name), kind) or own[name] < 0:
            raise InvalidArgumentError(f"the saved {name} is {own.get(name)!r}; is it damaged?")
    return Progress(**{name: own[name] for name in _PROGRESS})
