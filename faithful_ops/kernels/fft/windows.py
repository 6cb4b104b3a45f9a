"""Windows and frequency grids of a static length, and the roll under fftshift."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from faithful_ops.kernels.catalogue import kernel
from faithful_ops.kernels.graph import FLOAT, TORCH_TYPES, Size, const, cut, ints, op, rank_of, reshape, size


def _window_kernel(name: str, *overloads: str) -> Callable[[Callable[..., ir.Value]], Callable[..., ir.Value]]:
    return kernel(
        *(f"aten::{name}{overload}" for overload in ("", *overloads)),
        family="fft",
        fixes="no translation, other coefficients or float32 values, depending on the overload",
        bound="exact: eager's own values, as a constant",
        widens=True,
    )


def _eager_constant(
    make: Callable[..., torch.Tensor], args: Sequence[Any], result_type: int, options: dict[str, Any]
) -> ir.Value:
    onnx_type = ir.DataType(next(t for t in (options.get("dtype", -1), result_type, FLOAT) if t > 0))
    return const(make(*args, dtype=TORCH_TYPES[onnx_type], device="cpu").double().numpy(), onnx_type)


@_window_kernel("hann_window", ".periodic")
def aten_hann_window(*args: Any, result_type: int = -1, **options: Any) -> ir.Value:
    """hann_window.periodic(int window_length, bool periodic, *, ScalarType? dtype=None, ...) -> Tensor"""
    return _eager_constant(torch.hann_window, args, result_type, options)


@_window_kernel("hamming_window", ".periodic", ".periodic_alpha", ".periodic_alpha_beta")
def aten_hamming_window(*args: Any, result_type: int = -1, **options: Any) -> ir.Value:
    """hamming_window.periodic_alpha_beta(int window_length, bool periodic, float alpha, float beta, *, ...)"""
    return _eager_constant(torch.hamming_window, args, result_type, options)


@_window_kernel("blackman_window", ".periodic")
def aten_blackman_window(*args: Any, result_type: int = -1, **options: Any) -> ir.Value:
    """blackman_window.periodic(int window_length, bool periodic, *, ScalarType? dtype=None, ...) -> Tensor"""
    return _eager_constant(torch.blackman_window, args, result_type, options)


@_window_kernel("bartlett_window", ".periodic")
def aten_bartlett_window(*args: Any, result_type: int = -1, **options: Any) -> ir.Value:
    """bartlett_window.periodic(int window_length, bool periodic, *, ScalarType? dtype=None, ...) -> Tensor"""
    return _eager_constant(torch.bartlett_window, args, result_type, options)


@_window_kernel("kaiser_window", ".periodic", ".beta")
def aten_kaiser_window(*args: Any, result_type: int = -1, **options: Any) -> ir.Value:
    """kaiser_window.beta(int window_length, bool periodic, float beta, *, ScalarType? dtype=None, ...)"""
    return _eager_constant(torch.kaiser_window, args, result_type, options)


@_window_kernel("fft_fftfreq")
def aten_fft_fftfreq(*args: Any, result_type: int = -1, **options: Any) -> ir.Value:
    """fft_fftfreq(int n, float d=1.0, *, ScalarType? dtype=None, ...) -> Tensor"""
    return _eager_constant(torch.fft.fftfreq, args, result_type, options)


@_window_kernel("fft_rfftfreq")
def aten_fft_rfftfreq(*args: Any, result_type: int = -1, **options: Any) -> ir.Value:
    """fft_rfftfreq(int n, float d=1.0, *, ScalarType? dtype=None, ...) -> Tensor"""
    return _eager_constant(torch.fft.rfftfreq, args, result_type, options)


def _rolled(x: ir.Value, axis: int, shift: Size, length: Size) -> ir.Value:
    if isinstance(shift, int) and isinstance(length, int):
        split: Size = -shift % max(length, 1)
    else:
        split = op.Mod(op.Neg(ints(shift)), op.Max(ints(length), const([1])))
    return op.Concat(cut(x, axis, split), cut(x, axis, 0, split), axis=axis)


@kernel(
    "aten::roll",
    family="fft",
    fixes="fftshift fails on a dynamic size, and a shift longer than the axis is wrong",
    bound="exact",
    inputs=("real", "complex"),
)
def aten_roll(
    self: ir.Value, shifts: Sequence[Size], dims: Sequence[int] = (), *, complex_inputs: Sequence[str] = ()
) -> ir.Value:
    """roll(Tensor self, SymInt[1] shifts, int[1] dims=[]) -> Tensor"""
    rank = rank_of(self) - len(complex_inputs)
    if not dims or rank == 0:
        flat = op.Reshape(self, [-1, 2] if complex_inputs else [-1])
        return reshape(_rolled(flat, 0, shifts[0], size(flat, 0)), op.Shape(self))
    result = self
    for shift, dim in zip(shifts, dims, strict=True):
        result = _rolled(result, dim % rank, shift, size(self, dim % rank))
    return result
