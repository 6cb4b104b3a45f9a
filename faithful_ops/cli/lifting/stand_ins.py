"""What a lifted kernel gets in the place of our definitions of the same names, which need torch or our exporter."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.onnx_types import TensorType

from faithful_ops.onnx.graph import BOOL, FLOAT, INT64, const, dtype_of, node_of, op, rank_of
from faithful_ops.registry import Call

__all__ = ["Call", "Sequence", "TensorType", "op"]  # The code that lifting writes has these names.


class RefusedError(ValueError):
    """A call that cannot be exported faithfully."""

    def __init__(self, cause: str, way_out: str) -> None:
        super().__init__(f"{cause}; {way_out}")


def promoted_type(a: Any, b: Any, to_float: bool) -> ir.DataType:
    """The higher kind of number wins. Within a kind, a tensor with axes goes before a scalar, and then the wider."""

    def precedence(x: Any) -> tuple[int, int, int, ir.DataType]:
        is_tensor = isinstance(x, ir.Value)
        dtype = dtype_of(x) if is_tensor else {bool: BOOL, int: INT64}.get(type(x), FLOAT)
        kind = 2 if dtype.is_floating_point() else int(dtype != BOOL)
        return kind, 1 + min(rank_of(x), 1) if is_tensor else 0, dtype.bitwidth, dtype

    result = max(precedence(a), precedence(b))[-1]
    return FLOAT if to_float and not result.is_floating_point() else result


def with_results(first: ir.Value, count: int) -> list[ir.Value]:
    """A node with a subgraph is made with one output, however many the subgraph has."""
    node = node_of(first)
    node.resize_outputs(count)
    # Left alone, those in a subgraph would get names that the graph around it gives out too.
    for index, output in enumerate(node.outputs[1:], 1):
        output.name = first.name and f"{first.name}_{index}"
    return list(node.outputs)


def _float_constant(values: np.ndarray, options: dict[str, Any]) -> ir.Value:
    asked = options.get("dtype", -1)
    return const(values, ir.DataType(asked) if asked > 0 else FLOAT)


def _window_of(shape: Any, length: int, periodic: bool, options: dict[str, Any]) -> ir.Value:
    """`shape` gives the window's values at positions from 0 to 1."""
    values = shape(np.arange(length) / (length if periodic else length - 1)) if length > 1 else np.ones(length)
    return _float_constant(values, options)


def aten_hann_window(window_length: int, periodic: bool = True, **options: Any) -> ir.Value:
    """hann_window.periodic(int window_length, bool periodic, *, ScalarType? dtype=None, ...) -> Tensor"""
    return _window_of(lambda t: np.sin(np.pi * t) ** 2, window_length, periodic, options)


def aten_hamming_window(
    window_length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Any
) -> ir.Value:
    """hamming_window.periodic_alpha_beta(int window_length, bool periodic, float alpha, float beta, *, ...)"""
    return _window_of(lambda t: alpha - beta * np.cos(2 * np.pi * t), window_length, periodic, options)


def aten_blackman_window(window_length: int, periodic: bool = True, **options: Any) -> ir.Value:
    """blackman_window.periodic(int window_length, bool periodic, *, ScalarType? dtype=None, ...) -> Tensor"""

    def shape(t: np.ndarray) -> np.ndarray:
        return 0.42 - 0.5 * np.cos(2 * np.pi * t) + 0.08 * np.cos(4 * np.pi * t)

    return _window_of(shape, window_length, periodic, options)


def aten_bartlett_window(window_length: int, periodic: bool = True, **options: Any) -> ir.Value:
    """bartlett_window.periodic(int window_length, bool periodic, *, ScalarType? dtype=None, ...) -> Tensor"""
    return _window_of(lambda t: 1 - abs(2 * t - 1), window_length, periodic, options)


def aten_kaiser_window(window_length: int, periodic: bool = True, beta: float = 12.0, **options: Any) -> ir.Value:
    """kaiser_window.beta(int window_length, bool periodic, float beta, *, ScalarType? dtype=None, ...)"""
    return _window_of(lambda t: np.i0(2 * beta * np.sqrt(t - t * t)) / np.i0(beta), window_length, periodic, options)


def aten_fft_fftfreq(n: int, d: float = 1.0, **options: Any) -> ir.Value:
    """fft_fftfreq(int n, float d=1.0, *, ScalarType? dtype=None, ...) -> Tensor"""
    return _float_constant(np.fft.fftfreq(n, d), options)


def aten_fft_rfftfreq(n: int, d: float = 1.0, **options: Any) -> ir.Value:
    """fft_rfftfreq(int n, float d=1.0, *, ScalarType? dtype=None, ...) -> Tensor"""
    return _float_constant(np.fft.rfftfreq(n, d), options)
