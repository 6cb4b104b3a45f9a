"""Sums, products, scans, moments and norms."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faithful_ops.onnx.context import RefusedError, context
from faithful_ops.ops.complex.rules import Operand, rule
from faithful_ops.ops.scans.decompositions import running_totals
from faithful_ops.ops.tensors import Dims, axes_of

aten = torch.ops.aten


_SUM = "that of the real sum, in each part"


def _total(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return x.sum(dims, keepdim) if dims else x


def _count(x: Tensor, dims: list[int]) -> Tensor:
    return torch.scalar_tensor(math.prod(x.shape[axis] for axis in dims), dtype=x.dtype, device=x.device)


def _mean(z: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return _linear(lambda x: _total(x, dims, keepdim) / _count(x, dims), z)


def _linear(function: Callable[[Tensor], Tensor], z: Tensor) -> Tensor:
    return torch.complex(function(z.real), function(z.imag)) if z.is_complex() else function(z)


@rule("sum sum.dim_IntList prims::sum", bound=_SUM, fixes="with no axes named, real parts are added to imaginary ones")
def total(self: Tensor, dim: Dims = None, keepdim: bool = False, **_: Any) -> Tensor:
    return _linear(lambda x: _total(x, axes_of(x, dim), keepdim), self.to(context().result_dtype))


@rule("mean mean.dim", bound=_SUM, fixes="with no axes named, real parts are added to imaginary ones")
def mean(self: Tensor, dim: Dims = None, keepdim: bool = False, **_: Any) -> Tensor:
    return _mean(self.to(context().result_dtype), axes_of(self, dim), keepdim)


@rule("cumsum", bound="one rounding of the exact sum, in complex64")
def running_total(self: Tensor, dim: int, **_: Any) -> Tensor:
    return _linear(lambda x: x.cumsum(dim), self.to(context().result_dtype))


def from_logarithm(log: Tensor) -> Tensor:
    """exp(log), by sines alone, since a target may lack a float64 Cos."""
    size, half_sine = log.real.exp(), (log.imag / 2).sin()
    return torch.complex(size * (1 - 2 * half_sine * half_sine), size * log.imag.sin())


def _by_logarithms(add_up: Callable[[Tensor], Tensor], z: Tensor) -> Tensor:
    """A product of any number of factors, in a fixed number of nodes."""
    return from_logarithm(add_up(z.to(torch.complex128).log())).to(z.dtype)


_PRODUCT = "2 ULP for each factor; on a dynamic axis, 1e-16 times the sum of |log z| and one rounding"


@rule("prod prod.dim_int", bound=_PRODUCT)
def product(self: Tensor, dim: Dims = None, keepdim: bool = False, **_: Any) -> Tensor:
    z, dims = self.to(context().result_dtype), axes_of(self, dim)
    if not z.is_complex():
        return z.prod() if dim is None or not dims else z.prod(dims[0], keepdim)
    if not all(isinstance(z.shape[axis], int) and z.shape[axis] for axis in dims):
        return _by_logarithms(lambda logs: logs.sum(dims, keepdim), z)
    for axis in dims:
        while half := z.shape[axis] // 2:
            paired = z.narrow(axis, 0, half) * z.narrow(axis, half, half)
            z = torch.cat([paired, z.narrow(axis, 2 * half, 1)], axis) if z.shape[axis] % 2 else paired
    return z if keepdim else z.reshape([size for axis, size in enumerate(z.shape) if axis not in dims])


@rule("cumprod", bound=_PRODUCT)
def running_product(self: Tensor, dim: int, **_: Any) -> Tensor:
    z = self.to(context().result_dtype)
    if z.ndim == 0 or not z.is_complex():
        return z.cumprod(dim) if z.ndim else z
    if isinstance(z.shape[dim], int):
        return running_totals(torch.mul, z, dim)
    return _by_logarithms(lambda logs: logs.cumsum(dim), z)


@rule("logsumexp", bound=_SUM)
def logsumexp(self: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    dims = axes_of(self, dim)
    peak = self.real.amax(dims, True) if dims else self.real
    peak = torch.where(peak.isfinite(), peak, 0.0)
    logs = _total(torch.complex(self.real - peak, self.imag).exp(), dims, keepdim).log()
    return torch.complex(logs.real + peak.reshape(logs.shape), logs.imag)


@rule("logcumsumexp _logcumsumexp", bound="that of logaddexp, for each doubling of the length")
def logcumsumexp(self: Tensor, dim: int) -> Tensor:
    if self.ndim and not isinstance(self.shape[dim], int):
        raise RefusedError(f"dim {dim} is dynamic", "give that axis a fixed size")
    if self.ndim == 0 or self.shape[dim] < 2:
        return self
    z = running_totals(torch.logaddexp, self, dim)
    # Eager adds item by item, and each step keeps the whole turns in the angle of its larger term.
    before = torch.cat([self.narrow(dim, 0, 1), z.narrow(dim, 0, self.shape[dim] - 1)], dim)
    anew = self.real >= before.real
    turns = ((torch.where(anew, self.imag, before.imag) - z.imag) / math.tau).round()
    marked = torch.complex(turns, anew.to(turns.dtype))
    turns = running_totals(lambda earlier, later: torch.where(later.imag > 0, later, earlier + later), marked, dim).real
    return torch.complex(z.real, z.imag + math.tau * turns)


@rule("var.correction std.correction var_mean.correction std_mean.correction", bound=_SUM)
def moments(
    self: Tensor, dim: Dims = None, *, correction: Operand = None, keepdim: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    op = context().op
    dims = axes_of(self, dim)
    centre = _mean(self, dims, True)
    a, b = self.real - centre.real, self.imag - centre.imag
    freedom = (_count(a, dims) - (1 if correction is None else correction)).clamp(min=0)
    spread = _total(a * a + b * b, dims, keepdim) / freedom
    spread = spread.sqrt() if "std" in op.name() else spread
    return (spread, centre.reshape(spread.shape)) if "mean" in op.name() else spread


@rule("linalg_vector_norm", bound="that of the real norm")
def vector_norm(
    self: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    sizes, dims = self.to(dtype or self.dtype).abs(), axes_of(self, dim)
    if not dims:
        return (sizes != 0).to(sizes.dtype) if ord == 0 else sizes
    return aten.linalg_vector_norm(sizes, ord, dims, keepdim)
