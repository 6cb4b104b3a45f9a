"""A few short transforms, whose time goes with the number of nodes and of products, and not with the arithmetic.

Each row is one matrix, and is multiplied from the left, by the twiddles, and from the right. In float64, which no
runtime rounds, that needs no probe.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.graph import FLOAT, INT32, const, op
from faithful_ops.onnx.products import needs_a_probe, product
from faithful_ops.onnx.sizes import Size, ints
from faithful_ops.ops.fft.matrices import roots
from faithful_ops.ops.fft.parts import Finish, Parts
from faithful_ops.ops.fft.transposes import Line

_MOST_NUMBERS, _WIDEST = 2048, 32


def layer_free_product(a: ir.Value, b: ir.Value) -> ir.Value:
    """A dynamic quantiser would take a MatMul with a constant on its right for a layer. It leaves this alone."""
    return op.Gemm(a, b, beta=0.0)


def _width(n: int) -> int | None:
    """The columns of a row's matrix. An even length needs an even number, for its Nyquist bin to be exactly real."""
    widths = [k for k in range(2 + n % 2, _WIDEST + 1, 2) if n % k == 0 and k <= n // k <= 2 * _WIDEST]
    return min(widths, key=lambda k: k + n / k, default=None)


def most_rows(n: int, is_complex: bool, dtype: ir.DataType) -> int:
    """Up to how many rows this way is the quickest. It is 0 if the way is not open."""
    is_open = needs_a_probe(dtype) and _width(n) is not None
    return _MOST_NUMBERS // (n * (1 + is_complex)) if is_open else 0


@dataclass(frozen=True)
class _Factors:
    """A complex product is four real ones, each with a row of `left` and of `twiddles`. `right` adds them up."""

    left: np.ndarray
    twiddles: np.ndarray
    right: np.ndarray
    """Complex. A row of results has a slot for each of its columns, and not every slot is a wanted bin."""
    slots: np.ndarray
    """That of each bin."""

    @property
    def slot_count(self) -> int:
        return len(self.left) // 4 * self.right.shape[1]

    @property
    def interleaved(self) -> np.ndarray:
        return np.stack([self.right.real, self.right.imag], -1).reshape(len(self.right), -1)


def _factors(given: Line, bins: int, scale: float, forward: bool) -> _Factors:
    n, sign = given.length, 1 if forward else -1
    width = _width(n)
    assert width is not None
    height, k = n // width, np.arange(bins)
    # Of a real signal, a bin in the lower half of the matrix is read from its mirror image.
    is_mirrored = (k % height > height // 2) & (not given.is_complex)
    column, row = np.divmod(np.where(is_mirrored, n - k, k), height)
    kinds, place = np.unique(2 * column + is_mirrored, return_inverse=True)
    rows = np.arange(row.max() + 1)[:, None]
    j, part = np.divmod(np.arange(given.numbers // height), 1 + given.is_complex)
    left, twiddles = roots(sign * rows * np.arange(height), height) * scale, roots(sign * rows * j, n)
    right = roots(sign * j[:, None] * (kinds // 2), width) * np.where(part, 1j, 1)[:, None]
    right = np.concatenate([right, -right, 1j * right, 1j * right])
    return _Factors(
        np.stack([left.real, left.imag, left.real, left.imag], 1).reshape(-1, height),
        np.stack([twiddles.real, twiddles.imag, twiddles.imag, twiddles.real], 1).reshape(-1, len(j)),
        np.where(kinds % 2, right.conj(), right),
        row * len(kinds) + place,
    )


def _in(dtype: ir.DataType, x: ir.Value) -> ir.Value:
    return x if dtype == FLOAT else op.Cast(x, to=dtype)


def _back_from(dtype: ir.DataType, x: ir.Value) -> ir.Value:
    return x if dtype == FLOAT else op.Cast(x, to=FLOAT)


def few_spectra(
    x: ir.Value, given: Line, bins: int, scale: float, forward: bool, finish: Finish | None, dtype: ir.DataType
) -> tuple[Parts, np.ndarray, int]:
    """The first bins of each line of a float32 x, computed in `dtype`, in an order of their own.

    With them come their places among a line's numbers, as [bins, parts], and how many numbers a line has.
    """
    by, parts = _factors(given, bins, scale, forward), 1 if finish else 2
    y = op.Reshape(_in(dtype, x), [-1, by.left.shape[1], by.twiddles.shape[1]])
    y = op.Mul(product(const(by.left, dtype), y, dtype), const(by.twiddles, dtype))
    y, rights = op.Reshape(y, [-1, len(by.right)]), [by.right.real, by.right.imag] if finish else [by.interleaved]
    z = [_back_from(dtype, product(y, const(right, dtype), dtype, layer_free_product)) for right in rights]
    return finish(*z) if finish else z, parts * by.slots[:, None] + np.arange(parts), parts * by.slot_count


def _is_one(rows: Size) -> bool:
    return isinstance(rows, int) and rows == 1


def picked(x: ir.Value, places: np.ndarray, rows: Size) -> ir.Value:
    """The same items of each row of a matrix. A single row comes as a vector."""
    index = const(places.ravel(), INT32)
    if _is_one(rows):
        return op.GatherElements(x, index)
    # An Expand to a fixed size would be stored whole.
    if isinstance(rows, int):
        return op.Gather(x, index, axis=1)
    return op.GatherElements(x, op.Expand(index, ints(rows, 1)), axis=1)


def few_signals(held: Parts, n: int, scale: float, rows: Size, dtype: ir.DataType) -> ir.Value:
    """The real signal of each half spectrum, by the same steps backwards. The result still needs its shape."""
    k = np.arange(bins := n // 2 + 1)
    by, has_mirror = _factors(Line(n, False), bins, scale, True), 2 * k % n != 0
    # The imaginary parts of the DC and Nyquist bins are ignored. Like spare slots, they read a real part, at no weight.
    weights, sources = np.zeros((by.slot_count, 2)), np.zeros((by.slot_count, 2), int)
    weights[by.slots] = np.stack([1 + has_mirror, 2 * has_mirror], 1)
    sources[by.slots] = np.stack([2 * k, 2 * k + has_mirror] if len(held) == 1 else [k, k + bins * has_mirror], 1)
    flat = [op.Reshape(x, [-1] if _is_one(rows) else [-1, 2 * bins // len(held)]) for x in held]
    z = picked(op.Concat(*flat, axis=int(not _is_one(rows))) if len(flat) == 2 else flat[0], sources, rows)
    z = op.Reshape(op.Mul(z, const(weights.ravel(), FLOAT)), [-1, by.interleaved.shape[1]])
    y = product(_in(dtype, z), const(by.interleaved.T, dtype), dtype, layer_free_product)
    y = op.Mul(op.Reshape(y, [-1, *by.twiddles.shape]), const(by.twiddles, dtype))
    return _back_from(dtype, product(const(by.left.T, dtype), y, dtype))
