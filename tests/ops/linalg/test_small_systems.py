"""Batches of small real systems, which are solved without moving a row."""

import pytest
import torch
from torch import linalg

from tests.harness import assert_matches
from tests.ops.linalg.runs import as_file
from tests.ops.linalg.test_accuracy import assert_backward_stable


@pytest.mark.parametrize(("name", "n"), [("solve", 9), ("inv", 5)])
def test_hard_matrices(name, n):
    assert_backward_stable(name, torch.float32, [n], (0,))


def test_a_singular_or_infinite_matrix_gets_eagers_answer():
    # Permutations times powers of two, so that every step is exact.
    torch.manual_seed(0)
    a = torch.stack([torch.eye(6)[torch.randperm(6)] * 2.0 ** torch.randint(-9, 9, (6,)) for _ in range(4)])
    b = torch.randn(4, 6)
    run = as_file(linalg.solve_ex, a, b, free=(0,))
    for count in (4, 1, 0):
        assert_matches(run(a[:count], b[:count]), linalg.solve_ex(a[:count], b[:count]), 0)
    a[1, :, 2], a[2] = 0, torch.diag(torch.tensor([torch.inf, 1, 2, 4, 1, 1]))
    (x, info), (right, right_info) = run(a, b), linalg.solve_ex(a, b)
    assert info.tolist() == right_info.tolist() == [0, 3, 0, 0]
    assert torch.equal(x[info == 0], right[info == 0])
