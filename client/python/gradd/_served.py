"""Loading the state that parameter servers without a trainer hold. Only rank 0 sends it."""

import torch

from ._binding import Binding
from ._codes import Codes


def _send(binding: Binding, name: str, flat: torch.Tensor) -> None:
    binding.job.call("write_served", binding.number, name.encode(), flat.data_ptr(), flat.nbytes)


def write_array(binding: Binding, name: str, whole: torch.Tensor) -> None:
    """``whole`` has the parameter's shape, or is one value for every element."""
    layout, buffer = binding.declared.layout, binding.buffer(name)
    flat = whole.detach().expand(layout.shape).permute(layout.order).reshape(-1)
    if not buffer.is_coded:
        _send(binding, name, flat.to("cpu", buffer.dtype).contiguous())
        return
    codes, scales = Codes(binding, name).encode(flat.to("cpu", torch.float32).contiguous())
    _send(binding, name, codes)
    _send(binding, f"{name}_scales", scales)
