"""`interpolate`, in the calls where one Resize node would read other positions than eager does."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.context import RefusedError, target_has, target_is_slow_at, target_suffers
from faithful_ops.onnx.graph import DOUBLE, INT64, cast, const, dtype_of, narrow_to, op, opmath, rank_of, shape_of
from faithful_ops.onnx.rare_cases import FEW_ITEMS
from faithful_ops.onnx.sizes import Size, size
from faithful_ops.onnx.target import Fault
from faithful_ops.ops.entries import shorthand
from faithful_ops.ops.resizing.resampling import (
    ResizedAxis,
    antialiased_taps,
    apply_taps,
    plain_taps,
    resample_bytes,
    take_nearest,
)
from faithful_ops.registry import Call, kernel

_LONG_AXIS = 2**16
"""Stands in for a dynamic length."""


def _planned_axes(
    x: ir.Value, sizes: Sequence[Size] | None, scales: Sequence[float | None] | None
) -> list[ResizedAxis]:
    """The axes as far as they are known at export. This adds no node, so `x` itself stands for a dynamic length."""
    axes = []
    for i, length in enumerate(shape_of(x)[2:]):
        before, scale = length if isinstance(length, int) else x, scales[i] if scales and i < len(scales) else None
        if scale is not None and not isinstance(scale, int | float):
            raise RefusedError("`scale_factor` is known only at run time", "give `size` instead")
        after = sizes[i] if sizes is not None else math.floor(before * (scale or 1)) if isinstance(before, int) else x
        axes.append(ResizedAxis(i + 2, before, after, scale if scale and scale > 0 else None))
    return axes


def _resized_axes(
    x: ir.Value, sizes: Sequence[Size] | None, scales: Sequence[float | None] | None
) -> list[ResizedAxis]:
    """The same, with each dynamic length read from the tensor."""
    axes = []
    for axis in _planned_axes(x, sizes, scales):
        before, after = size(x, axis.index), axis.after
        if after is x:
            after = op.Cast(op.Mul(op.Cast(before, to=DOUBLE), const(axis.scale, DOUBLE)), to=INT64)
        axes.append(ResizedAxis(axis.index, before, after, axis.scale))
    return axes


def _unchanged(axis: ResizedAxis) -> bool:
    return isinstance(axis.before, int) and axis.before == axis.after and axis.scale in (None, 1)


def _resize_fits_scale(axis: ResizedAxis) -> bool:
    """Whether a Resize by the factor, as a float32, has eager's length and is never taken for a copy."""
    if axis.scale is None:
        return False
    if isinstance(axis.before, int) and isinstance(axis.after, int):
        length = int(np.float32(axis.scale) * np.float32(axis.before))
        return length == axis.after and (axis.after != axis.before or axis.scale == 1)
    return axis.scale * 64 % 1 == 0 and not 1 < axis.scale < 1.5


def _resize_fits_size(axis: ResizedAxis) -> bool:
    """Whether the factor, if there is one, is the ratio of the lengths."""
    if axis.scale is None:
        return True
    if isinstance(axis.before, int) and isinstance(axis.after, int):
        return math.isclose(axis.before * axis.scale, axis.after, rel_tol=1e-7)
    return axis.scale % 1 == 0


def _resize_picks_the_same(axis: ResizedAxis, by_scale: bool) -> bool:
    """Resize divides by the factor, and eager multiplies by its inverse. On a whole number they may part."""
    if by_scale and not _resize_fits_scale(axis):
        return False
    if isinstance(axis.before, int) and isinstance(axis.after, int):
        before, after = axis.before, axis.after
    elif by_scale and axis.scale:
        before, after = _LONG_AXIS, math.floor(_LONG_AXIS * axis.scale)
    else:
        return False
    factor = np.float32(axis.scale) if by_scale else np.float32(after) / np.float32(before)
    step = np.float32(1 / axis.scale) if axis.scale else np.float32(before) / np.float32(after)
    if after in (before, 2 * before) and step != before / after:
        return False
    i = np.arange(after, dtype=np.float32)
    return np.array_equal(np.floor(i / factor), np.floor(i * step))


def _image_and_axes(call: Call) -> tuple[ir.Value, list[ResizedAxis]]:
    """The `.vec` overloads have other names for the same arguments."""
    x, scales = (call.self, call.scales) if hasattr(call, "self") else (call.input, call.scale_factors)
    return x, _planned_axes(x, call.output_size, scales)


def _resize_picks_others(call: Call) -> bool:
    x, axes = _image_and_axes(call)
    by_scale = all(axis.scale for axis in axes)
    return not target_has("Resize", x.dtype) or not all(_resize_picks_the_same(axis, by_scale) for axis in axes)


def _resize_filters_wrongly(x: ir.Value) -> bool:
    bytes_differ = x.dtype == ir.DataType.UINT8 and target_suffers(Fault.RESIZE_ROUNDS_BYTES)
    return bytes_differ or not target_has("Resize", x.dtype)


def _antialias_departs(call: Call) -> bool:
    """The stock translation passes the lengths to Resize, and drops the factors."""
    x, axes = _image_and_axes(call)
    filters_wrongly = _resize_filters_wrongly(x) or target_suffers(Fault.RESIZE_CANNOT_ANTIALIAS)
    return call.align_corners or not all(map(_resize_fits_size, axes)) or filters_wrongly


def _factor_departs(call: Call) -> bool:
    x, axes = _image_and_axes(call)
    return not all(axis.scale is None or _resize_fits_scale(axis) for axis in axes) or _resize_filters_wrongly(x)


def _cubic_is_slow(call: Call) -> bool:
    """A cubic Resize takes about 100 ns for each result."""
    x, axes = _image_and_axes(call)
    sizes = [*shape_of(x)[:2], *(axis.after for axis in axes)]
    return math.prod(n if isinstance(n, int) else _LONG_AXIS for n in sizes) > FEW_ITEMS and target_is_slow_at("Resize")


def _grows(axis: ResizedAxis) -> bool:
    """One of unknown lengths is taken to."""
    if isinstance(axis.before, int) and isinstance(axis.after, int):
        return axis.after > axis.before
    return (axis.scale or 2) > 1


def _nearest(x: ir.Value, axes: list[ResizedAxis]) -> ir.Value:
    # The last axis goes item by item, so it has its turn while the tensor is smallest.
    shrinks = [axis for axis in axes[:-1] if not _grows(axis)]
    for axis in [*shrinks, axes[-1], *(axis for axis in axes[:-1] if _grows(axis))]:
        x = x if _unchanged(axis) else take_nearest(x, axis, axes)
    return x


def _filtered(
    x: ir.Value, axes: list[ResizedAxis], align_corners: bool, cubic: bool, antialias: bool = False
) -> ir.Value:
    dtype, rank = dtype_of(x), rank_of(x)
    if dtype == ir.DataType.UINT8:
        for axis in reversed(axes):
            if not (isinstance(axis.before, int) and axis.before == axis.after):
                x = resample_bytes(x, rank, axis, align_corners, cubic, antialias)
        return op.Cast(x, to=dtype)
    x, taps = cast(x, opmath(dtype)), antialiased_taps if antialias else plain_taps
    count = None if antialias else 4 if cubic else 2
    for axis in reversed(axes):
        if not _unchanged(axis):
            x = apply_taps(x, rank, axis, *taps(axis, align_corners, cubic, opmath(dtype)), count)
    return narrow_to(x, dtype)


_OTHER_LENGTH = "a float32 `scale_factor` can give another length; uint8 is rounded otherwise"
_ANTIALIASED = "with `antialias`, `align_corners` reads other positions, and the scale factors are dropped"
_SUM_OF_TAPS = "that of a weighted sum at eager's positions"
_antialiased = shorthand(kernel, family="arguments", fixes=_ANTIALIASED, bound=_SUM_OF_TAPS, when=_antialias_departs)
_by_factors = shorthand(kernel, family="arguments", fixes=_OTHER_LENGTH, bound=_SUM_OF_TAPS, when=_factor_departs)
_NEIGHBOUR = "at some sizes, such as 14 to 4, a neighbouring item is taken"
_nearest_kernel = shorthand(kernel, family="arguments", fixes=_NEIGHBOUR, bound="exact", takes_half=True)


@_nearest_kernel("upsample_nearest1d upsample_nearest2d upsample_nearest3d", when=_resize_picks_others)
def aten_upsample_nearest(self: ir.Value, output_size: Sequence[Size], *scales: float | None) -> ir.Value:
    """upsample_nearest2d(Tensor self, SymInt[2] output_size, float? scales_h=None, float? scales_w=None) -> Tensor"""
    return _nearest(self, _resized_axes(self, output_size, scales))


@_nearest_kernel("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec", when=_resize_picks_others)
def aten_upsample_nearest_vec(
    input: ir.Value, output_size: Sequence[Size] | None, scale_factors: Sequence[float] | None
) -> ir.Value:
    """upsample_nearest2d.vec(Tensor input, SymInt[]? output_size, float[]? scale_factors) -> Tensor"""
    return _nearest(input, _resized_axes(input, output_size, scale_factors))


@_antialiased("_upsample_bilinear2d_aa")
def aten__upsample_bilinear2d_aa(
    self: ir.Value, output_size: Sequence[Size], align_corners: bool, *scales: float | None
) -> ir.Value:
    """_upsample_bilinear2d_aa(Tensor self, SymInt[2] output_size, bool align_corners, float? scales_h=None, ...)"""
    return _filtered(self, _resized_axes(self, output_size, scales), align_corners, cubic=False, antialias=True)


@_antialiased("_upsample_bicubic2d_aa")
def aten__upsample_bicubic2d_aa(
    self: ir.Value, output_size: Sequence[Size], align_corners: bool, *scales: float | None
) -> ir.Value:
    """_upsample_bicubic2d_aa(Tensor self, SymInt[2] output_size, bool align_corners, float? scales_h=None, ...)"""
    return _filtered(self, _resized_axes(self, output_size, scales), align_corners, cubic=True, antialias=True)


@_by_factors("upsample_bilinear2d.vec upsample_trilinear3d.vec")
def aten_upsample_linear_vec(
    input: ir.Value, output_size: Sequence[Size] | None, align_corners: bool, scale_factors: Sequence[float] | None
) -> ir.Value:
    """upsample_bilinear2d.vec(Tensor input, SymInt[]? output_size, bool align_corners, float[]? scale_factors)"""
    return _filtered(input, _resized_axes(input, output_size, scale_factors), align_corners, cubic=False)


@_by_factors(
    "upsample_bicubic2d.vec",
    fixes=f"{_OTHER_LENGTH}; on a CPU it is several times slower than eager",
    when=lambda call: _factor_departs(call) or _cubic_is_slow(call),
)
def aten_upsample_bicubic2d_vec(
    input: ir.Value, output_size: Sequence[Size] | None, align_corners: bool, scale_factors: Sequence[float] | None
) -> ir.Value:
    """upsample_bicubic2d.vec(Tensor input, SymInt[]? output_size, bool align_corners, float[]? scale_factors)"""
    return _filtered(input, _resized_axes(input, output_size, scale_factors), align_corners, cubic=True)
