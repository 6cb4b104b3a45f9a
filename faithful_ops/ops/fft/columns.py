"""Transforms of a static length, down the columns of a matrix.

A length is done in stages if their matrices are small enough. Otherwise it is split into two shorter lengths,
by the four-step algorithm, or if it is prime it becomes a convolution.
"""

import math

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.graph import op
from faithful_ops.onnx.sizes import cut, pad_end
from faithful_ops.ops.fft.matrices import convolution_matrices, filter_spectrum, inverse_weights, roots, stage_matrices
from faithful_ops.ops.fft.plan import Radices, convolution_lengths, convolution_radices, halves_for, radices_for
from faithful_ops.ops.fft.rader import complex_prime, inverse_real_prime, real_prime
from faithful_ops.ops.fft.stages import Pair, Spectrum, pick_rows, reshaped, run_backwards, run_stages, swap, times


def _transposed(z: Pair, *perm: int) -> Pair:
    return op.Transpose(z[0], perm=perm), op.Transpose(z[1], perm=perm)


def _twiddles(rows: int, outer: int, inner: int) -> np.ndarray:
    return roots(np.arange(rows)[:, None, None] * np.arange(inner), outer * inner)


def _second_half(z: Pair, rows: int, outer: int, inner: int, dtype: ir.DataType) -> Pair:
    """The four-step algorithm after its first transform: [rows, columns, inner] -> [inner, (rows, columns)]."""
    z = times(reshaped(z, rows, -1, inner), _twiddles(rows, outer, inner), dtype)
    return _complex_pair(_transposed(reshaped(z, -1, inner), 1, 0), inner, 1.0, dtype)


def _complex_stages(x: ir.Value, radices: Radices, scale: float, dtype: ir.DataType) -> Spectrum:
    """x is [(part, row), columns]."""
    stages, found = stage_matrices(radices, False, scale)
    x = op.Reshape(run_stages(x, stages, dtype), [2 * len(found), -1])
    return Spectrum((x,), 2 * np.argsort(found)[:, None] + [0, 1])


def _complex_pair(z: Pair, n: int, scale: float, dtype: ir.DataType) -> Pair:
    if radices := radices_for(n, False, int(dtype.itemsize)):
        return _complex_stages(op.Concat(*z, axis=0), radices, scale, dtype).parts()
    if halves := halves_for(n):
        outer, inner = halves
        z = reshaped(_transposed(reshaped(z, outer, inner, -1), 0, 2, 1), outer, -1)
        z = _second_half(_complex_pair(z, outer, scale, dtype), outer, outer, inner, dtype)
        return reshaped(z, n, -1)
    return complex_prime(z, n, scale, dtype, _convolve)


def complex_columns(z: Spectrum, n: int, scale: float, forward: bool, dtype: ir.DataType) -> Spectrum:
    """The transform of each column, times `scale`. The inverse is as in `swap`."""
    step = 1 if forward else -1
    if radices := radices_for(n, False, int(dtype.itemsize)):
        x = op.Concat(*z.held[::step], axis=0) if len(z.held) == 2 else z.pick(z.index.T[::step])
        result = _complex_stages(x, radices, scale, dtype)
        return Spectrum(result.held, result.index[:, ::step])
    pair = _complex_pair(z.parts() if forward else swap(z.parts()), n, scale, dtype)
    return Spectrum.apart(pair if forward else swap(pair), n)


def _backwards(x: ir.Value, axis: int, n: int) -> ir.Value:
    """Of the first n // 2 + 1 bins, those that have a mirror image, the last first."""
    # Not every runtime gets a backward Slice right that starts before the last item.
    return op.Slice(x if n % 2 else cut(x, axis, 0, -1), [-1], [0], [axis], [-1])


def _mirrored(z: Pair, n: int) -> Pair:
    """The whole spectrum of a real signal, from its first n // 2 + 1 bins."""
    if n <= 2:
        return z
    re, im = (_backwards(x, 0, n) for x in z)
    return op.Concat(z[0], re, axis=0), op.Concat(z[1], op.Neg(im), axis=0)


def _without_imaginary_ends(z: Pair, n: int) -> Pair:
    """The first n // 2 + 1 bins, with the DC and Nyquist bins exactly real."""
    return cut(z[0], 0, 0, n // 2 + 1), op.Pad(cut(z[1], 0, 1, (n + 1) // 2), [1, 0, 1 - n % 2, 0])


def _real_four_step(x: ir.Value, outer: int, inner: int, scale: float, dtype: ir.DataType) -> Pair:
    rows, needed = outer // 2 + 1, inner // 2 + 1
    x = op.Reshape(op.Transpose(op.Reshape(x, [outer, inner, -1]), perm=[0, 2, 1]), [outer, -1])
    z = _second_half(real_columns(x, outer, scale, dtype).parts(), rows, outer, inner, dtype)
    z = reshaped(z, inner, rows, -1)
    re, im = (cut(part, 0, 0, needed) for part in z)
    if rows < outer:
        # Bin (k2, k1), for the k1 left out, is the conjugate of bin (inner - 1 - k2, outer - k1).
        flipped = (pick_rows(part, inner - 1 - np.arange(needed)) for part in z)
        more_re, more_im = (_backwards(part, 1, outer) for part in flipped)
        re, im = op.Concat(re, more_re, axis=1), op.Concat(im, op.Neg(more_im), axis=1)
    return _without_imaginary_ends(reshaped((re, im), needed * outer, -1), outer * inner)


def _inverse_real_four_step(z: Pair, outer: int, inner: int, scale: float, dtype: ir.DataType) -> ir.Value:
    """The steps of `_real_four_step`, backwards."""
    n, rows = outer * inner, outer // 2 + 1
    z = _mirrored(_without_imaginary_ends(z, n), n)
    re, im = (cut(part, 1, 0, rows) for part in reshaped(z, inner, outer, -1))
    z = _complex_pair(reshaped((im, re), inner, -1), inner, 1.0, dtype)
    z = times(reshaped(_transposed(z, 1, 0), rows, -1, inner), _twiddles(rows, outer, inner), dtype)
    x = inverse_real_columns(Spectrum.apart(reshaped(swap(z), rows, -1), rows), outer, scale, dtype)
    return op.Reshape(op.Transpose(op.Reshape(x, [outer, -1, inner]), perm=[0, 2, 1]), [n, -1])


def real_columns(
    x: ir.Value, n: int, scale: float, dtype: ir.DataType, onesided: bool = True, rows: int | None = None
) -> Spectrum:
    """The spectrum of each real column, times `scale`. If x has fewer `rows` than n, zeros follow them."""
    rows = rows or n
    if not onesided:
        return Spectrum.apart(_mirrored(real_columns(x, n, scale, dtype, True, rows).parts(), n), n)
    if radices := radices_for(n, True, int(dtype.itemsize)):
        stages, found = stage_matrices(radices, True, scale)
        # The first stage needs no columns for the digits that only zeros have.
        per_digit = n // radices[0]
        x, stages[0] = pad_end(x, 0, -rows % per_digit), stages[0][..., : -(-rows // per_digit)]
        _, first = np.unique(found, return_index=True)
        x = op.Reshape(run_stages(x, stages, dtype), [2 * len(found), -1])
        return Spectrum((x,), 2 * first[:, None] + [0, 1])
    x = pad_end(x, 0, n - rows)
    halves = halves_for(n)
    z = _real_four_step(x, *halves, scale, dtype) if halves else real_prime(x, n, n // 2 + 1, scale, dtype, _convolve)
    return Spectrum.apart(z, n // 2 + 1)


def inverse_real_columns(half: Spectrum, n: int, scale: float, dtype: ir.DataType) -> ir.Value:
    """The real signal of each column's half spectrum, times `scale`."""
    if radices := radices_for(n, True, int(dtype.itemsize)):
        stages, found = stage_matrices(radices, True, scale)
        weights, parts = inverse_weights(found, n)
        x = half.pick(half.index[found[:, None], parts])
        return op.Reshape(run_backwards(x, stages, weights.reshape(len(stages[-1]), -1, 1), dtype), [n, -1])
    if halves := halves_for(n):
        return _inverse_real_four_step(half.parts(), *halves, scale, dtype)
    return inverse_real_prime(half, n, scale, dtype, _convolve)


def _convolve(x: ir.Value, taps: np.ndarray, scale: float, dtype: ir.DataType) -> tuple[ir.Value, ir.Value]:
    """What `rader.Convolve` describes. The sum is the DC bin, which is more accurate than a long ReduceSum."""
    n = len(taps)
    if radices := convolution_radices(n, int(dtype.itemsize)):
        there, back = convolution_matrices(radices, taps, scale)
        rows = n + -n % math.prod(radices[1:])
        x = run_stages(pad_end(x, 0, rows - n), there, dtype)
        # The very first row holds the terms of the DC bin, one digit short of their sum.
        terms = op.Reshape(op.Slice(x, [0, 0], [1, 1]), [radices[-1], -1])
        return op.ReduceSum(terms, [0]), op.Reshape(run_stages(x, back, dtype), [rows, -1])
    length = convolution_lengths(n)[0]
    halves = halves_for(length)
    assert halves is not None
    z = _real_four_step(pad_end(x, 0, length - n), *halves, scale, dtype)
    filtered = times(z, filter_spectrum(taps, length)[:, None], dtype)
    return cut(z[0], 0, 0, 1), _inverse_real_four_step(filtered, *halves, 1.0, dtype)
