"""Powers, logarithms and the trigonometric functions, with eager's branch cuts and no early overflow.

Where a `torch.where` could give -0, that value is its second choice, because of Fault.WHERE_DROPS_ZERO_SIGN.
The inverse functions follow Kahan, "Branch Cuts for Complex Elementary Functions".
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from faithful_ops.onnx.context import context
from faithful_ops.ops.complex.rules import Operand, Parts, formula, is_infinite, modulus, operands, rule, scaled, sign

_BOUND = "8 ULP of the modulus"


def _function(name: str) -> Callable[[Callable[[Tensor, Tensor], Parts]], Callable[[Tensor], Tensor]]:
    return lambda function: rule(f"{name} prims::{name}", bound=_BOUND)(formula(function))


def _limit(x: Tensor) -> int:
    """The largest whole number whose exponential is finite."""
    return int(math.log(torch.finfo(x.dtype).max)) - 1


def _grown(excess: Tensor, re: Tensor, im: Tensor) -> Parts:
    """The parts times exp(excess) where that is above 1, by finite factors, so that a zero stays one."""
    root = (0.5 * excess).clamp(0, _limit(excess)).exp()
    return re * root * root, im * root * root


def _exp(a: Tensor, b: Tensor) -> Parts:
    size = a.clamp(max=_limit(a)).exp()
    return _grown(a - _limit(a), size * b.cos(), size * b.sin())


def _log_modulus(a: Tensor, b: Tensor) -> Tensor:
    _, p, q = scaled(a, b)
    # The larger part is 1, unless it is 0, subnormal or infinite.
    larger = torch.maximum(p.abs(), q.abs()).clamp(torch.finfo(a.dtype).eps, 1.0)
    ratio = (torch.minimum(p.abs(), q.abs()) / larger).clamp(max=1)
    return torch.maximum(a.abs(), b.abs()).log() + 0.5 * (ratio * ratio).log1p()


def _sqrt(a: Tensor, b: Tensor) -> Parts:
    s, p, q = scaled(a, b)
    large = s.sqrt() * (0.5 * (p.abs() + (p * p + q * q).sqrt())).sqrt()
    small = b.abs() / (2 * large + (large == 0).to(a.dtype))
    large, small = (torch.where(is_infinite(b), torch.inf, part) for part in (large, small))
    return torch.where(a < 0, small, large), torch.where(a < 0, large, small) * sign(b)


def _hyperbolic(a: Tensor, b: Tensor, odd: bool) -> Parts:
    near = a.clamp(-_limit(a), _limit(a))
    first, second = (near.sinh(), near.cosh()) if odd else (near.cosh(), near.sinh())
    return _grown(a.abs() - _limit(a), first * b.cos(), second * b.sin())


def _tanh(a: Tensor, b: Tensor) -> Parts:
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
    (p, q), (r, s) = _sqrt(1 - a, -b), _sqrt(1 + a, b)
    # This is asinh(2x), which is finite even where 2x is not.
    x = (0.5 * p * s - 0.5 * q * r).abs()
    near = (2 * x + 4 * x * x / (1 + (1 + 4 * x * x).sqrt())).log1p()
    size = torch.where(infinite, math.inf, torch.where(x > 1e8, x.log() + math.log(4), near))
    return (p, q), (r, s), size * sign(b)


def _asin(a: Tensor, b: Tensor) -> Parts:
    (p, q), (r, s), im = _arcsine_terms(a, b)
    return torch.atan2(0.5 * _finite(a), 0.5 * p * r - 0.5 * q * s), im


def _atanh(a: Tensor, b: Tensor) -> Parts:
    x = _finite(a).abs()
    distance = modulus(1 - x, b)
    beside_the_pole = 0.5 * (_log_modulus(1 + x, b) - distance.log())
    re = torch.where(distance < 0.5, beside_the_pole, 0.25 * (4 * (x / distance) / distance).log1p())
    return re * sign(a), 0.5 * (torch.atan2(b, 1 + a) + torch.atan2(b, 1 - a))


def _turned(function: Callable[[Tensor, Tensor], Parts], a: Tensor, b: Tensor) -> Parts:
    """-j f(jz), for an odd f that is real on the real axis: f with the parts swapped before and after."""
    im, re = function(b, a)
    return re, im


@_function("exp")
def exp(a: Tensor, b: Tensor) -> Parts:
    return _exp(a, b)


@rule("exp2 prims::exp2", bound=f"{_BOUND}, times 1 + |imaginary part|")
@formula
def exp2(a: Tensor, b: Tensor) -> Parts:
    limit = _limit(a) / math.log(2) // 1
    size, turn = torch.pow(2.0, a.clamp(max=limit)), b * math.log(2)
    return _grown((a - limit) * math.log(2), size * turn.cos(), size * turn.sin())


@_function("expm1")
def expm1(a: Tensor, b: Tensor) -> Parts:
    (re, im), sine = _exp(a, b), (0.5 * b).sin()
    return torch.where(a > 1, re - 1, a.expm1() * b.cos() - 2 * sine * sine), im


@_function("log")
def log(a: Tensor, b: Tensor) -> Parts:
    return _log_modulus(a, b), torch.atan2(b, a)


@rule("log2 log10 prims::log2 prims::log10", bound=_BOUND)
def log_to_a_base(self: Tensor) -> Tensor:
    natural, divisor = self.log(), math.log(2 if "log2" in context().op.name() else 10)
    return torch.complex(natural.real / divisor, natural.imag / divisor)


@_function("log1p")
def log1p(a: Tensor, b: Tensor) -> Parts:
    near_zero = 0.5 * (a * (2 + a) + b * b).log1p()
    return torch.where(a.abs() + b.abs() < 0.5, near_zero, _log_modulus(1 + a, b)), torch.atan2(b, 1 + a)


@_function("sqrt")
def sqrt(a: Tensor, b: Tensor) -> Parts:
    return _sqrt(a, b)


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
    return torch.complex(*_exp(product.real, torch.where(product.real == -math.inf, 0.0, product.imag)))


@_function("sinh")
def sinh(a: Tensor, b: Tensor) -> Parts:
    return _hyperbolic(a, b, odd=True)


@_function("cosh")
def cosh(a: Tensor, b: Tensor) -> Parts:
    return _hyperbolic(a, b, odd=False)


@_function("tanh")
def tanh(a: Tensor, b: Tensor) -> Parts:
    return _tanh(a, b)


@_function("sin")
def sin(a: Tensor, b: Tensor) -> Parts:
    return _turned(lambda x, y: _hyperbolic(x, y, odd=True), a, b)


@_function("cos")
def cos(a: Tensor, b: Tensor) -> Parts:
    return _hyperbolic(-b, a, odd=False)


@_function("tan")
def tan(a: Tensor, b: Tensor) -> Parts:
    return _turned(_tanh, a, b)


@_function("asin")
def asin(a: Tensor, b: Tensor) -> Parts:
    return _asin(a, b)


@_function("asinh")
def asinh(a: Tensor, b: Tensor) -> Parts:
    return _turned(_asin, a, b)


@_function("acos")
def acos(a: Tensor, b: Tensor) -> Parts:
    (p, _), (r, _), im = _arcsine_terms(a, b)
    return 2 * torch.atan2(p, r), -im


@rule("acosh prims::acosh", bound=_BOUND)
def acosh(self: Tensor) -> Tensor:
    turned = self.acos()
    return torch.complex(turned.imag.abs(), turned.real * sign(self.imag))


@_function("atanh")
def atanh(a: Tensor, b: Tensor) -> Parts:
    return _atanh(a, b)


@_function("atan")
def atan(a: Tensor, b: Tensor) -> Parts:
    return _turned(_atanh, a, b)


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
