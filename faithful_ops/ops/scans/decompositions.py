"""Running totals along an axis."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from faithful_ops.onnx.context import context
from faithful_ops.onnx.graph import has_float64
from faithful_ops.ops.entries import math_decomposition, missing
from faithful_ops.ops.scans.doubling import distances_for
from faithful_ops.ops.tensors import comparable, is_empty, positions


def running_totals(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    """The total of each prefix under `combine(earlier, later)`. The axis must have a static length."""
    for distance in distances_for(x.shape[dim]):
        rest = x.shape[dim] - distance
        head, earlier, later = x.narrow(dim, 0, distance), x.narrow(dim, 0, rest), x.narrow(dim, distance, rest)
        x = torch.cat([head, combine(earlier, later)], dim)
    return x


@math_decomposition(
    "cumsum",
    fixes="a float32 total, such as a phase, drifts from eager's, which on the CPU is added up in float64",
    bound="one rounding of the exact sum",
    when=lambda call: (call.dtype or call.self.dtype) == torch.float32,
)
def cumsum(self: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return self.float().double().cumsum(dim).float()


def _so_far(flags: Tensor, dim: int) -> Tensor:
    """How many are true up to each item, itself included."""
    return flags.cumsum(dim, dtype=torch.int32)


def _product_by_logarithms(sizes: Tensor, x: Tensor, dim: int) -> Tensor:
    """The signs are x's. Zeros, infinities and NaN act on a sum of logarithms just as they do on a product."""
    negatives = _so_far(x + x.reciprocal() < 0, dim)  # The reciprocal shows the sign of a zero.
    return sizes.abs().log().cumsum(dim).exp() * (1 - 2 * (negatives & 1)).to(sizes.dtype)


def _scaled(x: Tensor, exponent: Tensor) -> Tensor:
    """x * 2 ** exponent, in two steps, since that power itself may be out of range."""
    half = (exponent / 2).floor()
    return x * 2**half * 2 ** (exponent - half)


def _product_by_scan(x: Tensor, dim: int) -> Tensor:
    """A run of neighbours can overflow where no prefix does. So powers of 2 first bring each prefix near 1."""
    logarithms = torch.where((x != 0) & (x.abs() < torch.inf), x.abs().log() / math.log(2), 0)
    exponents = logarithms.cumsum(dim).floor()
    earlier = torch.cat([torch.zeros_like(x.narrow(dim, 0, 1)), exponents], dim).narrow(dim, 0, x.shape[dim])
    return _scaled(torch.ops.faithful_ops.running(_scaled(x, earlier - exponents), dim, "Mul"), exponents)


@missing(
    "cumprod",
    bound="1 ULP in float32; one rounding for each factor in float64, or on a target without it; exact for integers",
    takes_half=True,
)
def cumprod(self: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    result = context().result_dtype
    x = comparable(self.to(result))
    if x.ndim == 0 or is_empty(x):
        return x.to(result)
    if x.dtype == torch.float32 and has_float64():
        return _product_by_logarithms(x.double(), x, dim).float().to(result)
    if not x.is_floating_point():
        return torch.ops.faithful_ops.running(x, dim, "Mul").to(result)
    products = _product_by_scan(x, dim)
    # A product that has reached 0 or infinity stays there, even if the later factors would bring it back.
    is_stuck = ~((products != 0) & (products.abs() < torch.inf))
    stuck = _so_far(is_stuck, dim)
    later = torch.where(stuck == 0, 1.0, torch.where(is_stuck & (stuck == 1), products, x))
    return torch.where(stuck == 0, products, _product_by_logarithms(later, x, dim)).to(result)


@missing("cummax cummin", bound="exact")
def running_extreme(self: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """As in eager, the last of equal items gives the index, and a NaN beats every number."""
    if self.ndim == 0 or is_empty(self):
        return self, torch.zeros_like(self, dtype=torch.int64)
    x, scan = comparable(self), torch.ops.faithful_ops.running
    values = scan(x, dim, "Max" if context().op is torch.ops.aten.cummax.default else "Min")
    if x.is_floating_point():
        values = torch.where(_so_far(x.isnan(), dim) > 0, torch.nan, values)
    leads = (x == values) | (x != x)
    return values.to(self.dtype), scan(leads.long() * positions(x, dim), dim, "Max")
