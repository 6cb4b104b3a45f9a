"""The regularised incomplete gamma functions P(a, x) and Q(a, x) = 1 - P(a, x).

Whichever of the two is small is computed directly, so that both tails keep their digits.
"""

import math
from collections.abc import Sequence

import onnx_ir as ir

from faithful_ops.onnx.context import context
from faithful_ops.onnx.control_flow import iterate, refuse_where_loops_go_wrong
from faithful_ops.onnx.graph import INT32, const
from faithful_ops.onnx.terms import Term, as_term
from faithful_ops.ops.elementwise.error_functions import stable_erfc
from faithful_ops.ops.elementwise.exponentials import stable_expm1
from faithful_ops.ops.special.coefficients import TEMME
from faithful_ops.ops.special.fits import precisely, special, tolerance
from faithful_ops.ops.special.gamma import lgamma_of_next, stirling_rest

_LARGE, _CLOSE = 200, 0.3
"""For a larger `a`, and an x within this share of it, the series would take too many terms."""
_MOST_TERMS = 200


def _log_excess(a: Term, x: Term) -> Term:
    """mu - log(1 + mu) for mu = x / a - 1. Near 0 it is a series in mu / (2 + mu), whose terms do not cancel."""
    mu = (x - a) / a
    r = mu / (2 + mu)
    series = r * (mu - 2 * r * r * (r * r).polynomial([1 / (2 * k + 3) for k in range(17)]))
    return series.unless(abs(r) > 1 / 3, mu - (x / a).apply("Log"))


def _series_or_fraction(a: Term, x: Term, by_series: Term) -> Term:
    """The factor that turns x^a exp(-x) / gamma(a + 1) into P, by a series, or into Q, by a continued fraction.

    Steed's method makes a sum of the fraction too, so one Loop serves both. It ends once every sum has settled.
    """
    dtype, start = a.dtype, x + 1 - a

    def step(turn: ir.Value, *states: ir.Value) -> Sequence[ir.Value]:
        term, total, quotient = map(Term, states)
        n = Term.of(turn, dtype) + 1
        pull = n * (n - a) * quotient
        quotient = 1 / (start + 2 * n - pull)
        term = term * (pull * quotient).unless(by_series, x / (a + n))
        go_on = (abs(term) > total * (tolerance() / 16)).to(INT32).largest(0) > 0
        return go_on.value, term.value, (total + term).value, quotient.value

    first = (a / start).unless(by_series, 1)
    states = ((state.value, dtype) for state in (first, first, 1 / start))
    return as_term(iterate("igamma", const(_MOST_TERMS), step, *states)[1], dtype)


def _smaller_tail_by_temme(a: Term, x: Term, excess: Term) -> Term:
    """Temme's uniform expansion for a large `a`: P below a, and Q from there up."""
    sign = 1 - 2 * (x < a).to(a.dtype)
    eta, series = sign * (2 * excess).apply("Sqrt"), a.like(0)
    for terms in reversed(TEMME):
        series = series / a + eta.polynomial(terms)
    exponent = a * excess
    correction = sign * series * (-exponent).apply("Exp") / (math.tau * a).apply("Sqrt")
    return stable_erfc(exponent.apply("Sqrt")) / 2 + correction


def _upper_near_zero(a: Term, x: Term, log_power: Term) -> Term:
    """Q for a and x below 1, where it vanishes with a. `log_power` is the logarithm of x^a / gamma(a + 1)."""
    series = a.like(0)
    for n in range(18, 0, -1):
        series = (series + (-1) ** n / math.factorial(n) / (a + n)) * x
    return -stable_expm1(log_power) - log_power.apply("Exp") * a * series


def _incomplete_gamma(a: Term, x: Term, upper: bool) -> Term:
    excess, is_above_2 = _log_excess(a, x), a > 2
    log_power = a * x.apply("Log") - lgamma_of_next(a)
    # Stirling's formula for gamma(a + 1), taken at a + 1 so that its fit applies from a = 2.
    rest = stirling_rest(a + 1) + (1 / (2 * a + 1) / (2 * a + 1)).polynomial([0, *(1 / (2 * k + 3) for k in range(12))])
    front = (log_power - x).apply("Exp")
    front = front.unless(is_above_2, (-(a * excess + rest)).apply("Exp") / (math.tau * a).apply("Sqrt"))
    is_below, by_temme = x < a.apply("Max", 1), (a > _LARGE) & (abs(x - a) < _CLOSE * a)
    # An item that the Loop's result is not used for gets x = 0, so that it settles at once.
    tail = front * _series_or_fraction(a, x.unless(by_temme, 0), is_below | by_temme)
    tail = tail.unless(by_temme, _smaller_tail_by_temme(a, x, excess))
    has_no_tail = a.equals(0) | x.equals(0) | (a.apply("Max", x) > float(x.limits.max))
    tail = tail.unless(has_no_tail, 0)
    is_below = is_below & (a > 0)
    if upper:
        is_near_zero = (a.apply("Max", x) < 1) & ~has_no_tail
        value = tail.unless(is_below, 1 - tail).unless(is_near_zero, _upper_near_zero(a, x, log_power))
    else:
        value = (1 - tail).unless(is_below, tail)
    is_undefined = (a < 0) | (x < 0) | ((a - x).apply("IsNaN") | (a + x).equals(0))
    return value.unless(is_undefined, math.nan)


@special("igamma igammac", bound="32 ULP, times the size of the result's logarithm if that is above 1")
def aten_igamma(self: ir.Value, other: ir.Value) -> ir.Value:
    """igamma(Tensor self, Tensor other) -> Tensor"""
    refuse_where_loops_go_wrong()
    upper = context().op.name() == "aten::igammac"
    return precisely(lambda a, x: _incomplete_gamma(a, x, upper), self, other)
