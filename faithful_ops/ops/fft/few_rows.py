"""A few short transforms, whose time goes with the number of nodes and of products, and not with the arithmetic.

Each row is one matrix, and is multiplied from the left, by the twiddles, and from the right. That is done in float64,
which no runtime rounds, so it needs no probe.
"""

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.graph import DOUBLE, FLOAT, const, op
from faithful_ops.onnx.products import needs_a_probe, product
from faithful_ops.ops.fft.matrices import roots
from faithful_ops.ops.fft.parts import Finish, Parts
from faithful_ops.ops.fft.transposes import Line

_LONGEST, _MOST_NUMBERS, _WIDEST = 1024, 2048, 32


def layer_free_product(a: ir.Value, b: ir.Value) -> ir.Value:
    """A dynamic quantiser would take a MatMul with a constant on its right for a layer. It leaves this alone."""
    return op.Gemm(a, b, beta=0.0)


def _width(n: int) -> int | None:
    """The columns of a row's matrix. An even length needs an even number, for its Nyquist bin to be exactly real."""
    widths = [k for k in range(2 + n % 2, _WIDEST + 1, 2) if n % k == 0 and k <= n // k <= 2 * _WIDEST]
    return min(widths, key=lambda k: k + n / k, default=None)


def most_rows(n: int, is_complex: bool, dtype: ir.DataType) -> int:
    """Up to how many rows this way is the quickest. It is 0 if the way is not open."""
    is_open = n <= _LONGEST and needs_a_probe(dtype) and _width(n) is not None
    return _MOST_NUMBERS // (n * (1 + is_complex)) if is_open else 0


def few_spectra(
    x: ir.Value, given: Line, bins: int, scale: float, forward: bool, finish: Finish | None
) -> tuple[Parts, np.ndarray, int]:
    """The first bins of each line of x, in an order of their own.

    With them come their places among a line's numbers, as [bins, parts], and how many numbers a line has.
    """
    n, sign = given.length, 1 if forward else -1
    width = _width(n)
    assert width is not None
    height, k = n // width, np.arange(bins)
    # Of a real signal, a bin in the lower half of the matrix is read from its mirror image.
    is_mirrored = (k % height > height // 2) & (not given.is_complex)
    column, row = np.divmod(np.where(is_mirrored, n - k, k), height)
    kinds, place = np.unique(2 * column + is_mirrored, return_inverse=True)
    rows, parts = np.arange(row.max() + 1)[:, None], 1 if finish else 2
    j, part = np.divmod(np.arange(given.numbers // height), 1 + given.is_complex)

    left, twiddles = roots(sign * rows * np.arange(height), height) * scale, roots(sign * rows * j, n)
    right = roots(sign * j[:, None] * (kinds // 2), width) * np.where(part, 1j, 1)[:, None]
    # A complex product is four real ones. The right factor adds them up.
    left = np.stack([left.real, left.imag, left.real, left.imag], 1).reshape(-1, height)
    twiddles = np.stack([twiddles.real, twiddles.imag, twiddles.imag, twiddles.real], 1).reshape(len(left), -1)
    right = np.concatenate([right, -right, 1j * right, 1j * right])
    right = np.where(kinds % 2, right.conj(), right)

    y = product(const(left, DOUBLE), op.Reshape(op.Cast(x, to=DOUBLE), [-1, height, len(j)]), DOUBLE)
    y = op.Reshape(op.Mul(y, const(twiddles, DOUBLE)), [-1, len(right)])
    factors = [right.real, right.imag] if finish else [np.stack([right.real, right.imag], -1).reshape(len(right), -1)]
    z = [op.Cast(product(y, const(factor, DOUBLE), DOUBLE, layer_free_product), to=FLOAT) for factor in factors]
    places = parts * (row * len(kinds) + place)[:, None] + np.arange(parts)
    return finish(*z) if finish else z, places, parts * len(rows) * len(kinds)
