"""Jacobi's method, for the eigenvectors of Hermitian matrices and for singular vectors.

It seeks an orthonormal basis X whose products G are diagonal: X A X^H for eigenvectors, and (X A)(X A)^H for
singular vectors. Each turn forms G afresh from X and A, so rounding errors do not pile up, and the test for
convergence is a test of the result itself. Tiny matrices have their pairs of vectors rotated one after another.
Others have all pairs rotated at once, by matrix products. docs/algorithms.md explains that step.
"""

import itertools
import math
from dataclasses import dataclass

import onnx_ir as ir

from faithful_ops.onnx.sizes import Size, at_most, plus
from faithful_ops.ops.linalg.construction import above_diagonal, any_true, as_entry, filled, identity, joined, scale_of
from faithful_ops.ops.linalg.loops import State, until_done
from faithful_ops.ops.linalg.matrices import Matrices

MOST_TURNS = 300
_MOST_ROWS_BY_PAIRS = 4
_MOST_CORRECTIONS = 16
_DAMPING = 0.25
"""A pair's rotation is held back by this share of all that its two vectors have off the diagonal."""
_SMALL_ANGLE = 0.01
"""An entry that is only rounding noise may turn its pair by at most this, or repeated values would never settle."""
_NEAR_NOISE, _MORE_SLACK = 30, 0.2
"""Once no entry is over this many times the expected noise, the limit rises by this much of that noise a turn."""


def _corrected(x: Matrices, eye: Matrices, keep: "Matrices | float" = 1, pull: "Matrices | float" = 0.5) -> Matrices:
    """One Newton-Schulz step towards orthonormal rows."""
    return x * keep - ((x @ x.H - eye) * pull) @ x


def _turned(x: Matrices, tangents: Matrices, eye: Matrices) -> Matrices:
    """The orthonormal basis nearest to (I + tangents) x. For one pair alone, that is Jacobi's rotation exactly."""

    def correct(_: Size, x: Matrices, least: Matrices) -> tuple[ir.Value, State]:
        # The singular values of x lie between `least` and 1. This stretch lifts the smallest as far as it can go.
        stretch = (least.lifted(3) / ((least + 1) * least + 1)).sqrt()
        pull = stretch.squared() * stretch * 0.5
        keep = stretch * 1.5 - pull
        least = least * (keep - pull * (least.squared() - 1))
        return any_true(least < 1 - 2 * x.eps), (_corrected(x, eye, keep, pull), least)

    least = ((tangents @ tangents).squared().sum(0, 1).sqrt() + 1).sqrt().apply("Reciprocal")
    return until_done("orthonormalise", _MOST_CORRECTIONS, correct, (x + tangents @ x) * least, least)[0]


def _tangents(products: Matrices, gaps: Matrices, counts: Matrices, spread: Matrices) -> Matrices:
    """The tangent of the smaller angle that makes each product zero.

    `gaps` is half the difference of the pair's diagonal entries, `spread` is the squared product plus any damping,
    and `counts` tells the products that are more than noise.
    """
    tiny = gaps.tiny
    divisors = gaps.magnitude() + (gaps.squared() + spread).sqrt() + tiny
    is_taken = counts | (products.magnitude() < divisors * _SMALL_ANGLE)
    return products * ((gaps + tiny).apply("Sign") * is_taken.to(gaps.dtype)) / divisors


@dataclass(frozen=True)
class _Problem:
    """Each way of turning gives the new basis, and the largest product that it met, in units of the noise."""

    a: Matrices
    rows: Size
    hermitian: bool
    eye: Matrices
    is_above: Matrices
    typical: Matrices
    """The root mean square of the eigenvalues or singular values."""

    def _size(self, diagonal: Matrices) -> Matrices:
        return diagonal.magnitude() if self.hermitian else diagonal.sqrt()

    def _excess(self, products: Matrices, sizes: Matrices) -> Matrices:
        """The products, over what rounding alone puts into them. `sizes` is the sum of each pair's two."""
        noise = (sizes + self.typical) * (0.75 * self.a.eps)
        return products.larger_part() / ((noise if self.hermitian else noise * sizes) + self.a.tiny)

    def turn_all_at_once(self, x: Matrices, slack: Matrices) -> tuple[Matrices, Matrices]:
        images = x @ self.a
        products = images @ (x if self.hermitian else images).H
        above, diagonal = products * self.is_above, products.real.diagonal(self.rows, self.rows)
        sizes, half, squares = self._size(diagonal), diagonal * 0.5, above.squared()
        excess = self._excess(above, sizes.T + sizes)
        counts = excess > slack
        counted = squares * counts.to(x.dtype)
        loads = (counted.sum(0) + counted.sum(1).T).sqrt() * _DAMPING
        tangents = _tangents(above, half.T - half, counts, squares + (loads.T + loads).squared())
        return _turned(x, tangents - tangents.H, self.eye), excess.max(0, 1)

    def turn_pair_by_pair(self, x: Matrices, slack: Matrices) -> tuple[Matrices, Matrices]:
        assert isinstance(self.rows, int)
        vectors, images = ([whole[i : i + 1] for i in range(self.rows)] for whole in (x, x @ self.a))
        partners, excesses = vectors if self.hermitian else images, []
        for p, q in itertools.combinations(range(self.rows), 2):
            first, second, product = ((images[i] * partners[j].conj).sum(1) for i, j in ((p, p), (q, q), (p, q)))
            excesses.append(self._excess(product, self._size(first.real) + self._size(second.real)))
            tangent = _tangents(product, (first - second).real * 0.5, excesses[-1] > slack, product.squared())
            cosine = (tangent.squared() + 1).sqrt().apply("Reciprocal")
            sine = tangent * cosine
            for rows in (vectors, images):
                rows[p], rows[q] = rows[p] * cosine + rows[q] * sine, rows[q] * cosine - rows[p] * sine.conj
        return _corrected(joined(0, *vectors), self.eye), excesses[0].apply("Max", *excesses[1:])


def diagonalising_basis(a: Matrices, rows: Size, columns: Size, hermitian: bool) -> Matrices:
    """X, with a vector in each row. It is NaN for a matrix that is not finite, or that did not converge."""
    eye = identity(a, rows, rows)
    if at_most(rows, 1):
        return eye.spread().as_complex_as(a)
    a = a / scale_of(a, 0, 1)
    typical = (a.squared().sum(0, 1) / as_entry(a.batch, rows).to(a.dtype)).sqrt()
    problem = _Problem(a, rows, hermitian, eye, above_diagonal(a.batch, rows, rows).to(a.dtype), typical)
    is_tiny = at_most(rows, _MOST_ROWS_BY_PAIRS)

    def turn(_: Size, x: Matrices, slack: Matrices, __: Matrices) -> tuple[ir.Value, State]:
        x, worst = problem.turn_pair_by_pair(x, slack) if is_tiny else problem.turn_all_at_once(x, slack)
        return any_true(worst > slack), (x, slack + (worst < _NEAR_NOISE).to(a.dtype) * _MORE_SLACK, worst)

    # Computed from the data, since some runtimes misplace a constant that both starts a Loop and is read inside it.
    start, one = (eye + typical * 0).as_complex_as(a), filled(a, 1, 1, 1)
    x, slack, worst = until_done("jacobi", MOST_TURNS, turn, start, one, one)
    failed = worst > slack + as_entry(a.batch, plus(rows, columns)).to(a.dtype)
    return (x if is_tiny else _corrected(x, eye)) * one.unless(failed, math.nan)
