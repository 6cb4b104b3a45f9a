"""Gaussian elimination with partial pivoting, which chooses the pivots that LAPACK's getrf chooses."""

from dataclasses import dataclass

from faithful_ops.onnx.graph import INT32, INT64
from faithful_ops.onnx.sizes import Size, minus, plus, smaller, times
from faithful_ops.ops.linalg.construction import as_entry, filled, joined, numbers_along, triangle
from faithful_ops.ops.linalg.loops import PANEL, State, in_panels, in_steps, is_one_panel, row_by_row
from faithful_ops.ops.linalg.matrices import Matrices
from faithful_ops.ops.linalg.triangular import substitute, substitute_panel


@dataclass(frozen=True)
class Elimination:
    """Row i of L @ U is row `order[i]` of the matrix."""

    lu: Matrices
    """U, with L's entries below the diagonal."""
    order: Matrices
    jumps: Matrices
    """For each step, how many rows below the diagonal its pivot was."""
    diagonal: Matrices

    @property
    def pivots(self) -> Matrices:
        """As LAPACK gives them: the row that each step swapped with, counted from 1."""
        return (self.jumps + (numbers_along(self.jumps.batch, self.jumps.size(1)) + 1)).to(INT32)


def _eliminate_panel(a: Matrices, rows: Size, columns: Size, count: Size, pivot: bool) -> State:
    """(lu, order, jumps), where `count` is the shorter side.

    Moving rows is slow, so they stay where they are until the end, and only their numbers are swapped.
    What the steps do to finished rows and columns lands in the triangle that is not kept.
    The work is on the transpose, which puts the long axis innermost.
    """
    numbers = numbers_along(a.batch, rows).spread()
    in_each_column = filled(numbers, 0, columns, 1)

    def step(turn: Size, work: Matrices, waiting: Matrices) -> tuple[State, State]:
        column = work.row(turn)
        jump = column.magnitude().take(waiting).argmax() if pivot else filled(numbers, 0, 1, 1)
        chosen = waiting.take(jump)
        pivot_row = work.take(chosen + in_each_column)
        divisor = pivot_row.row(turn)
        factors = column / (divisor + divisor.is_zero().to(a.dtype))
        state = work - pivot_row * factors, waiting.put(jump, waiting.column(0))[:, 1:]
        return state, (factors, pivot_row, chosen, jump)

    kinds = (a, rows), (a, columns), (numbers, 1), (numbers, 1)
    (_, waiting), (factors, upper, chosen, jumps) = row_by_row("eliminate", count, step, (a.T, numbers), kinds)
    order = chosen.T if rows == count else joined(1, chosen.T, waiting)
    lower = triangle(factors.T.rows_in_order(order), rows, count, upper=False, strict=True)
    upper = triangle(upper, count, columns, upper=True)
    if rows == columns:
        return lower + upper, order, jumps.T
    if columns == count:
        return joined(0, lower[:count] + upper, lower[count:]), order, jumps.T
    return joined(1, lower + upper[:, :count], upper[:, count:]), order, jumps.T


def _eliminate_panels(a: Matrices, rows: Size, count: Size, pivot: bool) -> State:
    def step(turn: Size, below: Matrices, waiting: Matrices, done: Matrices, used: Matrices, jumps: Matrices) -> State:
        start = times(turn, PANEL)
        end = smaller(plus(start, PANEL), count)
        width = minus(end, start)
        panel, order, more_jumps = _eliminate_panel(below[:, start:end], minus(rows, start), width, width, pivot)
        below, waiting = below.rows_in_order(order), waiting.take(order)
        corner, factors = panel[:width], panel[width:]
        right = substitute_panel(corner, below[:width, end:], width, upper=False, unit=True)
        return (
            joined(1, below[width:, :start], factors, below[width:, end:] - factors @ right),
            waiting[:, width:],
            joined(0, done, joined(1, below[:width, :start], corner, right)),
            joined(1, used, waiting[:, :width]),
            joined(1, jumps, more_jumps),
        )

    order = numbers_along(a.batch, rows).spread()
    below, waiting, done, used, jumps = in_panels("lu", count, step, a, order, a.blank(), *[order.blank(1)] * 2)
    return joined(0, done, below), joined(1, used, waiting), jumps


def eliminate(a: Matrices, rows: Size, columns: Size, pivot: bool = True) -> Elimination:
    count = smaller(rows, columns)
    if is_one_panel(count):
        lu, order, jumps = _eliminate_panel(a, rows, columns, count, pivot)
    else:
        lu, order, jumps = _eliminate_panels(a, rows, count, pivot)
    return Elimination(lu, order, jumps, lu.diagonal(rows, columns))


def solve_system(a: Matrices, b: Matrices, size: Size) -> tuple[Matrices, Elimination]:
    """x with a @ x = b, and a's factors."""
    if is_one_panel(size):
        factors = eliminate(a, size, size)
        return solve_eliminated(factors.lu, factors.order, b, size), factors
    # Eliminating b along with a saves one of the two substitutions.
    both, order, jumps = _eliminate_panels(joined(1, a, b), size, size, pivot=True)
    lu = both[:, :size]
    return substitute(lu, both[:, size:], size, upper=True), Elimination(lu, order, jumps, lu.diagonal(size, size))


def order_after(pivots: Matrices, rows: Size, count: Size) -> Matrices:
    """The order of the rows after the swaps that LAPACK's pivots list."""
    targets = pivots.to(INT64) - 1

    def swap(turn: Size, order: Matrices) -> State:
        here, there = as_entry(pivots.batch, turn).spread(), targets.column(turn)
        return [order.put(there, order.column(turn)).put(here, order.take(there))]

    return in_steps("swap", count, swap, numbers_along(pivots.batch, rows).spread())[0]


def solve_eliminated(lu: Matrices, order: Matrices, b: Matrices, size: Size, transposed: bool = False) -> Matrices:
    """x with a @ x = b, or with a.T @ x = b, given a's factors."""
    if not transposed:
        return substitute(lu, substitute(lu, b.rows_in_order(order), size, upper=False, unit=True), size, upper=True)
    lu, places = lu.T, numbers_along(order.batch, size).spread()
    x = substitute(lu, substitute(lu, b, size, upper=False), size, upper=True, unit=True)
    return x.rows_in_order(places.put(order, places))
