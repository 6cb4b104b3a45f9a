"""Transforms of a prime length p, by Rader's algorithm.

Taken in the order of a generator's powers, rows 1 to p - 1 of a transform are a cyclic convolution.
The Hartley transform, with cos + sin for its roots, makes that convolution real. It is its own inverse, and
sums and differences of its rows k and -k give the Fourier transform. So one set of constants serves all three.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.graph import const, op
from faithful_ops.onnx.sizes import cut
from faithful_ops.ops.fft.matrices import generator_powers, roots
from faithful_ops.ops.fft.stages import Pair, Spectrum, pick_rows

Convolve = Callable[[ir.Value, np.ndarray, float, ir.DataType], tuple[ir.Value, ir.Value]]
"""(x, taps, scale, dtype) -> the sum of x's rows, and a matrix that starts with their convolution. Both are scaled."""


def _hartley(
    x: ir.Value, rows: np.ndarray, scale: float, dtype: ir.DataType, convolve: Convolve
) -> tuple[ir.Value, np.ndarray]:
    """The transform of the signal `x[rows]`, in the same form: a matrix, and the row of each frequency."""
    p = len(rows)
    powers = generator_powers(p)
    w = roots(powers, p)
    total, rest = convolve(pick_rows(x, rows[powers[-np.arange(p - 1)]]), w.real - w.imag, scale, dtype)
    first = op.Mul(pick_rows(x, rows[:1]), const(scale, dtype))
    return op.Add(op.Concat(total, rest, axis=0), first), np.argsort(np.r_[0, powers])


def real_prime(x: ir.Value, p: int, bins: int, scale: float, dtype: ir.DataType, convolve: Convolve) -> Pair:
    """The real and imaginary parts of the first bins of each real column."""
    h, rows = _hartley(x, np.arange(p), scale / 2, dtype, convolve)
    here, opposite = pick_rows(h, rows[:bins]), pick_rows(h, rows[-np.arange(bins)])
    return op.Add(opposite, here), op.Sub(opposite, here)


def complex_prime(z: Pair, p: int, scale: float, dtype: ir.DataType, convolve: Convolve) -> Pair:
    re, im = real_prime(op.Concat(*z, axis=1), p, p, scale, dtype, convolve)
    re_of_real, re_of_imaginary = op.Split(re, axis=1, num_outputs=2)
    im_of_real, im_of_imaginary = op.Split(im, axis=1, num_outputs=2)
    return op.Sub(re_of_real, im_of_imaginary), op.Add(im_of_real, re_of_imaginary)


def inverse_real_prime(half: Spectrum, p: int, scale: float, dtype: ir.DataType, convolve: Convolve) -> ir.Value:
    k = np.arange(1, p // 2 + 1)
    whole_re, whole_im = half.parts()
    re, im = cut(whole_re, 0, 1), cut(whole_im, 0, 1)
    h = op.Concat(cut(whole_re, 0, 0, 1), op.Sub(re, im), op.Add(re, im), axis=0)
    return pick_rows(*_hartley(h, np.r_[0, k, p // 2 + k[::-1]], scale, dtype, convolve))
