"""Eigenvalues of Hermitian matrices, singular values, their vectors, and the pseudo-inverse."""

from dataclasses import dataclass

import onnx_ir as ir

from faithful_ops.onnx.graph import INT64, op
from faithful_ops.onnx.sizes import Size, larger, smaller
from faithful_ops.ops.linalg.arguments import Arguments, in_fastest_layout, linalg_kernel, moved, stored, widest
from faithful_ops.ops.linalg.construction import (
    as_entry,
    filled,
    identity,
    joined,
    lengths_of,
    minus_one_if,
    polar_form,
    triangle,
)
from faithful_ops.ops.linalg.householder import reflect_to_triangle, times_q
from faithful_ops.ops.linalg.jacobi import diagonalising_basis
from faithful_ops.ops.linalg.loops import one_of
from faithful_ops.ops.linalg.matrices import Matrices


@dataclass(frozen=True)
class Spectrum:
    """The matrix is `left.T * values @ right`. Both hold a vector in each row, and `values` is a row."""

    left: Matrices
    values: Matrices
    right: Matrices

    def inverse_above(self, cutoff: Matrices) -> tuple[Matrices, Matrices]:
        """A column of the values' reciprocals, with 0 for those not above the cutoff, and which those are."""
        is_dropped = ~(self.values.magnitude() > cutoff).T
        return self.values.T.apply("Reciprocal").unless(is_dropped, 0), is_dropped


def _sorted(values: Matrices, vectors: Matrices, count: Size, descending: bool) -> tuple[Matrices, Matrices]:
    """A column of values as a sorted row, and their vectors, each turned so that its largest entry is positive."""
    batch = values.batch
    best, places = op.TopK(values.T.re, batch.vector(count), axis=batch.first_axis + 1, largest=int(descending))
    vectors = vectors.rows_in_order(values.holding(places, dtype=INT64))
    return values.holding(best), vectors * polar_form(vectors.take(vectors.squared().argmax()))[1].conj


def _eigenpairs(a: Matrices, size: Size, upper: bool) -> Spectrum:
    if size == 0:
        return Spectrum(a, filled(a, 0, 1, 0), a)
    side = triangle(a.conj if upper else a.T, size, size, upper=True, strict=True)
    conjugate = side + side.H + identity(a, size, size) * a.real.diagonal(size, size)
    basis = diagonalising_basis(conjugate, size, size, hermitian=True)
    values, basis = _sorted((basis @ conjugate * basis.conj).real.sum(1), basis, size, descending=False)
    return Spectrum(basis, values, basis.conj)


def _directions_of(images: Matrices, rows: Size, columns: Size, full: bool) -> Matrices:
    """Unit vectors along orthogonal rows of falling length. Dividing would fail for the tiny ones, and QR does not."""
    packed, taus = reflect_to_triangle(widest(in_fastest_layout(images, rows, columns)), columns, rows)
    signs = minus_one_if(packed.real.diagonal(rows, columns) < 0, packed)
    count = columns if full else rows
    start = identity(packed, count, columns) * joined(1, signs, filled(packed, 1, 1, columns)[:, rows:])
    return moved(times_q(packed, taus, start, columns, rows).to(images.dtype), images.batch, count, columns)


def row_spectrum(a: Matrices, rows: Size, columns: Size, full: bool = False) -> Spectrum:
    """The SVD of matrices with no more rows than columns."""
    if rows == 0:
        right = identity(a, columns if full else 0, columns).spread().as_complex_as(a)
        return Spectrum(a[:, :0], filled(a, 0, 1, 0), right)
    basis = diagonalising_basis(a, rows, columns, hermitian=False)
    values, basis = _sorted(lengths_of(basis @ a, 1), basis, rows, descending=True)
    return Spectrum(basis.conj, values, _directions_of(basis @ a, rows, columns, full))


def _singular_triples(a: Matrices, rows: Size, columns: Size, full: bool = False) -> Spectrum:
    if rows == columns or (isinstance(rows, int) and isinstance(columns, int)):
        is_wide = rows != columns and rows < columns  # type: ignore[operator]
    else:
        is_wide = op.Less(a.batch.vector(rows), a.batch.vector(columns))
    found = row_spectrum(one_of(is_wide, a, a.T), smaller(rows, columns), larger(rows, columns), full)
    return Spectrum(one_of(is_wide, found.left, found.right), found.values, one_of(is_wide, found.right, found.left))


@linalg_kernel("aten::_linalg_eigh")
def aten__linalg_eigh(A: ir.Value, UPLO: str = "L", compute_v: bool = True) -> tuple[ir.Value, ir.Value]:
    """_linalg_eigh(Tensor A, str UPLO="L", bool compute_v=True) -> (Tensor eigenvalues, Tensor eigenvectors)"""
    a = Arguments()(A)
    found = _eigenpairs(a.load(entrywise=0), n := a.rows, UPLO.upper() == "U")
    return stored(found.values, n), stored(found.left.T, n, n) if compute_v else a.nothing()


@linalg_kernel("aten::_linalg_svd")
def aten__linalg_svd(
    A: ir.Value, full_matrices: bool = False, compute_uv: bool = True, driver: str | None = None
) -> tuple[ir.Value, ...]:
    """_linalg_svd(Tensor A, bool full_matrices=False, bool compute_uv=True, *, str? driver=None) -> (U, S, Vh)"""
    a = Arguments()(A)
    found = _singular_triples(a.load(entrywise=0), a.rows, a.columns, full_matrices)
    values = stored(found.values, count := smaller(a.rows, a.columns))
    if not compute_uv:
        return a.nothing(), values, a.nothing()
    u = stored(found.left.T, a.rows, a.rows if full_matrices else count)
    return u, values, stored(found.right, a.columns if full_matrices else count, a.columns)


@linalg_kernel("aten::linalg_pinv.atol_rtol_tensor", bound="that of the SVD")
def aten_linalg_pinv(
    self: ir.Value, atol: ir.Value | None = None, rtol: ir.Value | None = None, hermitian: bool = False
) -> ir.Value:
    """linalg_pinv.atol_rtol_tensor(Tensor self, *, Tensor? atol=None, Tensor? rtol=None, bool hermitian=False)"""
    read = Arguments()
    given = read(self)
    a, rows, columns = given.load(entrywise=0), given.rows, given.columns
    if 0 in (rows, columns):
        return stored(a.T, columns, rows)
    found = _eigenpairs(a, rows, upper=False) if hermitian else _singular_triples(a, rows, columns)

    def tolerance(x: ir.Value) -> Matrices:
        return read(x, axes=0, real=True).load(a.batch).to(a.dtype)

    absolute = a.lifted(0) if atol is None else tolerance(atol)
    usual = (as_entry(a.batch, larger(rows, columns)).to(a.dtype) * a.eps).unless(absolute > 0, 0)
    relative = (usual if rtol is None else tolerance(rtol)) * found.values.magnitude().max(1)
    reciprocals, _ = found.inverse_above(relative.apply("Max", absolute))
    return stored(found.right.H @ (found.left.conj * reciprocals), columns, rows)
