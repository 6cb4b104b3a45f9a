import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from faithful_ops.diagnose.verify.measure import ALLOWED, Noise, errors, misrounded

INF, NAN = math.inf, math.nan


@given(st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]), st.floats(0, 6e4))
def test_the_next_value_up_is_one_ulp_away(dtype, value):
    want = torch.tensor([value], dtype=dtype)
    assert errors(torch.nextafter(want, want + INF), want).max_ulp == 1


def test_each_figure():
    want = torch.tensor([1.0, 4.0, 0.0, NAN, NAN, INF, INF, 2.0])
    found = errors(torch.tensor([1.5, 5.0, 0.0, NAN, 1.0, INF, -INF, INF]), want)
    assert (found.max_abs, found.max_rel, found.max_ulp) == (1.0, 0.5, 2.0**22)
    assert (found.differing, found.nan_mismatches, found.inf_mismatches) == (5 / 8, 1, 2)


def test_large_integers_and_empty_tensors():
    assert errors(torch.tensor([2**60 + 1]), torch.tensor([2**60])).differing == 1
    assert errors(torch.empty(0), torch.empty(0)).differing == 0
    assert Noise(torch.empty(0), torch.empty(0)).excess(torch.empty(0)) == 0


@pytest.mark.parametrize("mask", [0.0, -1e9])
def test_one_wrong_value_in_a_million_shows_beside_a_mask(mask):
    exact = torch.randn(10**6, dtype=torch.float64)
    exact[::4] += mask
    noise, got = Noise(exact.float(), exact), exact.float()
    assert noise.excess(got.nextafter(got + 1e3)) < ALLOWED
    got[-1] += 1e-4
    assert noise.excess(got) > ALLOWED


def test_the_file_must_overflow_where_eager_does():
    noise = Noise(torch.tensor([INF]).half(), torch.tensor([7e4], dtype=torch.float64))
    assert noise.excess(torch.tensor([65504.0]).half()) == INF
    assert noise.excess(torch.tensor([INF]).half()) == 0


def test_a_rounded_scalar_is_misrounding_and_one_rounding_is_not():
    x = torch.randn(4096).half()
    exact = x.double() * 0.1
    assert misrounded((x.float() * 0.1).half(), exact) == 0
    assert misrounded(x * torch.tensor([0.1]).half(), exact) > 0.1
