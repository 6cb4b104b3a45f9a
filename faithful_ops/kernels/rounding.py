"""The two ops whose stock graphs round a half-precision result in the wrong place."""

from typing import Any

import onnx_ir as ir
import torch

from faithful_ops.kernels.catalogue import kernel
from faithful_ops.kernels.graph import (
    DOUBLE,
    FLOAT,
    HALF_TYPES,
    TORCH_TYPES,
    cast,
    const,
    op,
    rank_of,
    reshape,
    shape_of,
    size,
)


@kernel(
    "aten::linear",
    family="rounding",
    fixes="in float16, the product is rounded before the bias is added",
    bound="that of the matrix product, and one rounding",
)
def aten_linear(input: ir.Value, weight: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    """linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor"""
    if input.dtype != ir.DataType.FLOAT16 or bias is None or rank_of(input) == 2 or rank_of(bias) > 1:
        return NotImplemented
    if rank_of(weight) != 2 or shape_of(weight)[1] == 0:
        return NotImplemented
    rows = op.Gemm(op.Flatten(input, axis=-1), weight, bias, transB=1)
    return reshape(rows, op.Shape(input, end=-1), size(weight, 0))


def _eager_rounds_once(half: ir.DataType) -> bool:
    """torch 2.13 takes float64 through float32, and so rounds just past a tie down. torch 2.16 does not."""
    past_a_tie = 1 + torch.finfo(TORCH_TYPES[half]).eps / 2 + 2.0**-40
    return torch.tensor([past_a_tie], dtype=torch.float64, device="cpu").to(TORCH_TYPES[half]).item() > 1


def _nearest_half(x: ir.Value, half: ir.DataType) -> ir.Value:
    """Going through float32 errs only by landing on a tie, so the next float32 toward x is tried too."""
    near = cast(cast(x, FLOAT), DOUBLE)
    step = op.Max(op.Mul(op.Abs(near), const(1.125 * 2.0**-24, DOUBLE)), const(2.0**-149, DOUBLE))
    beside = op.Add(near, op.Mul(op.Sign(op.Sub(x, near)), step))
    first, second = (cast(cast(cast(y, FLOAT), half), FLOAT) for y in (x, beside))
    errors = [op.Abs(op.Sub(x, cast(y, DOUBLE))) for y in (first, second)]
    return op.Cast(op.Where(op.Less(errors[1], errors[0]), second, first), to=half)


@kernel(
    "aten::_to_copy",
    "prims::convert_element_type",
    family="rounding",
    fixes="float64 goes to a half type in one rounding or two, as the runtime or the optimiser likes",
    bound="eager's bits",
    widens=True,
)
def aten__to_copy(self: ir.Value, dtype: int = -1, **placement: Any) -> ir.Value:
    """_to_copy(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, ...) -> Tensor"""
    if dtype not in HALF_TYPES or self.dtype in (dtype, FLOAT):
        return NotImplemented
    half = ir.DataType(dtype)
    if self.dtype == DOUBLE and _eager_rounds_once(half):
        return _nearest_half(self, half)
    return op.Cast(cast(self, FLOAT), to=half)
