"""The short-time Fourier transform and its inverse, with a fixed number of nodes and no scatter."""

import numpy as np
import onnx_ir as ir

from faithful_ops.catalogue import kernel
from faithful_ops.context import context
from faithful_ops.ops.building.graph import (
    DOUBLE,
    Size,
    arange,
    cast,
    const,
    cut,
    dtype_of,
    ints,
    narrow_to,
    op,
    opmath,
    pad_end,
    rank_of,
    require,
    reshape,
    shape_of,
    size,
)
from faithful_ops.ops.fft.axis import (
    check_length,
    from_stacked_columns,
    real_to_columns,
    scale_for,
    stacked_columns,
    transform_pair,
)
from faithful_ops.ops.fft.columns import inverse_real_columns, mirrored, parts, real_columns, stacked
from faithful_ops.ops.fft.ops import FFT_BOUND

Parts = list[ir.Value]
"""A real tensor alone, or the real and imaginary parts of a complex one."""


def _unpacked(x: ir.Value, is_complex: bool) -> Parts:
    return [op.Squeeze(part, [-1]) for part in op.Split(x, axis=-1, num_outputs=2)] if is_complex else [x]


def _product(a: Parts, b: Parts) -> Parts:
    if len(a) == 1 or len(b) == 1:
        return [op.Mul(x, y) for x in a for y in b]
    return [op.Sub(op.Mul(a[0], b[0]), op.Mul(a[1], b[1])), op.Add(op.Mul(a[0], b[1]), op.Mul(a[1], b[0]))]


def _centred_window(window: ir.Value | None, is_complex: bool, length: int, n: int, dtype: ir.DataType) -> Parts:
    window = const(np.ones(length), dtype) if window is None else cast(window, dtype)
    left = (n - length) // 2
    return [op.Pad(w, [left, n - length - left]) if length < n else w for w in _unpacked(window, is_complex)]


def _wider(x: ir.Value, window: ir.Value | None) -> ir.DataType:
    if window is None or window.dtype == x.dtype or not dtype_of(window).is_floating_point():
        return dtype_of(x)
    return DOUBLE if DOUBLE in (x.dtype, window.dtype) else opmath(dtype_of(x))


def _frames(signal: ir.Value, count: ir.Value, n: int, hop: int) -> ir.Value:
    """[batch, length] -> [batch, count, n], copied in blocks of `hop` samples."""
    span = -(-n // hop)
    blocks = op.Add(count, const([span - 1]))
    signal = cut(pad_end(signal, 1, span * hop - n), 1, 0, op.Mul(blocks, const([hop])))
    index = op.Add(op.Unsqueeze(arange(count), [1]), arange(span))
    frames = op.Gather(reshape(signal, size(signal, 0), blocks, hop), index, axis=1)
    frames = op.Reshape(frames, [0, 0, span * hop])
    return cut(frames, 2, 0, n) if span * hop > n else frames


def _overlap_add(frames: ir.Value, n: int, hop: int) -> ir.Value:
    """[batch, count, n] -> [batch, n + hop * (count - 1)]."""
    span, batch, count = -(-n // hop), size(frames, 0), size(frames, 1)
    blocks = op.Reshape(pad_end(frames, 2, span * hop - n), [0, 0, span, hop])
    # Row i holds block i of every frame. Read with rows one block shorter, it is delayed by i blocks.
    rows = pad_end(op.Transpose(blocks, perm=[0, 2, 1, 3]), 2, span)
    delayed = cut(op.Reshape(rows, [0, -1]), 1, 0, -span * hop)
    total = op.ReduceSum(reshape(delayed, batch, span, op.Mul(op.Add(count, const([span - 1])), const([hop]))), [1])
    total = op.Squeeze(total, [1])
    return cut(total, 1, 0, n - span * hop) if span * hop > n else total


@kernel(
    "aten::stft",
    family="fft",
    fixes="errors up to 1e-3 off powers of two; slow, and not on a GPU; no complex signal or window",
    bound=FFT_BOUND,
    inputs=("real", "complex"),
    takes_half=True,
)
def aten_stft(
    self: ir.Value,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: ir.Value | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> ir.Value:
    """stft(Tensor self, int n_fft, int? hop_length=None, int? win_length=None, Tensor? window=None,
    bool normalized=False, bool? onesided=None, bool? return_complex=None, bool? align_to_window=None) -> Tensor
    """
    check_length(n := n_fft)
    hop, length, result_type = hop_length or n // 4, win_length or n, _wider(self, window)
    dtype, batched = opmath(result_type), rank_of(self) - (context().is_complex("self")) == 2
    signal = _unpacked(cast(self, dtype), context().is_complex("self"))
    signal = [x if batched else op.Unsqueeze(x, [0]) for x in signal]
    if align_to_window:
        signal = [op.Pad(x, [0, (n - length) // 2] * 2) for x in signal]
    room = op.Sub(ints(size(signal[0], 1)), const([n]))
    long_enough = require(op.GreaterOrEqual(room, const(0)), "stft: the signal must be at least n_fft long")
    count = op.Add(op.Div(room, const([hop])), op.Add(long_enough, const([1])))
    frames = [_frames(x, count, n, hop) for x in signal]
    if window is not None or length < n:
        frames = _product(frames, _centred_window(window, context().is_complex("window"), length, n, dtype))

    columns, scale, bins = [real_to_columns(x, n, 2, 3) for x in frames], scale_for(n, normalized), n
    if len(columns) == 2:
        spectrum = stacked(transform_pair((columns[0], columns[1]), n, scale, True, dtype), n)
    elif onesided is False:
        spectrum = stacked(mirrored(parts(real_columns(columns[0], n, scale, dtype), n // 2 + 1), n), n)
    else:
        spectrum, bins = real_columns(columns[0], n, scale, dtype), n // 2 + 1
    sizes = [size(self, 0), bins, count] if batched else [bins, count]
    return narrow_to(from_stacked_columns(spectrum, bins, sizes, int(batched)), result_type)


@kernel(
    "aten::istft",
    "faithful_ops::istft",
    family="fft",
    fixes="the file does not load, and has eight nodes for each bin",
    bound=f"{FFT_BOUND}, before the division by the window's envelope",
    inputs=("complex",),
    takes_half=True,
)
def aten_istft(
    self: ir.Value,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: ir.Value | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size | None = None,
    return_complex: bool = False,
) -> ir.Value:
    """istft(Tensor self, int n_fft, int? hop_length=None, int? win_length=None, Tensor? window=None,
    bool center=True, bool normalized=False, bool? onesided=None, int? length=None,
    bool return_complex=False) -> Tensor
    """
    check_length(n := n_fft)
    hop, result_type, rank = hop_length or n // 4, _wider(self, window), rank_of(self) - 1
    dtype, axis, scale = opmath(result_type), rank - 2, scale_for(n, 1 if normalized else 2)
    z, batch, count = cast(self, dtype), size(self, 0) if axis else 1, size(self, axis + 1)
    if return_complex:
        columns = list(transform_pair(parts(stacked_columns(z, n, axis, rank), n), n, scale, False, dtype))
    else:
        bins = n // 2 + 1
        z = z if shape_of(self)[axis] == bins else cut(z, axis, 0, bins)
        columns = [inverse_real_columns(stacked_columns(z, bins, axis, rank), n, scale, dtype)]
    frames = [reshape(op.Transpose(x, perm=[1, 0]), batch, count, n) for x in columns]
    taps = _centred_window(window, context().is_complex("window"), win_length or n, n, dtype)

    start = n // 2 if center else 0

    def overlapped(x: ir.Value) -> ir.Value:
        x = _overlap_add(x, n, hop)
        if length is not None:
            return cut(x, 1, start, op.Add(ints(length), const([start])))
        return cut(x, 1, start, -start) if start else x

    signal = [overlapped(x) for x in _product(frames, taps)]
    # The optimiser would store an Expand of a constant in the file. It leaves ConstantOfShape alone.
    ones = op.ConstantOfShape(ints(1, count, 1), value=ir.tensor([1], dtype))
    envelope = [overlapped(op.Mul(ones, w)) for w in _product(taps, taps)]
    divisor, floor = envelope[0], 1e-11
    if len(envelope) == 2:
        conjugate = [envelope[0], op.Neg(envelope[1])]
        signal, divisor, floor = _product(signal, conjugate), _product(envelope, conjugate)[0], floor**2
    covered = op.Not(op.Less(op.ReduceMin(op.Abs(divisor)), const(floor, dtype)))
    zero = require(covered, "istft: the overlapped windows must not add up to zero anywhere")
    signal = [op.Div(x, op.Add(divisor, cast(zero, dtype))) for x in signal]
    if length is not None:
        signal = [pad_end(x, 1, op.Sub(ints(length), size(x, 1))) for x in signal]
    result = op.Concat(*(op.Unsqueeze(x, [-1]) for x in signal), axis=-1) if return_complex else signal[0]
    return narrow_to(result if axis else op.Squeeze(result, [0]), result_type)
