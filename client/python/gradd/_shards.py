"""Parameters of which this rank has a shard: DTensors, as under FSDP2, and FSDP1's flat ones."""

from typing import Any

import torch

from ._errors import InvalidArgumentError
from ._launch import Launch


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The elements that are in this process."""
    return getattr(tensor, "_local_tensor", tensor)


def is_dtensor(tensor: torch.Tensor) -> bool:
    return local(tensor) is not tensor


def _is_flattened(parameter: torch.Tensor) -> bool:
    return any(getattr(parameter, mark, False) for mark in ("_is_flat_param", "_fsdp_flattened"))


def is_part(parameter: Any) -> bool:
    """Whether other ranks may have elements of it that this one lacks."""
    if not is_dtensor(parameter):
        return _is_flattened(parameter)
    cuts = zip(parameter.placements, parameter.device_mesh.shape, strict=True)
    return any(count > 1 and not placement.is_replicate() for placement, count in cuts)


def which_shard(parameter: Any) -> str:
    """In words, which tell it from every other of its shape. Empty for a plain parameter."""
    if _is_flattened(parameter):
        launch = Launch.find()
        return f"FSDP's shard {launch.rank} of {launch.world_size}"
    if not is_dtensor(parameter):
        return ""
    mesh = parameter.device_mesh
    cuts = zip(parameter.placements, mesh.get_coordinate() or (), mesh.shape, strict=False)
    parts = [
        f"shard {index} of {count} along dimension {placement.dim}"
        for placement, index, count in cuts
        if hasattr(placement, "dim")
    ]
    return " and ".join(parts) or "a whole replica"


def local_gradient(parameter: Any) -> torch.Tensor:
    """Like torch.optim, this first sums one that tensor parallelism has left partial."""
    gradient = parameter.grad
    if is_dtensor(gradient) and gradient.placements != parameter.placements:
        gradient = gradient.detach().redistribute(placements=parameter.placements)
    return local(gradient)


def spread_like(state: torch.Tensor, parameter: Any) -> torch.Tensor:
    """A shard's state as torch.optim has it, on the same memory."""
    if not is_dtensor(parameter):
        return state
    from torch.distributed.tensor import DTensor  # slow, and some builds of torch lack it
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    # from_local() would copy host memory to the mesh's GPU.
    meta = TensorMeta(parameter.shape, parameter.stride(), state.dtype)
    spec = DTensorSpec(parameter.device_mesh, parameter.placements, tensor_meta=meta)
    return DTensor(state, spec, requires_grad=False)


def is_cut_like(state: Any, parameter: Any) -> bool:
    """Whether `local_state` can take it."""
    return not is_dtensor(state) or (
        is_dtensor(parameter)
        and state.placements == parameter.placements
        and state.device_mesh.mesh.equal(parameter.device_mesh.mesh)
    )


def local_state(state: torch.Tensor, parameter: Any) -> torch.Tensor:
    """This rank's shard of a DTensor, or of a whole tensor."""
    if is_dtensor(parameter) and not is_dtensor(state):
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = parameter.device_mesh, parameter.placements
        state = distribute_tensor(state.detach(), mesh, placements, src_data_rank=None)
    return local(state)


def counts_elsewhere(parameter: Any, name: str) -> bool:
    """Whether another rank adds these elements to the norm of a sharded model's gradient."""
    world_size = Launch.find().world_size
    if _is_flattened(parameter):
        cause = "is FSDP1's, which does not say who else has its elements"
    elif not is_dtensor(parameter):
        cause = "is not a DTensor as others are, so other ranks may or may not have its elements"
    elif parameter.device_mesh.size() != world_size:
        cause = f"is on a mesh of only {parameter.device_mesh.size()} of the {world_size} ranks"
    else:
        places = zip(parameter.placements, parameter.device_mesh.get_coordinate(), strict=True)
        return any(index and placement.is_replicate() for placement, index in places)
    raise InvalidArgumentError(
        f"max_grad_norm, precision.loss_scale and sparse.enabled need the whole model's norm, but "
        f"parameter {name!r} {cause}; "
        'use the strategy "hybrid", or leave them out and clip and scale with torch\'s own tools'
    )
