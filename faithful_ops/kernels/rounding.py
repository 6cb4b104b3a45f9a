"""The two ops whose stock graphs round a half-precision result in the wrong place."""

from typing import Any

import onnx_ir as ir

from faithful_ops.kernels.catalogue import kernel
from faithful_ops.kernels.graph import FLOAT, HALF_TYPES, cast, op, rank_of, reshape, shape_of, size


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


@kernel(
    "aten::_to_copy",
    "prims::convert_element_type",
    family="rounding",
    fixes="float64 goes to a half type in one rounding, where eager goes through float32",
    bound="eager's bits",
    widens=True,
)
def aten__to_copy(self: ir.Value, dtype: int = -1, **placement: Any) -> ir.Value:
    """_to_copy(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, ...) -> Tensor"""
    if dtype not in HALF_TYPES or self.dtype in (dtype, FLOAT):
        return NotImplemented
    return op.Cast(cast(self, FLOAT), to=dtype)
