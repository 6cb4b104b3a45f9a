"""The elementwise functions, each with its definition in mpmath."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import mpmath as mp
import torch
import torch.nn.functional as F


class Function(NamedTuple):
    eager: Callable[..., torch.Tensor]
    exact: Callable[..., Any] | None = None
    """Without one, float64 eager is the judge."""
    operands: int = 1
    float64_is_off: bool = False
    """Eager's float64 is too far off to judge even float32."""
    term: Callable[..., torch.Tensor] = lambda x, *others: torch.zeros_like(x)
    """Errors count at this size wherever the result is smaller, as it is when a sum cancels."""
    bound: float = 4
    """The error in ULP that a function of ours is held to."""
    points: Callable[[torch.dtype, int], tuple[torch.Tensor, ...]] | None = None
    """The operands to measure at, for a type and a count, if `domain` does not suit."""


def _exp(x: Any) -> Any:
    return mp.exp(max(-(10**4), min(x, 10**4)))


def _expm1(x: Any) -> Any:
    return mp.expm1(max(-(10**4), min(x, 10**4)))


def _erfc(x: Any) -> Any:
    return mp.erfc(max(-100, min(x, 100)))


def _erfcx(x: Any) -> Any:
    return (
        (1 - 1 / (2 * x * x)) / (x * mp.sqrt(mp.pi)) if x > 10**6 else mp.exp(max(x, -100) ** 2) * mp.erfc(max(x, -100))
    )


def _softplus(x: Any) -> Any:
    return max(x, 0) + mp.log1p(_exp(-abs(x)))


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + _exp(-x))


def _log_ndtr(x: Any) -> Any:
    return mp.log1p(-_erfc(x / mp.sqrt(2)) / 2) if x > 0 else mp.log(_erfcx(-x / mp.sqrt(2)) / 2) - x * x / 2


def _logit(x: Any) -> Any:
    return mp.log(mp.mpf(x) / (1 - x))


def _logaddexp(eager: Callable[..., torch.Tensor], base: float, log_of_base: Callable[[], Any]) -> Function:
    def exact(a: Any, b: Any) -> Any:
        return max(a, b) + _softplus(-abs(a - b) * log_of_base()) / log_of_base()

    def term(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """The smaller operand's share of the result, with the effect of rounding the distance between the two."""
        distance = (a.double() - b.double()).abs()
        return ((1 + distance) * base**-distance).nan_to_num(0)

    def points(dtype: torch.dtype, count: int) -> tuple[torch.Tensor, ...]:
        draw = uniform_points(count // 8)
        share, far = draw(-40, 0).exp(), draw(-60, -1)
        cancelling = torch.stack([share.log(), (-share).log1p()]) / math.log(base)
        # The larger operand is as small as the other's share, and too small to change their distance.
        absorbed = torch.stack([base**far * draw(-2, 2), far])
        return tuple(torch.cat([torch.stack(domain(dtype, count, 2)), cancelling.to(dtype), absorbed.to(dtype)], 1))

    return Function(eager, exact, 2, term=term, points=points)


def _same(name: str) -> tuple[str, Function]:
    return name, Function(getattr(torch, name), getattr(mp, name))


FUNCTIONS = {
    **dict(map(_same, ("log", "log10", "log1p", "sqrt", "sin", "cos", "tanh", "erf"))),
    "tan": Function(torch.tan, mp.tan, bound=8, term=lambda x: torch.where(x.abs() > 1e9, 2 + 2 * x.tan() ** 2, 0)),
    **dict(map(_same, ("asin", "acos", "atan", "asinh", "acosh", "atanh"))),
    **{
        name: Function(getattr(torch, name))
        for name in (
            "frac",
            "trunc",
            "round",
            "floor",
            "ceil",
            "sign",
            "sgn",
            "signbit",
            "isinf",
            "isposinf",
            "isneginf",
        )
    },
    **{name: Function(getattr(torch, name)) for name in ("isfinite", "nan_to_num", "abs", "neg", "relu", "deg2rad")},
    **{name: Function(getattr(torch, name)) for name in ("rad2deg", "reciprocal", "square")},
    **{name: Function(getattr(F, name)) for name in ("hardsigmoid", "hardswish", "hardtanh", "relu6", "leaky_relu")},
    **{name: Function(getattr(F, name)) for name in ("softsign", "softshrink", "hardshrink", "tanhshrink")},
    **{
        name: Function(getattr(torch, name), operands=2)
        for name in ("copysign", "heaviside", "maximum", "minimum", "isclose")
    },
    "exp": Function(torch.exp, _exp),
    "exp2": Function(torch.exp2, lambda x: _exp(x * mp.ln2)),
    "expm1": Function(torch.expm1, _expm1),
    "log2": Function(torch.log2, lambda x: mp.log(x, 2)),
    "rsqrt": Function(torch.rsqrt, lambda x: 1 / mp.sqrt(x)),
    "sinh": Function(torch.sinh, lambda x: (_expm1(x) - _expm1(-x)) / 2),
    "cosh": Function(torch.cosh, lambda x: (_exp(x) + _exp(-x)) / 2),
    "sinc": Function(torch.sinc, mp.sincpi, float64_is_off=True),
    "logit": Function(torch.logit, _logit),
    "logit(eps)": Function(lambda x: x.logit(2**-20), lambda x: _logit(min(max(x, 2**-20), 1 - mp.mpf(2) ** -20))),
    "erfc": Function(torch.erfc, _erfc),
    "erfcx": Function(torch.special.erfcx, _erfcx),
    "ndtr": Function(torch.special.ndtr, lambda x: _erfc(-x / mp.sqrt(2)) / 2),
    "log_ndtr": Function(torch.special.log_ndtr, _log_ndtr),
    "entr": Function(torch.special.entr, lambda x: -x * mp.log(x)),
    "sigmoid": Function(torch.sigmoid, _sigmoid),
    "silu": Function(F.silu, lambda x: x * _sigmoid(x)),
    "logsigmoid": Function(F.logsigmoid, lambda x: -_softplus(-x)),
    "softplus": Function(F.softplus, lambda x: x if x > 20 else _softplus(x)),
    "mish": Function(F.mish, lambda x: x * mp.tanh(min(_softplus(x), 100))),
    "elu": Function(F.elu, lambda x: x if x > 0 else _expm1(x)),
    "celu": Function(lambda x: F.celu(x, 2.0), lambda x: x if x > 0 else 2 * _expm1(x / 2)),
    "selu": Function(F.selu, lambda x: 1.0507009873554805 * (x if x > 0 else 1.6732632423543772 * _expm1(x))),
    "gelu": Function(F.gelu, lambda x: x * _erfc(-x / mp.sqrt(2)) / 2),
    "gelu(tanh)": Function(lambda x: F.gelu(x, approximate="tanh")),
    "hypot": Function(torch.hypot, mp.hypot, 2),
    "logaddexp": _logaddexp(torch.logaddexp, math.e, lambda: 1),
    "logaddexp2": _logaddexp(torch.logaddexp2, 2, lambda: mp.ln2),
    "xlogy": Function(torch.xlogy, lambda a, b: a * mp.log(b), 2),
    "xlog1py": Function(torch.special.xlog1py, lambda a, b: a * mp.log1p(b), 2),
}

# fmt: off
_IN_BOTH = [
    "log1p", "expm1", "log2", "log10", "logsigmoid", "logit", "logit(eps)", "logaddexp", "logaddexp2", "xlogy",
    "xlog1py", "erfc", "erfcx", "sinc", "sinh", "cosh", "hypot", "softplus",
]
_EXACT = ["signbit", "copysign", "sign", "sgn", "heaviside", "trunc", "frac", "isclose"]
_IN_FLOAT64 = [
    "erf", "tan", "atan", "asin", "acos", "asinh", "acosh", "atanh", "elu", "selu", "celu", "deg2rad",
    "rad2deg",
]
# fmt: on
OURS = {torch.float32: _IN_BOTH, torch.float64: _IN_BOTH + _IN_FLOAT64}
"""The functions that are held to their bound."""
EXACT = {torch.float32: _EXACT, torch.float64: [*_EXACT, "isinf", "isposinf", "isneginf", "nan_to_num"]}
"""Those that are held to eager's bits."""

SPECIAL = (0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0)


def uniform_points(count: int) -> Callable[[float, float], torch.Tensor]:
    """A seeded source of `count` float64 numbers between two ends."""
    generator = torch.Generator().manual_seed(0)
    return lambda low, high: torch.empty(count, dtype=torch.float64).uniform_(low, high, generator=generator)


def domain(dtype: torch.dtype, count: int, operands: int = 1) -> tuple[torch.Tensor, ...]:
    """About `count` points: every magnitude, the ranges where Exp is finite, and close to zeros and poles."""
    generator, info, uniform = torch.Generator().manual_seed(1), torch.finfo(dtype), uniform_points(count // 16)

    def shuffled(x: torch.Tensor) -> torch.Tensor:
        return x[torch.randperm(len(x), generator=generator)]

    top, least = math.log(info.max), info.tiny * info.eps
    close = 1 + uniform(math.log(info.eps), 0).exp() * uniform(-1, 1).sign()
    landmarks = torch.tensor([1, 1, 1, 0.5, 2, 3, math.pi / 2, math.pi, 100 * math.pi, top], dtype=torch.float64)
    sizes = [uniform(math.log(least), top).exp(), uniform(-20, 20).exp(), uniform(0, 1), uniform(0, 3), uniform(0, 30)]
    sizes += [uniform(0, 1.2 * top), close, close * landmarks[uniform(0, len(landmarks)).long()]]
    x = torch.cat([*sizes, *(-size for size in sizes)]).to(dtype)
    special = torch.tensor([*SPECIAL, info.max, -info.max, info.tiny, least, -least], dtype=dtype)
    if operands == 1:
        return (torch.cat([special, x]),)
    other = torch.where(shuffled(x) > 0, shuffled(x), x * shuffled(close.repeat(16)).to(dtype))
    return tuple(torch.cat([torch.cartesian_prod(special, special), torch.stack([x, other], 1)]).T.contiguous())
