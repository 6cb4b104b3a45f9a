"""The reference forms of the three FFTs and of stft: ONNX's own DFT, in float64."""
# mypy: disable-error-code="arg-type,assignment,attr-defined,index,misc,return-value,type-var,union-attr"

from __future__ import annotations

from collections.abc import Sequence

from onnxscript import DOUBLE, INT64, ir
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat
from onnxscript.onnx_opset import opset18 as op

from faithful_ops.ops.reference_forms import reference_form

_FIXES = "float32 results are off by up to 1e-3 where the length is no power of two"
_BOUND = "one rounding, after the error of the runtime's float64 DFT"


def _dft(z: DOUBLE, axis: int, normalization: int, forward: bool, onesided: bool) -> DOUBLE:
    """The transform along one axis. The last axis holds a real part, or both parts.

    It takes float64, since a runtime's float32 DFT can lose half of the digits.
    A normalization of 1 divides by the root of the length, and one of 2 by the length.
    """
    length = op.Cast(op.Shape(z, start=axis, end=axis + 1), to=DOUBLE.dtype)
    # DFT keeps the first axis for a batch, and divides its inverse by the length.
    z = op.DFT(op.Unsqueeze(z, [0]), axis=axis + 1, inverse=not forward, onesided=onesided)
    z = op.Squeeze(z, [0])
    if not forward:
        z = op.Mul(z, length)
    if normalization:
        z = op.Div(z, op.Sqrt(length) if normalization == 1 else length)
    return z


@reference_form("aten::_fft_c2c", fixes=_FIXES, bound=_BOUND, is_complex=True)
def aten__fft_c2c(
    self: TFloat,
    dim: Sequence[int],
    normalization: int,
    forward: bool,
) -> TFloat:
    """_fft_c2c(Tensor self, SymInt[] dim, int normalization, bool forward) -> Tensor"""

    rank = len(self.shape) - 1
    z = op.Cast(self, to=DOUBLE.dtype)
    for axis in dim:
        z = _dft(z, axis % rank, normalization, forward, onesided=False)
    return op.Cast(z, to=self.dtype)


@reference_form("aten::_fft_r2c", fixes=_FIXES, bound=_BOUND)
def aten__fft_r2c(
    self: TFloat,
    dim: Sequence[int],
    normalization: int,
    onesided: bool,
) -> TFloat:
    """_fft_r2c(Tensor self, int[] dim, int normalization, bool onesided) -> Tensor"""

    *others, last = (axis % len(self.shape) for axis in dim)
    z = op.Unsqueeze(op.Cast(self, to=DOUBLE.dtype), [-1])
    z = _dft(z, last, normalization, forward=True, onesided=onesided)
    for axis in others:
        z = _dft(z, axis, normalization, forward=True, onesided=False)
    return op.Cast(z, to=self.dtype)


@reference_form("aten::_fft_c2r", fixes=_FIXES, bound=_BOUND, is_complex=True)
def aten__fft_c2r(
    self: TFloat,
    dim: Sequence[int],
    normalization: int,
    last_dim_size: INT64,
) -> TFloat:
    """_fft_c2r(Tensor self, int[] dim, int normalization, SymInt last_dim_size) -> Tensor"""

    rank = len(self.shape) - 1
    *others, last = (axis % rank for axis in dim)
    z = op.Cast(self, to=DOUBLE.dtype)
    for axis in others:
        z = _dft(z, axis, normalization, forward=False, onesided=False)

    # In the spectrum of a real signal, bin n - k is the conjugate of bin k.
    n = op.Squeeze(last_dim_size)
    k = op.Range(0, n, 1)
    mirror = op.Sub(n, k)
    z = op.Gather(z, op.Min(k, mirror), axis=last)
    real, imag = op.Split(z, axis=-1, num_outputs=2)
    # Bins 0 and n / 2 are their own conjugates, so their imaginary parts are not read.
    side = op.Reshape(op.Sign(op.Mul(k, op.Sub(mirror, k))), [-1] + [1] * (rank - last))
    side = op.Cast(side, to=DOUBLE.dtype)
    imag = op.Where(op.Cast(side, to=ir.DataType.BOOL), op.Mul(imag, side), side)

    z = op.Concat(real, imag, axis=-1)
    z = _dft(z, last, normalization, forward=False, onesided=False)
    return op.Cast(op.Gather(z, 0, axis=-1), to=self.dtype)


def _stft(
    self: TFloat,
    is_complex: bool,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: TFloat | None,
    normalized: bool,
    onesided: bool | None,
    align_to_window: bool | None,
) -> TFloat:
    """Cut the signal into frames, multiply each by the window, and transform it."""
    win_length = win_length or n_fft
    margin = (n_fft - win_length) // 2
    if window is None:
        window = op.Constant(value=ir.tensor([1.0] * win_length, dtype=self.dtype))
        window.dtype, window.shape = self.dtype, ir.Shape([win_length])
    window_is_complex = len(window.shape) == 2
    axis = len(self.shape) - 1 - is_complex

    signal = op.Cast(self, to=DOUBLE.dtype)
    if not is_complex:
        signal = op.Unsqueeze(signal, [-1])
    if align_to_window:
        signal = op.Pad(signal, [margin, margin], None, [axis])
    # There is always one frame, so the Gather fails on a signal that is too short.
    samples = op.Squeeze(op.Shape(signal, start=axis, end=axis + 1))
    end = op.Max(op.Sub(samples, n_fft - 1), 1)
    starts = op.Range(0, end, hop_length or n_fft // 4)
    places = op.Add(op.Unsqueeze(op.Range(0, n_fft, 1), [1]), starts)
    frames = op.Gather(signal, places, axis=axis)  # [..., n_fft, frames, parts]

    taps = op.Reshape(op.Cast(window, to=DOUBLE.dtype), [win_length, 1, -1])
    taps = op.Pad(taps, [margin, n_fft - win_length - margin], None, [0])
    if is_complex and window_is_complex:
        a, b = op.Split(frames, axis=-1, num_outputs=2)
        c, d = op.Split(taps, axis=-1, num_outputs=2)
        real, imag = op.Sub(op.Mul(a, c), op.Mul(b, d)), op.Add(op.Mul(a, d), op.Mul(b, c))
        frames = op.Concat(real, imag, axis=-1)
    else:
        frames = op.Mul(frames, taps)

    if onesided is None:
        onesided = not (is_complex or window_is_complex)
    spectra = _dft(frames, axis, int(normalized), forward=True, onesided=onesided)
    return op.Cast(spectra, to=max(self.dtype, window.dtype, key=lambda x: x.bitwidth))


@reference_form("aten::stft", fixes=_FIXES, bound=_BOUND)
def aten_stft(
    self: TFloat,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: TFloat | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> TFloat:
    """stft(Tensor self, int n_fft, int? hop_length=None, int? win_length=None,
    Tensor? window=None, bool normalized=False, bool? onesided=None,
    bool? return_complex=None, bool? align_to_window=None) -> Tensor
    """

    options = hop_length, win_length, window, normalized, onesided, align_to_window
    return _stft(self, False, n_fft, *options)


@reference_form("aten::stft", fixes="a complex signal or window does not export", bound=_BOUND, is_complex=True)
def aten_stft_complex(
    self: TFloat,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: TFloat | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> TFloat:
    """stft, where the signal or the window is complex."""

    is_complex = True
    if window is not None and len(window.shape) == 2:
        # Beside a complex window, only its shape tells whether the signal is complex too.
        is_complex = len(self.shape) > 1 and self.shape[-1] == 2
        if is_complex and len(self.shape) == 2 and (n_fft <= 2 or align_to_window):
            raise NotImplementedError("stft: this may be a batch of real signals of 2 samples")
    options = hop_length, win_length, window, normalized, onesided, align_to_window
    return _stft(self, is_complex, n_fft, *options)
