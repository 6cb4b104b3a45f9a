"""add, sub and the ops that scale one term of a sum."""

import math
from typing import Any

import onnx_ir as ir

from faithful_ops.kernels.arithmetic.operands import Arithmetic, Operand, is_number, is_scalar
from faithful_ops.kernels.catalogue import kernel
from faithful_ops.kernels.graph import BOOL, DOUBLE, cast, const, dtype_of, op

SCALARS = "scalars and alpha are rounded to a half tensor's type, or to float32 for a float64 one"
FUSED = (
    "half types: eager's bits, unless an addend under 2^-29 of the product breaks a tie; "
    "float32 and float64: one rounding more than eager's fused multiply-add"
)
OWN_TYPES: dict[str, Any] = {"family": "arithmetic", "promotes": True, "widens": True}


def _product_is_exact(factor: Operand) -> bool:
    """Whether its product with any half value fits float32's 24 bits."""
    return not isinstance(factor, ir.Value) and (math.frexp(factor)[0] * 2**13).is_integer()


def _add_scaled(
    a: Operand, b: Operand, alpha: Operand, subtract: bool, reference: str, result_type: ir.DataType | None
) -> ir.Value:
    types, keep = Arithmetic.of(a, b, result_type), reference == "opmath"
    x, y = types.operand(a, keep), types.operand(b, keep)
    if types.result == BOOL:
        return op.Or(x, y if is_number(alpha, 1) else op.And(y, types.operand(alpha)))
    combine = op.Sub if subtract else op.Add
    if is_number(alpha, 1):
        return types.finish(combine(x, y))
    factor = types.operand(alpha, keep)
    short_factors = not keep or (_product_is_exact(alpha) and not is_scalar(b))
    # A bfloat16 product can be too large for float32 where the sum is not.
    if not types.is_half or (short_factors and types.result == ir.DataType.FLOAT16):
        return types.finish(combine(x, op.Mul(y, factor)))
    return types.finish(types.multiply_add(y, op.Neg(factor) if subtract else factor, x))


@kernel("aten::add.Tensor", "aten::add.Scalar", fixes=SCALARS, bound=FUSED, **OWN_TYPES)
def aten_add(
    self: Operand,
    other: Operand,
    alpha: Operand = 1,
    *,
    reference: str = "opmath",
    result_type: ir.DataType | None = None,
) -> ir.Value:
    """add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor"""
    return _add_scaled(self, other, alpha, False, reference, result_type)


@kernel(
    "aten::sub.Tensor",
    "aten::sub.Scalar",
    "aten::subtract.Tensor",
    "aten::subtract.Scalar",
    fixes=SCALARS,
    bound=FUSED,
    **OWN_TYPES,
)
def aten_sub(
    self: Operand,
    other: Operand,
    alpha: Operand = 1,
    *,
    reference: str = "opmath",
    result_type: ir.DataType | None = None,
) -> ir.Value:
    """sub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor"""
    return _add_scaled(self, other, alpha, True, reference, result_type)


@kernel(
    "aten::rsub.Tensor",
    "aten::rsub.Scalar",
    fixes=f"{SCALARS}; `1.0 - integers` fails",
    bound=FUSED,
    **OWN_TYPES,
)
def aten_rsub(
    self: Operand,
    other: Operand,
    alpha: Operand = 1,
    *,
    reference: str = "opmath",
    result_type: ir.DataType | None = None,
) -> ir.Value:
    """rsub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor"""
    return _add_scaled(other, self, alpha, True, reference, result_type)


@kernel("aten::addcmul", fixes=f"{SCALARS}; each step is rounded", bound=FUSED, **OWN_TYPES)
def aten_addcmul(
    self: ir.Value,
    tensor1: ir.Value,
    tensor2: ir.Value,
    value: Operand = 1,
    *,
    result_type: ir.DataType | None = None,
) -> ir.Value:
    """addcmul(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor"""
    types = Arithmetic.of(self, tensor1, result_type)
    x, y, z = map(types.operand, (self, tensor1, tensor2))
    if is_number(value, 1):
        return types.finish(op.Add(x, op.Mul(y, z)))
    return types.finish(types.multiply_add(op.Mul(y, types.operand(value, True)), z, x))


@kernel("aten::addcdiv", fixes=f"{SCALARS}; each step is rounded", bound="eager's bits", **OWN_TYPES)
def aten_addcdiv(
    self: ir.Value,
    tensor1: ir.Value,
    tensor2: ir.Value,
    value: Operand = 1,
    *,
    result_type: ir.DataType | None = None,
) -> ir.Value:
    """addcdiv(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor"""
    types = Arithmetic.of(self, tensor1, result_type, to_float=True)
    x, y, z = map(types.operand, (self, tensor1, tensor2))
    y = y if is_number(value, 1) else op.Mul(y, types.operand(value, True))
    return types.finish(op.Add(x, op.Div(y, z)))


@kernel("aten::lerp.Tensor", "aten::lerp.Scalar", fixes=f"{SCALARS}; each step is rounded", bound=FUSED, **OWN_TYPES)
def aten_lerp(
    self: ir.Value,
    end: ir.Value,
    weight: Operand,
    *,
    reference: str = "opmath",
    result_type: ir.DataType | None = None,
) -> ir.Value:
    """lerp.Tensor(Tensor self, Tensor end, Tensor weight) -> Tensor"""
    types = Arithmetic.of(self, end, result_type)
    a, b = types.operand(self), types.operand(end)
    w = types.operand(weight, reference == "opmath" or not isinstance(weight, ir.Value))
    # Starting from the nearer end makes weights 0 and 1 exact.
    from_end = op.Sub(w, const(1, types.wide))
    if isinstance(weight, ir.Value):
        far = op.GreaterOrEqual(op.Abs(w), const(0.5, types.wide))
        base, step = op.Where(far, b, a), op.Where(far, from_end, w)
    else:
        base, step = (a, w) if abs(types.number(weight, True)) < 0.5 else (b, from_end)
    return types.finish(types.multiply_add(step, op.Sub(b, a), base))


def _scaled_product(bias: ir.Value, a: ir.Value, b: ir.Value, beta: Operand, alpha: Operand) -> ir.Value:
    types = Arithmetic(dtype_of(a), False)
    product = op.MatMul(a, b)
    if not is_number(alpha, 1):
        product = op.Mul(product, types.operand(alpha))
    # With beta zero, eager does not read the bias, so a NaN in it is lost.
    if is_number(beta, 0):
        return product
    bias = cast(bias, types.result)
    return op.Add(product, bias if is_number(beta, 1) else op.Mul(bias, types.operand(beta)))


_PRODUCT_FIXES = "alpha and beta pass through float32; NaN in the input survives beta=0"


@kernel("aten::addmm", family="arithmetic", fixes=_PRODUCT_FIXES, bound="that of the matrix product")
def aten_addmm(self: ir.Value, mat1: ir.Value, mat2: ir.Value, beta: Operand = 1, alpha: Operand = 1) -> ir.Value:
    """addmm(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1) -> Tensor"""
    inexact = mat1.dtype == DOUBLE and not (_product_is_exact(alpha) and _product_is_exact(beta))
    if isinstance(alpha, ir.Value) or isinstance(beta, ir.Value) or inexact or dtype_of(mat1).is_integer():
        return _scaled_product(self, mat1, mat2, beta, alpha)
    return op.Gemm(mat1, mat2, self if beta else None, alpha=float(alpha), beta=float(beta))


@kernel("aten::baddbmm", family="arithmetic", fixes=_PRODUCT_FIXES, bound="that of the matrix product")
def aten_baddbmm(self: ir.Value, batch1: ir.Value, batch2: ir.Value, beta: Operand = 1, alpha: Operand = 1) -> ir.Value:
    """baddbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1) -> Tensor"""
    return _scaled_product(self, batch1, batch2, beta, alpha)
