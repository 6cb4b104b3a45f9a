"""Backward errors on hard matrices, against the stated bound and against LAPACK's on the same matrix."""

import numpy as np
import pytest
import torch

from tests.ops.linalg.hard import OPS, arguments_for, errors_of
from tests.ops.linalg.runs import as_file

# The dtype, the orders that one file runs at, and its dynamic axes. Each takes another layout or another step.
FILES = {
    "entrywise": (torch.float32, [3], (0,)),
    "batch-innermost": (torch.complex64, [6], (0,)),
    "any-size": (torch.float32, [5, 2, 33, 70], (0, 1, 2)),
}


def assert_backward_stable(name, dtype, orders, free, **options):
    function, run = OPS[name][0], None
    for n in orders:
        torch.manual_seed(n)
        rows = n + 3 if name in ("lu", "qr", "svd", "lstsq") and n > 4 else n
        args = arguments_for(name, rows, n, dtype, copies=8 if n < 10 else 1)
        run = run or as_file(function, *args, free=free, **options)
        ours, lapack = (errors_of(name, args, results) for results in (run(*args), function(*args)))
        assert (ours <= 4 * rows).all(), (n, ours.max())
        assert (ours <= 4 * np.maximum(lapack, 1)).all(), (n, (ours / np.maximum(lapack, 1)).max())


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("name", OPS)
def test_errors_are_within_the_bound_and_near_lapacks(name, file):
    assert_backward_stable(name, *FILES[file])


@pytest.mark.parametrize(("name", "dtype"), [("solve", torch.complex128), ("svd", torch.float64)])
def test_64_bits(name, dtype):
    assert_backward_stable(name, dtype, [35], (0,))


def test_a_float64_qr_of_equal_entries_does_not_drift():
    assert_backward_stable("qr", torch.float64, [100, 120], (0, 1, 2))


def test_a_target_without_float64_is_as_stable():
    assert_backward_stable("svd", torch.float32, [9], (0,), target="webgpu")


def test_a_triangle_whose_inverse_is_of_no_use_is_substituted():
    """The inverse's entries reach 2^38, and would cancel to this solution's ones."""
    t = torch.eye(40) - torch.ones(40, 40).triu(1) * torch.linspace(0.9, 1, 40)
    args = t[None], t[None].sum(-1, keepdim=True)
    assert errors_of("triangular", args, as_file(OPS["triangular"][0], *args)(*args)).max() <= 1


@pytest.mark.parametrize("left", [True, False])
def test_a_system_of_dynamic_order_loses_nothing_to_its_condition(left):
    """Float64 loses 2^-53 times the condition number of 1e4, so the rounding to float32 is all the error."""
    torch.manual_seed(0)

    def solve(a, b):
        return torch.linalg.solve(a, b, left=left)

    run = as_file(solve, torch.randn(2, 5, 5), torch.randn(2, 5, 5), free=(0, 1, 2))
    for n in (3, 20, 70):
        u, v = torch.linalg.qr(torch.randn(2, 2, n, n))[0]
        a, b = u * torch.logspace(0, -4, n) @ v, torch.randn(2, n, n)
        exact = solve(a.double(), b.double())
        assert (run(a, b)[0] - exact).abs().max() <= torch.finfo(torch.float32).eps * exact.abs().max()


@pytest.mark.parametrize("n", [3, 6])
def test_jacobi_converges_on_matrices_full_of_ties(n):
    torch.manual_seed(0)
    a = torch.randint(-1, 2, (3000, n, n)).float()
    a = a.triu() + a.triu(1).mT
    assert errors_of("eigh", [a], as_file(torch.linalg.eigh, a)(a)).max() <= 4 * n
