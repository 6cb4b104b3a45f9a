"""Python numbers on their way into a graph, and out of a tensor."""

from typing import Any

import onnx_ir as ir

from faithful_ops.onnx.graph import FLOAT, HALF_TYPES, cast, const, dtype_of, eager_type, op
from faithful_ops.ops.elementwise.promotion import Arithmetic, Operand, as_symbolic_float
from faithful_ops.ops.entries import arguments_kernel, is_float64
from faithful_ops.registry import kernel

_COMPLEX_TYPES = (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128)


@kernel(
    "aten::scalar_tensor",
    family="arithmetic",
    fixes="a float64 scalar is rounded to float32",
    bound="exact",
    takes_half=True,
    when=lambda call: not isinstance(call.s, complex) and call.dtype not in _COMPLEX_TYPES,
)
def aten_scalar_tensor(s: Operand, dtype: int = -1, **placement: Any) -> ir.Value:
    """scalar_tensor(Scalar s, *, ScalarType? dtype=None, Layout? layout=None, ...) -> Tensor"""
    types = Arithmetic(ir.DataType(dtype) if dtype > 0 else FLOAT, False)
    result = op.Cast(types.operand(s, keep_scalar=True), to=types.result)
    result.meta["scalar"] = s
    return result


@kernel(
    "aten::clamp",
    family="arithmetic",
    fixes="bounds of which one is an int and one a float, as in `clamp(0, 0.5)`, fail to export",
    bound="exact",
    promotes=True,
)
def aten_clamp(self: ir.Value, min: Operand | None = None, max: Operand | None = None) -> ir.Value:
    """clamp(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor"""
    result_type = eager_type()
    # A half tensor has been widened by now, and the result is rounded after.
    widened = self.dtype == FLOAT and result_type in HALF_TYPES
    types = Arithmetic(dtype_of(self) if result_type is None or widened else result_type, False)
    bounds = (None if x is None else cast(types.operand(x), types.result) for x in (min, max))
    return op.Clip(cast(self, types.result), *bounds)


@arguments_kernel(
    "_local_scalar_dense",
    fixes="a float64 `item()` is rounded to float32",
    bound="exact",
    when=is_float64,
)
def aten__local_scalar_dense(self: ir.Value) -> ir.Value:
    """_local_scalar_dense(Tensor self) -> Scalar"""
    return as_symbolic_float(op.Reshape(self, const([])))
