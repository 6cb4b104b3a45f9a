"""mul, div in all its rounding modes, the remainders, and pow."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import onnx_ir as ir
import torch

from faithful_ops.onnx.checks import within_32_bits
from faithful_ops.onnx.context import branches_are_cheap, context, target_has, target_suffers
from faithful_ops.onnx.control_flow import choose, iterate
from faithful_ops.onnx.editing import constant_of
from faithful_ops.onnx.graph import BOOL, DOUBLE, FLOAT, INT64, cast, const, op
from faithful_ops.onnx.rare_cases import is_moderate, is_worth_a_branch
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import Term, as_term
from faithful_ops.ops.elementwise.promotion import Arithmetic, Operand, as_double, follows_gpu_eager, is_scalar
from faithful_ops.ops.elementwise.signs import toward_zero
from faithful_ops.ops.elementwise.sums import SCALARS, arithmetic_kernel

Step: TypeAlias = Callable[[ir.Value], ir.Value]

_EXACT = "eager's bits"
_LARGEST_QUOTIENT = 2.0**21
"""Up to here, the roundings in eager's floor division cannot take it to another whole number."""


@arithmetic_kernel(
    "mul.Tensor mul.Scalar multiply.Tensor multiply.Scalar",
    fixes=f"{SCALARS}; the rounding is lost",
    bound=_EXACT,
)
def aten_mul(self: Operand, other: Operand) -> ir.Value:
    """mul.Tensor(Tensor self, Tensor other) -> Tensor"""
    types = Arithmetic.of(self, other)
    a, b = types.operand(self, context().reference == "opmath"), types.operand(other, True)
    return op.And(a, b) if types.result == BOOL else types.finish(op.Mul(a, b))


def _has_other_sign(rest: ir.Value, b: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Where a truncating remainder is not zero, and its sign is not the divisor's."""
    zero = const(0, dtype)
    return op.And(op.Not(op.Equal(rest, zero)), op.Xor(op.Less(rest, zero), op.Less(b, zero)))


def _integer_fmod(a: ir.Value, b: ir.Value) -> ir.Value:
    if not target_suffers(Fault.INTEGERS_THROUGH_FLOAT64):
        return op.Mod(a, b, fmod=1)
    return op.Sub(a, op.Mul(op.Div(a, b), b))


def _by_wide_quotient(
    a: ir.Value, b: ir.Value, dtype: ir.DataType, quick: Callable[[Term, Term], Term], careful: Callable[[], ir.Value]
) -> ir.Value:
    """`quick(a, b)` for float32 operands, unless a quotient is large or an operand not finite.

    Short of that, float64 gives the exact floor of the quotient and the exact remainder, several times as fast as Mod.
    """
    if dtype != FLOAT or not is_worth_a_branch(a, b):
        return careful()
    x, y = as_term(a, FLOAT), as_term(b, FLOAT)
    size = abs(divisor.item()) if (divisor := constant_of(b, most=1)) is not None else math.nan
    if 2.0**-40 < size < 2.0**40:
        is_plain = is_moderate(x, _LARGEST_QUOTIENT * size)
    else:
        is_plain = is_moderate(x / y, _LARGEST_QUOTIENT) & is_moderate(y)
    return choose("quotient", is_plain.value, lambda: quick(x, y).value, careful, FLOAT)


def _wide_floor(a: Term, b: Term) -> Term:
    return (a.to(DOUBLE) / b.to(DOUBLE)).apply("Floor").to(FLOAT)


def _wide_remainder(a: Term, b: Term) -> Term:
    x, y = a.to(DOUBLE), b.to(DOUBLE)
    # A remainder of zero has the sign of a.
    return a * 0 - ((x / y).apply("Floor") * y - x).to(FLOAT)


def _is_on_the_host(divisor: Operand) -> bool:
    """A 0-d tensor is taken to live with the model, unless tracing saw it on another device."""
    traced = context().traced.get("other")
    if isinstance(traced, torch.Tensor):
        return not traced.ndim and traced.device.type == "cpu" != context().device
    return traced is not None or not isinstance(divisor, ir.Value)


def _division_by(divisor: Operand, b: ir.Value, dtype: ir.DataType, rounding_mode: str | None) -> Step:
    """Eager on a GPU multiplies by a scalar's reciprocal. Only true division takes that of the unrounded scalar."""
    if not (follows_gpu_eager() and dtype.is_floating_point() and _is_on_the_host(divisor)):
        return lambda a: op.Div(a, b)
    # Later versions of torch divide where the reciprocal is out of range. That is more accurate, so it is done here.
    size = 0 if isinstance(divisor, ir.Value) else abs(divisor)
    if size and not float(np.finfo(dtype.numpy()).tiny) < 1 / size < float(dtype.max):
        return lambda a: op.Div(a, b)
    inverse = op.Reciprocal(b) if rounding_mode else op.Cast(op.Reciprocal(as_double(divisor)), to=dtype)
    return lambda a: op.Mul(a, inverse)


def _floor_quotient(a: ir.Value, b: ir.Value, dtype: ir.DataType, divide: Step, step: Step) -> ir.Value:
    """Python's `//`, which agrees with `%` even where a / b rounds to a whole number."""
    rest, zero, plain = op.Mod(a, b, fmod=1), const(0, dtype), divide(a)
    if not target_has("Mod", dtype) and dtype != DOUBLE:
        # The formula that stands in for Mod gives up on a quotient so large that the remainder no longer shows in it.
        huge = op.And(op.Greater(op.Abs(plain), const(2.0**60, dtype)), op.Less(op.Abs(a), const(math.inf, dtype)))
        rest = op.Where(huge, zero, rest)
    near = step(divide(step(op.Sub(a, rest))))
    near = step(op.Sub(near, cast(_has_other_sign(rest, b, dtype), dtype)))
    whole = op.Floor(near)
    whole = op.Add(whole, cast(op.Greater(step(op.Sub(near, whole)), const(0.5, dtype)), dtype))
    # The signed zero is the second choice, because of Fault.WHERE_DROPS_ZERO_SIGN.
    whole = op.Where(op.Greater(op.Abs(near), zero), whole, op.Mul(plain, zero))
    return op.Where(op.Equal(b, zero), plain, whole)


@arithmetic_kernel(
    """
    div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode divide.Tensor divide.Scalar
    true_divide.Tensor true_divide.Scalar
    """,
    fixes=f"{SCALARS}; floor is off by one near a whole quotient",
    bound=_EXACT,
)
def aten_div(self: Operand, other: Operand, rounding_mode: str | None = None) -> ir.Value:
    """div.Tensor_mode(Tensor self, Tensor other, *, str? rounding_mode) -> Tensor"""
    types = Arithmetic.of(self, other, to_float=rounding_mode is None)
    a = types.operand(self, context().reference == "opmath" and rounding_mode is None)
    b, dtype = types.operand(other, True), types.wide
    if dtype.is_integer() and dtype.is_signed() and rounding_mode == "floor":
        return op.Sub(op.Div(a, b), cast(_has_other_sign(_integer_fmod(a, b), b, dtype), dtype))
    divide = _division_by(other, b, dtype, rounding_mode)
    if rounding_mode is None or dtype.is_integer():
        return types.finish(divide(a))
    if rounding_mode == "floor":
        if context().reference == "cpu" and types.is_half and not is_scalar(other):
            return types.finish(_floor_quotient(a, b, dtype, divide, types.rounded))
        careful = functools.partial(_floor_quotient, a, b, dtype, divide, lambda x: x)
        return types.finish(_by_wide_quotient(a, b, dtype, _wide_floor, careful))
    quotient = divide(a) if is_scalar(other) else types.rounded(divide(a))
    return types.finish(toward_zero(as_term(quotient, dtype)).value)


@arithmetic_kernel("floor_divide", fixes=f"{SCALARS}; off by one near a whole quotient", bound=_EXACT)
def aten_floor_divide(self: Operand, other: Operand) -> ir.Value:
    """floor_divide(Tensor self, Tensor other) -> Tensor"""
    return aten_div(self, other, "floor")


@arithmetic_kernel(
    "fmod.Tensor fmod.Scalar",
    fixes="large integers lose their low bits; float64 scalars are rounded to float32",
    bound=_EXACT,
)
def aten_fmod(self: Operand, other: Operand) -> ir.Value:
    """fmod.Tensor(Tensor self, Tensor other) -> Tensor"""
    types = Arithmetic.of(self, other)
    a, b = types.operand(self), types.operand(other)
    return _integer_fmod(a, b) if types.wide.is_integer() else types.finish(op.Mod(a, b, fmod=1))


@arithmetic_kernel(
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor",
    fixes="a - floor(a / b) * b loses the answer when the quotient is large or nearly whole",
    bound=_EXACT,
)
def aten_remainder(self: Operand, other: Operand) -> ir.Value:
    """remainder.Tensor(Tensor self, Tensor other) -> Tensor"""
    types = Arithmetic.of(self, other)
    a, b = types.operand(self), types.operand(other)
    if types.wide.is_integer():
        if target_has("Mod", types.wide):
            return op.Mod(a, b)
        return cast(op.Mod(cast(a, INT64), cast(b, INT64)), types.wide)

    def careful() -> ir.Value:
        rest = op.Mod(a, b, fmod=1)
        return op.Where(_has_other_sign(rest, b, types.wide), op.Add(rest, b), rest)

    return types.finish(_by_wide_quotient(a, b, types.wide, _wide_remainder, careful))


def _integer_power(base: ir.Value, exponent: Operand) -> ir.Value:
    """A power in INT64, by repeated squaring. Pow may go through float64, which loses the low bits."""
    one, two = const(1), const(2)
    if not isinstance(exponent, ir.Value):
        result = op.Expand(one, op.Shape(base)) if exponent == 0 else base
        for bit in bin(int(exponent))[3:]:
            result = op.Mul(op.Mul(result, result), base) if bit == "1" else op.Mul(result, result)
        return result
    # A negative exponent gives 0, unless the base is 1 or -1. For those the parity of any exponent is enough.
    exponent = cast(exponent, INT64)
    is_negative = op.Less(exponent, const(0))
    parity, stays_small = op.Mod(exponent, two), op.LessOrEqual(op.Abs(base), one)
    bits = op.Where(is_negative, parity, op.Where(stays_small, op.Min(exponent, op.Add(parity, two)), exponent))
    result = cast(op.Or(op.Not(is_negative), op.Equal(op.Abs(base), one)), INT64)

    def any_left(bits: ir.Value) -> ir.Value:
        return op.Greater(op.ReduceSum(op.Cast(bits, to=FLOAT), keepdims=0), const(0, FLOAT))

    def square(result: ir.Value, base: ir.Value, bits: ir.Value) -> tuple[ir.Value, ...]:
        factor = op.Where(op.Equal(op.Mod(bits, two), one), base, one)
        return op.Mul(result, factor), op.Mul(base, base), op.Div(bits, two)

    def step(_: ir.Value, *state: ir.Value) -> tuple[ir.Value, ...]:
        state = square(*state)
        return any_left(state[2]), *state

    state: tuple[ir.Value, ...] = result, base, bits
    # Only a power that wraps around has more than 6 bits. Where a Loop is cheap, it stops at the last bit.
    for _ in range(1 if branches_are_cheap() else 6):
        state = square(*state)
    if target_suffers(Fault.INT64_HAS_32_BITS):
        return state[0]
    return iterate("power", const(62), step, *((x, INT64) for x in state), starts=any_left(state[2]))[0]


@arithmetic_kernel(
    "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar",
    fixes="mixed types are not promoted; large integers lose their low bits; a float64 base is rounded",
    bound="integers are exact; floats are within 1 ULP of eager",
)
def aten_pow(self: Operand, exponent: Operand) -> ir.Value:
    """pow.Tensor_Tensor(Tensor self, Tensor exponent) -> Tensor"""
    types = Arithmetic.of(self, exponent)
    base = types.operand(self)
    if not types.wide.is_floating_point():

        def estimate() -> ir.Value:
            return abs(Term.of(base, FLOAT)).apply("Pow", Term.of(exponent, FLOAT).apply("Max", 0)).value

        return op.Cast(within_32_bits(_integer_power(cast(base, INT64), exponent), estimate), to=types.result)
    special = math.nan if isinstance(exponent, ir.Value) else exponent
    one, on_cpu = const(1, types.wide), types.result if context().reference == "cpu" else None
    # Eager's square root differs from pow at -0 and -inf. Its CPU float16 kernel has no such case.
    if abs(special) == 0.5 and on_cpu != ir.DataType.FLOAT16:
        return types.finish(op.Sqrt(base) if special > 0 else op.Reciprocal(op.Sqrt(base)))
    if special in (3, -2) and (on_cpu == ir.DataType.BFLOAT16 or (types.is_half and follows_gpu_eager())):
        square = types.rounded(op.Mul(base, base))
        return types.finish(op.Mul(square, base) if special > 0 else op.Div(one, square))
    if special == 0:
        return types.finish(op.Expand(one, op.Shape(base)))
    if special in (-1, -2):
        return types.finish(op.Reciprocal(base if special == -1 else op.Mul(base, base)))
    return types.finish(op.Pow(base, types.operand(exponent)))
