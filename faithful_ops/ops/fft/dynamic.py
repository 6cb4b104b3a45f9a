"""Transforms whose length is known only at run time, by ONNX's DFT."""

import onnx_ir as ir

from faithful_ops.context import target_suffers
from faithful_ops.ops.building.graph import DOUBLE, Size, arange, cast, const, ints, op, scalar
from faithful_ops.targets import Fault


def dynamic_transform(
    x: ir.Value, n: Size, axis: int, normalization: int, forward: bool, onesided: bool, dtype: ir.DataType
) -> ir.Value:
    """`x` has a last axis of 1 if it is real, and of 2 if it is complex."""
    wide = DOUBLE if target_suffers(Fault.FLOAT32_DFT_IS_INEXACT) else dtype
    # A leading axis, since DFT keeps the first for the batch.
    x = op.Unsqueeze(cast(x, wide), [0])
    y = op.Squeeze(op.DFT(x, axis=axis + 1, inverse=int(not forward), onesided=int(onesided)), [0])
    # DFT divides the inverse transform by n, as normalization 2 asks.
    if power := (0 if forward else 1) - normalization / 2:
        y = op.Mul(y, op.Pow(cast(scalar(n), wide), const(power, wide)))
    return op.Cast(y, to=dtype)


def whole_spectrum(half: ir.Value, n: Size, axis: int, rank: int, dtype: ir.DataType) -> ir.Value:
    """All n bins of a real signal's spectrum. The DC and Nyquist bins come out exactly real."""
    k = arange(n)
    mirror = op.Sub(scalar(n), k)
    re, im = op.Split(op.Gather(half, op.Min(k, mirror), axis=axis), axis=-1, num_outputs=2)
    along_axis = ints(-1, *[1] * (rank - axis))
    sign = op.Reshape(cast(op.Sign(op.Sub(mirror, k)), dtype), along_axis)
    real_bin = op.Reshape(op.Or(op.Equal(k, const(0)), op.Equal(k, mirror)), along_axis)
    return op.Concat(re, op.Where(real_bin, const(0, dtype), op.Mul(im, sign)), axis=-1)
