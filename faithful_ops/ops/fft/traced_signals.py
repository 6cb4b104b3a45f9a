"""`istft`, windows and frequency grids with a symbolic length. Their schemas say `int`, which would fix it."""

import math
from collections.abc import Callable
from typing import Any

import torch

from faithful_ops.onnx.graph import has_float64
from faithful_ops.ops.symbolic import has_symbolic_number
from faithful_ops.registry import own_op, traced_as


@own_op(
    "istft(Tensor self, int n_fft, int? hop_length, int? win_length, Tensor? window, bool center, "
    "bool normalized, bool? onesided, SymInt? length, bool return_complex) -> Tensor",
    eager=torch.istft,
)
def _traced_istft(spectrum: torch.Tensor, n_fft: int, hop_length: int | None, *args: Any) -> torch.Tensor:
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
    input: torch.Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: torch.Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> torch.Tensor:
    """torch's own tracing fixes `length`, fails on an odd n_fft, and takes time for each of n_fft's bins."""
    arguments = n_fft, hop_length, win_length, window, center, normalized, onesided, length, return_complex
    return torch.ops.faithful_ops.istft(input, *arguments)


def _frequencies(onesided: bool) -> Callable[..., torch.Tensor]:
    def grid(n: int, d: float = 1.0, *, dtype: Any = None, device: Any = None, **_: Any) -> torch.Tensor:
        k = torch.arange(n // 2 + 1 if onesided else n, device=device)
        k = k if onesided else torch.where(2 * k < n, k, k - n)
        return k.to(dtype or torch.get_default_dtype()) * (1.0 / (n * d))

    return grid


def _window(shape: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """`shape` gives the window's values at positions from 0 to 1."""

    def window(window_length: int, periodic: bool = True, *args: float, **kwargs: Any) -> torch.Tensor:
        wide = torch.float64 if has_float64() else torch.float32
        k = torch.arange(window_length, dtype=wide, device=kwargs.get("device"))
        span = torch.full_like(k, window_length if periodic else window_length - 1)
        values = shape(k / span, *args, **{name: kwargs[name] for name in ("alpha", "beta") if name in kwargs})
        values = torch.where(span > int(periodic), values, 1.0)
        return values.to(kwargs.get("dtype") or torch.get_default_dtype())

    return window


def _cos_of_turns(t: torch.Tensor) -> torch.Tensor:
    """By the sine, since a target may lack a float64 Cos."""
    return torch.sin(2 * math.pi * (t + 0.25))


def _hamming(t: torch.Tensor, alpha: float = 0.54, beta: float = 0.46) -> torch.Tensor:
    return alpha - beta * _cos_of_turns(t)


def _kaiser(t: torch.Tensor, beta: float = 12.0) -> torch.Tensor:
    """I0 by its power series, whose terms are all positive, and negligible after the first beta + 12."""
    quarter_square, total, peak = beta**2 * t * (1 - t), torch.ones_like(t), 1.0
    for k in range(math.ceil(abs(beta)) + 12, 0, -1):
        total, peak = 1 + total * quarter_square / k**2, 1 + peak * (beta / 2 / k) ** 2
    return total / peak


_SYMBOLIC_FORMS: dict[Any, Callable[..., torch.Tensor]] = {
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
