"""A tensor that is held by reference."""

import torch

from .._errors import Error


class Held:
    """Autograd does not look for changes in place to what a hook has saved, so this does."""

    __slots__ = ("_version", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.detach()  # or a saved result would keep its own node alive
        self._version = tensor._version

    @property
    def is_intact(self) -> bool:
        return bool(self.tensor._version == self._version)

    @property
    def is_in_use(self) -> bool:
        """Whether another tensor has its storage. This one and the storage's object count two."""
        return bool(torch._C._storage_Use_Count(self.tensor.untyped_storage()._cdata) > 2)

    def get(self) -> torch.Tensor:
        if not self.is_intact:
            raise changed_in_place()
        return self.tensor


def changed_in_place() -> Error:
    return Error(
        "a tensor that backward needs was modified by an inplace operation after it was saved; "
        "torch.autograd.set_detect_anomaly(True) shows the operation that saved it"
    )
