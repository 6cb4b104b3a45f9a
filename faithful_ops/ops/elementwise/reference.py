"""The reference forms of add and sub."""
# mypy: disable-error-code="arg-type,attr-defined,no-untyped-def,return-value,type-var"

from __future__ import annotations

from typing import Any

from onnxscript import ir
from onnxscript.function_libs.torch_lib.tensor_typing import TReal, TTensor
from onnxscript.onnx_opset import opset18 as op

from faithful_ops.ops.reference_forms import reference_form

_FIXES = "in a half type, alpha and its product are each rounded to that type"
_BOUND = "half types: the bits of CUDA eager's fused multiply-add; others: one rounding more"


def _in_type(x: Any, dtype: ir.DataType) -> Any:
    """A tensor or a number in this type. A bare Python float would pass through float32."""
    if not isinstance(x, ir.Value):
        return op.Constant(value=ir.tensor(x, dtype=dtype))
    return x if x.dtype == dtype else op.Cast(x, to=dtype)


def _combine_scaled(combine: Any, self: TReal, other: TReal, alpha: float) -> TReal:
    """combine(self, alpha * other), where combine is Add or Sub."""
    is_scaled = isinstance(alpha, ir.Value) or alpha != 1
    dtype = self.dtype if isinstance(self, ir.Value) else None
    is_half = dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    if is_half and (is_scaled or getattr(other, "dtype", None) != dtype):
        # PyTorch keeps scalars in float32, and does not round the product. Nor does float64.
        in_float32 = (_in_type(x, ir.DataType.FLOAT) for x in (self, other, alpha))
        x, y, factor = (op.Cast(x, to=ir.DataType.DOUBLE) for x in in_float32)
        result = op.Cast(combine(x, op.Mul(y, factor)), to=ir.DataType.FLOAT)
        return op.Cast(result, to=dtype)
    return combine(self, op.Mul(other, _in_type(alpha, dtype)) if is_scaled else other)


@reference_form("aten::add.Tensor", "aten::add.Scalar", fixes=_FIXES, bound=_BOUND)
def aten_add(self: TTensor, other: TTensor, alpha: float = 1.0) -> TTensor:
    """add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor"""

    if self.dtype == ir.DataType.BOOL:
        return op.Or(self, other if alpha else op.And(other, False))
    return _combine_scaled(op.Add, self, other, alpha)


@reference_form(
    "aten::sub.Tensor",
    "aten::sub.Scalar",
    "aten::subtract.Tensor",
    "aten::subtract.Scalar",
    "_operator::sub",
    fixes=_FIXES,
    bound=_BOUND,
)
def aten_sub(self: TReal, other: TReal, alpha: float = 1.0) -> TReal:
    """sub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor"""

    return _combine_scaled(op.Sub, self, other, alpha)
