"""torch.linalg, on well-conditioned matrices. tests/ops/linalg has the hard ones."""

import torch
from torch import linalg, randn

from tests.harness import ANY, accurate
from tests.versions import HAS_OLD_CHOLESKY

C64 = torch.complex64
# 4 n eps at the sizes here, which the condition numbers of about 3 do not use up.
TOLERANCE = 5e-6


def conditioned(*shape, dtype=torch.float32):
    """Singular values from 1 to 3."""
    u, s, vh = linalg.svd(randn(shape, dtype=dtype), full_matrices=False)
    return u * torch.linspace(1, 3, s.shape[-1]) @ vh


def positive(*shape, dtype=torch.float32):
    a = conditioned(*shape, dtype=dtype)
    return a @ a.mH / 3


def upper_factor(a):
    return (torch.cholesky if HAS_OLD_CHOLESKY else linalg.cholesky)(a, upper=True)


def row(name, kernel, fn, *args, tol=TOLERANCE, **rest):
    return accurate(f"linalg/{name}", kernel, fn, *args, tol=tol, **rest)


def unrolled(name, kernel, fn, *args):
    return row(name, kernel, fn, *args, forbid=("Loop", "If"))


def in_our_convention(vectors):
    """Columns whose largest entry is real and positive."""
    return vectors / vectors.gather(-2, vectors.abs().argmax(-2, keepdim=True)).sgn()


def eigenvectors(a):
    values, vectors = linalg.eigh(a, "U")
    return values, in_our_convention(vectors)


def nearest_rotation(a):
    u, s, vh = linalg.svd(a, full_matrices=False)
    return u @ vh, s


def solved_each_way(lu, pivots, b):
    return [linalg.lu_solve(lu, pivots, b, left=x, adjoint=y) for x, y in ((True, True), (False, False))]


def triangular_each_way(t, b):
    return (
        linalg.solve_triangular(t, b, upper=True),
        linalg.solve_triangular(t, b.mT, upper=False, left=False, unitriangular=True),
    )


SQUARE, SIDE = {0: ANY, 1: ANY}, {0: ANY}

CASES = [
    unrolled("inverse", "aten_linalg_inv_ex", linalg.inv, conditioned(9, 4, 4)),
    row(
        "solve-any-size",
        "aten__linalg_solve_ex",
        linalg.solve,
        conditioned(6, 6),
        randn(6),
        dynamic=(SQUARE, SIDE),
        more=[(conditioned(n, n), randn(n)) for n in (1, 41)],
    ),
    unrolled(
        "solve-broadcast",
        None,
        lambda a, b: (linalg.solve(a, b), linalg.solve(a[0, 0], b.mT, left=False)),
        conditioned(2, 1, 2, 2),
        randn(1, 5, 2, 3),
    ),
    unrolled("lu-factor", "aten_linalg_lu_factor_ex", lambda a: tuple(linalg.lu_factor_ex(a)), randn(9, 3, 5)),
    row("lu", "aten_linalg_lu", lambda a: tuple(linalg.lu(a)), randn(2, 7, 5, dtype=C64)),
    row("lu-unpack", "aten_lu_unpack", torch.lu_unpack, *linalg.lu_factor(randn(2, 5, 6))),
    row(
        "lu-solve",
        "aten_linalg_lu_solve",
        solved_each_way,
        *linalg.lu_factor(conditioned(2, 2, dtype=C64)),
        randn(2, 2, dtype=C64),
    ),
    row(
        "lu-solve-on-the-left",
        "lu_solve_by_adjoints",
        lambda *args: linalg.lu_solve(*args, left=False, adjoint=True),
        *linalg.lu_factor(conditioned(2, 2, dtype=C64)),
        randn(3, 2, dtype=C64),
    ),
    unrolled("determinant", "aten_linalg_det", linalg.det, conditioned(9, 3, 3)),
    row("determinant-parts", "aten__linalg_det", torch.ops.aten._linalg_det, conditioned(5, 5).mT),
    row("slogdet", "aten__linalg_slogdet", lambda a: tuple(linalg.slogdet(a)), conditioned(2, 5, 5, dtype=C64)),
    unrolled("cholesky", "aten_linalg_cholesky_ex", linalg.cholesky, positive(9, 4, 4, dtype=C64)),
    row("cholesky-panels", "aten_cholesky", upper_factor, positive(35, 35), dynamic=(SQUARE,)),
    row("cholesky-solve", "aten_cholesky_solve", torch.cholesky_solve, randn(3, 5, 2), positive(3, 5, 5)),
    row("cholesky-inverse", "aten_cholesky_inverse", torch.cholesky_inverse, positive(9, 3, 3, dtype=C64)),
    row("triangular", "aten_linalg_solve_triangular", triangular_each_way, positive(2, 5, 5), randn(2, 5, 3)),
    row(
        "triangular-old",
        "aten_triangular_solve",
        lambda b, t: tuple(torch.triangular_solve(b, t, transpose=True)),
        randn(2, 3, 1),
        positive(3, 3),
    ),
    row("qr-panels", "aten_linalg_qr", lambda a: tuple(linalg.qr(a)), conditioned(37, 34), dynamic=(SQUARE,)),
    unrolled("geqrf", "aten_geqrf", lambda a: tuple(torch.geqrf(a)), conditioned(9, 2, 3, dtype=C64)),
    row("householder", "aten_linalg_householder_product", linalg.householder_product, *torch.geqrf(randn(2, 6, 5))),
    row(
        "ormqr",
        "aten_ormqr",
        lambda a, tau, c: torch.ormqr(a, tau, c, left=False),
        *torch.geqrf(randn(4, 2, dtype=C64)),
        randn(3, 4, dtype=C64),
    ),
    row("least-squares", "aten_linalg_lstsq", lambda a, b: linalg.lstsq(a, b)[::2], conditioned(9, 5), randn(9, 2)),
    # The vectors' error is the matrix's over the gap between two values, which is 0.4 or more.
    row("eigh", "aten__linalg_eigh", eigenvectors, positive(9, 3, 3)),
    row("svd", "aten__linalg_svd", nearest_rotation, conditioned(2, 7, 5)),
    row("pinv", "aten_linalg_pinv", lambda a: linalg.pinv(a, rtol=1e-4), conditioned(2, 2).repeat(2, 3)),
    row(
        "exponential",
        "aten_linalg_matrix_exp",
        linalg.matrix_exp,
        randn(3, 4, 4) * torch.tensor([[[0.01]], [[1]], [[2]]]),
    ),
]
