"""Telling activations from weights, and counting their bytes."""

import itertools
from collections.abc import Iterable

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .tolerance import is_form_of_weights


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its storage, sizes and strides say all that there is to say of it."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not tensor._is_zerotensor()
    )


def storage_of(tensor: torch.Tensor) -> int:
    """Unique for as long as the storage, or a StorageWeakRef to it, lives."""
    return int(tensor.untyped_storage()._cdata)


class Tally:
    """The bytes of the storages that were added, each counted once."""

    def __init__(self, weights: Iterable[torch.Tensor] = ()) -> None:
        self.bytes = 0
        self._weights = {
            storage_of(weight): StorageWeakRef(weight.untyped_storage())
            for weight in weights
            if is_plain(weight)
        }
        self._counted: dict[int, StorageWeakRef] = {}

    @staticmethod
    def of(model: torch.nn.Module) -> "Tally":
        return Tally(itertools.chain(model.parameters(), model.buffers()))

    @staticmethod
    def without(given: Iterable[torch.Tensor]) -> "Tally":
        """One that does not count ``given``."""
        tally = Tally()
        for tensor in filter(is_plain, given):
            tally.add(tensor)
        tally.bytes = 0
        return tally

    def is_activation(self, tensor: torch.Tensor) -> bool:
        if not is_plain(tensor) or isinstance(tensor, torch.nn.Parameter):
            return False
        return storage_of(tensor) not in self._weights and not is_form_of_weights(tensor)

    def add(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage._cdata not in self._counted:
            self._counted[storage._cdata] = StorageWeakRef(storage)
            self.bytes += storage.nbytes()
