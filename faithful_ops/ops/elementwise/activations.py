"""Activations in float64, and the two that a CPU is slow at.

ONNX's own ops for them hold their constants as float32, if a target has them at all.
"""

import math

import onnx_ir as ir

from faithful_ops.onnx.graph import FLOAT, op, rank_of
from faithful_ops.onnx.terms import Term, evaluate
from faithful_ops.ops.elementwise.error_functions import stable_erfc
from faithful_ops.ops.elementwise.exponentials import stable_expm1, stable_softplus
from faithful_ops.ops.entries import arguments_kernel, gains_without, is_float64, lacks, math_kernel, shorthand
from faithful_ops.registry import Condition, kernel

_FLOAT64 = "in float64 it does not load, or has float32's precision"
_in_float64 = shorthand(kernel, family="math", fixes=_FLOAT64, when=is_float64)


def exponential_unit(x: Term, alpha: float, scale: float, input_scale: float) -> Term:
    return (stable_expm1(x * input_scale) * (alpha * scale)).unless(x > 0, x * scale)


@_in_float64("selu", bound="4 ULP")
def aten_selu(self: ir.Value) -> ir.Value:
    """selu(Tensor self) -> Tensor"""
    return evaluate(lambda x: exponential_unit(x, 1.6732632423543772, 1.0507009873554805, 1), self)


@math_kernel(
    "celu",
    fixes=f"{_FLOAT64}; a large `alpha` magnifies Celu's noise",
    bound="4 ULP",
    when=lambda call: is_float64(call) or abs(call.alpha) > 4,
)
def aten_celu(self: ir.Value, alpha: float = 1.0) -> ir.Value:
    """celu(Tensor self, Scalar alpha=1.0) -> Tensor"""
    return evaluate(lambda x: exponential_unit(x, alpha, 1, 1 / alpha), self)


_SLOW = f"{_FLOAT64}; on a CPU it is several times slower than eager"


def _does_without(op_type: str) -> Condition:
    return lambda call: is_float64(call) or lacks(op_type)(call) or gains_without(op_type)(call)


@math_kernel("softplus", fixes=_SLOW, bound="4 ULP", when=_does_without("Softplus"))
def aten_softplus(self: ir.Value, beta: float = 1.0, threshold: float = 20.0) -> ir.Value:
    """softplus(Tensor self, Scalar beta=1, Scalar threshold=20) -> Tensor"""

    def formula(x: Term) -> Term:
        scaled = x if beta == 1 else x * beta
        result = stable_softplus(scaled) if beta == 1 else stable_softplus(scaled) / beta
        # From 17 on, the result rounds to x in float32 anyway.
        if beta == 1 and threshold >= 17 and x.dtype == FLOAT:
            return result
        return result.unless(scaled > threshold, x)

    return evaluate(formula, self)


@math_kernel(
    "mish",
    fixes=_SLOW,
    bound="4 ULP while exp(x) is not subnormal",
    when=_does_without("Mish"),
)
def aten_mish(self: ir.Value) -> ir.Value:
    """mish(Tensor self) -> Tensor"""

    def formula(x: Term) -> Term:
        # tanh(log(1 + e)) is a ratio of polynomials in e, and 1 to the last bit from x = 20 on.
        power = x.apply("Min", 20).apply("Exp")
        excess = power * (power + 2)
        return x * (excess / (excess + 2))

    return evaluate(formula, self)


@_in_float64("gelu", bound="4 ULP, and the effect of rounding the argument of erfc or exp")
def aten_gelu(self: ir.Value, approximate: str = "none") -> ir.Value:
    """gelu(Tensor self, *, str approximate="none") -> Tensor"""

    def formula(x: Term) -> Term:
        if approximate == "tanh":
            return x / (1 + ((x + 0.044715 * (x * x * x)) * -math.sqrt(8 / math.pi)).apply("Exp"))
        return x * (0.5 * stable_erfc(x * -math.sqrt(0.5)))

    return evaluate(formula, self)


@_in_float64("hardsigmoid", bound="eager's bits")
def aten_hardsigmoid(self: ir.Value) -> ir.Value:
    """hardsigmoid(Tensor self) -> Tensor"""
    return evaluate(lambda x: (x + 3).apply("Clip", 0, 6) / 6, self)


@_in_float64("hardswish", bound="eager's bits")
def aten_hardswish(self: ir.Value) -> ir.Value:
    """hardswish(Tensor self) -> Tensor"""
    return evaluate(lambda x: x * (x + 3).apply("Clip", 0, 6) / 6, self)


@_in_float64("leaky_relu", bound="eager's bits")
def aten_leaky_relu(self: ir.Value, negative_slope: float = 0.01) -> ir.Value:
    """leaky_relu(Tensor self, Scalar negative_slope=0.01) -> Tensor"""
    return evaluate(lambda x: (x * negative_slope).unless(x > 0, x), self)


@_in_float64("prelu", bound="eager's bits")
def aten_prelu(self: ir.Value, weight: ir.Value) -> ir.Value:
    """prelu(Tensor self, Tensor weight) -> Tensor"""

    def formula(x: Term) -> Term:
        rank = rank_of(self)
        slopes = op.Reshape(weight, [-1] + [1] * (rank - 2)) if rank else op.Squeeze(weight)
        return x.along("Mul", slopes).unless(x > 0, x)

    return evaluate(formula, self)


@arguments_kernel(
    "elu",
    fixes="`input_scale` scales the positive side too; float64 does not load",
    bound="4 ULP",
    when=lambda call: is_float64(call) or call.input_scale != 1,
)
def aten_elu(self: ir.Value, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> ir.Value:
    """elu(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor"""
    return evaluate(lambda x: exponential_unit(x, alpha, scale, input_scale), self)
