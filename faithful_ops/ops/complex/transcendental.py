"""Powers, logarithms and the trigonometric functions, with eager's branch cuts and no early overflow.

Where a `torch.where` could give -0, that value is its second choice, because of Fault.WHERE_DROPS_ZERO_SIGN.
The inverse functions follow Kahan, "Branch Cuts for Complex Elementary Functions".
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from faithful_ops.onnx.context import context
from faithful_ops.ops.complex.rules import Operand, Parts, formula, is_infinite, modulus, operands, rule, scaled, sign

_BOUND = "8 ULP of the modulus"


_OnParts: TypeAlias = Callable[[Tensor, Tensor], Parts]


def _function(function: _OnParts) -> _OnParts:
    """Enter it as the rule for the op of its name. It stays a function of the parts, for other formulas to call."""
    rule(f"{function.__name__} prims::{function.__name__}", bound=_BOUND)(formula(function))
    return function


def _limit(x: Tensor) -> int:
    """The largest whole number whose exponential is finite."""
    return int(math.log(torch.finfo(x.dtype).max)) - 1


def _grown(excess: Tensor, re: Tensor, im: Tensor) -> Parts:
    """The parts times exp(excess) where that is above 1, by finite factors, so that a zero stays one."""
    root = (0.5 * excess).clamp(0, _limit(excess)).exp()
    return re * root * root, im * root * root


@_function
def exp(a: Tensor, b: Tensor) -> Parts:
    size = a.clamp(max=_limit(a)).exp()
    return _grown(a - _limit(a), size * b.cos(), size * b.sin())


def _log_modulus(a: Tensor, b: Tensor) -> Tensor:
    _, p, q = scaled(a, b)
    # The larger part is 1, unless it is 0, subnormal or infinite.
    larger = torch.maximum(p.abs(), q.abs()).clamp(torch.finfo(a.dtype).eps, 1.0)
    ratio = (torch.minimum(p.abs(), q.abs()) / larger).clamp(max=1)
    return torch.maximum(a.abs(), b.abs()).log() + 0.5 * (ratio * ratio).log1p()


@_function
def sqrt(a: Tensor, b: Tensor) -> Parts:
    s, p, q = scaled(a, b)
    large = s.sqrt() * (0.5 * (p.abs() + (p * p + q * q).sqrt())).sqrt()
    small = b.abs() / (2 * large + (large == 0).to(a.dtype))
    large, small = (torch.where(is_infinite(b), torch.inf, part) for part in (large, small))
    return torch.where(a < 0, small, large), torch.where(a < 0, large, small) * sign(b)


@_function
def sinh(a: Tensor, b: Tensor) -> Parts:
    near = a.clamp(-_limit(a), _limit(a))
    return _grown(a.abs() - _limit(a), near.sinh() * b.cos(), near.cosh() * b.sin())


@_function
def cosh(a: Tensor, b: Tensor) -> Parts:
    near = a.clamp(-_limit(a), _limit(a))
    return _grown(a.abs() - _limit(a), near.cosh() * b.cos(), near.sinh() * b.sin())


@_function
def tanh(a: Tensor, b: Tensor) -> Parts:
    limit = _limit(a) // 2
    near, cosine = a.clamp(-limit, limit), b.cos()
    divisor = near.sinh() * near.sinh() + cosine * cosine
    decay = (2 * (limit - a.abs())).clamp(max=0).exp()
    return near.sinh() * near.cosh() / divisor, b.sin() * cosine / divisor * decay


def _finite(x: Tensor) -> Tensor:
    return x.clamp(-torch.finfo(x.dtype).max, torch.finfo(x.dtype).max)


def _arcsine_terms(a: Tensor, b: Tensor) -> tuple[Parts, Parts, Tensor]:
    """sqrt(1 - z), sqrt(1 + z), and the imaginary part of asin(z)."""
    infinite, a, b = is_infinite(a) | is_infinite(b), _finite(a), _finite(b)
    (p, q), (r, s) = sqrt(1 - a, -b), sqrt(1 + a, b)
    # This is asinh(2x), which is finite even where 2x is not.
    x = (0.5 * p * s - 0.5 * q * r).abs()
    near = (2 * x + 4 * x * x / (1 + (1 + 4 * x * x).sqrt())).log1p()
    size = torch.where(infinite, math.inf, torch.where(x > 1e8, x.log() + math.log(4), near))
    return (p, q), (r, s), size * sign(b)


@_function
def asin(a: Tensor, b: Tensor) -> Parts:
    (p, q), (r, s), im = _arcsine_terms(a, b)
    return torch.atan2(0.5 * _finite(a), 0.5 * p * r - 0.5 * q * s), im


@_function
def atanh(a: Tensor, b: Tensor) -> Parts:
    x = _finite(a).abs()
    distance = modulus(1 - x, b)
    beside_the_pole = 0.5 * (_log_modulus(1 + x, b) - distance.log())
    re = torch.where(distance < 0.5, beside_the_pole, 0.25 * (4 * (x / distance) / distance).log1p())
    return re * sign(a), 0.5 * (torch.atan2(b, 1 + a) + torch.atan2(b, 1 - a))


def _turned(function: _OnParts, a: Tensor, b: Tensor) -> Parts:
    """-j f(jz), for an odd f that is real on the real axis: f with the parts swapped before and after."""
    im, re = function(b, a)
    return re, im


@rule("exp2 prims::exp2", bound=f"{_BOUND}, times 1 + |imaginary part|")
@formula
def exp2(a: Tensor, b: Tensor) -> Parts:
    limit = _limit(a) / math.log(2) // 1
    size, turn = torch.pow(2.0, a.clamp(max=limit)), b * math.log(2)
    return _grown((a - limit) * math.log(2), size * turn.cos(), size * turn.sin())


@_function
def expm1(a: Tensor, b: Tensor) -> Parts:
    (re, im), sine = exp(a, b), (0.5 * b).sin()
    return torch.where(a > 1, re - 1, a.expm1() * b.cos() - 2 * sine * sine), im


@_function
def log(a: Tensor, b: Tensor) -> Parts:
    return _log_modulus(a, b), torch.atan2(b, a)


@rule("log2 log10 prims::log2 prims::log10", bound=_BOUND)
def log_to_a_base(self: Tensor) -> Tensor:
    natural, divisor = self.log(), math.log(2 if "log2" in context().op.name() else 10)
    return torch.complex(natural.real / divisor, natural.imag / divisor)


@_function
def log1p(a: Tensor, b: Tensor) -> Parts:
    near_zero = 0.5 * (a * (2 + a) + b * b).log1p()
    return torch.where(a.abs() + b.abs() < 0.5, near_zero, _log_modulus(1 + a, b)), torch.atan2(b, 1 + a)


@rule("rsqrt prims::rsqrt", bound=_BOUND)
def rsqrt(self: Tensor) -> Tensor:
    return self.sqrt().reciprocal()


_SIMPLE_POWERS: dict[complex, Callable[[Tensor], Tensor]] = {
    0: torch.ones_like,
    1: lambda z: z,
    2: lambda z: z * z,
    3: lambda z: z * z * z,
    0.5: torch.sqrt,
    -0.5: torch.rsqrt,
    -1: torch.reciprocal,
    -2: lambda z: (z * z).reciprocal(),
}


@rule("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar prims::pow", bound=f"{_BOUND}, times 1 + |w log z|")
def power(self: Operand, exponent: Operand) -> Tensor:
    z, w = (torch.complex(*x) for x in operands(self, exponent))
    if isinstance(exponent, int | float | complex) and exponent in _SIMPLE_POWERS:
        return _SIMPLE_POWERS[exponent](z)
    if isinstance(self, int | float | complex) and self == 1:
        return torch.ones_like(w)
    product = w * z.log()
    # At z = 0 the angle is NaN, of a result that has no size.
    return torch.complex(*exp(product.real, torch.where(product.real == -math.inf, 0.0, product.imag)))


@_function
def sin(a: Tensor, b: Tensor) -> Parts:
    return _turned(sinh, a, b)


@_function
def cos(a: Tensor, b: Tensor) -> Parts:
    return cosh(-b, a)


@_function
def tan(a: Tensor, b: Tensor) -> Parts:
    return _turned(tanh, a, b)


@_function
def asinh(a: Tensor, b: Tensor) -> Parts:
    return _turned(asin, a, b)


@_function
def acos(a: Tensor, b: Tensor) -> Parts:
    (p, _), (r, _), im = _arcsine_terms(a, b)
    return 2 * torch.atan2(p, r), -im


@rule("acosh prims::acosh", bound=_BOUND)
def acosh(self: Tensor) -> Tensor:
    turned = self.acos()
    return torch.complex(turned.imag.abs(), turned.real * sign(self.imag))


@_function
def atan(a: Tensor, b: Tensor) -> Parts:
    return _turned(atanh, a, b)


@rule("sigmoid", bound="that of 1 / (1 + exp(-z))")
def sigmoid(self: Tensor) -> Tensor:
    left = self.real < 0
    small = torch.where(left, self, -self).exp()
    return torch.where(left, small, 1) / (1 + small)


@rule("silu", bound="that of z * sigmoid(z)")
def silu(self: Tensor) -> Tensor:
    return self * self.sigmoid()


@rule("sinc", bound="that of sin(pi z) / (pi z)")
def sinc(self: Tensor) -> Tensor:
    turn = self * math.pi
    return torch.where(self == 0, 1, turn.sin() / turn)


@rule("logaddexp", bound="that of its steps")
def logaddexp(self: Tensor, other: Tensor) -> Tensor:
    x, y = (torch.complex(*z) for z in operands(self, other))
    large, small = torch.where(x.real < y.real, y, x), torch.where(x.real < y.real, x, y)
    return torch.where(small.real == -math.inf, large, large + (small - large).exp().log1p())
