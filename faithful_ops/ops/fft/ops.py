"""The three ATen transforms that all of torch.fft comes down to."""

from collections.abc import Sequence

import onnx_ir as ir

from faithful_ops.catalogue import kernel
from faithful_ops.ops.building.graph import Size, cast, const, cut, dtype_of, narrow_to, op, opmath, rank_of, size
from faithful_ops.ops.fft.axis import (
    check_length,
    from_stacked_columns,
    real_to_columns,
    scale_for,
    static_c2c,
    static_c2r,
    static_r2c,
)
from faithful_ops.ops.fft.columns import mirrored, parts, real_columns, stacked
from faithful_ops.ops.fft.dynamic import dynamic_transform, whole_spectrum

FFT_BOUND = "relative L2 error 1e-6 in float32; 1e-13 in float64, or 1e-7 there if the length is dynamic"
_FIXES = "errors up to 1e-3 off powers of two; slow, and not on a GPU"


def _sizes(x: ir.Value, rank: int) -> list[Size]:
    return [size(x, axis) for axis in range(rank)]


def _complex_axes(
    z: ir.Value, sizes: Sequence[Size], axes: Sequence[int], normalization: int, forward: bool, dtype: ir.DataType
) -> ir.Value:
    for axis in axes:
        if isinstance(n := sizes[axis], int):
            check_length(n)
            z = static_c2c(z, n, sizes, axis, scale_for(n, normalization), forward, dtype)
        else:
            z = dynamic_transform(z, n, axis, normalization, forward, False, dtype)
    return z


@kernel("aten::_fft_c2c", family="fft", fixes=_FIXES, bound=FFT_BOUND, inputs=("complex",), takes_half=True)
def aten__fft_c2c(self: ir.Value, dim: Sequence[int], normalization: int, forward: bool) -> ir.Value:
    """_fft_c2c(Tensor self, SymInt[] dim, int normalization, bool forward) -> Tensor"""
    dtype, rank = opmath(dtype_of(self)), rank_of(self) - 1
    axes = [axis % rank for axis in dim]
    z = _complex_axes(cast(self, dtype), _sizes(self, rank), axes, normalization, forward, dtype)
    return narrow_to(z, dtype_of(self)) if axes else op.Identity(self)


@kernel("aten::_fft_r2c", family="fft", fixes=_FIXES, bound=FFT_BOUND, takes_half=True)
def aten__fft_r2c(self: ir.Value, dim: Sequence[int], normalization: int, onesided: bool) -> ir.Value:
    """_fft_r2c(Tensor self, int[] dim, int normalization, bool onesided) -> Tensor"""
    dtype, rank = opmath(dtype_of(self)), rank_of(self)
    *others, axis = (axis % rank for axis in dim)
    x, sizes = cast(self, dtype), _sizes(self, rank)
    if isinstance(n := sizes[axis], int):
        check_length(n)
        scale = scale_for(n, normalization)
        if onesided:
            z, sizes[axis] = static_r2c(x, n, sizes, axis, scale, dtype), n // 2 + 1
        else:
            half = parts(real_columns(real_to_columns(x, n, axis, rank), n, scale, dtype), n // 2 + 1)
            z = from_stacked_columns(stacked(mirrored(half, n), n), n, sizes, axis)
    else:
        z = dynamic_transform(op.Unsqueeze(x, [-1]), n, axis, normalization, True, onesided, dtype)
        sizes[axis] = size(z, axis)
    return narrow_to(_complex_axes(z, sizes, others, normalization, True, dtype), dtype_of(self))


@kernel(
    "aten::_fft_c2r",
    family="fft",
    fixes=f"{_FIXES}; a dynamic length gets a wrong recorded shape, which crashes the runtime",
    bound=FFT_BOUND,
    inputs=("complex",),
    takes_half=True,
)
def aten__fft_c2r(self: ir.Value, dim: Sequence[int], normalization: int, last_dim_size: Size) -> ir.Value:
    """_fft_c2r(Tensor self, int[] dim, int normalization, SymInt last_dim_size) -> Tensor"""
    dtype, rank, n = opmath(dtype_of(self)), rank_of(self) - 1, last_dim_size
    *others, axis = (axis % rank for axis in dim)
    z, sizes = cast(self, dtype), _sizes(self, rank)
    if isinstance(n, int):
        check_length(n)
        if sizes[axis] != n // 2 + 1:
            z, sizes[axis] = cut(z, axis, 0, n // 2 + 1), n // 2 + 1
    z = _complex_axes(z, sizes, others, normalization, False, dtype)
    sizes[axis] = n
    if isinstance(n, int):
        x = static_c2r(z, n, sizes, axis, scale_for(n, normalization), dtype)
    else:
        z = dynamic_transform(whole_spectrum(z, n, axis, rank, dtype), n, axis, normalization, False, False, dtype)
        x = op.Squeeze(op.Split(z, axis=-1, num_outputs=2)[0], const([-1]))
    return narrow_to(x, dtype_of(self))
