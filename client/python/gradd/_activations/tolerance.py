"""Which saved tensors may be quantised: autograd's graph says what each one was saved for.

Only what is listed here is quantised. Everything else is exact, such as the results of log-softmax,
square roots and exponentials, divisors, statistics, and whatever a custom function saves.
"""

import enum
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch

Node = Any  # torch.autograd.graph.Node, with members that torch does not declare


class Tolerance(enum.IntEnum):
    """A lower one is stricter."""

    EXACT = 0
    MASK = 1
    """It is encoded only if that loses nothing."""
    SCORES = 2
    """Fused attention takes the exponential of these, so their errors must be small, absolutely."""
    SENSITIVE = 3
    """Per byte, its errors disturb the gradients most."""
    NOISE = 4


# By what is saved, the operations whose backward is linear in it, or smooth and bounded.
_TOLERANT = {
    "self": "Mm Bmm GroupedMm Mul Div Gelu Silu Mish Elu Glu Softplus Hardswish Var VarMean "
    "AvgPool2D AvgPool3D AdaptiveAvgPool2D AdaptiveAvgPool3D MaxPool2DWithIndices "
    "MaxPool3DWithIndices",
    "other": "Mul",
    "mat1": "Addmm",
    "mat2": "Mm Bmm GroupedMm Addmm",
    "batch1": "Baddbmm",
    "batch2": "Baddbmm",
    "tensor1": "Addcmul",
    "tensor2": "Addcmul",
    "input": "Linear Convolution NativeGroupNorm NativeBatchNorm CudnnBatchNorm "
    "BatchNormWithUpdate BatchNormNoUpdate",
    "result": "Relu Tanh Sigmoid Softmax SafeSoftmax",
}
_ATTENTION = {
    "query": Tolerance.SCORES,
    "key": Tolerance.SCORES,
    "value": Tolerance.SENSITIVE,
    "output": Tolerance.SENSITIVE,
}
_NORMS = ("NativeLayerNormBackward0", "FusedRmsNormBackward0")
_POWERS = {2: Tolerance.SENSITIVE, 3: Tolerance.NOISE}  # as in a norm, and as in GELU
# A product that widens this much is a vocabulary's logits, whose weights have a large gradient.
_HEAD_WIDENS = 16

# These bring data in, so their result is not a form of their weights.
_MIXERS = ("Addmm", "Mm", "Bmm", "Convolution", "Embedding", "Index", "Linear", "Gather")
_DEEPEST_WEIGHT = 8
_RAW = "_raw_saved_"


def _tolerance(node_name: str, slot: str) -> Tolerance:
    if node_name.startswith("ScaledDotProduct"):
        return _ATTENTION.get(slot, Tolerance.EXACT)
    if node_name in _NORMS and slot == "input":
        return Tolerance.SENSITIVE
    tolerant = node_name.removesuffix("Backward0") in _TOLERANT.get(slot, "").split()
    return Tolerance.NOISE if tolerant else Tolerance.EXACT


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> tuple[tuple[str, Tolerance], ...]:
    names = (name for name in dir(kind) if name.startswith(_RAW))
    return tuple((name, _tolerance(kind.__name__, name.removeprefix(_RAW))) for name in names)


def can_inspect() -> bool:
    return hasattr(torch._C._autograd.SavedTensor, "data")


def finished_parents(node: Node) -> Iterator[Node | None]:
    """Its nearest ancestors that have saved all that they will, even if it has not."""
    for parent, _ in node.next_functions:
        if type(parent).__name__ == "CopySlices":  # the same operation, in place on a view
            yield from (grandparent for grandparent, _ in parent.next_functions)
        else:
            yield parent


def saved_by(node: Node) -> Iterator[tuple[object, Tolerance, bool]]:
    """What a pack hook returned for each saved tensor; and whether that may be a mask."""
    node = getattr(node, "_wrapped_node", node)  # of an operation in place on a view
    kind: type = type(node)
    for slot, tolerance in _slots(kind):
        if kind.__name__ == "PowBackward0":
            tolerance = _POWERS.get(node._saved_exponent, Tolerance.EXACT)
        elif kind.__name__ in ("MmBackward0", "AddmmBackward0"):
            inner, outer = node._saved_mat2_sym_sizes or (1, 1)  # empty if it needs no gradient
            tolerance = Tolerance.SENSITIVE if outer >= _HEAD_WIDENS * inner else tolerance
        try:
            raw = getattr(node, slot)
        except RuntimeError:  # backward has been through this node
            return
        for saved in raw if isinstance(raw, tuple | list) else (raw,):
            if saved is not None:
                yield saved.data, tolerance, kind.__name__ == "MulBackward0"


def _weights_behind(node: Node, depth: int) -> float | None:
    """The elements of the parameters that its result is made of; None if it has other sources."""
    name = type(node).__name__
    if name == "AccumulateGrad":
        return int(node.variable.numel()) if isinstance(node.variable, torch.nn.Parameter) else None
    if depth == 0 or name.startswith(_MIXERS):
        return None
    total = 0.0
    for parent, _ in node.next_functions:
        if (elements := 0 if parent is None else _weights_behind(parent, depth - 1)) is None:
            return None
        total += elements
    return math.inf if name == "ExpandBackward0" else total


def is_form_of_weights(tensor: torch.Tensor) -> bool:
    """Whether it is parameters that were only cast, scaled, normalised or rearranged.

    The graph does not show data that need no gradient, but those make a result larger.
    """
    elements = None if tensor.grad_fn is None else _weights_behind(tensor.grad_fn, _DEEPEST_WEIGHT)
    return elements is not None and tensor.numel() <= elements
