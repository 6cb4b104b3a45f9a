"""A transform along one axis of a tensor: the choice of form, and the moves to and from columns.

Two kinds of Transpose are fast, that of a matrix and that of large blocks, so only those are
used. A complex tensor has a last axis of 2, which `sizes` and `axis` do not count.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from faithful_ops.context import RefusedError
from faithful_ops.ops.building.graph import Size, const, cut, op, reshape
from faithful_ops.ops.fft.columns import Pair, complex_columns, inverse_real_columns, parts, real_columns, stacked, swap
from faithful_ops.ops.fft.plan import LARGEST_LENGTH, roots

# Along the last axis, up to this many numbers take one MatMul, which needs no Transpose.
DIRECT = 128


def check_length(n: int) -> None:
    if n > LARGEST_LENGTH:
        raise RefusedError(
            f"the transform length is {n}, past the limit of {LARGEST_LENGTH}",
            'make that axis dynamic, or pass skip=["fft"]',
        )


def scale_for(n: int, normalization: int) -> float:
    """ATen's normalization: 0 is none, 1 is 1 / sqrt(n), 2 is 1 / n."""
    return (1.0, 1 / math.sqrt(n), 1 / n)[normalization]


def _to_front(x: ir.Value, axis: int, rank: int) -> ir.Value:
    return op.Transpose(x, perm=[axis, *range(axis), *range(axis + 1, rank)]) if axis else x


def _from_front(x: ir.Value, axis: int, rank: int) -> ir.Value:
    return op.Transpose(x, perm=[*range(1, axis + 1), 0, *range(axis + 1, rank)]) if axis else x


def _others(sizes: Sequence[Size], axis: int) -> list[Size]:
    return [*sizes[:axis], *sizes[axis + 1 :]]


def real_to_columns(x: ir.Value, n: int, axis: int, rank: int) -> ir.Value:
    if axis == rank - 1:
        return op.Transpose(op.Reshape(x, [-1, n]), perm=[1, 0])
    return op.Reshape(_to_front(x, axis, rank), [n, -1])


def real_from_columns(x: ir.Value, sizes: Sequence[Size], axis: int) -> ir.Value:
    if axis == len(sizes) - 1:
        return reshape(op.Transpose(x, perm=[1, 0]), *sizes)
    return _from_front(reshape(x, sizes[axis], *_others(sizes, axis)), axis, len(sizes))


def stacked_columns(z: ir.Value, n: int, axis: int, rank: int) -> ir.Value:
    """A complex tensor as [(bin, part), columns]."""
    if axis == rank - 1:
        return op.Transpose(op.Reshape(z, [-1, 2 * n]), perm=[1, 0])
    blocks = op.Reshape(_to_front(z, axis, rank + 1), [n, -1, 2])
    return op.Reshape(op.Transpose(blocks, perm=[0, 2, 1]), [2 * n, -1])


def from_stacked_columns(z: ir.Value, n: int, sizes: Sequence[Size], axis: int) -> ir.Value:
    if axis == len(sizes) - 1:
        return reshape(op.Transpose(z, perm=[1, 0]), *sizes[:axis], n, 2)
    blocks = op.Transpose(op.Reshape(z, [n, 2, -1]), perm=[0, 2, 1])
    return _from_front(reshape(blocks, n, *_others(sizes, axis), 2), axis, len(sizes) + 1)


def _real_matrix(n: int) -> np.ndarray:
    """[n, (bin, part)]"""
    w = roots(np.outer(np.arange(n), np.arange(n // 2 + 1)), n)
    return np.stack([w.real, w.imag], -1).reshape(n, -1)


def static_r2c(x: ir.Value, n: int, sizes: Sequence[Size], axis: int, scale: float, dtype: ir.DataType) -> ir.Value:
    bins = n // 2 + 1
    if axis == len(sizes) - 1 and n <= DIRECT:
        return reshape(op.MatMul(x, const(_real_matrix(n) * scale, dtype)), *sizes[:axis], bins, 2)
    half = real_columns(real_to_columns(x, n, axis, len(sizes)), n, scale, dtype)
    return from_stacked_columns(half, bins, sizes, axis)


def static_c2r(z: ir.Value, n: int, sizes: Sequence[Size], axis: int, scale: float, dtype: ir.DataType) -> ir.Value:
    """`z` has n // 2 + 1 bins, and `sizes` is the result's."""
    bins = n // 2 + 1
    if axis == len(sizes) - 1 and 2 < n <= DIRECT:
        # The imaginary parts of the DC and Nyquist bins are ignored, so they are not even read.
        flat = reshape(z, *sizes[:axis], 2 * bins)
        flat = op.Concat(cut(flat, -1, 0, 1), cut(flat, -1, 2, n + 1), axis=-1)
        rows = np.r_[0, 2 : n + 1]
        weight = np.where(rows // 2 * 2 % n == 0, scale, 2 * scale)
        return op.MatMul(flat, const(_real_matrix(n).T[rows] * weight[:, None], dtype))
    x = inverse_real_columns(stacked_columns(z, bins, axis, len(sizes)), n, scale, dtype)
    return real_from_columns(x, sizes, axis)


def transform_pair(z: Pair, n: int, scale: float, forward: bool, dtype: ir.DataType) -> Pair:
    if forward:
        return complex_columns(z, n, scale, dtype)
    return swap(complex_columns(swap(z), n, scale, dtype))


def static_c2c(
    z: ir.Value, n: int, sizes: Sequence[Size], axis: int, scale: float, forward: bool, dtype: ir.DataType
) -> ir.Value:
    if axis == len(sizes) - 1 and 2 * n <= DIRECT:
        w = roots(np.outer(np.arange(n), np.arange(n)) * (1 if forward else -1), n) * scale
        matrix = np.stack([np.stack([w.real, w.imag], -1), np.stack([-w.imag, w.real], -1)], 1)
        flat = op.MatMul(reshape(z, *sizes[:axis], 2 * n), const(matrix.reshape(2 * n, 2 * n), dtype))
        return reshape(flat, *sizes, 2)
    pair = transform_pair(parts(stacked_columns(z, n, axis, len(sizes)), n), n, scale, forward, dtype)
    return from_stacked_columns(stacked(pair, n), n, sizes, axis)
