"""The optimizers. Each takes the arguments and defaults of its torch.optim namesake."""

from types import MappingProxyType
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from ._errors import InvalidArgumentError
from ._optimizer import Optimizer, Options
from ._parameters import Group

Number = float | Tensor


def _defaults(arguments: dict[str, Any]) -> Group:
    """A constructor's own arguments, from its ``locals()``, as its groups' defaults."""
    others = ("self", "params", "options", "__class__")
    return {name: value for name, value in arguments.items() if name not in others}


class Adam(Optimizer):
    """torch.optim.Adam, in the daemon."""

    _rule = "adam"
    _hypers = (
        "lr",
        "betas",
        "eps",
        "weight_decay",
        "amsgrad",
        "maximize",
        "decoupled_weight_decay",
    )
    _slots = MappingProxyType({"exp_avg": None, "exp_avg_sq": None, "max_exp_avg_sq": "amsgrad"})

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, _defaults(locals()), options)


class AdamW(Adam):
    """torch.optim.AdamW, in the daemon."""

    _rule = "adamw"

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, **_defaults(locals()), decoupled_weight_decay=True, **options)

    def _values(self, group: Group) -> dict[str, float]:
        values = super()._values(group)
        if not values.pop("decoupled_weight_decay"):
            raise InvalidArgumentError(
                "AdamW always decouples weight decay; for decoupled_weight_decay=False use Adam"
            )
        return values

    def _loaded_overrides(self) -> Group:
        return super()._loaded_overrides() | {"decoupled_weight_decay": True}


class SGD(Optimizer):
    """torch.optim.SGD, in the daemon."""

    _rule = "sgd"
    _hypers = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")
    _slots = MappingProxyType({"momentum_buffer": "momentum"})
    _lists_step = False

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Number = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        if nesterov and not momentum:
            raise InvalidArgumentError("nesterov needs a momentum above 0")
        super().__init__(params, _defaults(locals()), options)


class Adagrad(Optimizer):
    """torch.optim.Adagrad, in the daemon."""

    _rule = "adagrad"
    _hypers = ("lr", "lr_decay", "weight_decay", "eps", "maximize")
    _slots = MappingProxyType({"sum": None})

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, _defaults(locals()), options)

    def _values(self, group: Group) -> dict[str, float]:
        # torch.optim starts every group from the constructor's value, not from the group's.
        start = float(self.defaults["initial_accumulator_value"])
        return super()._values(group) | {"initial_accumulator_value": start}


class Lion(Optimizer):
    """Lion (Chen et al., 2023): the sign of an interpolated momentum, with decoupled decay."""

    _rule = "lion"
    _hypers = ("lr", "betas", "weight_decay", "maximize")
    _slots = MappingProxyType({"exp_avg": None})

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-4,
        betas: tuple[Number, Number] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, _defaults(locals()), options)
