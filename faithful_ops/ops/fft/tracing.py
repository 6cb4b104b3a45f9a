"""Transforms, windows and frequency grids with a symbolic length.

Given `n` or `s`, torch cuts or pads an FFT's input only if the example's own length is another. The schemas of the
others say `int`, which would fix the length.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from faithful_ops.onnx.graph import has_float64
from faithful_ops.ops.symbolic import has_symbolic_number, is_dynamic, is_symbolic
from faithful_ops.registry import own_op, traced_as


def _fitted(x: Tensor, lengths: Sequence[int], axes: Sequence[int], is_half_spectrum: bool) -> Tensor:
    """x at the lengths that the transform takes, by one padding, which cuts where it is negative."""
    after: list[Any] = [0] * x.ndim
    for i, (length, axis) in enumerate(zip(lengths, axes, strict=False)):
        if is_symbolic(length) or (length > 0 and is_symbolic(x.shape[axis])):
            after[axis] = (length // 2 + 1 if is_half_spectrum and i == len(axes) - 1 else length) - x.shape[axis]
    return torch.constant_pad_nd(x, [n for count in reversed(after) for n in (0, count)]) if is_symbolic(*after) else x


def _enter(name: str, is_half_spectrum: bool) -> None:
    one, two, many = (getattr(torch.fft, f"{name}{ending}") for ending in ("", "2", "n"))

    @traced_as(one, family="fft", when=lambda call: call.n is not None and is_dynamic(call.input))
    def along_one(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
        assert n is not None
        return one(_fitted(input, [n], [dim], is_half_spectrum), n, dim, norm)

    def along_several(original: Callable[..., Tensor], default: Sequence[int] | None) -> None:
        @traced_as(original, family="fft", when=lambda call: call.s is not None and is_dynamic(call.input))
        def transform(input: Tensor, s: Any = None, dim: Any = default, norm: str | None = None) -> Tensor:
            lengths = s if isinstance(s, Sequence) else [s]
            axes = range(-len(lengths), 0) if dim is None else dim if isinstance(dim, Sequence) else [dim]
            return original(_fitted(input, lengths, axes, is_half_spectrum), s, dim, norm)

    along_several(two, (-2, -1))
    along_several(many, None)


for _name in ("fft", "ifft", "rfft", "ihfft", "irfft", "hfft"):
    _enter(_name, is_half_spectrum=_name in ("irfft", "hfft"))


@own_op(
    "istft(Tensor self, int n_fft, int? hop_length, int? win_length, Tensor? window, bool center, "
    "bool normalized, bool? onesided, SymInt? length, bool return_complex) -> Tensor",
    eager=torch.istft,
)
def _traced_istft(spectrum: Tensor, n_fft: int, hop_length: int | None, *args: Any) -> Tensor:
    win_length, window, center, _, onesided, length, return_complex = args
    hop, taps = n_fft // 4 if hop_length is None else hop_length, n_fft if win_length is None else win_length
    torch._check(spectrum.is_complex() and spectrum.ndim in (2, 3), lambda: "istft: input must be complex, 2-D or 3-D")
    onesided = spectrum.shape[-2] != n_fft if onesided is None else onesided
    bins = n_fft // 2 + 1 if onesided else n_fft
    torch._check(spectrum.shape[-2] == bins, lambda: f"istft: input must have {bins} frequency bins")
    torch._check(0 < hop <= taps <= n_fft, lambda: "istft: expected 0 < hop_length <= win_length <= n_fft")
    torch._check(window is None or window.shape == (taps,), lambda: "istft: window must be win_length long")
    torch._check(not (return_complex and onesided), lambda: "istft: return_complex needs a two-sided input")
    dtype = torch.promote_types(spectrum.dtype, spectrum.dtype if window is None else window.dtype)
    if length is None:
        length = n_fft + hop * (spectrum.shape[-1] - 1) - (n_fft // 2 * 2 if center else 0)
    return spectrum.new_empty((*spectrum.shape[:-2], length), dtype=dtype if return_complex else dtype.to_real())


@traced_as(torch.istft, family="fft")
def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """torch's own tracing fixes `length`, fails on an odd n_fft, and takes time for each of n_fft's bins."""
    arguments = n_fft, hop_length, win_length, window, center, normalized, onesided, length, return_complex
    return torch.ops.faithful_ops.istft(input, *arguments)


def _frequencies(onesided: bool) -> Callable[..., Tensor]:
    def grid(n: int, d: float = 1.0, *, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
        k = torch.arange(n // 2 + 1 if onesided else n, device=device)
        k = k if onesided else torch.where(2 * k < n, k, k - n)
        return k.to(dtype or torch.get_default_dtype()) * (1.0 / (n * d))

    return grid


def _window(shape: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`shape` gives the window's values at positions from 0 to 1."""

    def window(window_length: int, periodic: bool = True, *args: float, **kwargs: Any) -> Tensor:
        wide = torch.float64 if has_float64() else torch.float32
        k = torch.arange(window_length, dtype=wide, device=kwargs.get("device"))
        span = torch.full_like(k, window_length if periodic else window_length - 1)
        values = shape(k / span, *args, **{name: kwargs[name] for name in ("alpha", "beta") if name in kwargs})
        values = torch.where(span > int(periodic), values, 1.0)
        return values.to(kwargs.get("dtype") or torch.get_default_dtype())

    return window


def _cos_of_turns(t: Tensor) -> Tensor:
    """By the sine, since a target may lack a float64 Cos."""
    return torch.sin(2 * math.pi * (t + 0.25))


def _hamming(t: Tensor, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return alpha - beta * _cos_of_turns(t)


def _kaiser(t: Tensor, beta: float = 12.0) -> Tensor:
    """I0 by its power series, whose terms are all positive, and negligible after the first beta + 12."""
    quarter_square, total, peak = beta**2 * t * (1 - t), torch.ones_like(t), 1.0
    for k in range(math.ceil(abs(beta)) + 12, 0, -1):
        total, peak = 1 + total * quarter_square / k**2, 1 + peak * (beta / 2 / k) ** 2
    return total / peak


_SYMBOLIC_FORMS: dict[Any, Callable[..., Tensor]] = {
    torch.fft.fftfreq: _frequencies(onesided=False),
    torch.fft.rfftfreq: _frequencies(onesided=True),
    torch.hann_window: _window(lambda t: _hamming(t, 0.5, 0.5)),
    torch.hamming_window: _window(_hamming),
    torch.blackman_window: _window(lambda t: _hamming(t, 0.42, 0.5) + 0.08 * _cos_of_turns(2 * t)),
    torch.bartlett_window: _window(lambda t: 1 - (2 * t - 1).abs()),
    torch.kaiser_window: _window(_kaiser),
}


for _original, _form in _SYMBOLIC_FORMS.items():
    traced_as(_original, family="fft", when=has_symbolic_number)(_form)
