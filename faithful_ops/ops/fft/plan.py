"""How a static length is split into stages, and the constants of those stages. No graph is built here.

A stage takes one digit j of the input index and gives one digit k of the frequency. Its twiddles
depend on the frequency digits found so far, so it is a stack of small matrices, one for each of those.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

LARGEST_LENGTH = 2**24
# A longer dot product would lose accuracy, and by then Bluestein's algorithm is about as fast.
LARGEST_RADIX = 127
MOST_STAGES = 4
# Bytes of matrices. One length can need a forward and an inverse real plan, and a complex one.
REAL_BUDGET = 780_000
COMPLEX_BUDGET = 280_000


def roots(exponents: np.ndarray, n: int) -> np.ndarray:
    """exp(-2 pi i exponents / n), from exactly reduced angles, and exact on the axes."""
    reduced = exponents % n
    values = np.exp(-2j * np.pi * (reduced / n))
    return np.where(4 * reduced % n == 0, values.round(), values)


def _factorisations(n: int, stages: int) -> Iterator[tuple[int, ...]]:
    if n <= LARGEST_RADIX:
        yield (n,)
    if stages > 1:
        for radix in range(2, min(n // 2, LARGEST_RADIX) + 1):
            if n % radix == 0:
                yield from ((radix, *rest) for rest in _factorisations(n // radix, stages - 1))


def _stage_shapes(radices: Sequence[int], real: bool) -> Iterator[tuple[int, int, int]]:
    """(matrices, rows, columns). Real input needs only half of the first digit's frequencies."""
    count = 1
    for stage, radix in enumerate(radices):
        halved = real and stage == 0
        digits = radix // 2 + 1 if halved else radix
        yield count, 2 * digits, radix if halved else 2 * radix
        count *= digits


def _nanoseconds(radices: Sequence[int], real: bool) -> float:
    """The time of one transform in a batch of 64, fitted to measured MatMuls on an AVX2 core."""
    left, time = math.prod(radices), 0.0
    for radix, (count, rows, columns) in zip(radices, _stage_shapes(radices, real), strict=True):
        left //= radix
        time += count * (left * rows * (0.25 + 0.025 * columns) + 200 / 64)
    return time


@functools.cache
def radices_for(n: int, real: bool, itemsize: int) -> tuple[int, ...] | None:
    """The fastest stages whose matrices fit the budget, if there are any."""
    budget = (REAL_BUDGET if real else COMPLEX_BUDGET) // itemsize
    if n > budget:
        return None
    fitting = (
        radices
        for radices in _factorisations(n, MOST_STAGES)
        if sum(map(math.prod, _stage_shapes(radices, real))) <= budget
    )
    return min(fitting, key=lambda radices: _nanoseconds(radices, real), default=None)


def _is_smooth(n: int, largest: int) -> bool:
    for factor in range(2, largest + 1):
        while n % factor == 0:
            n //= factor
    return n == 1


def halves_for(n: int) -> tuple[int, int] | None:
    """n as a product of two near lengths, if stages can serve its prime factors."""
    inner = next(d for d in range(math.isqrt(n), 0, -1) if n % d == 0)
    return (n // inner, inner) if inner > 1 and _is_smooth(n, LARGEST_RADIX) else None


def convolution_length(n: int) -> int:
    """A length with small factors that holds Bluestein's convolution for n."""
    least = 2 * n - 1
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15, 25))


def stage_matrices(radices: Sequence[int], real: bool, scale: float) -> tuple[list[np.ndarray], np.ndarray]:
    """Each stage's [matrices, (k, part), (part, j)], and the frequency of each pair of output rows.

    For real input, a frequency past n / 2 is turned into its mirror image.
    """
    n = math.prod(radices)
    found, stride, left = np.zeros(1, np.int64), 1, n
    stages = []
    for radix, (count, rows, columns) in zip(radices, _stage_shapes(radices, real), strict=True):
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


def inverse_real_matrices(radices: Sequence[int], scale: float) -> tuple[list[np.ndarray], np.ndarray]:
    """The stages from half a spectrum to a real signal, and the spectrum's row that feeds each input row.

    They are the forward stages, transposed and in reverse order.
    """
    n = math.prod(radices)
    stages, found = stage_matrices(radices, True, scale)
    # Each bin must count once for itself and once for its mirror image, however many rows hold it.
    own_mirror = 2 * found % n == 0
    weight = np.where(own_mirror, 1, 2) / np.bincount(found)[found]
    last = stages[-1].reshape(len(found), 2, -1)
    last *= weight[:, None, None]
    # The imaginary parts of the DC and Nyquist bins are ignored, so they are not even read.
    last[own_mirror, 1] = 0
    rows = np.stack([2 * found, 2 * found + ~own_mirror], 1).ravel()
    return [stage.transpose(0, 2, 1) for stage in reversed(stages)], rows


def chirps(n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
    """Bluestein's chirp of length n, and the spectrum of its filter of length m, with the 1 / m."""
    chirp = roots(np.arange(n, dtype=np.int64) ** 2, 2 * n)
    taps = np.zeros(m, complex)
    taps[:n], taps[m - n + 1 :] = chirp.conj(), chirp[:0:-1].conj()
    return chirp, np.fft.fft(taps) / m
