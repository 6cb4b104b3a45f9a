"""Transforms whose length is known only at run time, by ONNX's DFT in whichever way is accurate."""

from collections.abc import Sequence

import onnx_ir as ir

from faithful_ops.onnx.context import target_has, target_suffers
from faithful_ops.onnx.graph import DOUBLE, cast, const, op
from faithful_ops.onnx.sizes import Size, arange, cut, ints, plus, scalar
from faithful_ops.onnx.target import Fault
from faithful_ops.ops.fft.bluestein import by_powers_of_two
from faithful_ops.ops.fft.parts import Parts, packed, unpacked


def dynamic_transform(
    held: Parts,
    is_complex: bool,
    sizes: Sequence[Size],
    axis: int,
    normalization: int,
    forward: bool,
    onesided: bool,
    dtype: ir.DataType,
) -> ir.Value:
    n, inexact = sizes[axis], target_suffers(Fault.FLOAT32_DFT_IS_INEXACT)
    if inexact and dtype != DOUBLE and not target_has("DFT", DOUBLE):
        wide, x = dtype, held if len(held) == 2 else unpacked(held[0], is_complex)
        y = packed(by_powers_of_two(x, sizes, axis, forward, dtype))
        y = cut(y, axis, 0, plus(op.Div(ints(n), const([2])), 1)) if onesided else y
    else:
        wide, pair = DOUBLE if inexact else dtype, packed(held) if is_complex else op.Unsqueeze(held[0], [-1])
        # A leading axis, since DFT keeps the first for the batch.
        pair = op.Unsqueeze(op.Cast(pair, to=wide), [0])
        y = op.Squeeze(op.DFT(pair, axis=axis + 1, inverse=int(not forward), onesided=int(onesided)), [0])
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
