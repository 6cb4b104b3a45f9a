"""Derive the polynomials of the special functions with mpmath, and write faithful_ops/ops/special/coefficients.py."""

import textwrap
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import mpmath as mp

TARGET = Path(__file__).parents[1] / "faithful_ops" / "ops" / "special" / "coefficients.py"
NODES = 48
SMALLEST = 2.0**-57
"""A Chebyshev term is dropped if it is a smaller share than this of the largest term."""

Function = Callable[[Any], Any]


def _stirling_rest(x: Any) -> Any:
    return mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2


def _erfinv_of(w: Any) -> Any:
    """erfinv(x) / x, where w = -log(1 - x * x). It is solved through erfc, since x can be within 1e-300 of 1."""
    x = mp.sqrt(-mp.expm1(-w))
    if w < 5:
        return mp.erfinv(x) / x
    return mp.findroot(lambda y: mp.log(mp.erfc(y)) + w + mp.log1p(x), mp.sqrt(w - 1)) / x


def _hankel(order: int, x: Any) -> Any:
    """P + iQ, the factor by which J + iY differs from its limit for a large x."""
    wave = mp.besselj(order, x) + 1j * mp.bessely(order, x)
    return wave * mp.sqrt(mp.pi * x / 2) * mp.expj(mp.pi * (2 * order + 1) / 4 - x)


def _airy_wave(zeta: Any) -> Any:
    """The factor by which Ai(-x) - i Bi(-x) differs from its limit, where zeta = 2 / 3 x^1.5."""
    x = (1.5 * zeta) ** (mp.mpf(2) / 3)
    return (mp.airyai(-x) - 1j * mp.airybi(-x)) * mp.sqrt(mp.pi) * mp.root(x, 4) * mp.expj(mp.pi / 4 - zeta)


def _airy_decay(u: Any) -> Any:
    x = u ** (mp.mpf(-4) / 3)
    return mp.airyai(x) * mp.exp(2 * x * mp.sqrt(x) / 3) * mp.root(x, 4)


def _of_square(function: Function) -> Function:
    return lambda u: function(mp.sqrt(u))


def _of_inverse_square(function: Function) -> Function:
    return lambda u: function(1 / mp.sqrt(u))


def _bessel_fits(n: int) -> dict[str, tuple[str, float, float, Function]]:
    def regular_y(x: Any) -> Any:
        return (mp.bessely(n, x) - 2 / mp.pi * (mp.log(x) * mp.besselj(n, x) - n / x)) / x**n

    def regular_k(x: Any) -> Any:
        return (mp.besselk(n, x) + (-1) ** n * mp.log(x / 2) * mp.besseli(n, x)) * x**n

    def scaled_k(u: Any) -> Any:
        return mp.besselk(n, u**-2) * mp.exp(u**-2) / u

    over_x, times_x = (" / x", " x") if n else ("", "")
    # fmt: off
    return {
        f"I{n}_FAR": (f"sqrt(x) exp(-x) I{n}(x), in 1 / x", 0, 1 / 12,
                      lambda u: mp.besseli(n, 1 / u) * mp.exp(-1 / u) / mp.sqrt(u)),
        f"K{n}_NEAR": (f"(K{n}(x) {'+-'[n]} log(x / 2) I{n}(x)){times_x}, in x^2", 0, 1, _of_square(regular_k)),
        f"K{n}_FAR": (f"sqrt(x) exp(x) K{n}(x), in 1 / sqrt(x)", 0, 1, scaled_k),
        f"J{n}_NEAR": (f"J{n}(x){over_x}, in x^2", 0, 16, _of_square(lambda x: mp.besselj(n, x) / x**n)),
        f"Y{n}_NEAR": (f"(Y{n}(x) - 2 / pi (log(x) J{n}(x){' - 1 / x' * n})){over_x}, in x^2", 0, 16,
                       _of_square(regular_y)),
        f"P{n}_FAR": (f"Hankel's P of order {n}, in 1 / x", 0, 1 / 4, lambda u: _hankel(n, 1 / u).real),
        f"Q{n}_FAR": (f"Hankel's Q of order {n} times x, in 1 / x", 0, 1 / 4, lambda u: _hankel(n, 1 / u).imag / u),
    }
    # fmt: on


def _fits() -> dict[str, tuple[str, float, float, Function]]:
    """For each name: what is fitted and in which variable, that variable's range, and the function."""
    root = mp.findroot(mp.digamma, 1.46)
    # fmt: off
    return {
        "LGAMMA_NEAR": ("lgamma(x) / ((x - 1) (x - 2)), in x", 1, 3, lambda x: mp.loggamma(x) / (x - 1) / (x - 2)),
        "LGAMMA_FAR": ("x times what Stirling's formula leaves of lgamma(x), in 1 / x^2", 0, 1 / 9,
                       _of_inverse_square(lambda x: x * _stirling_rest(x))),
        "DIGAMMA_NEAR": ("digamma(x) / (x - its root), in x", 1, 3, lambda x: mp.digamma(x) / (x - root)),
        "DIGAMMA_FAR": ("x (log(x) - digamma(x)), in 1 / x", 0, 1 / 3, lambda u: (-mp.log(u) - mp.digamma(1 / u)) / u),
        "ERFINV_NEAR": ("erfinv(x) / x, in w = -log(1 - x^2)", 0, 6, _erfinv_of),
        "ERFINV_TAIL": ("erfinv(x) / (x sqrt(w)), in log(w)", 1.75, 3.625,
                        lambda u: _erfinv_of(mp.exp(u)) / mp.exp(u / 2)),
        "ERFINV_FAR": ("the same, further out", 3.625, 6.625, lambda u: _erfinv_of(mp.exp(u)) / mp.exp(u / 2)),
        **_bessel_fits(0),
        **_bessel_fits(1),
        "AIRY_NEAR": ("Ai(x), in x", -3, 1, mp.airyai),
        "AIRY_DECAY": ("Ai(x) exp(zeta) x^(1/4), in x^(-3/4)", 0, 1, _airy_decay),
        "AIRY_P": ("The real part of Ai's slowly varying factor for x < 0, in 1 / zeta", 0, 0.29,
                   lambda u: _airy_wave(1 / u).real),
        "AIRY_Q": ("Its imaginary part", 0, 0.29, lambda u: _airy_wave(1 / u).imag),
    }
    # fmt: on


def chebyshev(function: Function, low: float, high: float) -> list[float]:
    """The series that interpolates the function at Chebyshev's nodes."""
    angles = [mp.pi * (k + 0.5) / NODES for k in range(NODES)]
    values = [function(low + (mp.mpf(high) - low) * (1 + mp.cos(angle)) / 2) for angle in angles]
    terms = [mp.fdot(values, (mp.cos(n * angle) for angle in angles)) * (2 if n else 1) / NODES for n in range(NODES)]
    count = max(n for n, term in enumerate(terms) if abs(term) > SMALLEST * max(map(abs, terms))) + 1
    assert count < NODES - 8, "The series converges too slowly. Use a shorter range, or another variable."
    return [float(term) for term in terms[:count]]


def temme_series(orders: int = 6, terms: int = 16) -> Iterator[list[float]]:
    """Taylor's series in eta of Temme's c_k, where eta^2 / 2 = mu - log(1 + mu). The arithmetic is exact."""
    length = terms + 2 * orders + 1
    # mu[n] multiplies eta^n. Differentiating the definition gives mu mu' = eta (1 + mu).
    mu = [Fraction(0), Fraction(1)]
    for n in range(2, length + 2):
        mu.append((mu[n - 1] - sum(k * mu[k] * mu[n + 1 - k] for k in range(2, n))) / (n + 1))
    eta_over_mu = [Fraction(1)]
    for n in range(1, length + 1):
        eta_over_mu.append(-sum(mu[k + 1] * eta_over_mu[n - k] for k in range(1, n + 1)))
    first = series = eta_over_mu[1:]
    for order in range(orders):
        yield [float(term) for term in series[: terms - 2 * order]]
        # c_k = c_(k-1)' / eta + g / mu, with the one g that leaves no pole.
        series = [(n + 2) * series[n + 2] - series[1] * first[n] for n in range(len(series) - 2)]


def _half_pi_in_pieces(bits: int = 23, count: int = 6) -> Iterator[float]:
    rest = mp.pi / 2
    for _ in range(count):
        with mp.workprec(bits):
            piece = +rest
        rest -= piece
        yield float(piece)


def _numbers(values: Any, indent: int = 4) -> str:
    return textwrap.fill(
        " ".join(f"{x!r}," for x in values), 120, initial_indent=" " * indent, subsequent_indent=" " * indent
    )


def source() -> str:
    with mp.workprec(240):
        root = mp.findroot(mp.digamma, 1.46)
        head = mp.floor(root * 2**22) / 2**22
        bernoulli = (float(mp.bernoulli(2 * k) / mp.factorial(2 * k)) for k in range(1, 13))
        parts = [
            '"""Written by `python -m tools.coefficients`, which says what each number is. Do not edit it."""\n',
            "from faithful_ops.ops.special.fits import Fit\n",
            "# fmt: off",
            f"DIGAMMA_ROOT = ({float(head)!r}, {float(root - head)!r})",
            f"HALF_PI = (\n{_numbers(_half_pi_in_pieces())}\n)",
            f"EULER_MACLAURIN = (\n{_numbers(bernoulli)}\n)",
            "TEMME = (",
            *(f"    (\n{_numbers(series, 8)}\n    )," for series in temme_series()),
            ")",
        ]
        for name, (meaning, low, high, function) in _fits().items():
            parts.append(
                f"# {meaning}\n{name} = Fit({low!r}, {high!r}, (\n{_numbers(chebyshev(function, low, high))}\n))"
            )
    return "\n".join([*parts, "# fmt: on\n"])


if __name__ == "__main__":
    TARGET.write_text(source(), encoding="utf-8")
