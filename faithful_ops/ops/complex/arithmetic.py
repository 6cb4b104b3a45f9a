"""The four operations, comparisons, modulus and angle.

A real operand is given an imaginary part of zero, as in eager. The terms that it adds decide the sign of a
zero result, and with it the side of a later branch cut.
"""

from typing import Any

import torch
from torch import Tensor

from faithful_ops.onnx.context import context
from faithful_ops.ops.complex.rules import (
    Operand,
    Parts,
    formula,
    is_complex,
    is_infinite,
    modulus,
    operands,
    rule,
    scaled,
)

aten = torch.ops.aten

_MIXED = "real, scalar and broadcast operands fail, or meet the wrong part"


def _product(x: Parts, y: Parts) -> Parts:
    (a, b), (c, d) = x, y
    return a * c - b * d, a * d + b * c


def _plus(x: Tensor, y: Tensor) -> Tensor:
    """Adding 0 turns -0 into 0, so that addition must survive Fault.DROPS_NEAR_IDENTITIES."""
    return y - -x if y.ndim == 0 else x - -y if x.ndim == 0 else x + y


@rule(
    "add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Tensor rsub.Scalar prims::add prims::sub",
    bound="eager's bits, or with alpha 2 ULP of the larger term",
    fixes=_MIXED,
)
def add(self: Operand, other: Operand, alpha: Operand = 1) -> Tensor:
    op = context().op
    if "rsub" in op.name():
        self, other = other, self
    subtract, (x, y) = "sub" in op.name(), operands(self, other)
    if isinstance(alpha, int) and alpha == 1 and isinstance(other, Tensor) and other.is_complex():
        return torch.complex(*map(torch.sub if subtract else _plus, x, y))
    _, factor = operands(y[0], -alpha if subtract else alpha)
    return torch.complex(*map(_plus, x, _product(factor, y)))


@rule("mul.Tensor mul.Scalar prims::mul", bound="2 ULP of the modulus", fixes=_MIXED)
def multiply(self: Operand, other: Operand) -> Tensor:
    return torch.complex(*_product(*operands(self, other)))


@rule(
    "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode prims::div",
    bound="4 ULP of the modulus",
    fixes=f"{_MIXED}; the divisor's square overflows or underflows",
)
def divide(self: Operand, other: Operand, rounding_mode: None = None) -> Tensor:
    """Smith's method: both are multiplied by p - qj, the divisor's conjugate over its larger part."""
    (a, b), (c, d) = operands(self, other)
    width, height = c.abs(), d.abs()
    zero = (width + height == 0).to(c.dtype)
    # Halved, the sums below cannot overflow unless the quotient does.
    one = 1 - 0.5 * (width + height > 0.25).to(c.dtype)
    p = torch.where(width >= height, one, c / d * one)
    q = torch.where(width < height, one, d / (c - zero) * one)
    divisor = 0 - (0 - (c * p + d * q))  # Eager divides by +0, whatever the signs of a zero divisor.
    return torch.complex((a * p + b * q) / divisor, (b * p - a * q) / divisor)


@rule("reciprocal prims::reciprocal", bound="4 ULP of the modulus", fixes="the square overflows or underflows")
def reciprocal(self: Tensor) -> Tensor:
    return divide(1, self)


@rule("addcmul addcdiv", bound="that of its steps")
def add_scaled(self: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    left = tensor1 if value == 1 else tensor1 * value
    return self + (left * tensor2 if context().op is aten.addcmul.default else left / tensor2)


@rule("lerp.Scalar lerp.Tensor", bound="that of its steps")
def lerp(self: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """Starting from the nearer end makes weights 0 and 1 exact."""
    w = torch.complex(*operands(self, weight)[1])
    near = w.abs() < 0.5
    return torch.where(near, self, end) + torch.where(near, w, w - 1) * (end - self)


@rule("abs prims::abs", bound="2 ULP", fixes="the squares overflow or underflow")
def absolute(self: Tensor) -> Tensor:
    return modulus(self.real, self.imag)


@rule("angle", bound="3 ULP", fixes="-pi on the negative real axis; no float64; not on a GPU")
def angle(self: Tensor) -> Tensor:
    return torch.atan2(self.imag, self.real)


@rule("sgn", bound="3 ULP of the modulus")
@formula
def direction(a: Tensor, b: Tensor) -> Parts:
    _, p, q = scaled(a, b)
    length = (p * p + q * q).sqrt()
    return torch.where(length == 0, 0.0, p / length), torch.where(length == 0, 0.0, q / length)


@rule("eq.Tensor eq.Scalar ne.Tensor ne.Scalar prims::eq prims::ne", bound="exact")
def compare(self: Operand, other: Operand) -> Tensor:
    (a, b), (c, d) = operands(self, other)
    equal = (a == c) & (b == d)
    return equal if "::eq" in context().op.name() else ~equal


@rule("isnan isinf isfinite prims::isfinite", bound="exact")
def classify(self: Tensor) -> Tensor:
    op = context().op
    a, b = self.real, self.imag
    nan, infinite = a.isnan() | b.isnan(), is_infinite(a) | is_infinite(b)
    return nan if op is aten.isnan.default else infinite if op is aten.isinf.default else ~(nan | infinite)


@rule("isclose", bound="exact, but for the rounding of the moduli")
def isclose(self: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    distance = (self - other).abs()
    close = (self == other) | (distance.isfinite() & (distance <= atol + rtol * other.abs()))
    return close | (self.isnan() & other.isnan()) if equal_nan else close


@rule("nan_to_num", bound="exact")
def nan_to_num(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return torch.view_as_complex(aten.nan_to_num(torch.view_as_real(self), *args, **kwargs))


@rule(
    """
    logical_not logical_and logical_or logical_xor all all.dim all.dims any any.dim any.dims
    count_nonzero count_nonzero.dim_IntList
    """,
    bound="exact",
)
def on_truth_values(*args: Any, **kwargs: Any) -> Tensor:
    op = context().op
    first, *rest = (x != 0 if is_complex(x) else x for x in args)
    if first.ndim == 0 and op.overloadpacket in (aten.all, aten.any):
        return first
    return op(first, *rest, **kwargs)
