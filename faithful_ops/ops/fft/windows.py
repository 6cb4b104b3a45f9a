"""Windows and frequency grids of a static length."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from faithful_ops.onnx.graph import FLOAT, TORCH_TYPES, const, eager_type
from faithful_ops.ops.entries import shorthand
from faithful_ops.registry import kernel

_FIXES = "no translation, other coefficients or float32 values, depending on the overload"
_BOUND = "exact: eager's own values, as a constant"
_window_kernel = shorthand(kernel, family="fft", fixes=_FIXES, bound=_BOUND, takes_half=True)


def _eager_constant(make: Callable[..., torch.Tensor], args: Sequence[Any], options: dict[str, Any]) -> ir.Value:
    dtype = ir.DataType(asked) if (asked := options.get("dtype", -1)) > 0 else eager_type() or FLOAT
    return const(make(*args, dtype=TORCH_TYPES[dtype], device="cpu").double().numpy(), dtype)


@_window_kernel("hann_window hann_window.periodic")
def aten_hann_window(*args: Any, **options: Any) -> ir.Value:
    """hann_window.periodic(int window_length, bool periodic, *, ScalarType? dtype=None, ...) -> Tensor"""
    return _eager_constant(torch.hann_window, args, options)


@_window_kernel(
    "hamming_window hamming_window.periodic hamming_window.periodic_alpha hamming_window.periodic_alpha_beta"
)
def aten_hamming_window(*args: Any, **options: Any) -> ir.Value:
    """hamming_window.periodic_alpha_beta(int window_length, bool periodic, float alpha, float beta, *, ...)"""
    return _eager_constant(torch.hamming_window, args, options)


@_window_kernel("blackman_window blackman_window.periodic")
def aten_blackman_window(*args: Any, **options: Any) -> ir.Value:
    """blackman_window.periodic(int window_length, bool periodic, *, ScalarType? dtype=None, ...) -> Tensor"""
    return _eager_constant(torch.blackman_window, args, options)


@_window_kernel("bartlett_window bartlett_window.periodic")
def aten_bartlett_window(*args: Any, **options: Any) -> ir.Value:
    """bartlett_window.periodic(int window_length, bool periodic, *, ScalarType? dtype=None, ...) -> Tensor"""
    return _eager_constant(torch.bartlett_window, args, options)


@_window_kernel("kaiser_window kaiser_window.periodic kaiser_window.beta")
def aten_kaiser_window(*args: Any, **options: Any) -> ir.Value:
    """kaiser_window.beta(int window_length, bool periodic, float beta, *, ScalarType? dtype=None, ...)"""
    return _eager_constant(torch.kaiser_window, args, options)


@_window_kernel("fft_fftfreq")
def aten_fft_fftfreq(*args: Any, **options: Any) -> ir.Value:
    """fft_fftfreq(int n, float d=1.0, *, ScalarType? dtype=None, ...) -> Tensor"""
    return _eager_constant(torch.fft.fftfreq, args, options)


@_window_kernel("fft_rfftfreq")
def aten_fft_rfftfreq(*args: Any, **options: Any) -> ir.Value:
    """fft_rfftfreq(int n, float d=1.0, *, ScalarType? dtype=None, ...) -> Tensor"""
    return _eager_constant(torch.fft.rfftfreq, args, options)
