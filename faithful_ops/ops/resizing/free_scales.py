"""`interpolate` by a `scale_factor` that follows a size, as in `16 / h`. ATen takes that factor as a constant."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from faithful_ops.onnx.graph import DOUBLE, FLOAT, INT64, cast, dtype_of, narrow_to, op, opmath, rank_of
from faithful_ops.onnx.sizes import Size, size
from faithful_ops.onnx.terms import Term, as_term
from faithful_ops.ops.elementwise.promotion import Operand, as_double
from faithful_ops.ops.entries import arguments_kernel
from faithful_ops.ops.resizing.resampling import (
    ResizedAxis,
    antialiased_taps,
    apply_taps,
    plain_taps,
    resample_bytes,
    take_nearest,
)
from faithful_ops.ops.symbolic import is_symbolic, under_a_name
from faithful_ops.registry import Call, own_op, traced_as


def _factors(x: Tensor, scale_factor: Any) -> list[Any]:
    return list(scale_factor) if isinstance(scale_factor, Sequence) else [scale_factor] * (x.ndim - 2)


def _follows_a_size(call: Call) -> bool:
    return call.size is None and is_symbolic(*_factors(call.input, call.scale_factor))


@traced_as(F.interpolate, family="missing", when=_follows_a_size)
def _interpolate(
    input: Tensor,
    size: None = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    factors = [torch.sym_float(factor) for factor in _factors(input, scale_factor)]
    sizes = [math.trunc(torch.sym_float(n) * factor) for n, factor in zip(input.shape[2:], factors, strict=True)]
    sizes = [under_a_name(n, least=1) for n in sizes]
    by_size = F.interpolate(input, sizes, None, mode, align_corners, None, antialias)
    if recompute_scale_factor or align_corners or mode == "area":
        return by_size
    return torch.ops.faithful_ops.resize_by(input, sizes, factors, mode, antialias)


@own_op(
    "resize_by(Tensor x, SymInt[] sizes, Scalar[] factors, str mode, bool antialias) -> Tensor",
    eager=lambda x, sizes, factors, mode, antialias: F.interpolate(x, None, factors, mode, antialias=antialias),
)
def _traced_resize(x: Tensor, sizes: Sequence[int], factors: Sequence[float], mode: str, antialias: bool) -> Tensor:
    return x.new_empty((*x.shape[:2], *sizes))


@dataclass(frozen=True)
class _ScaledAxis(ResizedAxis):
    """Its `scale` only says that there is one."""

    factor: Term

    def step(self, align_corners: bool, dtype: ir.DataType) -> Term:
        return self.factor.apply("Reciprocal").to(dtype)


def _take_nearest_centre(x: ir.Value, axis: ResizedAxis) -> ir.Value:
    positions = ((axis.positions(FLOAT) + 0.5) * axis.step(False, FLOAT)).apply("Min", axis.lengths(FLOAT)[0] - 1)
    return op.Gather(x, op.Cast(positions.value, to=INT64), axis=axis.index)


@arguments_kernel(
    "faithful_ops::resize_by",
    fixes="a `scale_factor` that follows a size does not export",
    bound="that of a weighted sum at eager's positions",
)
def resize_by(x: ir.Value, sizes: Sequence[Size], factors: Sequence[Operand], mode: str, antialias: bool) -> ir.Value:
    """resize_by(Tensor x, SymInt[] sizes, Scalar[] factors, str mode, bool antialias) -> Tensor"""
    dtype, rank, cubic = dtype_of(x), rank_of(x), mode == "bicubic"
    axes: list[ResizedAxis] = [
        _ScaledAxis(index, size(x, index), after, 1.0, as_term(as_double(factor), DOUBLE))
        for index, (after, factor) in enumerate(zip(sizes, factors, strict=True), 2)
    ]
    is_filtered = not mode.startswith("nearest")
    x = cast(x, opmath(dtype)) if is_filtered and dtype.is_floating_point() else x
    for axis in reversed(axes):
        if not is_filtered:
            x = take_nearest(x, axis, axes) if mode == "nearest" else _take_nearest_centre(x, axis)
        elif dtype.is_floating_point():
            taps = (antialiased_taps if antialias else plain_taps)(axis, False, cubic, opmath(dtype))
            x = apply_taps(x, rank, axis, *taps)
        else:
            x = op.Cast(resample_bytes(x, rank, axis, False, cubic, antialias), to=dtype)
    return narrow_to(x, dtype) if is_filtered and dtype.is_floating_point() else x
