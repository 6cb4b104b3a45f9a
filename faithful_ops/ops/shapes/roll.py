"""`roll`, which `fftshift` comes down to."""

from collections.abc import Sequence

import onnx_ir as ir

from faithful_ops.onnx.context import context
from faithful_ops.onnx.graph import const, op, rank_of
from faithful_ops.onnx.sizes import Size, cut, ints, reshape, size
from faithful_ops.registry import kernel


def _rolled(x: ir.Value, axis: int, shift: Size, length: Size) -> ir.Value:
    if isinstance(shift, int) and isinstance(length, int):
        split: Size = -shift % max(length, 1)
    else:
        split = op.Mod(op.Neg(ints(shift)), op.Max(ints(length), const([1])))
    return op.Concat(cut(x, axis, split), cut(x, axis, 0, split), axis=axis)


@kernel(
    "aten::roll",
    family="fft",
    fixes="fftshift fails on a dynamic size, and a shift longer than the axis is wrong",
    bound="exact",
    inputs=("real", "complex"),
    takes_half=True,
)
def aten_roll(self: ir.Value, shifts: Sequence[Size], dims: Sequence[int] = ()) -> ir.Value:
    """roll(Tensor self, SymInt[1] shifts, int[1] dims=[]) -> Tensor"""
    is_pair = context().is_complex("self")
    rank = rank_of(self) - is_pair
    if not dims or rank == 0:
        flat = op.Reshape(self, [-1, 2] if is_pair else [-1])
        return reshape(_rolled(flat, 0, shifts[0], size(flat, 0)), op.Shape(self))
    result = self
    for shift, dim in zip(shifts, dims, strict=True):
        result = _rolled(result, dim % rank, shift, size(self, dim % rank))
    return result
