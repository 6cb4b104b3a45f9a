"""Signs, steps and rounding: exact functions that go wrong at -0, NaN or the edge of a type's range."""

import onnx_ir as ir

from faithful_ops.onnx.graph import BOOL, dtype_of, op, opmath
from faithful_ops.onnx.terms import Term, evaluate
from faithful_ops.ops.entries import is_float64, is_floating, math_kernel

_NAN_IS_POSITIVE = "eager's bits, but ONNX cannot read the sign of a NaN, which counts as positive"


def has_sign_bit(x: Term) -> Term:
    # The reciprocal of -0 is -inf.
    return x + x.apply("Reciprocal") < 0


def toward_zero(x: Term) -> Term:
    # Unlike Sign, Clip keeps the sign of a zero.
    return abs(x).apply("Floor") * x.apply("Clip", -1, 1)


@math_kernel("signbit", fixes="-0 counts as positive", bound=_NAN_IS_POSITIVE, when=is_floating)
def aten_signbit(self: ir.Value) -> ir.Value:
    """signbit(Tensor self) -> Tensor"""
    return has_sign_bit(Term.of(self, opmath(dtype_of(self)))).value


@math_kernel("copysign.Tensor copysign.Scalar", fixes="it does not export", bound=_NAN_IS_POSITIVE)
def aten_copysign(self: ir.Value, other: ir.Value | float) -> ir.Value:
    """copysign.Tensor(Tensor self, Tensor other) -> Tensor"""
    return evaluate(lambda x, y: abs(x) * (1 - 2 * has_sign_bit(y).to(x.dtype)), self, other)


@math_kernel("sign", fixes="the sign of NaN is NaN, where eager gives 0", bound="eager's bits", when=is_floating)
def aten_sign(self: ir.Value) -> ir.Value:
    """sign(Tensor self) -> Tensor"""
    return evaluate(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype), self)


@math_kernel("heaviside", fixes="NaN gives 1, where eager gives 0", bound="eager's bits", when=is_floating)
def aten_heaviside(self: ir.Value, values: ir.Value) -> ir.Value:
    """heaviside(Tensor self, Tensor values) -> Tensor"""
    return evaluate(lambda x, at_zero: at_zero.unless(x.to(BOOL), (x > 0).to(x.dtype)), self, values)


@math_kernel("trunc", fixes="-0 loses its sign", bound="eager's bits")
def aten_trunc(self: ir.Value) -> ir.Value:
    """trunc(Tensor self) -> Tensor"""
    return evaluate(toward_zero, self) if dtype_of(self).is_floating_point() else self


@math_kernel("frac", fixes="-0 keeps its sign, where eager gives 0", bound="eager's bits")
def aten_frac(self: ir.Value) -> ir.Value:
    """frac(Tensor self) -> Tensor"""
    return evaluate(lambda x: x - toward_zero(x), self)


@math_kernel(
    "round.decimals",
    fixes="negative `decimals` scale by an inexact 0.1, and so round ties the other way",
    bound="eager's bits",
    when=lambda call: call.decimals < 0 and is_floating(call),
)
def aten_round_decimals(self: ir.Value, decimals: int = 0) -> ir.Value:
    """round.decimals(Tensor self, *, int decimals) -> Tensor"""
    return evaluate(lambda x, unit: (x / unit).apply("Round") * unit, self, float(f"1e{-decimals}"))


_THROUGH_FLOAT32 = "a float64 beyond float32's range counts as infinite"


@math_kernel("isinf", fixes=_THROUGH_FLOAT32, bound="exact", when=is_float64)
def aten_isinf(self: ir.Value) -> ir.Value:
    """isinf(Tensor self) -> Tensor"""
    return op.IsInf(self)


@math_kernel("isposinf", fixes=_THROUGH_FLOAT32, bound="exact", when=is_float64)
def aten_isposinf(self: ir.Value) -> ir.Value:
    """isposinf(Tensor self) -> Tensor"""
    return op.IsInf(self, detect_negative=0)


@math_kernel("isneginf", fixes=_THROUGH_FLOAT32, bound="exact", when=is_float64)
def aten_isneginf(self: ir.Value) -> ir.Value:
    """isneginf(Tensor self) -> Tensor"""
    return op.IsInf(self, detect_positive=0)
