"""The constants of the transforms, worked out in float64."""

import math
from collections.abc import Sequence

import numpy as np

from faithful_ops.ops.fft.plan import prime_factors, stacks


def roots(exponents: np.ndarray, n: int) -> np.ndarray:
    """exp(-2 pi i exponents / n), from exactly reduced angles, and exact on the axes."""
    reduced = exponents % n
    values = np.exp(-2j * np.pi * (reduced / n))
    return np.where(4 * reduced % n == 0, values.round(), values)


def stage_matrices(radices: Sequence[int], real: bool, scale: float) -> tuple[list[np.ndarray], np.ndarray]:
    """Each stage's [matrices, (k, part), (part, j)], and the frequency of each pair of output rows.

    j is a digit of the input's index, and k of the frequency.
    For real input, a frequency past n / 2 is turned into its mirror image.
    """
    n = math.prod(radices)
    found, stride, left = np.zeros(1, np.int64), 1, n
    stages = []
    for radix, (count, rows, columns) in zip(radices, stacks(radices, real), strict=True):
        left //= radix
        frequencies = found[:, None] + stride * np.arange(rows // 2)
        w = roots(frequencies[..., None] * np.arange(radix) * left, n)
        matrix = np.stack([np.concatenate([w.real, -w.imag], -1), np.concatenate([w.imag, w.real], -1)], 2)
        stages.append(matrix[..., :columns].reshape(count, rows, columns))
        found, stride = frequencies.ravel(), stride * radix
    stages[0] *= scale
    if real:
        stages[-1].reshape(len(found), 2, -1)[found > n // 2, 1] *= -1
        found = np.minimum(found, n - found)
    return stages, found


def inverse_weights(found: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
    """What makes a real transform's stages, run backwards, its inverse: [rows / 2, 2] weights, and the parts to read.

    Each bin must count once for itself and once for its mirror image, however many rows hold it. The imaginary
    parts of the DC and Nyquist bins are ignored, so the real parts are read in their place, with a weight of 0.
    """
    has_mirror = 2 * found % n != 0
    weights = np.stack([1 + has_mirror, 2 * has_mirror], 1) / np.bincount(found)[found, None]
    return weights, np.stack([np.zeros_like(found), has_mirror], 1)


def filter_spectrum(taps: np.ndarray, length: int) -> np.ndarray:
    """What half a spectrum of this length is multiplied by, for a cyclic convolution with `taps`.

    A longer transform holds the signal and then zeros, and needs the taps on both sides of zero.
    """
    n, spread = len(taps), np.zeros(length)
    spread[:n], spread[length - n + 1 :] = taps, taps[1:]
    return np.fft.rfft(spread) / length


def convolution_matrices(
    radices: Sequence[int], taps: np.ndarray, scale: float
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The stages of a cyclic convolution with `taps`: those before the spectrum, and the rest.

    The last forward stage, the filter and the first inverse stage work on the same rows, so they are one.
    The first stage has no columns for digits that only padding has, and the last has no rows for them.
    """
    length = math.prod(radices)
    (*there, last), found = stage_matrices(radices, True, 1.0)
    back = [stage.transpose(0, 2, 1) for stage in reversed(there)]
    pairs = last.reshape(len(found), 2, -1)
    filtered = (pairs[:, 0] + 1j * pairs[:, 1]) * filter_spectrum(taps, length)[found, None]
    weighted = np.stack([filtered.real, filtered.imag], 1) * inverse_weights(found, length)[0][..., None]
    middle = last.transpose(0, 2, 1) @ weighted.reshape(last.shape)
    digits = -(-len(taps) * radices[0] // length)
    there[0], back[-1] = there[0][..., :digits] * scale, back[-1][:, :digits]
    return there, [middle, *back]


def generator_powers(p: int) -> np.ndarray:
    """The numbers from 1 to p - 1, as the powers of one of them modulo the prime p."""
    exponents = [(p - 1) // factor for factor in prime_factors(p - 1)]
    generator = next(g for g in range(2, p) if all(pow(g, exponent, p) != 1 for exponent in exponents))
    powers = np.ones(1, np.int64)
    while len(powers) < p - 1:
        powers = np.concatenate([powers, powers * pow(generator, len(powers), p) % p])
    return powers[: p - 1]
