"""Special functions at ordinary points and at any size. tests/ops/test_special.py holds them to their ULP bounds."""

import math

import torch
from torch import randn, special

from tests.cases.missing import resized
from tests.harness import Case, accurate, exact

X = torch.cat([randn(40) * 4, torch.tensor([0.0, 1, 2, -1, math.nan])])
POSITIVE = torch.rand(30) * 20
SHARES = torch.cat([torch.rand(30), torch.tensor([0.0, 0.5, 1, 1e-30, 1.5])])


def spacings(dtype):
    """Both signs of powers of 2, of their neighbours, and of the ends of the type's range."""
    info = torch.finfo(dtype)
    ends = [
        0,
        info.tiny * info.eps,
        info.tiny,
        2 * info.tiny,
        0.5,
        1 - info.eps / 2,
        1,
        3,
        info.max,
        math.inf,
        math.nan,
    ]
    x = torch.tensor(ends, dtype=dtype)
    return torch.cat([x, -x])


def toward_each(x):
    return x[:, None].nextafter(x)


def polynomials(x, n):
    names = ["hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"]
    names += [
        f"{shifted}chebyshev_polynomial_{kind}" for shifted, kind in zip(("", "shifted_") * 2, "tuvw", strict=True)
    ]
    return [getattr(special, name)(x, n) for name in names], special.legendre_polynomial_p(x, 4)


def log_probabilities(x, a, b):
    kinds = torch.distributions.Gamma, torch.distributions.StudentT
    distributions = [kind(a, b) for kind in kinds]
    return [each.log_prob(x) for each in distributions]


def one(name, kernel, fn, *args):
    # Eager's float64 Bessel functions of the first and second kind are only good to 1e-6.
    return accurate(f"special/{name}", kernel, fn, *args, tol=2e-6 if kernel[-2:] in ("_j", "_y") else 1e-7)


# fmt: off
CASES = [
    one("lgamma", "aten_lgamma", torch.lgamma, X),
    one("digamma", "aten_digamma", torch.digamma, X),
    one("polygamma", "aten_polygamma", lambda x: x.polygamma(2), X),
    one("zeta", "aten_special_zeta", lambda x: special.zeta(3, x), X),
    one("erfinv", "aten_erfinv", torch.erfinv, 2 * SHARES - 1),
    one("ndtri", "aten_special_ndtri", special.ndtri, SHARES),
    one("i1", "aten_bessel_i", special.i1e, 4 * X),
    one("k0", "aten_bessel_k", special.modified_bessel_k0, X),
    one("j0", "aten_bessel_j", special.bessel_j0, X),
    one("y1", "aten_bessel_y", special.bessel_y1, X),
    one("spherical-j0", "aten_spherical_bessel_j0", special.spherical_bessel_j0, X),
    one("airy", "aten_airy_ai", special.airy_ai, POSITIVE - 10),
    resized(accurate, "igamma", "aten_igamma", torch.igammac, *((torch.rand(n, 1) * 9, POSITIVE) for n in (3, 7, 0))),
    resized(
        accurate, "polynomials", "aten_orthogonal_polynomial", polynomials,
        *((randn(n, 1), torch.tensor([-2, -0.5, 0, 1, 2.5, 9])) for n in (3, 7)),
    ),
    accurate("special/distributions", "aten_lgamma", log_probabilities, *(0.1 + 0.8 * torch.rand(3, 9))),
    Case("special/float64-tangent", "aten_tan", torch.tan, (X.double() * 100,), 1e-15),
    exact("special/frexp-float32", "aten_frexp", torch.frexp, spacings(torch.float32)),
    exact("special/nextafter", "aten_nextafter", toward_each, spacings(torch.float32)),
    exact(
        "special/spacings-in-other-types", None, lambda *xs: [(x.frexp(), toward_each(x)) for x in xs],
        spacings(torch.float64), spacings(torch.float16),
    ),
]
# fmt: on
