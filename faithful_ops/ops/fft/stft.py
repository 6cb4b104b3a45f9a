"""The short-time Fourier transform."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.checks import require_zero
from faithful_ops.onnx.context import context
from faithful_ops.onnx.control_flow import choose_all
from faithful_ops.onnx.graph import DOUBLE, INT32, INT64, cast, const, dtype_of, narrow_to, op, opmath, rank_of
from faithful_ops.onnx.sizes import Size, arange, as_size, count_of, cut, ints, over, pad_end, plus, reshape, size
from faithful_ops.ops.fft.blocks import for_each, frames_to_block, steps_to, whole_or_in_blocks
from faithful_ops.ops.fft.columns import complex_columns, real_columns
from faithful_ops.ops.fft.few_rows import few_spectra, most_rows
from faithful_ops.ops.fft.kernels import FFT_BOUND
from faithful_ops.ops.fft.parts import Finish, Parts, multiplied, rebuildable, unpacked
from faithful_ops.ops.fft.plan import SHORTEST_PIECE, block_size, piece_for
from faithful_ops.ops.fft.stages import Spectrum
from faithful_ops.ops.fft.static_lengths import check_length, scale_for
from faithful_ops.ops.fft.transposes import Line, columns_of_pieces
from faithful_ops.registry import kernel


def centred_window(window: ir.Value | None, length: int, n: int, dtype: ir.DataType) -> Parts:
    window = const(np.ones(length), dtype) if window is None else cast(window, dtype)
    left, taps = (n - length) // 2, unpacked(window, context().is_complex("window"))
    return [op.Pad(w, [left, n - length - left]) if length < n else w for w in taps]


def result_type_of(x: ir.Value, window: ir.Value | None) -> ir.DataType:
    if window is None or window.dtype == x.dtype or not dtype_of(window).is_floating_point():
        return dtype_of(x)
    return DOUBLE if DOUBLE in (x.dtype, window.dtype) else opmath(dtype_of(x))


def _frame_count(samples: Size, n: int, hop: int) -> Size:
    if isinstance(samples, int) and samples >= n:
        return (samples - n) // hop + 1
    spare = op.Sub(ints(samples), const([n]))
    too_short = op.Cast(op.Less(spare, const(0)), to=INT64)
    one = require_zero(too_short, "stft: the signal must be at least n_fft long", 1)
    return as_size(op.Add(op.Div(spare, const([hop])), one))


def _frames(pieces: ir.Value, n: int, piece: int) -> ir.Value:
    """From the pieces of one frame after another to [frames, n]."""
    frames = op.Reshape(pieces, [-1, n + -n % piece])
    return cut(frames, 1, 0, n) if n % piece else frames


def _end_to_end(blocks: ir.Value, batch: Size, count: Size, line: Line, block: int) -> ir.Value:
    """From [(signal, block), bins, frames of the block] to [signals, bins, frames]."""
    blocks = op.Reshape(blocks, ints(batch, -1, line.length, block * line.numbers // line.length))
    return cut(op.Reshape(op.Transpose(blocks, perm=[0, 2, 1, 3]), [0, 0, -1, *line.pair]), 2, 0, count)


@dataclass(frozen=True)
class _Framing:
    """One call. The signals are [batch, samples], and `line` is the spectrum of a frame."""

    signal: Parts
    batch: Size
    samples: Size
    taps: Parts
    n: int
    hop: int
    line: Line
    scale: float
    dtype: ir.DataType

    @property
    def is_real(self) -> bool:
        return len(self.signal) == 1 and len(self.taps) < 2

    def spectra(self, frames: Parts, taps: Parts, in_pieces: bool) -> Spectrum:
        n, frames = self.n, multiplied(frames, taps) if taps else frames
        columns = [columns_of_pieces(x, n) if in_pieces else op.Transpose(x, perm=[1, 0]) for x in frames]
        if self.is_real:
            return real_columns(columns[0], n, self.scale, self.dtype, self.line.length < n)
        return complex_columns(Spectrum.apart((columns[0], columns[1]), n), n, self.scale, True, self.dtype)


def _by_columns(call: _Framing, finish: Finish | None) -> Parts:
    n, hop, batch, taps, line, dtype = call.n, call.hop, call.batch, call.taps, call.line, call.dtype
    count, block = _frame_count(call.samples, n, hop), block_size(n)
    # Frames are copied in pieces. A frame has `span` of them, and starts `stride` after the frame before it.
    piece = math.gcd(n, hop) if math.gcd(n, hop) >= SHORTEST_PIECE else hop
    in_pieces = n % piece == 0 and piece_for(n, block) < n
    piece = math.gcd(piece, piece_for(n, block)) if in_pieces else piece
    span, stride = -(-n // piece), hop // piece
    made, end = line.finished(finish), count_of([count, stride])
    per_signal = plus(end, span - stride)
    signal = [cut(pad_end(x, 1, -n % piece), 1, 0, count_of([per_signal, piece])) for x in call.signal]
    pieces = [reshape(x, batch, per_signal, piece) for x in signal]

    def whole() -> Parts:
        index = op.Add(op.Unsqueeze(steps_to(end, stride), [1]), arange(span))
        z = call.spectra([_frames(op.Gather(x, index, axis=1), n, piece) for x in pieces], taps, in_pieces=False)
        return [reshape(x, batch, made.length, count, *made.pair) for x in line.results(z, finish, batch, count)]

    def in_blocks() -> Parts:
        # A signal's last block runs on into the next signal. Those frames are cut off at the end.
        joined, total = [op.Reshape(x, [-1, piece]) for x in pieces], count_of([batch, per_signal])
        starts = op.Add(op.Unsqueeze(steps_to(total, per_signal), [1]), steps_to(end, block * stride))
        last, order = ints(plus(total, -1)), stride * np.arange(block)[:, None] + np.arange(span)
        factors = [op.Reshape(w, [span, 1, piece]) for w in taps] if in_pieces else taps

        def step(start: ir.Value) -> Parts:
            index = op.Min(op.Add(start, const(order.T if in_pieces else order)), last)
            frames = [op.Gather(x, index) for x in joined]
            frames = frames if in_pieces else [_frames(x, n, piece) for x in frames]
            return line.results(call.spectra(frames, factors, in_pieces), finish, 1, block)

        results = for_each([op.Reshape(starts, [-1])], INT64, step, [made.length, block, *made.pair], dtype)
        return [_end_to_end(x, batch, count, made, block) for x in results]

    return whole_or_in_blocks(pieces[0], frames_to_block(batch, count), block, whole, in_blocks, dtype)


def _of_any_length(call: _Framing, finish: Finish | None) -> Parts:
    """A stream may send a few frames at a time to a file that takes any number."""
    n, batch, made = call.n, call.batch, call.line.finished(finish)
    few = most_rows(n, False, call.dtype) if call.is_real else 0
    count = over(plus(call.samples, call.hop - n), call.hop)
    total, fixed = count_of([batch, count]), [each for each in (batch, count) if isinstance(each, int)]
    if isinstance(total, int) or not few or not all(0 < each <= few for each in fixed):
        return _by_columns(call, finish)

    def picked(signals: Parts, places: np.ndarray, axis: int) -> Parts:
        """These items of each signal, for as many frames as there are. `places` has the frames along `axis`."""
        index = op.Reshape(cut(const(places, INT32), axis, 0, count), [1, -1])
        index = index if batch == 1 else op.Expand(index, ints(batch, 1))
        return [op.GatherElements(x, index, axis=1) for x in signals]

    def for_few() -> Parts:
        steps = np.arange(few)[:, None]
        (frames,) = picked(call.signal, call.hop * steps + np.arange(n), 0)
        frames = op.Mul(op.Reshape(frames, [-1, n]), call.taps[0]) if call.taps else frames
        z, places, numbers = few_spectra(frames, Line(n, False), made.length, call.scale, True, finish, DOUBLE)
        z = picked([op.Reshape(x, ints(batch, -1)) for x in z], places[:, None] + numbers * steps, 1)
        return [op.Reshape(x, [0, made.length, -1, *made.pair]) for x in z]

    # A signal that is too short takes the other way, which says so.
    are_few = op.Equal(op.Clip(total, const(1), const(few)), total)
    return choose_all("few", are_few, for_few, lambda: _by_columns(call, finish), call.dtype)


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
    hop, length, result_type = hop_length or n // 4, win_length or n, result_type_of(self, window)
    dtype, is_complex = opmath(result_type), context().is_complex("self")
    batched = rank_of(self) - is_complex == 2
    batch, samples = size(self, 0) if batched else 1, size(self, int(batched))
    signal = [x if batched else op.Unsqueeze(x, [0]) for x in unpacked(cast(self, dtype), is_complex)]
    if align_to_window:
        signal = [op.Pad(x, [0, (n - length) // 2] * 2) for x in signal]
        samples = plus(samples, (n - length) // 2 * 2)
    taps = centred_window(window, length, n, dtype) if window is not None or length < n else []
    is_real, scale = len(signal) == 1 and len(taps) < 2, scale_for(n, normalized)
    line = Line(n // 2 + 1 if is_real and onesided is not False else n, True)
    framing = _Framing(signal, batch, samples, taps, n, hop, line, scale, dtype)

    def build(finish: Finish | None) -> Parts:
        results = _of_any_length(framing, finish)
        return results if batched else [op.Squeeze(x, [0]) for x in results]

    return narrow_to(rebuildable(build, [*signal, *taps], True), result_type)
