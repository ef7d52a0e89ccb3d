"""A sparse gradient, as libgradd takes it. The daemon checks its indices and sums its repeats."""

import math
from dataclasses import dataclass

import torch

from . import _native
from ._memory import Layout


@dataclass(frozen=True)
class Rows:
    tensor: int  # its number in the job
    indices: torch.Tensor  # both contiguous, and in host memory
    values: torch.Tensor

    @staticmethod
    def of(gradient: torch.Tensor, tensor: int, layout: Layout) -> "Rows":
        indices, values = gradient._indices(), gradient._values()
        inner = range(gradient.sparse_dim(), gradient.dim())
        if layout.order[inner.start :] != list(inner):
            indices = _index_each_element(indices, values.shape[1:])
        return Rows(tensor, indices.cpu().contiguous(), values.cpu().resolve_neg().contiguous())

    def to_native(self) -> _native.Rows:
        """It points into the tensors, which must outlive it."""
        dimensions, count = self.indices.shape
        values = self.values
        return _native.Rows(
            self.tensor,
            dimensions,
            count,
            self.indices.data_ptr(),
            values.data_ptr(),
            values.nbytes,
        )


def _index_each_element(indices: torch.Tensor, row: torch.Size) -> torch.Tensor:
    """For a parameter whose rows are scattered in memory, such as a transposed one."""
    width = math.prod(row)
    within = torch.stack(torch.unravel_index(torch.arange(width, device=indices.device), row))
    return torch.cat([indices.repeat_interleave(width, dim=1), within.repeat(1, indices.shape[1])])
