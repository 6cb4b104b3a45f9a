"""The sign of a zero, where a division shows it."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness import ANY, REFERENCE, check, exact

ZEROS = torch.tensor([-0.0, 0.0, 2])


def fills(x):
    zeros = [0.0, -0.0]
    made = [torch.full_like(x, zero) for zero in zeros] + [x.new_full(x.shape, zero) for zero in zeros[::-1]]
    made += [x.masked_fill(x < 9, zero) for zero in zeros] + [F.pad(x, (1, 1), value=zero) for zero in zeros]
    return [1 / y for y in made]


def choices(x):
    chosen = torch.where(x < 1, x, 1.0), torch.where(~(x < 1), 1.0, x), torch.where(x < 1, x, -x), x.clamp(0, 1)
    return [(1 / y, y.signbit(), torch.atan2(y, x - 5).sign()) for y in chosen]


@pytest.mark.parametrize("dynamic", [None, ({0: ANY},)], ids=["static", "dynamic"])
@pytest.mark.parametrize("fn", [fills, choices])
def test_a_zero_keeps_its_sign(fn, dynamic, provider):
    case = exact("", None, fn, ZEROS, dynamic=dynamic)
    check(case, provider)
    check(case, REFERENCE)
