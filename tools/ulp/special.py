"""The special functions, each with its definition in mpmath and the bound that docs/accuracy.md states."""

import functools
import math
from collections.abc import Callable
from typing import Any

import mpmath as mp
import torch
from torch import Tensor, special

from tools.ulp.functions import Function, domain, uniform_points


def _ndtri(p: Any) -> Any:
    if not 0 < p < 1e-9:
        return mp.sqrt(2) * mp.erfinv(2 * p - 1) if 0 < p < 1 else None
    return mp.findroot(lambda y: mp.log(mp.ncdf(y) / p), -mp.sqrt(-2 * mp.log(p)))


def _away_from_poles(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: None if x <= 0 and mp.isint(x) else function(x)


def _polygamma(n: int, x: Any) -> Any:
    if x > 0:
        return mp.psi(n, x)
    if mp.isint(x):
        return (-1) ** (n + 1) * mp.inf
    rest = x - mp.nint(x)
    # The sum over all whole steps from x, less those that lie below it.
    return mp.psi(n, rest) - (-1) ** n * mp.psi(n, 1 - rest) + (-1) ** n * mp.psi(n, 1 - x)


def _zeta(s: Any, q: Any) -> Any:
    if s <= 1 or (q <= 0 and (mp.isint(q) or not mp.isint(s))):
        return None
    # mpmath's error is absolute.
    with mp.extraprec(int(s * mp.log(abs(q) + 2, 2))):
        return mp.re(mp.zeta(s, q))


def _incomplete_gamma(upper: bool, a: Any, x: Any) -> Any:
    if min(a, x) < 0:
        return None
    if x >= max(a, 1):
        above = mp.gammainc(a, x, mp.inf, regularized=True)
        return above if upper else 1 - above
    below = mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1)) * mp.hyp1f1(1, a + 1, x, maxterms=10**6)
    return 1 - below if upper else below


def _zeta_points(dtype: torch.dtype, count: int) -> tuple[Tensor, ...]:
    draw = uniform_points(count // 4)
    s = torch.cat([1 + draw(-9, 3.5).exp(), 1 + draw(0, 5), draw(2, 9).round()])
    q = torch.cat([draw(-9, 14).exp(), draw(0, 12), draw(-9, 3)])
    edges = torch.cartesian_prod(torch.tensor([0.5, 1, 2, 2.5, math.nan]), torch.tensor([-2, -0.5, 0, 1, math.nan]))
    return tuple(torch.cat([edges.T, torch.stack([s, q])], 1).to(dtype))


def _gamma_points(dtype: torch.dtype, count: int) -> tuple[Tensor, ...]:
    draw = uniform_points(count // 4)
    small, middling, large = draw(-30, 1).exp(), draw(0, 30), draw(3, 9).exp()
    a = torch.cat([small, middling, large, large])
    near = large + draw(-5, 5) * large.sqrt()
    x = torch.cat([draw(-6, 3).exp(), draw(0, 40), near, large * draw(0.5, 1.6)])
    ends = torch.tensor([-1, 0, 1, math.inf])
    edges = torch.cat([torch.cartesian_prod(ends, ends), torch.tensor([[1, math.nan], [math.nan, 1]])])
    return tuple(torch.cat([edges.T, torch.stack([a, x])], 1).to(dtype))


def _below(limit: float) -> Callable[[torch.dtype, int], tuple[Tensor, ...]]:
    return lambda dtype, count: tuple(x[~(x.abs() > limit) | x.isinf()] for x in domain(dtype, count))


def _below_zero(term: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: torch.where(x < 0, term(x.double()).abs().nan_to_num(0, 0, 0), 0)


def _wave(x: Tensor) -> Tensor:
    """The height of J and Y, from where they have their first zero."""
    return torch.where(x.abs() > 0.5, (2 / math.pi / x.double().abs()).sqrt(), 0)


def _airy_scale(x: Tensor) -> Tensor:
    size = x.double().abs().clamp(min=1)
    return torch.where(x < 0, size**-0.25 / math.sqrt(math.pi), special.airy_ai(x.double())).nan_to_num(0) * size**1.5


def _zeta_scale(s: Tensor, q: Tensor) -> Tensor:
    s, q = s.double(), q.double()
    return (special.zeta(s, torch.where(q < 0, q - q.floor(), q)) * (1 + s / 8)).nan_to_num(0, 0, 0)


def _gamma_scale(function: Callable[..., Tensor], a: Tensor, x: Tensor) -> Tensor:
    return torch.xlogy(value := function(a.double(), x.double()), value).nan_to_num(0)


def _judged(eager: Callable[..., Tensor], exact: Callable[..., Any], bound: float, **rest: Any) -> Function:
    return Function(eager, exact, float64_is_off=True, bound=bound, **rest)


def _bessel(n: int) -> dict[str, Function]:
    def named(name: str, exact: Callable[[Any], Any], **rest: Any) -> tuple[str, Function]:
        return name, _judged(getattr(special, name), exact, 8, **rest)

    def k(x: Any) -> Any:
        return mp.besselk(n, x) if x > 0 else mp.nan

    return dict(
        [
            named(f"i{n}", lambda x: mp.besseli(n, x)),
            named(f"i{n}e", lambda x: mp.besseli(n, x) * mp.exp(-abs(x))),
            named(f"modified_bessel_k{n}", k),
            named(f"scaled_modified_bessel_k{n}", lambda x: k(x) * mp.exp(x)),
            named(f"bessel_j{n}", lambda x: mp.besselj(n, x), term=_wave),
            named(f"bessel_y{n}", lambda x: mp.bessely(n, x) if x > 0 else mp.nan, term=_wave),
        ]
    )


def _polygamma_of(n: int) -> Function:
    term = _below_zero(lambda x: torch.polygamma(n, 1 - x))
    return _judged(lambda x: torch.polygamma(n, x), functools.partial(_polygamma, n), 4 * (n + 2), term=term)


def _igamma_of(eager: Callable[..., Tensor]) -> Function:
    exact, term = functools.partial(_incomplete_gamma, eager is torch.igammac), functools.partial(_gamma_scale, eager)
    return _judged(eager, exact, 32, term=term, points=_gamma_points)


SPECIAL_FUNCTIONS = {
    "lgamma": _judged(
        torch.lgamma,
        _away_from_poles(lambda x: mp.re(mp.loggamma(x))),
        8,
        term=_below_zero(lambda x: (-x).lgamma().abs().clamp(min=1)),
    ),
    "digamma": _judged(
        torch.digamma,
        _away_from_poles(functools.partial(_polygamma, 0)),
        8,
        term=_below_zero(lambda x: (1 - x).digamma().abs().clamp(min=1)),
    ),
    **{f"polygamma({n})": _polygamma_of(n) for n in (1, 2, 5)},
    "zeta": _judged(special.zeta, _zeta, 8, term=_zeta_scale, points=_zeta_points),
    "igamma": _igamma_of(torch.igamma),
    "igammac": _igamma_of(torch.igammac),
    "erfinv": _judged(torch.erfinv, lambda x: mp.erfinv(x) if abs(x) < 1 else None, 4),
    "ndtri": _judged(special.ndtri, _ndtri, 6),
    **_bessel(0),
    **_bessel(1),
    "spherical_bessel_j0": _judged(special.spherical_bessel_j0, mp.sinc, 8, term=lambda x: (1 / x.abs()).clamp(max=1)),
    "airy_ai": _judged(special.airy_ai, mp.airyai, 16, term=_airy_scale, points=_below(1e6)),
}
