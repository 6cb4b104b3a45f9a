"""Finding a rare item with one reduction, so that the others need not pay for it. The graph may also rule it out."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.context import branches_are_cheap
from faithful_ops.onnx.editing import constant_of, is_weight, static_size
from faithful_ops.onnx.graph import op
from faithful_ops.onnx.patterns import made_by, sources
from faithful_ops.onnx.terms import Term

FEW_ITEMS = 2**10
"""Up to so many, careful work on every item takes about as long as a test and an If."""

_FROM_THE_FIRST = frozenset({
    "Abs", "Cast", "CastLike", "Ceil", "Expand", "Flatten", "Floor", "Gather", "GatherElements", "GatherND", "Identity",
    "MaxPool", "Neg", "ReduceMax", "ReduceMin", "Relu", "Reshape", "Round", "Sigmoid", "Slice", "Split", "Squeeze",
    "Tanh", "Tile", "Transpose", "Trilu", "Unsqueeze",
})  # fmt: skip
_FROM_ANY = frozenset({"Clip", "Concat", "Max", "Min", "Where"})
_LARGEST_CONSTANT, _FARTHEST = 2**16, 64


def may_be_many(x: ir.Value, few: int = FEW_ITEMS) -> bool:
    return (items := static_size(x)) is None or items > few


def is_worth_a_branch(*tensors: ir.Value) -> bool:
    return any(map(may_be_many, tensors)) and branches_are_cheap()


def _is_regular_number(x: ir.Value | None) -> bool:
    number = None if is_weight(x) else constant_of(x, most=1)
    return number is not None and bool((np.isfinite(number) & (number != 0)).all())


def _nan_sources(node: ir.Node) -> Sequence[ir.Value | None] | None:
    """The inputs that can hand it a NaN, or None if it may make one itself."""
    if node.op_type in _FROM_THE_FIRST:
        return node.inputs[:1]
    is_harmless = node.op_type in ("Add", "Sub", "Mul", "Div") and any(map(_is_regular_number, node.inputs))
    return node.inputs if is_harmless or node.op_type in _FROM_ANY else None


def may_hold_nan(x: ir.Value) -> bool:
    """False if the nodes before it rule that out, as for an image that was converted from bytes and scaled."""
    todo: list[ir.Value | None] = [x]
    for _ in range(_FARTHEST):
        if not todo:
            return False
        if (value := todo.pop()) is None or (value.dtype is not None and not value.dtype.is_floating_point()):
            continue
        node = value.producer()
        if not is_weight(value) and (items := constant_of(value, _LARGEST_CONSTANT)) is not None:
            if (items != items).any():
                return True
        elif node is None or node.domain or (earlier := _nan_sources(node)) is None:
            return True
        else:
            todo += earlier
    return True


def holds_small_integers(x: ir.Value) -> bool:
    """Whether it was converted from a mask or from bytes, or dequantised, so that every item is finite."""
    source = sources(x, ("Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"))[-1]
    is_dequantized = made_by(x, "DequantizeLinear", past=("Identity",)) is not None
    return is_dequantized or source.dtype in (ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.UINT8)


def finds_nan(x: ir.Value) -> ir.Value:
    """A scalar that a NaN in x makes true. So do infinities of both signs, but not a mask of -inf."""
    if x.shape and len(x.shape) > 1 and isinstance(length := x.shape[-1], int) and length >= 256:
        x = op.ReduceSum(x, [-1])  # Unlike one total, the sums of rows are shared among threads.
    return op.IsNaN(op.ReduceSum(x, keepdims=0))


def is_moderate(x: Term, limit: float = math.inf) -> Term:
    """A scalar that is false if an item is NaN or reaches the limit in size, and may be false for smaller ones."""
    return x.apply("ReduceSumSquare", keepdims=0) < limit * limit
