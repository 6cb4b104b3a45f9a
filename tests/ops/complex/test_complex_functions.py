"""The elementwise complex functions and atan2, on their branch cuts and at the ends of the range."""

import math

import mpmath
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from faithful_ops.registry import catalogue
from tests.harness import assert_matches, export, op_types, runners

FUNCTIONS = (
    "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh",
    "asin", "acos", "atan", "asinh", "acosh", "atanh",
)  # fmt: skip
both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def grid(dtype, *more):
    """Every complex number whose parts are among the edges of `dtype`."""
    limits = torch.finfo(dtype)
    sizes = [0, limits.tiny / 4, limits.tiny**0.6, 1e-4, 0.5, 1 - limits.eps, 1, 2, 50, math.log(limits.max) + 0.2]
    sizes = torch.tensor([*sizes, limits.max**0.6, limits.max, *more], dtype=dtype)
    return torch.view_as_complex(torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2))


def assert_within(ulps, got, want):
    """Each part is within `ulps` of the larger part. `want` may be of a wider type."""
    limits, want = torch.finfo(got.dtype), torch.view_as_real(want) if want.is_complex() else want[..., None]
    got = got.reshape(want.shape)
    scale = want.abs().nan_to_num(0, 0).amax(-1, keepdim=True).clamp(min=limits.tiny)
    rounded = want.to(got.dtype)
    good = ((got - want).abs() <= ulps * limits.eps * scale) | (got == rounded) | (got.isnan() & want.isnan())
    bad = ~good.all(-1)
    assert not bad.any(), f"{bad.sum()} differ, first {got[bad][0].tolist()} for {want[bad][0].tolist()}"


@both_types
def test_angle_and_modulus_over_the_whole_range(dtype, provider):
    z = torch.cat([grid(dtype, math.inf, math.nan), torch.randn(5000, dtype=dtype.to_complex())])
    model, wide = export(lambda z: (z.angle(), torch.atan2(z.imag, z.real), z.abs()), (z,)), z.to(torch.complex128)
    assert "Atan" not in op_types(model)
    for run in runners(model, provider):
        *angles, modulus = run([z])
        assert_within(2, modulus, wide.abs())
        for angle in angles:
            assert_within(3, angle, wide.angle())
            assert torch.equal(angle.signbit()[~z.isnan()], z.imag.signbit()[~z.isnan()])


@both_types
def test_division_overflows_and_underflows_only_with_the_quotient(dtype, provider):
    limits, (x, y) = torch.finfo(dtype), torch.rand(2, 200, 2, dtype=dtype) / 2 + 0.5
    scales = torch.tensor(
        [limits.tiny * 8, limits.tiny**0.6, 1, limits.max**0.6, 2.0 ** (math.frexp(limits.max)[1] - 1)], dtype=dtype
    )
    scales = scales.log2().round().exp2().view(-1, 1, 1)
    args = tuple(torch.view_as_complex(pair * scales * torch.tensor([1.9, -1.9])) for pair in (x, y))
    want = (args[0][2].to(torch.complex128) / args[1][2]).expand(len(scales), -1)
    for run in runners(export(torch.div, args), provider):
        assert_within(4, run(args)[0], want)


def test_arithmetic_keeps_eagers_side_of_the_cut(provider):
    z = torch.view_as_complex(torch.cartesian_prod(*[torch.tensor([0.0, -0.0, 2, -2])] * 2))

    def steps(z):
        return z * -1, z * z.real, z + 1, z - 4, 4 - z, z / -2, z[:, None] / z, z[:, None] * z, z.real.cfloat()

    for run in runners(export(steps, (z,)), provider):
        assert_matches(run([z]), steps(z))


def eagers(name, z):
    """Eager's own expm1 is NaN where exp(z) is infinite and real, and its acos cancels near 1."""
    if name == "acos":
        return torch.complex(z.acosh().imag.abs(), z.acosh().real.copysign(-z.imag))
    return torch.where(z.real > 1, z.exp() - 1, z.expm1()) if name == "expm1" else getattr(torch, name)(z)


def test_functions_on_the_edges_of_complex64(provider):
    z = grid(torch.float32)
    model = export(lambda z: [getattr(torch, name)(z) for name in FUNCTIONS], (z,))
    assert not op_types(model) & {"Atan", "Sinh", "Cosh", "Asinh", "Tan"}
    for run in runners(model, provider):
        for name, got in zip(FUNCTIONS, run([z]), strict=True):
            assert_within(8, got, eagers(name, z.to(torch.complex128)))


@pytest.mark.xfail(onnxruntime.__version__ < "1.29", reason="the runtime has no float64 Cos", raises=NoKernel)
def test_functions_in_complex128(provider):
    z = torch.randn(300, dtype=torch.complex128) * torch.logspace(-9, 2, 300)
    (run, _) = runners(export(lambda z: [getattr(torch, name)(z) for name in FUNCTIONS], (z,)), provider)
    with mpmath.workdps(40):
        for name, got in zip(FUNCTIONS, run([z]), strict=True):
            want = [complex(getattr(mpmath, name)(mpmath.mpc(point))) for point in z.tolist()]
            assert_within(8, got, torch.tensor(want, dtype=z.dtype))


parts = st.floats(-700, 700).filter(lambda x: abs(x) > 1e-100)


@pytest.mark.parametrize("name", FUNCTIONS)
@settings(max_examples=25)
@given(parts, parts)
def test_a_rule_is_its_function(name, re, im):
    """Rules are plain torch code, so they run without an export."""
    (rule,) = (entry.function for entry in catalogue() if entry.op == f"aten::{name}" and entry.family == "complex")
    got = rule(torch.tensor(complex(re, im), dtype=torch.complex128))
    with mpmath.workdps(250):
        want = complex(getattr(mpmath, name)(mpmath.mpc(re, im)))
    assert_within(8, torch.view_as_real(got), torch.tensor(want, dtype=torch.complex128))
