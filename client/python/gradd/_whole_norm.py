"""The gradient's norm, and whether it is finite, when each rank has only shards of it."""

from ._errors import InvalidArgumentError
from ._job import setting
from ._launch import Launch
from ._session import Session


def prepare(session: Session, config: bytes, *, clips: bool) -> None:
    """Before a step, on every rank."""
    if not session.parameters.has_shards or Launch.find().world_size == 1:
        return
    scales = str(setting(config, "precision", "lossscale") or "none").lower() != "none"
    if clips or scales or session.job.progress.sparse:
        raise InvalidArgumentError(
            "max_grad_norm, precision.loss_scale and sparse.enabled need the whole model's norm; "
            "leave them out, and clip and scale with torch's own tools"
        )
