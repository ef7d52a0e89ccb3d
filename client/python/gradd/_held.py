"""State of which this rank holds a part, or none, while other ranks hold the rest."""

import torch

from ._binding import Binding
from ._codes import BLOCK, Codes


def _fetch(binding: Binding, name: str, count: int) -> torch.Tensor:
    buffer = binding.find(name)
    assert buffer
    flat = torch.empty(count, dtype=buffer.dtype, device="cpu")
    binding.job.call("read_whole", binding.number, name.encode(), flat.data_ptr(), flat.nbytes)
    return flat


def fetch_whole(binding: Binding, name: str) -> torch.Tensor | Codes:
    """A copy of all of it, as it is stored."""
    layout = binding.declared.layout
    with torch.inference_mode(False):
        flat = _fetch(binding, name, layout.count)
        if flat.dtype is not torch.uint8:
            return flat.as_strided_(layout.shape, layout.stride)
        scales = _fetch(binding, f"{name}_scales", -(-layout.count // BLOCK))
        return Codes(binding, name, whole=(flat, scales))


def read_whole(binding: Binding, name: str) -> torch.Tensor:
    """A copy of all of it, as ``state_dict()`` gives it."""
    whole = fetch_whole(binding, name)
    with torch.inference_mode(False):
        return whole.view(whole.read()) if isinstance(whole, Codes) else whole


def own_part(binding: Binding, whole: torch.Tensor) -> torch.Tensor:
    """Of a whole tensor, the elements that this rank holds, in their order in memory."""
    if binding.held.start == binding.held.stop:
        return whole.new_empty(0)
    return whole.permute(binding.declared.layout.order).reshape(-1)[binding.held]
