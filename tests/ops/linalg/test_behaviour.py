"""Conventions, failures and sizes."""

import onnx
import pytest
import torch
from torch import linalg

import faithful_ops
from tests.cases.linalg import TOLERANCE, conditioned, in_our_convention, positive
from tests.harness import Call, export, nodes, op_types, relative_error
from tests.ops.linalg.runs import as_file
from tests.versions import OLD_RUNTIME
from tools.sweep.samples import Sample
from tools.sweep.verdicts import MATCH, WRONG, eager, judge

NAN = float("nan")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_close(got, want, tol=TOLERANCE):
    want = torch.utils._pytree.tree_leaves(want)
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]
    for x, y in zip(got, want, strict=True):
        assert relative_error(*(torch.view_as_real(z.resolve_conj()) if z.is_complex() else z for z in (x, y))) <= tol


def full_of_ties(count, n):
    """Permuted products of triangles with entries 0, 1 and -1. Their pivots tie, and some are zero."""
    lower, upper = (torch.randint(-1, 2, (count, n, n)).float() for _ in range(2))
    return (lower.tril(-1) * (torch.rand(count, n, n) < 2 / n) + torch.eye(n)).flip(-2) @ upper.triu()


@pytest.mark.parametrize(("count", "n"), [(300, 4), (300, 5), (4, 5)])
def test_ties_and_zeros_give_lapacks_pivots_and_info(count, n):
    a = full_of_ties(count, n)
    want = linalg.lu_factor_ex(a)
    assert want.info.any()
    assert_close(as_file(linalg.lu_factor_ex, a)(a), want, tol=1e-7)


def test_pivots_and_info_across_panels():
    a = torch.randn(2, 70, 66)
    a[1, :, 40] = 0
    assert_close(as_file(linalg.lu_factor_ex, a)(a)[1:], linalg.lu_factor_ex(a)[1:], tol=0)


def test_qr_has_lapacks_signs_on_zeros_and_triangles():
    a = torch.tensor([[0.0, 1, 2], [3, -1, 0], [4, 0, 5]])
    a = torch.stack([a, -a, a.triu(), -a.triu(), a * 0, a.mT.triu() + torch.eye(3).roll(2, 0) * 1e-30])
    assert_close(as_file(linalg.qr, a)(a), linalg.qr(a))


def test_vectors_follow_the_convention():
    a = conditioned(4, 5, 3, dtype=torch.complex64)
    vectors = as_file(linalg.svd, a)(a)[2].mH
    assert_close([vectors], in_our_convention(linalg.svd(a).Vh.mH))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (linalg.inv, "singular"),
        (lambda a: linalg.solve(a * 1j, a[:, 0] * 1j), "singular"),
        (lambda a: linalg.lu_factor(a).pivots, "singular"),
        (lambda a: linalg.inv_ex(a, check_errors=True).inverse, "singular"),
        (lambda a: linalg.matrix_power(a, -1), "singular"),
        (linalg.cholesky, "not positive-definite"),
        (torch.cholesky_inverse, "singular"),
        (lambda a: linalg.lstsq(a, a, driver="gels").solution, "rank is not full"),
    ],
)
def test_the_run_fails_where_eager_raises(fn, message):
    good = positive(2, 2, 2)
    bad = torch.stack([good[0], torch.tensor([[1.0, 0], [0, 0]])])
    with pytest.raises(RuntimeError):
        fn(bad)
    run = as_file(fn, good, free=(0,))
    assert_close(run(good), fn(good))
    with pytest.raises(Exception, match=message):
        run(bad)


@pytest.mark.parametrize("n", [3, 40])
def test_one_bad_matrix_leaves_the_others_right(n):
    def factors(a):
        u, s, vh = linalg.svd(a)
        return linalg.inv_ex(a)[0], linalg.cholesky_ex(a)[0], linalg.eigvalsh(a), s, u @ vh, linalg.matrix_exp(a)

    def infos(a):
        return linalg.inv_ex(a)[1], linalg.cholesky_ex(a)[1]

    a = positive(5, n, n)
    run = as_file(lambda a: (*factors(a), *infos(a)), a, free=(0,))
    a[1, 1, 0], a[2, 2, 2], a[3, n - 2], a[3, :, n - 2] = NAN, torch.inf, 0, 0
    *got, singular, indefinite = run(a)
    assert_close([x[::4] for x in got], factors(a[::4]))
    assert all(x[1].isnan().any() for x in got)
    assert_close([singular[3:], indefinite[3:]], infos(a[3:]), tol=0)
    assert indefinite[1] == infos(a)[1][1] == 2


def test_the_other_triangle_is_not_read():
    def reading_the_lower(a):
        return linalg.cholesky(a), linalg.eigvalsh(a), linalg.solve_triangular(a, a[:, :1], upper=False)

    a = positive(34, 34)
    assert_close(as_file(reading_the_lower, a)(a + torch.full_like(a, NAN).triu(1)), reading_the_lower(a))


def least_squares(a):
    return linalg.lstsq(a, a[..., :1].cos())[::2]


@pytest.mark.parametrize(
    "fn",
    [
        linalg.lu,
        lambda a: linalg.qr(a, "complete"),
        linalg.pinv,
        least_squares,
        lambda a: (linalg.matrix_norm(a, 2), linalg.matrix_rank(a)),
    ],
    ids=["lu", "qr", "pinv", "lstsq", "norm-and-rank"],
)
def test_a_file_traced_on_tall_matrices_takes_any(fn):
    run = as_file(fn, conditioned(2, 7, 4), free=(0, 1, 2))
    for shape in [(3, 3, 8), (1, 5, 5), (2, 1, 3), (1, 34, 37), (0, 3, 2)]:
        if OLD_RUNTIME and 0 in shape:
            pytest.xfail("the runtime divides by zero on an empty batch, which ends the process")
        a = conditioned(*shape)
        assert_close(run(a), fn(a), tol=4 * TOLERANCE)


def test_the_default_rank_tolerance_follows_the_longer_side():
    run = as_file(linalg.matrix_rank, torch.randn(7, 4), free=(0, 1))
    a = torch.eye(2, 100) * torch.tensor([[1], [20 * torch.finfo().eps]])
    assert run(a)[0] == linalg.matrix_rank(a) == 1


def test_square_functions_take_any_size():
    def functions(a):
        norms = linalg.norm(a, -torch.inf, (2, 1), keepdim=True), linalg.cond(a, "nuc"), linalg.cond(a, 1)
        return *norms, linalg.slogdet(a), torch.svd(a, compute_uv=False)[::2]

    run = as_file(functions, conditioned(2, 5, 5), free=(0, 1, 2))
    for shape in [(3, 2, 2), (1, 35, 35)]:
        assert_close(run(a := conditioned(*shape)), functions(a))


def test_least_squares_of_deficient_rank_is_the_shortest_solution():
    def solved(a, b):
        return linalg.lstsq(a, b, rcond=1e-4, driver="gelsd")

    a, b = conditioned(2, 6, 3), torch.randn(2, 6, 2)
    with_residuals = as_file(solved, a, b)
    assert_close(with_residuals(a, b), solved(a, b))
    a[0, :, 2] = a[0, :, 0]
    assert_close(as_file(lambda a, b: solved(a, b)[::2], a, b)(a, b), solved(a, b)[::2])
    # Eager's residuals would be empty, and a file cannot change a result's rank.
    with pytest.raises(Exception, match="only for tall matrices of full rank"):
        with_residuals(a, b)


def test_the_graph_does_not_grow_with_the_order():
    small, large = (len(list(nodes(export(linalg.cholesky, (torch.eye(n),)).graph))) for n in (40, 400))
    assert small == large


@pytest.mark.parametrize("target", ["cpu", "cuda", "webgpu", "openvino"])
def test_only_the_default_file_has_a_det_node(target):
    assert ("Det" in op_types(export(linalg.det, (positive(3, 3),), target=target))) == (target == "cpu")


def test_a_det_node_takes_any_size_and_any_values():
    run = as_file(linalg.det, torch.randn(2, 3, 3), free=(0, 1, 2))
    awkward = torch.stack([torch.zeros(2, 2), torch.ones(2, 2), torch.full((2, 2), torch.nan), torch.eye(2).flip(0)])
    for a in (torch.randn(0, 3, 3), torch.randn(2, 0, 0), torch.randn(3, 1, 1), positive(2, 9, 9), awkward):
        torch.testing.assert_close(run(a)[0], linalg.det(a), equal_nan=True, rtol=1e-5, atol=0)


def test_a_target_without_float64_gets_none():
    model = export(lambda a: (a.logdet(), a.matrix_exp(), linalg.qr(a)), (positive(2, 2),), target="webgpu")
    casts = [node.attribute[0].i for node in nodes(model.graph) if node.op_type == "Cast"]
    assert onnx.TensorProto.DOUBLE not in casts
    assert "Det" not in op_types(model)


@pytest.mark.parametrize(("fn", "name"), [(linalg.eigvals, "linalg_eig"), (linalg.ldl_factor, "linalg_ldl_factor")])
def test_what_is_left_out_is_refused_by_name(fn, name):
    with pytest.raises(torch.onnx.OnnxExporterError, match=name):
        faithful_ops.export(Call(fn), (positive(3, 3),), verbose=False)


def test_the_sweep_passes_other_signs_and_no_wrong_vectors():
    sample = Sample(linalg.svd, ((conditioned(3, 3),), {}))
    u, s, vh = want = eager(sample)
    signs = torch.tensor([1.0, -1, -1])
    assert judge(sample, [u * signs, s, vh * signs[:, None]], want).kind == MATCH
    for wrong in ([u * signs, s, vh], [u.flip(1), s, vh.flip(0)], [u, s * 1.001, vh], [u * 2, s, vh / 2]):
        assert judge(sample, wrong, want).kind == WRONG
