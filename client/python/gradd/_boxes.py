"""Which elements of a whole parameter a rank holds."""

import math
from dataclasses import dataclass
from typing import Any

from ._errors import InvalidArgumentError
from ._shards import is_dtensor, local, which_shard


@dataclass(frozen=True)
class Box:
    """``size`` elements from ``start`` on, in each dimension of a tensor of the shape ``whole``."""

    whole: tuple[int, ...]
    start: tuple[int, ...]
    size: tuple[int, ...]

    @staticmethod
    def all_of(shape: Any) -> "Box":
        return Box(tuple(shape), (0,) * len(shape), tuple(shape))

    @staticmethod
    def read(lists: Any) -> "Box":
        return Box(*map(tuple, lists))

    def as_lists(self) -> list[list[int]]:
        return [list(self.whole), list(self.start), list(self.size)]

    @property
    def count(self) -> int:
        return math.prod(self.size)

    def overlap(self, other: "Box") -> "Box":
        start = tuple(map(max, self.start, other.start))
        ends = zip(self.start, self.size, other.start, other.size, start, strict=True)
        size = tuple(max(min(a + m, b + n) - first, 0) for a, m, b, n, first in ends)
        return Box(self.whole, start, size)

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Its index in a tensor that has only the outer box."""
        spans = zip(self.start, outer.start, self.size, strict=True)
        return tuple(slice(own - first, own - first + size) for own, first, size in spans)


def box_of(parameter: Any, name: str) -> Box:
    if not is_dtensor(parameter):
        if which_shard(parameter):
            raise InvalidArgumentError(
                f"parameter {name!r} is FSDP1's, which does not say what elements it has; use "
                'fully_shard, or the strategy "single"'
            )
        return Box.all_of(parameter.shape)
    mesh = parameter.device_mesh
    place = mesh.get_coordinate()
    if place is None:
        raise InvalidArgumentError(
            f"parameter {name!r} is on a mesh that lacks this rank; leave it out of this optimizer"
        )
    start, size = [0] * parameter.dim(), list(parameter.shape)
    left = list(zip(parameter.placements, place, mesh.shape, strict=True))
    known = all(hasattr(each, "dim") or each.is_replicate() for each, _, _ in left)
    left = [cut for cut in left if hasattr(cut[0], "dim")]
    # FSDP2 over tensor parallelism cuts what the later dimensions have left: it is "strided".
    pieces = [1] * parameter.dim()
    for placement, index, count in sorted(left, key=lambda cut: hasattr(cut[0], "split_factor")):
        dimension = placement.dim
        known &= getattr(placement, "split_factor", pieces[dimension]) == pieces[dimension]
        pieces[dimension] *= count
        step = -(-size[dimension] // count)  # as in torch.chunk
        before = min(index * step, size[dimension])
        start[dimension] += before
        size[dimension] = min(step, size[dimension] - before)
    box, own = Box(tuple(parameter.shape), tuple(start), tuple(size)), local(parameter)
    if not known or (box.size != own.shape and (box.count or own.numel())):
        raise InvalidArgumentError(
            f"parameter {name!r} has the placements {parameter.placements} and the local shape "
            f"{tuple(own.shape)}, which make no slice of it; use Shard and Replicate"
        )
    return box
