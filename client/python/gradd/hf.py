"""Hugging Face's Trainer on gradd."""

from typing import Any, Literal

import torch
import transformers

from ._errors import InvalidArgumentError
from ._job import Config
from ._optimizer import Optimizer
from ._rules import SGD, Adagrad, AdamW, Lion

_NAMESAKES: dict[str, type[Optimizer]] = {
    "adamw_torch": AdamW,
    "adamw_torch_fused": AdamW,
    "sgd": SGD,
    "adagrad": Adagrad,
}


class Trainer(transformers.Trainer):
    """A Trainer whose optimizer, and gradient clipping, run in the daemon.

    The optimizer's settings come from ``TrainingArguments``. ``job``, ``config`` and ``offload``
    are those of `gradd.AdamW`.
    """

    def __init__(
        self,
        *args: Any,
        job: str | None = None,
        config: Config | None = None,
        offload: bool | Literal["auto"] = "auto",
        **kwargs: Any,
    ) -> None:
        if not hasattr(transformers.Trainer, "_clip_grad_norm"):
            raise InvalidArgumentError(
                f"gradd.hf.Trainer cannot clip for transformers {transformers.__version__}; use "
                "5.17 or newer, or transformers.Trainer with a gradd optimizer"
            )
        super().__init__(*args, **kwargs)
        self._options = {"job": job, "config": config, "offload": offload}
        given = self.optimizer is not None or self.optimizer_cls_and_kwargs is not None
        if given and (job is not None or config is not None or offload != "auto"):
            raise InvalidArgumentError(
                "job=, config= and offload= are for the optimizer that gradd.hf.Trainer builds; "
                "pass them to your own optimizer instead"
            )
        self._prepared: Optimizer | None = None
        self._clips = False
        self._norm = torch.zeros(())

    def get_optimizer_cls_and_kwargs(  # type: ignore[override]
        self, args: transformers.TrainingArguments, model: Any = None
    ) -> tuple[Any, Any]:
        name = getattr(args.optim, "value", args.optim)
        if args.optim_args:
            raise InvalidArgumentError(
                f"gradd.hf.Trainer cannot honour optim_args={args.optim_args!r}; pass a gradd "
                "optimizer's class and arguments as optimizer_cls_and_kwargs"
            )
        if name == "lion_32bit":
            betas = (args.adam_beta1, args.adam_beta2)
            return Lion, {"lr": args.learning_rate, "betas": betas, **self._options}
        if name not in _NAMESAKES:
            raise InvalidArgumentError(
                f"gradd has no optimizer for optim={name!r}; use one of "
                f"{', '.join(_NAMESAKES)}, lion_32bit"
            )
        _, settings = transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
        return _NAMESAKES[name], settings | self._options

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        # Trainer drops its optimizer to start afresh, as for each trial of a search.
        if self.optimizer is None and self._prepared is not None and self._options["job"]:
            self._prepared.close()
        return super().create_optimizer(*args, **kwargs)

    def training_step(self, model: torch.nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)  # inside Accelerate's
        if optimizer is not self._prepared:
            self._prepare(optimizer, model)
        return super().training_step(model, *args, **kwargs)

    def _prepare(self, optimizer: object, model: torch.nn.Module) -> None:
        if not isinstance(optimizer, Optimizer):
            raise InvalidArgumentError(
                f"gradd.hf.Trainer was given a {type(optimizer).__name__} that is not gradd's; "
                "leave it out, or use transformers.Trainer"
            )
        if optimizer._session.parameters.accumulate or optimizer.last_step.loss_scale != 1:
            raise InvalidArgumentError(
                "Trainer accumulates gradients and scales the loss itself; set "
                "gradient_accumulation_steps and fp16 in TrainingArguments, not in config"
            )
        self._prepared = optimizer
        # The daemon can clip for Trainer only if it sees the same gradients, and has no norm yet.
        groups = optimizer.param_groups
        held = {id(p) for group in groups for p in group["params"] if p.requires_grad}
        trained = {id(p) for p in model.parameters() if p.requires_grad}
        self._clips = trained == held and optimizer.max_grad_norm is None
        optimizer.register_step_post_hook(self._report_norm)

    def _clip_grad_norm(self, model: torch.nn.Module) -> Any:
        if not self._clips or self._prepared is None:
            if self._releases():
                raise InvalidArgumentError(
                    "Trainer cannot clip gradients that gpu.release_gradients has freed; give the "
                    "optimizer every parameter that trains, and no max_grad_norm of its own"
                )
            return super()._clip_grad_norm(model)  # type: ignore[no-untyped-call]
        self._prepared.max_grad_norm = self.args.max_grad_norm
        return self._norm  # Trainer logs it after the step, which fills it in

    def _releases(self) -> bool:
        return self._prepared is not None and self._prepared._session.job.gpu.release_gradients

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        if grad_norm is None and self._releases():
            return self._norm
        return super()._get_grad_norm(model, grad_norm)  # type: ignore[no-untyped-call]

    def _report_norm(self, optimizer: Any, *_: object) -> None:
        norm = optimizer.last_step.grad_norm
        self._norm.fill_(float("nan") if norm is None else norm)
