"""The inverse of the short-time Fourier transform, with no scatter."""

import onnx_ir as ir

from faithful_ops.onnx.checks import zero_or_nan
from faithful_ops.onnx.graph import INT64, cast, const, narrow_to, op, opmath, rank_of, shape_of
from faithful_ops.onnx.sizes import Size, arange, count_of, cut, ints, pad_end, plus, reshape, size
from faithful_ops.ops.fft.blocks import for_each, frames_to_block, whole_or_in_blocks
from faithful_ops.ops.fft.columns import complex_columns, inverse_real_columns
from faithful_ops.ops.fft.kernels import FFT_BOUND
from faithful_ops.ops.fft.parts import Parts, as_held, multiplied, packed
from faithful_ops.ops.fft.plan import block_size
from faithful_ops.ops.fft.static_lengths import check_length, scale_for
from faithful_ops.ops.fft.stft import centred_window, result_type_of
from faithful_ops.ops.fft.transposes import Line
from faithful_ops.registry import kernel


def _overlap_add(frames: ir.Value, before: Size, after: Size, n: int, hop: int) -> ir.Value:
    """From [n, signals, frames] to [(signal, step), hop], with a step for each frame and each added frame of zeros.

    Step t adds up the first hop of frame t, the second of frame t - 1, and so on. A signal's first steps thus reach
    back into the frames of another, so they are right only if every signal ends in enough zeros.
    """
    span = -(-n // hop)
    frames = op.Pad(frames, ints(0, 0, before, -n % hop, 0, after))
    if span > 1:
        # Row i holds hop i of every frame. Read with rows one item shorter, it is delayed by i frames.
        delayed = op.Reshape(cut(op.Reshape(frames, [-1]), 0, 0, -span), [span, -1])
        frames = pad_end(op.ReduceSum(delayed, [0], keepdims=0), 0, 1)
    return op.Transpose(op.Reshape(frames, [hop, -1]), perm=[1, 0])


def _envelope(squares: ir.Value, count: Size, n: int, hop: int, dtype: ir.DataType) -> ir.Value:
    """`count` copies of `squares`, overlapped. All the steps away from the ends are equal, so a few copies do."""
    span = -(-n // hop)
    few = op.Min(ints(count), const([span]))
    # The optimiser would store an Expand of a constant in the file. It leaves ConstantOfShape alone.
    ones = op.ConstantOfShape(ints(1, 1, few), value=ir.tensor([1], dtype))
    steps, t = _overlap_add(op.Mul(ones, squares), 0, span, n, hop), arange(plus(count, span - 1))
    index = op.Min(t, op.Max(op.Sub(few, const([1])), op.Add(t, op.Sub(few, ints(count)))))
    return op.Reshape(op.Gather(steps, index), [1, -1])


def _divided(signal: Parts, envelope: Parts, dtype: ir.DataType) -> Parts:
    divisor, floor = envelope[0], 1e-11
    if len(envelope) == 2:
        conjugate = [envelope[0], op.Neg(envelope[1])]
        signal, divisor, floor = multiplied(signal, conjugate), multiplied(envelope, conjugate)[0], floor**2
    has_gap = op.Less(op.ReduceMin(op.Abs(divisor)), const(floor, dtype))
    zero = zero_or_nan(has_gap, "istft: the overlapped windows must not add up to zero anywhere", dtype)
    return [op.Div(x, op.Add(divisor, zero)) for x in signal]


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
    hop, result_type, axis = hop_length or n // 4, result_type_of(self, window), rank_of(self) - 3
    dtype, scale = opmath(result_type), scale_for(n, 1 if normalized else 2)
    held = as_held(self)
    batch, count = size(held[0], 0) if axis else 1, size(held[0], axis + 1)
    bins, span = n if return_complex else n // 2 + 1, -(-n // hop)
    z = [cast(x if shape_of(self)[axis] == bins else cut(x, axis, 0, bins), dtype) for x in held]
    z = [x if axis else op.Unsqueeze(x, [0]) for x in z]
    taps = [op.Reshape(w, [n, 1, 1]) for w in centred_window(window, win_length or n, n, dtype)]
    # A block transforms again the frames before it that reach into it.
    block = block_size(n) * -(-4 * span // block_size(n)) - (span - 1)

    def overlapped(held: Parts, batch: Size, count: Size, before: Size, after: Size) -> Parts:
        """[(signal, step), hop]"""
        z = Line(bins, True).spectrum(held, batch, count)
        if return_complex:
            columns = list(complex_columns(z, n, scale, False, dtype).parts())
        else:
            columns = [inverse_real_columns(z, n, scale, dtype)]
        frames = multiplied([reshape(x, n, batch, count) for x in columns], taps)
        return [_overlap_add(x, before, after, n, hop) for x in frames]

    def whole() -> Parts:
        samples = count_of([plus(count, span), hop])
        return [reshape(x, batch, samples) for x in overlapped(z, batch, count, 0, span)]

    def in_blocks() -> Parts:
        per_signal = op.Div(ints(plus(count, span + block - 2)), const([block]))

        def step(turn: ir.Value) -> Parts:
            signal, start = op.Div(turn, per_signal), op.Mul(op.Mod(turn, per_signal), const([block]))
            first, end = op.Sub(start, const([span - 1])), op.Add(start, const([block]))
            low, high = op.Max(first, const([0])), op.Min(end, ints(count))
            piece = [op.Slice(x, ints(signal, low), ints(plus(signal, 1), high), [0, 2]) for x in z]
            steps = overlapped(piece, 1, op.Sub(high, low), op.Sub(low, first), plus(op.Sub(end, high), 1))
            return [cut(x, 0, span - 1, span - 1 + block) for x in steps]

        results = for_each([arange(count_of([batch, per_signal]))], INT64, step, [block, hop], dtype)
        return [op.Reshape(x, ints(batch, -1)) for x in results]

    signal = whole_or_in_blocks(z[0], frames_to_block(batch, count), block, whole, in_blocks, dtype)
    start, end = n // 2 if center else 0, plus(count_of([count, hop]), n - hop)
    stop = plus(end, -start) if length is None else op.Min(ints(end), ints(plus(length, start)))
    envelope = [cut(_envelope(w, count, n, hop, dtype), 1, start, stop) for w in multiplied(taps, taps)]
    signal = _divided([cut(x, 1, start, stop) for x in signal], envelope, dtype)
    if length is not None:
        signal = [pad_end(x, 1, op.Sub(ints(plus(length, start)), ints(stop))) for x in signal]
    return narrow_to(packed(signal) if axis else op.Squeeze(packed(signal), [0]), result_type)
