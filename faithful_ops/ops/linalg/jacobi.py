"""Jacobi's method, with the rotations of all pairs taken in one step of matrix products.

It seeks an orthonormal basis X whose products G are diagonal: X A X^H for eigenvectors, and (X A)(X A)^H for
singular vectors. Each step forms G afresh from X and A, so rounding errors do not pile up, and the test for
convergence is a test of the result itself. docs/linalg.md explains the step.
"""

import math

import onnx_ir as ir

from faithful_ops.ops.building.graph import Size, op
from faithful_ops.ops.linalg.batch import at_most, plus
from faithful_ops.ops.linalg.matrices import Matrices
from faithful_ops.ops.linalg.pieces import any_true, as_entry, diagonal_of, filled, identity, numbers_along, scale_of
from faithful_ops.ops.linalg.steps import State, until_done

MOST_TURNS = 300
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
        return any_true(least < 1 - 2 * x.limits.eps), (_corrected(x, eye, keep, pull), least)

    least = ((tangents @ tangents).squared().sum(0, 1).sqrt() + 1).sqrt().apply("Reciprocal")
    return until_done("orthonormalise", _MOST_CORRECTIONS, correct, (x + tangents @ x) * least, least)[0]


def _tangents(above: Matrices, diagonal: Matrices, counts: Matrices) -> Matrices:
    """The skew matrix of each pair's damped tangent. `counts` tells the entries of `above` that are more than noise."""
    squares = above.squared()
    counted = squares * counts.to(squares.dtype)
    loads = (counted.sum(0) + counted.sum(1).T).sqrt() * _DAMPING
    gaps = (half := diagonal * 0.5).T - half
    tiny = gaps.limits.tiny
    divisors = gaps.magnitude() + (gaps.squared() + squares + (loads.T + loads).squared()).sqrt() + tiny
    is_taken = counts | (above.magnitude() < divisors * _SMALL_ANGLE)
    tangents = above * ((gaps + tiny).apply("Sign") * is_taken.to(gaps.dtype)) / divisors
    return tangents - tangents.H


def diagonalising_basis(a: Matrices, rows: Size, columns: Size, hermitian: bool) -> Matrices:
    """X, with a vector in each row. It is NaN for a matrix that is not finite, or that did not converge."""
    eye = identity(a, rows, rows)
    start = eye.spread().as_complex_as(a)
    if at_most(rows, 1):
        return start
    a = a / scale_of(a, 0, 1)
    is_above = (numbers_along(a.batch, rows, 0) < numbers_along(a.batch, rows)).to(a.dtype)
    typical = (a.squared().sum(0, 1) / as_entry(a.batch, rows).to(a.dtype)).sqrt()

    def turn(_: Size, x: Matrices, slack: Matrices, __: Matrices) -> tuple[ir.Value, State]:
        images = x @ a
        products = images @ (x if hermitian else images).H
        above, diagonal = products * is_above, diagonal_of(products.real, rows, rows)
        # What rounding alone puts into each product.
        sizes = diagonal.magnitude() if hermitian else diagonal.sqrt()
        both = sizes.T + sizes
        noise = (both + typical) * (0.75 * a.limits.eps)
        excess = above.larger_part() / ((noise if hermitian else noise * both) + a.limits.tiny)
        worst = excess.max(0, 1)
        x = _turned(x, _tangents(above, diagonal, excess > slack), eye)
        return any_true(worst > slack), (x, slack + (worst < _NEAR_NOISE).to(a.dtype) * _MORE_SLACK, worst)

    one = filled(a, 1, 1, 1)
    x, slack, worst = until_done("jacobi", MOST_TURNS, turn, start, one, one)
    failed = worst > slack + as_entry(a.batch, plus(rows, columns)).to(a.dtype)
    return _corrected(x, eye) * one.unless(failed, math.nan)


def ranking(values: Matrices, count: Size, descending: bool) -> tuple[Matrices, Matrices]:
    """A column of values as a sorted row, and the positions that they came from."""
    batch = values.batch
    best, places = op.TopK(values.T.re, batch.vector(count), axis=batch.column_axis, largest=int(descending))
    return values.holding(best), values.holding(places, dtype=ir.DataType.INT64)
