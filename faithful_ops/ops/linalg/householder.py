"""QR by Householder reflections, with the signs of LAPACK's geqrf.

Everything here is transposed: a row holds a column of the matrix, which puts the long axis innermost.
A reflection is I - tau v v^H. Its v starts with zeros and a 1, and the rest of it is stored behind R's column.
A matrix product adds its terms in one long run, which for columns of equal entries errs several times as much as
LAPACK does. So float32 factors are computed in float64 where the target has it, and others take the products in parts.
"""

import functools
import itertools
import operator

import onnx_ir as ir
import torch

from faithful_ops.onnx.sizes import Size, minus, over, smaller, times
from faithful_ops.ops.linalg.arguments import Arguments, acting_on, is_widened, linalg_kernel, stored, widest
from faithful_ops.ops.linalg.construction import above_diagonal, filled, identity, joined, minus_one_if, triangle
from faithful_ops.ops.linalg.loops import PANEL, State, in_panels, in_steps, is_one_panel, next_and_rest, row_by_row
from faithful_ops.ops.linalg.matrices import Matrices
from faithful_ops.ops.linalg.triangular import substitute_panel
from faithful_ops.registry import own_op

_PARTS = 8


def _reflected(columns: Matrices, v: Matrices, tau: Matrices) -> Matrices:
    return columns - (columns * v.conj).sum(1) * tau * v


def _inner_products(rows: Matrices, others: Matrices) -> Matrices:
    """`rows @ others.T`, as a sum of shorter sums if there is no precision to spare."""
    if is_widened(rows):
        return rows @ others.T
    # The zeros keep each part from being empty, which crashes some runtimes' MatMul.
    rows, others = (joined(1, x, filled(x, 0, x.size(0), _PARTS)) for x in (rows, others))
    length = rows.size(1)
    ends = [None, *(over(times(length, part), _PARTS) for part in range(1, _PARTS)), None]
    return functools.reduce(operator.add, (rows[:, a:b] @ others[:, a:b].T for a, b in itertools.pairwise(ends)))


def _reflected_by_all(columns: Matrices, vs: Matrices, taus: Matrices, forwards: bool) -> Matrices:
    """Several reflections in turn, by matrix products. How much of each v to take solves a triangular system."""
    weighted = vs.conj * taus
    overlaps, shares = (_inner_products(weighted, x) for x in (vs, columns))
    amounts = substitute_panel(overlaps, shares, vs.size(0), upper=not forwards, unit=True)
    return columns - amounts.T @ vs


def _reflection_for(head: Matrices, tail: Matrices) -> tuple[Matrices, Matrices, Matrices]:
    """(beta, tau, v's tail) for the reflection that takes a column to a real beta followed by zeros."""
    largest = tail.larger_part().max(1)
    is_done = (largest if head.im is None else largest + head.holding(head.im).magnitude()).is_zero().to(head.dtype)
    is_needed = is_done.lifted(1) - is_done
    scale = largest.apply("Max", head.larger_part(), head.tiny)
    alpha, tail = head / scale, tail / scale
    # Adding `is_done` keeps a column of zeros from dividing by zero.
    length = (tail.squared().sum(1) + alpha.squared() + is_done).sqrt() * minus_one_if(alpha.real < 0, head)
    gap = alpha + length
    return head.real * is_done - length * is_needed * scale, gap / length * is_needed, tail / gap


def _reflect_panel(columns: Matrices, length: Size, count: Size) -> State:
    """(the first `count` columns packed, their taus, the other columns reflected)."""
    eye, is_below = identity(columns, count, length), above_diagonal(columns.batch, count, length).to(columns.dtype)

    def step(turn: Size, columns: Matrices) -> tuple[State, State]:
        column = columns.row(0)
        beta, tau, tail = _reflection_for(column.column(turn), column * is_below.row(turn))
        return [_reflected(columns[1:], tail + eye.row(turn), tau.conj)], (column, beta, tail, tau)

    kinds = (columns, length), (columns.real, 1), (columns, length), (columns, 1)
    (rest,), (heads, betas, tails, taus) = row_by_row("reflect", count, step, [columns], kinds)
    return triangle(heads, count, length, upper=False, strict=True) + eye * betas + tails, taus, rest


def _vectors_in(packed: Matrices, count: Size, length: Size) -> Matrices:
    return triangle(packed, count, length, upper=True, strict=True) + identity(packed, count, length)


def reflect_to_triangle(columns: Matrices, length: Size, count: Size) -> tuple[Matrices, Matrices]:
    """The packed columns, and a column of the `count` taus. `count` is the matrix's shorter side."""
    if is_one_panel(count):
        done, taus, rest = _reflect_panel(columns, length, count)
        return joined(0, done, rest), taus

    def step(turn: Size, done: Matrices, taus: Matrices, columns: Matrices) -> State:
        start = times(turn, PANEL)
        width, left = smaller(minus(count, start), PANEL), minus(length, start)
        panel, more_taus, _ = _reflect_panel(columns[:width, start:], left, width)
        rest = _reflected_by_all(columns[width:, start:], _vectors_in(panel, width, left), more_taus.conj, True)
        return (
            joined(0, done, joined(1, columns[:width, :start], panel)),
            joined(0, taus, more_taus),
            joined(1, columns[width:, :start], rest),
        )

    no_taus = columns.lifted(0).as_complex_as(columns).spread().blank()
    done, taus, rest = in_panels("qr", count, step, columns.blank(), no_taus, columns)
    return joined(0, done, rest), taus


def times_q(
    packed: Matrices, taus: Matrices, columns: Matrices, length: Size, count: Size, adjoint: bool = False
) -> Matrices:
    """Q, or Q.H, times each of the columns, where Q is the product of the first `count` reflections."""
    some, rest = next_and_rest(1 if is_one_panel(count) else PANEL, forwards=adjoint)
    reflect = _reflected if is_one_panel(count) else functools.partial(_reflected_by_all, forwards=adjoint)

    def step(_: Size, vs: Matrices, taus: Matrices, columns: Matrices) -> State:
        return vs[rest], taus[rest], reflect(columns, vs[some], taus[some])

    start = _vectors_in(packed[:count], count, length), taus.conj if adjoint else taus, columns.as_complex_as(packed)
    return (in_steps if is_one_panel(count) else in_panels)("apply_q", count, step, *start)[-1]


@linalg_kernel("aten::linalg_qr")
def aten_linalg_qr(A: ir.Value, mode: str = "reduced") -> tuple[ir.Value, ir.Value]:
    """linalg_qr(Tensor A, str mode="reduced") -> (Tensor Q, Tensor R)"""
    a = Arguments()(A)
    count = smaller(a.rows, a.columns)
    kept = a.rows if mode == "complete" else count
    packed, taus = reflect_to_triangle(widest(a.load()).T, a.rows, count)
    r = stored(triangle(packed[:, :kept].T.to(a.dtype), kept, a.columns, upper=True), kept, a.columns)
    if mode == "r":
        return a.nothing(), r
    q = times_q(packed, taus, identity(packed, kept, a.rows).spread(), a.rows, count)
    return stored(q.to(a.dtype).T, a.rows, kept), r


@own_op("geqrf(Tensor self) -> (Tensor, Tensor)", eager=torch.geqrf)
def _traced_geqrf(self: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return self.new_empty(self.shape), self.new_empty((*self.shape[:-2], torch.sym_min(*self.shape[-2:])))


@linalg_kernel("faithful_ops::geqrf")
def aten_geqrf(self: ir.Value) -> tuple[ir.Value, ir.Value]:
    """geqrf(Tensor self) -> (Tensor a, Tensor tau)"""
    a = Arguments()(self)
    packed, taus = reflect_to_triangle(widest(a.load()).T, a.rows, count := smaller(a.rows, a.columns))
    return stored(packed.to(a.dtype).T, a.rows, a.columns), stored(taus.to(a.dtype), count)


@linalg_kernel("aten::linalg_householder_product")
def aten_linalg_householder_product(input: ir.Value, tau: ir.Value) -> ir.Value:
    """linalg_householder_product(Tensor input, Tensor tau) -> Tensor"""
    read = Arguments()
    a, taus = read(input), read(tau, axes=1)
    packed = a.load().T
    start = identity(packed, a.columns, a.rows).spread()
    return stored(times_q(packed, taus.load(packed.batch).T, start, a.rows, taus.columns).T, a.rows, a.columns)


@linalg_kernel("aten::ormqr")
def aten_ormqr(
    self: ir.Value, input2: ir.Value, input3: ir.Value, left: bool = True, transpose: bool = False
) -> ir.Value:
    """ormqr(Tensor self, Tensor input2, Tensor input3, bool left=True, bool transpose=False) -> Tensor"""
    read = Arguments()
    a, tau, other = read(self), read(input2, axes=1), read(input3)
    packed = a.load(entrywise=0).T
    factors = [packed, tau.load(packed.batch).T]

    def multiply(packed: Matrices, taus: Matrices, b: Matrices) -> Matrices:
        return times_q(packed, taus, b.T, a.rows, tau.columns, adjoint=transpose == left).T

    # The transpose of x @ Q is conj(Q).H @ x.T.
    x = acting_on(multiply, factors if left else [x.conj for x in factors], other, left)
    return stored(x, other.rows, other.columns)
