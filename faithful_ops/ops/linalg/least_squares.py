"""Least squares: by QR where the columns are independent beyond doubt, and otherwise by the SVD of R."""

import onnx_ir as ir
import torch
from torch import Tensor

from faithful_ops.onnx.graph import INT64
from faithful_ops.onnx.sizes import Size, larger, minus, smaller
from faithful_ops.ops.linalg.arguments import Arguments, acting_on, checked, linalg_kernel, stored
from faithful_ops.ops.linalg.construction import any_true, as_entry, filled, identity, joined, lengths_of, triangle
from faithful_ops.ops.linalg.householder import reflect_to_triangle, times_q
from faithful_ops.ops.linalg.loops import State, if_needed
from faithful_ops.ops.linalg.matrices import Matrices
from faithful_ops.ops.linalg.spectral import row_spectrum
from faithful_ops.ops.linalg.triangular import substitute
from faithful_ops.registry import own_op


def _eager_least_squares(A: Tensor, B: Tensor, rcond: float | None, driver: str, is_tall: bool) -> tuple[Tensor, ...]:
    solution = torch.linalg.lstsq(A, B, rcond, driver=driver).solution
    residuals = (A @ solution - B).abs().square().sum(-2)
    rank = torch.linalg.matrix_rank(A, rtol=0.0 if driver == "gels" else rcond)
    return solution, residuals, rank, torch.linalg.svdvals(A)


@own_op(
    "least_squares(Tensor A, Tensor B, float? rcond, str driver, bool is_tall) -> (Tensor, Tensor, Tensor, Tensor)",
    eager=_eager_least_squares,
)
def _traced_least_squares(A: Tensor, B: Tensor, rcond: float | None, driver: str, is_tall: bool) -> tuple[Tensor, ...]:
    batch, real = torch.broadcast_shapes(A.shape[:-2], B.shape[:-2]), A.dtype.to_real()
    return (
        A.new_empty((*batch, A.shape[-1], B.shape[-1])),
        A.new_empty((*batch, B.shape[-1]), dtype=real),
        A.new_empty(A.shape[:-2], dtype=torch.int64),
        A.new_empty((*A.shape[:-2], torch.sym_min(*A.shape[-2:])), dtype=real),
    )


def _truncated_inverse(r: Matrices, count: Size, columns: Size, rcond: Matrices, is_needed: Matrices) -> State:
    """R's pseudo-inverse as two factors, and its rank. They are computed only if some matrix needs them."""

    def compute() -> State:
        found = row_spectrum(r, count, columns)
        reciprocals, is_dropped = found.inverse_above(found.values[:, :1] * rcond)
        return found.right.H, found.left.conj * reciprocals, (~is_dropped).to(r.dtype).sum(0)

    unused = r.T, r[:, :count], filled(r, 0, 1, 1)
    return if_needed("truncate", any_true(is_needed), compute, *unused)


@linalg_kernel("faithful_ops::least_squares")
def aten_linalg_lstsq(
    A: ir.Value, B: ir.Value, rcond: float | None, driver: str, is_tall: bool
) -> tuple[ir.Value, ...]:
    """least_squares(Tensor A, Tensor B, float? rcond, str driver, bool is_tall) -> (x, residuals, rank, values)"""
    read = Arguments()
    a, b = read(A), read(B)
    rows, columns, count = a.rows, a.columns, smaller(a.rows, a.columns)
    packed, taus = reflect_to_triangle(a.load(entrywise=0).T, rows, count)
    r = triangle(packed[:, :count].T, count, columns, upper=True)
    batch, square = r.batch, r[:, :count]
    full_rank, is_wide = as_entry(batch, count).to(r.dtype), as_entry(batch, rows) < as_entry(batch, columns)
    cutoff = as_entry(batch, larger(rows, columns)).to(r.dtype) * r.eps
    if driver == "gels":
        cutoff = r.lifted(0)  # It takes the rank to be full.
    elif rcond is not None:
        cutoff = r.lifted(rcond if rcond >= 0 else r.eps / 2)  # To LAPACK, a negative one means one rounding.
    in_doubt = is_wide.spread()
    if driver != "gels" and count != 0:
        inverse = substitute(square, identity(r, count, count).spread(), count, upper=True)
        # The product of these norms is at least the condition number.
        in_doubt = in_doubt | ~(lengths_of(square, 0, 1) * lengths_of(inverse, 0, 1) * cutoff < 1)
    outer, inner, rank = _truncated_inverse(r, count, columns, cutoff, in_doubt)
    rank = full_rank.unless(in_doubt, rank)
    is_deficient = rank < full_rank

    def solve(*factors: Matrices) -> Matrices:
        """The solution, with the residuals as one more row."""
        packed, taus, square, outer, inner, is_truncated, b = factors
        rotated = times_q(packed, taus, b.T, rows, count, adjoint=True).T
        head, zeros = rotated[:count], filled(b, 0, minus(columns, count), b.size(1))
        x = joined(0, substitute(square, head, count, upper=True), zeros)
        residuals = joined(0, rotated[count:], filled(b, 0, 1, b.size(1))).squared().sum(0)
        return joined(0, x.unless(is_truncated > 0, outer @ (inner @ head)), residuals)

    is_truncated = (is_deficient | is_wide).to(r.dtype)
    both = acting_on(solve, [packed, taus, square, outer, inner, is_truncated], b)
    if driver == "gels":
        both = checked(both, r.diagonal(count, columns).is_zero() & ~is_wide, "lstsq: the rank is not full")
    # Eager has residuals only for tall matrices of full rank, and a file cannot change a result's number of axes.
    has_residuals = (as_entry(batch, rows) > as_entry(batch, columns)) & ~is_deficient
    rule = f"lstsq: these residuals are {'only' if is_tall else 'not'} for tall matrices of full rank"
    residuals = checked(both[-1:].real, ~has_residuals if is_tall else has_residuals, rule)
    return (
        stored(both[:-1], columns, b.columns),
        stored(residuals, b.columns),
        stored(rank.to(INT64)),
        stored(row_spectrum(r, count, columns).values, count),
    )
