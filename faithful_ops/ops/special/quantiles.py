"""The inverses of the error function and of the normal distribution."""

import math

import onnx_ir as ir

from faithful_ops.onnx.terms import Term
from faithful_ops.ops.special.coefficients import ERFINV_FAR, ERFINV_NEAR, ERFINV_TAIL
from faithful_ops.ops.special.fits import precisely, special


def _erfinv_over_x(one_minus_square: Term, *, reaches_far: bool) -> Term:
    """erfinv(x) / x, which is smooth in w = -log(1 - x * x)."""
    w = -one_minus_square.apply("Log")
    log = w.apply("Log")
    tail = ERFINV_TAIL(log)
    if reaches_far:
        tail = tail.unless(log > ERFINV_FAR.low, ERFINV_FAR(log))
    near = ERFINV_NEAR
    return near(w).unless(w > near.high, tail * w.apply("Sqrt")).unless(one_minus_square.equals(0), math.inf)


@special("erfinv", bound="4 ULP")
def aten_erfinv(self: ir.Value) -> ir.Value:
    """erfinv(Tensor self) -> Tensor"""
    return precisely(lambda x: x * _erfinv_over_x((1 - x) * (1 + x), reaches_far=False), self)


@special("special_ndtri", bound="6 ULP")
def aten_special_ndtri(self: ir.Value) -> ir.Value:
    """special_ndtri(Tensor self) -> Tensor"""
    return precisely(lambda p: (p - 0.5) * math.sqrt(8) * _erfinv_over_x(4 * p * (1 - p), reaches_far=True), self)
