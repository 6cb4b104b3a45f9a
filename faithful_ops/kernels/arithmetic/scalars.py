"""Python numbers and symbolic sizes on their way into a graph.

The exporter records a symbolic float as float32, where Python has a float64. So each such value
carries its float64 twin in `meta["exact"]`, and the kernels that take scalars read that.
"""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from faithful_ops.kernels.arithmetic.operands import Arithmetic, Operand, is_number
from faithful_ops.kernels.catalogue import kernel
from faithful_ops.kernels.graph import (
    DOUBLE,
    FLOAT,
    HALF_TYPES,
    INT64,
    arange,
    cast,
    const,
    dtype_of,
    narrow_to,
    op,
    opmath,
)


@kernel(
    "aten::scalar_tensor",
    family="arithmetic",
    fixes="a float64 scalar is rounded to float32",
    bound="exact",
    widens=True,
)
def aten_scalar_tensor(s: Operand, dtype: int = -1, **placement: Any) -> ir.Value:
    """scalar_tensor(Scalar s, *, ScalarType? dtype=None, Layout? layout=None, ...) -> Tensor"""
    types = Arithmetic(ir.DataType(dtype) if dtype > 0 else FLOAT, False)
    if isinstance(s, complex) or types.result in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
        return NotImplemented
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
def aten_clamp(
    self: ir.Value, min: Operand | None = None, max: Operand | None = None, *, result_type: ir.DataType | None = None
) -> ir.Value:
    """clamp(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor"""
    widened = self.dtype == FLOAT and result_type in HALF_TYPES
    types = Arithmetic(dtype_of(self) if result_type is None or widened else result_type, False)
    bounds = (None if x is None else cast(types.operand(x), types.result) for x in (min, max))
    return op.Clip(cast(self, types.result), *bounds)


def _as_double(x: Operand) -> ir.Value:
    return cast(x.meta.get("exact", x), DOUBLE) if isinstance(x, ir.Value) else const(x, DOUBLE)


@kernel(
    "aten::arange.start",
    "aten::arange.start_step",
    family="arithmetic",
    fixes="float64 and int32 ranges go through float32, and drift as the runtime adds up the steps",
    bound="eager's length; each value is start + i * step in float64, rounded",
    widens=True,
)
def aten_arange_start_step(
    start: Operand, end: Operand, step: Operand = 1, *, result_type: ir.DataType | None = None, **options: Any
) -> ir.Value:
    """arange.start_step(Scalar start, Scalar end, Scalar step=1, *, ScalarType? dtype=None, ...) -> Tensor"""
    dtype = result_type or ir.DataType(max(options.get("dtype", -1), 0))
    whole = not any(map(_is_float, (start, end, step)))
    if whole and dtype.is_integer() and dtype != INT64:
        return op.Cast(op.Range(*(x if isinstance(x, ir.Value) else const(x) for x in (start, end, step))), to=dtype)
    small = whole and all(isinstance(x, int) and abs(x) < 2**23 for x in (start, step))
    if not dtype.is_floating_point() or (small and dtype == FLOAT):
        return NotImplemented
    first, stride = _as_double(start), _as_double(step)
    count = op.Cast(op.Ceil(op.Div(op.Sub(_as_double(end), first), stride)), to=INT64)
    values = op.Add(first, op.Mul(op.Cast(arange(count), to=DOUBLE), stride))
    return narrow_to(op.Cast(values, to=opmath(dtype)), dtype)


def _is_float(x: Operand) -> bool:
    return x.dtype == FLOAT if isinstance(x, ir.Value) else isinstance(x, float)


def _symbolic_float(formula: Callable[..., ir.Value], *operands: Operand) -> ir.Value:
    exact = formula(*map(_as_double, operands))
    exact.dtype, exact.shape = DOUBLE, ir.Shape([])
    result = cast(exact, FLOAT)
    result.meta["exact"] = exact
    return result


def _mixed(formula: Callable[..., ir.Value], *operands: Operand) -> ir.Value:
    return _symbolic_float(formula, *operands) if any(map(_is_float, operands)) else NotImplemented


def _on_sizes(*ops: str) -> Callable[[Callable[..., ir.Value]], Callable[..., ir.Value]]:
    fixes = "arithmetic on symbolic sizes is done in float32, and `//` rounds toward zero"
    return kernel(*ops, family="arithmetic", fixes=fixes, bound="Python's own result", widens=True)


@_on_sizes("torch::sym_float")
def sym_float(self: Operand) -> ir.Value:
    return _symbolic_float(op.Identity, self)


@_on_sizes("torch::_sym_sqrt")
def sym_sqrt(self: Operand) -> ir.Value:
    return _symbolic_float(op.Sqrt, self)


@_on_sizes("_operator::truediv")
def operator_truediv(self: Operand, other: Operand) -> ir.Value:
    # ONNX Runtime would turn `x * (1 / n)` into `x / n`.
    return _symbolic_float(op.Reciprocal, other) if is_number(self, 1) else _symbolic_float(op.Div, self, other)


@_on_sizes("_operator::add")
def operator_add(self: Operand, other: Operand) -> ir.Value:
    return _mixed(op.Add, self, other)


@_on_sizes("_operator::sub")
def operator_sub(self: Operand, other: Operand) -> ir.Value:
    return _mixed(op.Sub, self, other)


@_on_sizes("_operator::mul")
def operator_mul(self: Operand, other: Operand) -> ir.Value:
    return _mixed(op.Mul, self, other)


@_on_sizes("_operator::pow")
def operator_pow(self: Operand, other: Operand) -> ir.Value:
    return _mixed(op.Pow, self, other)


@_on_sizes("_operator::neg")
def operator_neg(self: Operand) -> ir.Value:
    return _mixed(op.Neg, self)


@_on_sizes("_operator::floordiv")
def operator_floordiv(self: Operand, other: Operand) -> ir.Value:
    if _is_float(self) or _is_float(other):
        return _symbolic_float(lambda a, b: op.Floor(op.Div(a, b)), self, other)
    a, b = (x if isinstance(x, ir.Value) else const(x) for x in (self, other))
    return op.Div(op.Sub(a, op.Mod(a, b)), b)


@_on_sizes("math::floor")
def python_math_floor(self: Operand) -> ir.Value:
    return op.Cast(op.Floor(_as_double(self)), to=INT64)


@_on_sizes("math::ceil")
def python_math_ceil(self: Operand) -> ir.Value:
    return op.Cast(op.Ceil(_as_double(self)), to=INT64)


@_on_sizes("math::trunc")
def python_math_trunc(self: Operand) -> ir.Value:
    return op.Cast(_as_double(self), to=INT64)
