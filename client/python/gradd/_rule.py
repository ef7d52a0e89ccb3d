"""What the package must know about one of the daemon's update rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ._errors import InvalidArgumentError

Group = dict[str, Any]

_ALL_SLOTS = frozenset({"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "sum"})
# Settings that say how an optimizer runs rather than what it computes.
_IN_PROCESS = ("capturable", "differentiable")


@dataclass(frozen=True)
class Rule:
    name: str
    numbers: tuple[str, ...]  # a group's keys; "betas" stands for beta1 and beta2
    flags: tuple[str, ...]  # more keys, which an old state_dict() may lack
    slots: Mapping[str, str | None]  # the state, each with the option that needs it, if any
    implied: Mapping[str, bool] = field(default_factory=dict)  # keys that can have one value only
    lists_step: bool = True
    step_is_int: bool = False  # in the namesake's state_dict(), where others have a tensor
    takes_dense: bool = True
    starts_listed: bool = False  # whether the namesake has state before its first step
    # The rules that a group has instead if it sets one of these keys, for good.
    others: Mapping[str, "Rule"] = field(default_factory=dict)

    @property
    def foreign_slots(self) -> frozenset[str]:
        return _ALL_SLOTS.difference(self.slots)

    def keys_of_others(self, group: Group) -> Group:
        """The group's hyperparameters that no constructor has."""
        chosen = (other for key, other in self.others.items() if group.get(key))
        return {name: group.get(name) for other in chosen for name in other.numbers}

    def start(self, defaults: Group) -> float | None:
        """Adagrad's first sum. torch.optim takes it from the constructor, not from a group."""
        if "sum" not in self.slots:
            return None
        try:
            return float(defaults["initial_accumulator_value"])
        except (TypeError, ValueError, RuntimeError):
            raise InvalidArgumentError("initial_accumulator_value must be a number") from None

    def values(self, group: Group) -> dict[str, float]:
        """A group's hyperparameters, under the daemon's names."""
        values = {}
        for key in self.numbers + self.flags:
            try:
                if key == "betas":
                    values["beta1"], values["beta2"] = map(float, group[key])
                else:
                    values[key] = float(group[key])
            except (KeyError, TypeError, ValueError, RuntimeError):
                wanted = "two numbers" if key == "betas" else "a number"
                raise InvalidArgumentError(
                    f"{key} must be {wanted}, not {group.get(key)!r}"
                ) from None
        for key in _IN_PROCESS:
            if group.get(key):
                raise InvalidArgumentError(
                    f"a step in another process is not {key}; leave it False, or use torch.optim"
                )
        if "max_grad_norm" in group:
            raise InvalidArgumentError(
                "max_grad_norm is over all groups together; pass it to the optimizer instead"
            )
        for key, value in self.implied.items():
            if group.get(key, value) != value:
                raise InvalidArgumentError(
                    f"{self.name} always has {key}={value}; use another of gradd's optimizers"
                )
        return values

    def adopt(self, saved: Group, defaults: Group) -> Group:
        """The group that a saved one becomes."""
        if missing := [key for key in self.numbers if key not in saved]:
            raise InvalidArgumentError(
                f"a saved parameter group lacks {', '.join(missing)}; is it from another kind of "
                "optimizer?"
            )
        in_daemon = {key: False for key in _IN_PROCESS if key in defaults}
        return {**defaults, **saved, **in_daemon, **self.implied}
