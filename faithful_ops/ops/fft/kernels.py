"""The three ATen transforms that all of torch.fft comes down to."""

from collections.abc import Sequence

import onnx_ir as ir

from faithful_ops.onnx.graph import cast, dtype_of, narrow_to, op, opmath, rank_of, shape_of
from faithful_ops.onnx.sizes import Size, cut, size
from faithful_ops.ops.entries import shorthand
from faithful_ops.ops.fft.dynamic_lengths import dynamic_transform, whole_spectrum
from faithful_ops.ops.fft.parts import Finish, Parts, apart, as_held, packed, rebuildable, unpacked, unpadded
from faithful_ops.ops.fft.static_lengths import Transform, along_axis, check_length, scale_for
from faithful_ops.ops.fft.transposes import Line
from faithful_ops.registry import kernel

FFT_BOUND = "relative L2 error 1e-6 in float32; 1e-13 in float64, or 1e-7 there if the length is dynamic"
_FIXES = "errors up to 1e-3 off powers of two; slow, and not on a GPU"
_transform = shorthand(kernel, family="fft", fixes=_FIXES, bound=FFT_BOUND, takes_half=True)


def _sizes(x: ir.Value, rank: int) -> list[Size]:
    return [size(x, axis) for axis in range(rank)]


def _finish_before(axes: Sequence[int], sizes: Sequence[Size], last: Finish | None) -> Finish | None:
    """How a spectrum is handed on to the transforms of these axes: in parts, if the next has a static length."""
    return last if not axes else apart if isinstance(sizes[axes[0]], int) else None


def _finished(z: ir.Value, finish: Finish | None) -> Parts:
    return finish(*unpacked(z, True)) if finish else [z]


def _complex_axes(
    z: Parts,
    sizes: Sequence[Size],
    axes: Sequence[int],
    normalization: int,
    forward: bool,
    last: Finish | None,
    dtype: ir.DataType,
) -> Parts:
    for done, axis in enumerate(axes, 1):
        finish = _finish_before(axes[done:], sizes, last)
        if isinstance(n := sizes[axis], int):
            check_length(n)
            transform = Transform(n, Line(n, True), Line(n, True), scale_for(n, normalization), forward)
            z = along_axis(z, sizes, axis, transform, finish, dtype)
        else:
            z = _finished(dynamic_transform(z, True, sizes, axis, normalization, forward, False, dtype), finish)
    return z


@_transform("_fft_c2c", inputs=("complex",))
def aten__fft_c2c(self: ir.Value, dim: Sequence[int], normalization: int, forward: bool) -> ir.Value:
    """_fft_c2c(Tensor self, SymInt[] dim, int normalization, bool forward) -> Tensor"""
    dtype, rank = opmath(dtype_of(self)), rank_of(self) - 1
    if not dim:
        return op.Identity(self)
    axes, held = [axis % rank for axis in dim], as_held(self)

    def build(finish: Finish | None) -> Parts:
        z = [cast(x, dtype) for x in held]
        return _complex_axes(z, _sizes(held[0], rank), axes, normalization, forward, finish, dtype)

    return narrow_to(rebuildable(build, held, True), dtype_of(self))


@_transform("_fft_r2c")
def aten__fft_r2c(self: ir.Value, dim: Sequence[int], normalization: int, onesided: bool) -> ir.Value:
    """_fft_r2c(Tensor self, int[] dim, int normalization, bool onesided) -> Tensor"""
    dtype, rank = opmath(dtype_of(self)), rank_of(self)
    *others, axis = (axis % rank for axis in dim)
    source, length = unpadded(self, axis), shape_of(self)[axis]

    def build(finish: Finish | None) -> Parts:
        x, sizes = cast(source, dtype), _sizes(source, rank)
        first = _finish_before(others, sizes, finish)
        if isinstance(length, int) and isinstance(given := sizes[axis], int):
            check_length(length)
            made = Line(length // 2 + 1 if onesided else length, True)
            transform = Transform(length, Line(given, False), made, scale_for(length, normalization), True)
            z, sizes[axis] = along_axis([x], sizes, axis, transform, first, dtype), made.length
        else:
            pair = dynamic_transform([x], False, sizes, axis, normalization, True, onesided, dtype)
            z, sizes[axis] = _finished(pair, first), size(pair, axis)
        return _complex_axes(z, sizes, others, normalization, True, finish, dtype)

    return narrow_to(rebuildable(build, [source], True), dtype_of(self))


@_transform(
    "_fft_c2r",
    fixes=f"{_FIXES}; a dynamic length gets a wrong recorded shape, which crashes the runtime",
    inputs=("complex",),
)
def aten__fft_c2r(self: ir.Value, dim: Sequence[int], normalization: int, last_dim_size: Size) -> ir.Value:
    """_fft_c2r(Tensor self, int[] dim, int normalization, SymInt last_dim_size) -> Tensor"""
    dtype, rank, n = opmath(dtype_of(self)), rank_of(self) - 1, last_dim_size
    *others, axis = (axis % rank for axis in dim)
    held = as_held(self)

    def build(_: Finish | None) -> Parts:
        z, sizes = [cast(x, dtype) for x in held], _sizes(held[0], rank)
        if not isinstance(n, int):
            half = packed(_complex_axes(z, sizes, others, normalization, False, None, dtype))
            whole = whole_spectrum(half, n, axis, rank, dtype)
            sizes[axis] = n
            return unpacked(dynamic_transform([whole], True, sizes, axis, normalization, False, False, dtype), True)[:1]
        check_length(n)
        if sizes[axis] != n // 2 + 1:
            z, sizes[axis] = [cut(x, axis, 0, n // 2 + 1) for x in z], n // 2 + 1
        z = _complex_axes(z, sizes, others, normalization, False, apart, dtype)
        transform = Transform(n, Line(n // 2 + 1, True), Line(n, False), scale_for(n, normalization), False)
        return along_axis(z, sizes, axis, transform, None, dtype)

    return narrow_to(rebuildable(build, held, False), dtype_of(self))
