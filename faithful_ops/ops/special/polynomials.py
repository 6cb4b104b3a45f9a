"""Orthogonal polynomials, by their three-term recurrences. The time grows with the largest degree."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from faithful_ops.onnx.context import context
from faithful_ops.onnx.control_flow import iterate
from faithful_ops.onnx.graph import DOUBLE, INT64, const, eager_type, op
from faithful_ops.onnx.terms import Term, as_term
from faithful_ops.ops.special.fits import precisely
from faithful_ops.registry import kernel


class _Recurrence(NamedTuple):
    linear: Callable[[Term], Term]
    """The polynomial of degree 1. That of degree 0 is 1."""
    step: Callable[[Term, Term, Term, Term], Term]
    """From x, k and the polynomials of degrees k - 1 and k, that of degree k + 1."""


def _chebyshev(x: Term, k: Term, before: Term, now: Term) -> Term:
    return 2 * x * now - before


_CHEBYSHEV = {
    "chebyshev_polynomial_t": _Recurrence(lambda x: x, _chebyshev),
    "chebyshev_polynomial_u": _Recurrence(lambda x: 2 * x, _chebyshev),
    "chebyshev_polynomial_v": _Recurrence(lambda x: 2 * x - 1, _chebyshev),
    "chebyshev_polynomial_w": _Recurrence(lambda x: 2 * x + 1, _chebyshev),
}
_RECURRENCES = {
    **_CHEBYSHEV,
    **{f"shifted_{name}": recurrence for name, recurrence in _CHEBYSHEV.items()},
    "hermite_polynomial_h": _Recurrence(lambda x: 2 * x, lambda x, k, before, now: 2 * (x * now - k * before)),
    "hermite_polynomial_he": _Recurrence(lambda x: x, lambda x, k, before, now: x * now - k * before),
    "laguerre_polynomial_l": _Recurrence(
        lambda x: 1 - x, lambda x, k, before, now: ((2 * k + 1 - x) * now - k * before) / (k + 1)
    ),
    "legendre_polynomial_p": _Recurrence(
        lambda x: x, lambda x, k, before, now: ((2 * k + 1) * x * now - k * before) / (k + 1)
    ),
}
_LARGEST_UNROLLED = 16


def _of_fixed_degree(recurrence: _Recurrence, x: Term, n: int) -> Term:
    if n < 1:
        return x.like(n == 0).apply("Expand", x.apply("Shape"))
    before, now = x.like(1), recurrence.linear(x)
    for k in range(1, n):
        before, now = now, recurrence.step(x, x.like(k), before, now)
    return now


def _of_any_degree(recurrence: _Recurrence, x: Term, n: Term) -> Term:
    """An item stops changing once its own degree is reached."""
    dtype = x.dtype

    def step(turn: ir.Value, *states: ir.Value) -> Sequence[ir.Value | None]:
        k, (before, now) = Term.of(turn, dtype) + 1, map(Term, states)
        return None, now.value, now.unless(k < n, recurrence.step(x, k, before, now)).value

    first = recurrence.linear(x).unless(n < 1, n.equals(0).to(dtype))
    ones = op.Expand(const(1, dtype), op.Shape(first.value))
    passes = (n.largest(1).to(INT64) - 1).value
    return as_term(iterate("polynomial", passes, step, (ones, dtype), (first.value, dtype))[1], dtype)


@kernel(
    *(f"aten::special_{name}{overload}" for name in _RECURRENCES for overload in ("", ".x_scalar", ".n_scalar")),
    family="missing",
    fixes="it does not export",
    bound="one rounding, and n^2 roundings in float64 at the size of the largest polynomial of degree up to n",
)
def aten_orthogonal_polynomial(x: ir.Value | float, n: ir.Value | float) -> ir.Value:
    """special_chebyshev_polynomial_t(Tensor x, Tensor n) -> Tensor"""
    name = context().op.overloadpacket.__name__.removeprefix("special_")

    def formula(point: Term, degree: Term) -> Term:
        point = 2 * point - 1 if name.startswith("shifted") else point
        if not isinstance(n, ir.Value) and abs(n) <= _LARGEST_UNROLLED:
            return _of_fixed_degree(_RECURRENCES[name], point, int(n))
        # Eager truncates the degree to an int64, and gives 0 if that is negative or does not fit.
        degree = degree.like(-1).unless((degree > -1) & (degree < 2.0**63), abs(degree).apply("Floor"))
        if not name.startswith("hermite"):
            return _of_any_degree(_RECURRENCES[name], point, degree)
        is_too_high = degree > (512 if eager_type() == DOUBLE else 128)  # Eager's limits.
        return _of_any_degree(_RECURRENCES[name], point, degree.unless(is_too_high, 0)).unless(is_too_high, math.nan)

    return precisely(formula, x, n)
