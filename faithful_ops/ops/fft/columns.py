"""Transforms of a static length, down the columns of [n, columns] matrices.

With the batch innermost, every stage is one batched MatMul and no data moves between stages.
A complex matrix is a pair (real, imaginary). Half a spectrum is one [(bin, part), columns] matrix.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from faithful_ops.context import target_suffers
from faithful_ops.ops.building.graph import DOUBLE, INT32, const, cut, op, pad_end
from faithful_ops.ops.fft.plan import (
    chirps,
    convolution_length,
    halves_for,
    inverse_real_matrices,
    radices_for,
    roots,
    stage_matrices,
)
from faithful_ops.targets import Fault

Pair = tuple[ir.Value, ir.Value]


def _run_stages(x: ir.Value, stages: Sequence[np.ndarray], dtype: ir.DataType) -> ir.Value:
    for stage in stages:
        count, _, columns = stage.shape
        x = op.Reshape(x, [count, columns, -1])
        if dtype == DOUBLE and stage is stages[0] and target_suffers(Fault.FUSES_FLOAT64_TRANSPOSE):
            x = op.Sum(x)  # This does nothing, but it keeps the Transpose before it away from the MatMul.
        x = op.MatMul(const(stage, dtype), x)
    return x


def _pick_rows(x: ir.Value, count: int, rows: np.ndarray) -> ir.Value:
    return op.Gather(op.Reshape(x, [count, -1]), const(rows, INT32))


def _times(z: Pair, w: np.ndarray, dtype: ir.DataType) -> Pair:
    (a, b), c, d = z, const(w.real, dtype), const(w.imag, dtype)
    return op.Sub(op.Mul(a, c), op.Mul(b, d)), op.Add(op.Mul(a, d), op.Mul(b, c))


def swap(z: Pair) -> Pair:
    """Swapping the parts before and after a transform inverts it, with the same constants."""
    return z[1], z[0]


def _reshaped(z: Pair, *shape: int) -> Pair:
    return op.Reshape(z[0], shape), op.Reshape(z[1], shape)


def _transposed(z: Pair, *perm: int) -> Pair:
    return op.Transpose(z[0], perm=perm), op.Transpose(z[1], perm=perm)


def parts(half: ir.Value, bins: int) -> Pair:
    real, imaginary = op.Split(op.Reshape(half, [bins, 2, -1]), axis=1, num_outputs=2)
    return _reshaped((real, imaginary), bins, -1)


def stacked(z: Pair, bins: int) -> ir.Value:
    return op.Reshape(op.Concat(*_reshaped(z, bins, 1, -1), axis=1), [2 * bins, -1])


def _twiddles(rows: int, outer: int, inner: int) -> np.ndarray:
    return roots(np.arange(rows)[:, None, None] * np.arange(inner), outer * inner)


def _second_half(z: Pair, rows: int, outer: int, inner: int, dtype: ir.DataType) -> Pair:
    """The four-step algorithm after its first transform: [rows, columns, inner] -> [inner, (rows, columns)]."""
    z = _times(_reshaped(z, rows, -1, inner), _twiddles(rows, outer, inner), dtype)
    return complex_columns(_transposed(_reshaped(z, -1, inner), 1, 0), inner, 1.0, dtype)


def _bluestein(z: Pair, n: int, scale: float, dtype: ir.DataType) -> Pair:
    m = convolution_length(n)
    chirp, spectrum = chirps(n, m)
    re, im = _times(z, chirp[:, None], dtype)
    z = complex_columns((pad_end(re, 0, m - n), pad_end(im, 0, m - n)), m, scale, dtype)
    im, re = complex_columns(swap(_times(z, spectrum[:, None], dtype)), m, 1.0, dtype)
    return _times((cut(re, 0, 0, n), cut(im, 0, 0, n)), chirp[:, None], dtype)


def complex_columns(z: Pair, n: int, scale: float, dtype: ir.DataType) -> Pair:
    """The forward transform of each column, times `scale`."""
    if radices := radices_for(n, False, int(dtype.itemsize)):
        stages, found = stage_matrices(radices, False, scale)
        x, rows = _run_stages(op.Concat(*z, axis=0), stages, dtype), 2 * np.argsort(found)
        return _pick_rows(x, 2 * n, rows), _pick_rows(x, 2 * n, rows + 1)
    if halves := halves_for(n):
        outer, inner = halves
        z = _reshaped(_transposed(_reshaped(z, outer, inner, -1), 0, 2, 1), outer, -1)
        z = _second_half(complex_columns(z, outer, scale, dtype), outer, outer, inner, dtype)
        return _reshaped(z, n, -1)
    return _bluestein(z, n, scale, dtype)


def _backwards(x: ir.Value, axis: int, first: int, last: int) -> ir.Value:
    """Items `first` down to `last`, which is at least 1."""
    return op.Slice(x, [first], [last - 1], [axis], [-1])


def mirrored(z: Pair, n: int) -> Pair:
    """The whole spectrum of a real signal, from its first n // 2 + 1 bins."""
    if n <= 2:
        return z
    re, im = (_backwards(x, 0, (n - 1) // 2, 1) for x in z)
    return op.Concat(z[0], re, axis=0), op.Concat(z[1], op.Neg(im), axis=0)


def _without_imaginary_ends(z: Pair, n: int) -> Pair:
    """The first n // 2 + 1 bins, with the DC and Nyquist bins exactly real."""
    return cut(z[0], 0, 0, n // 2 + 1), op.Pad(cut(z[1], 0, 1, (n + 1) // 2), [1, 0, 1 - n % 2, 0])


def real_columns(x: ir.Value, n: int, scale: float, dtype: ir.DataType) -> ir.Value:
    """Half the spectrum of each real column, times `scale`."""
    bins = n // 2 + 1
    if radices := radices_for(n, True, int(dtype.itemsize)):
        stages, found = stage_matrices(radices, True, scale)
        _, first = np.unique(found, return_index=True)
        return _pick_rows(_run_stages(x, stages, dtype), 2 * len(found), (2 * first[:, None] + [0, 1]).ravel())
    if halves := halves_for(n):
        outer, inner = halves
        rows = outer // 2 + 1
        x = op.Reshape(op.Transpose(op.Reshape(x, [outer, inner, -1]), perm=[0, 2, 1]), [outer, -1])
        z = _second_half(parts(real_columns(x, outer, scale, dtype), rows), rows, outer, inner, dtype)
        # Bin (k2, k1), for the k1 left out, is the conjugate of bin (inner - 1 - k2, outer - k1).
        z, needed = _reshaped(z, inner, rows, -1), inner // 2 + 1
        flip = const(np.arange(inner - 1, inner - 1 - needed, -1), INT32)
        re, im = (_backwards(op.Gather(part, flip), 1, (outer - 1) // 2, 1) for part in z)
        re = op.Concat(cut(z[0], 0, 0, needed), re, axis=1)
        im = op.Concat(cut(z[1], 0, 0, needed), op.Neg(im), axis=1)
        z = _reshaped((re, im), needed * outer, -1)
    else:
        z = _bluestein((x, op.ConstantOfShape(op.Shape(x), value=ir.tensor([0], dtype))), n, scale, dtype)
    return stacked(_without_imaginary_ends(z, n), bins)


def inverse_real_columns(half: ir.Value, n: int, scale: float, dtype: ir.DataType) -> ir.Value:
    """The real signal of each column's half spectrum, times `scale`."""
    bins = n // 2 + 1
    if radices := radices_for(n, True, int(dtype.itemsize)):
        stages, rows = inverse_real_matrices(radices, scale)
        return op.Reshape(_run_stages(_pick_rows(half, 2 * bins, rows), stages, dtype), [n, -1])
    z = mirrored(_without_imaginary_ends(parts(half, bins), n), n)
    halves = halves_for(n)
    if halves is None:
        return _bluestein(swap(z), n, scale, dtype)[1]
    # The steps of `real_columns`, backwards.
    outer, inner = halves
    kept = outer // 2 + 1
    re, im = (cut(part, 1, 0, kept) for part in _reshaped(z, inner, outer, -1))
    z = complex_columns(_reshaped((im, re), inner, -1), inner, 1.0, dtype)
    z = _times(_reshaped(_transposed(z, 1, 0), kept, -1, inner), _twiddles(kept, outer, inner), dtype)
    x = inverse_real_columns(stacked(swap(z), kept), outer, scale, dtype)
    return op.Reshape(op.Transpose(op.Reshape(x, [outer, -1, inner]), perm=[0, 2, 1]), [n, -1])
