"""add, sub and the ops that scale one term of a sum."""

import onnx_ir as ir

from faithful_ops.onnx.context import context
from faithful_ops.onnx.graph import BOOL, const, op
from faithful_ops.ops.elementwise.promotion import (
    Arithmetic,
    Operand,
    follows_gpu_eager,
    is_number,
    is_scalar,
    product_is_exact,
)
from faithful_ops.ops.entries import shorthand
from faithful_ops.registry import kernel

SCALARS = "scalars and alpha are rounded to a half tensor's type, or to float32 for a float64 one"
_FUSED = (
    "half types: eager's bits, unless an addend under 2^-29 of the product breaks a tie; "
    "float32 and float64: one rounding more than eager's fused multiply-add"
)
arithmetic_kernel = shorthand(kernel, family="arithmetic", promotes=True, takes_half=True)


def _add_scaled(a: Operand, b: Operand, alpha: Operand, subtract: bool) -> ir.Value:
    types, keep = Arithmetic.of(a, b), context().reference == "opmath"
    x, y = types.operand(a, keep), types.operand(b, keep)
    if types.result == BOOL:
        return op.Or(x, y if is_number(alpha, 1) else op.And(y, types.operand(alpha)))
    combine = op.Sub if subtract else op.Add
    if is_number(alpha, 1):
        return types.finish(combine(x, y))
    factor = types.operand(alpha, keep)
    short_factors = not keep or (product_is_exact(alpha) and not is_scalar(b))
    # A bfloat16 product can be too large for float32 where the sum is not.
    if not types.is_half or (short_factors and types.result == ir.DataType.FLOAT16):
        return types.finish(combine(x, op.Mul(y, factor)))
    return types.finish(types.multiply_add(y, op.Neg(factor) if subtract else factor, x))


@arithmetic_kernel("add.Tensor add.Scalar", fixes=SCALARS, bound=_FUSED)
def aten_add(self: Operand, other: Operand, alpha: Operand = 1) -> ir.Value:
    """add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor"""
    return _add_scaled(self, other, alpha, False)


@arithmetic_kernel("sub.Tensor sub.Scalar subtract.Tensor subtract.Scalar", fixes=SCALARS, bound=_FUSED)
def aten_sub(self: Operand, other: Operand, alpha: Operand = 1) -> ir.Value:
    """sub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor"""
    return _add_scaled(self, other, alpha, True)


@arithmetic_kernel("rsub.Tensor rsub.Scalar", fixes=f"{SCALARS}; `1.0 - integers` fails", bound=_FUSED)
def aten_rsub(self: Operand, other: Operand, alpha: Operand = 1) -> ir.Value:
    """rsub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor"""
    return _add_scaled(other, self, alpha, True)


@arithmetic_kernel("addcmul", fixes=f"{SCALARS}; each step is rounded", bound=_FUSED)
def aten_addcmul(self: ir.Value, tensor1: ir.Value, tensor2: ir.Value, value: Operand = 1) -> ir.Value:
    """addcmul(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor"""
    types = Arithmetic.of(self, tensor1)
    x, y, z = map(types.operand, (self, tensor1, tensor2))
    if is_number(value, 1):
        return types.finish(op.Add(x, op.Mul(y, z)))
    factor = types.operand(value, True)
    # The CPU kernel scales the first tensor, and the GPU kernel the product.
    first, second = (op.Mul(y, z), factor) if follows_gpu_eager() else (op.Mul(y, factor), z)
    return types.finish(types.multiply_add(first, second, x))


@arithmetic_kernel("addcdiv", fixes=f"{SCALARS}; each step is rounded", bound=_FUSED)
def aten_addcdiv(self: ir.Value, tensor1: ir.Value, tensor2: ir.Value, value: Operand = 1) -> ir.Value:
    """addcdiv(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor"""
    types = Arithmetic.of(self, tensor1, to_float=True)
    x, y, z = map(types.operand, (self, tensor1, tensor2))
    if is_number(value, 1):
        return types.finish(op.Add(x, op.Div(y, z)))
    factor = types.operand(value, True)
    # The CPU kernel scales the dividend, and the GPU kernel the quotient.
    if follows_gpu_eager():
        return types.finish(types.multiply_add(op.Div(y, z), factor, x))
    return types.finish(op.Add(x, op.Div(op.Mul(y, factor), z)))


@arithmetic_kernel("lerp.Tensor lerp.Scalar", fixes=f"{SCALARS}; each step is rounded", bound=_FUSED)
def aten_lerp(self: ir.Value, end: ir.Value, weight: Operand) -> ir.Value:
    """lerp.Tensor(Tensor self, Tensor end, Tensor weight) -> Tensor"""
    types = Arithmetic.of(self, end)
    a, b = types.operand(self), types.operand(end)
    w = types.operand(weight, context().reference == "opmath" or not isinstance(weight, ir.Value))
    # Starting from the nearer end makes weights 0 and 1 exact.
    from_end = op.Sub(w, const(1, types.wide))
    if isinstance(weight, ir.Value):
        far = op.GreaterOrEqual(op.Abs(w), const(0.5, types.wide))
        base, step = op.Where(far, b, a), op.Where(far, from_end, w)
    else:
        base, step = (a, w) if abs(types.number(weight, True)) < 0.5 else (b, from_end)
    return types.finish(types.multiply_add(step, op.Sub(b, a), base))
