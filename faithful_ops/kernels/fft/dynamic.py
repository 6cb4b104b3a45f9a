"""Transforms whose length is known only at run time, by ONNX's DFT."""

import onnx_ir as ir

from faithful_ops.kernels.graph import DOUBLE, Size, arange, cast, const, ints, op, scalar


def dynamic_transform(
    x: ir.Value, n: Size, axis: int, normalization: int, forward: bool, onesided: bool, dtype: ir.DataType
) -> ir.Value:
    """`x` has a last axis of 1 if it is real, and of 2 if it is complex.

    It runs in float64: ONNX Runtime's float32 DFT is off by 1e-3 at 16,000 points.
    """
    # A leading axis, since DFT keeps the first for the batch.
    x = op.Unsqueeze(cast(x, DOUBLE), [0])
    y = op.Squeeze(op.DFT(x, axis=axis + 1, inverse=int(not forward), onesided=int(onesided)), [0])
    # DFT divides the inverse transform by n, as normalization 2 asks.
    if power := (0 if forward else 1) - normalization / 2:
        y = op.Mul(y, op.Pow(cast(scalar(n), DOUBLE), const(power, DOUBLE)))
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
