"""How a static length is split up, by a model of what each way costs. No graph is built here.

A stage takes one digit of the input's index and gives one digit of the frequency. Its twiddles depend on
the frequency digits found so far, so it is a stack of small matrices, one for each value of those.
A plan depends on the length alone, so that all the transforms of one length share their constants.
"""

import functools
import math
from collections.abc import Iterator, Sequence

LARGEST_LENGTH = 2**24
# A longer dot product would lose accuracy, and by then Rader's algorithm is about as fast.
LARGEST_RADIX = 127
MOST_STAGES = 4
# Bytes of matrices. One length can need a real plan, which serves both directions, and a complex one.
REAL_BUDGET = 1_250_000
COMPLEX_BUDGET = 280_000
# With the indices and twiddles, up to 16,384 points, they stay under 2 MB together.
LENGTH_BUDGET = 1_900_000
# For a prime length, all three use one convolution.
CONVOLUTION_BUDGET = 1_200_000

NANOSECONDS = (136.0, 0.10, 0.17, 0.0176)
"""The time of each of the things that `work` counts, as `python -m benchmarks.fft_costs` measures them.

They are the means for a processor with AVX2 and one with AVX-512, since a file does not know where it will run.
"""
TYPICAL_BATCH = 12
"""One plan serves a streaming frame, which wants few products, and a full block, which wants small ones."""
_LANES = 8  # A narrower product still fills whole vector registers.

# In float32 numbers: a first-level cache, and the distance after which its sets repeat.
_CACHE, _CACHE_WAY = 8192, 1024
SHORTEST_PIECE = 32
"""Gathering fewer numbers at a time costs more than it saves. An STFT then gathers whole hops and trims them."""

Radices = tuple[int, ...]
Stack = tuple[int, int, int]
"""The shape of a stage: (matrices, rows, columns)."""


def block_size(n: int) -> int:
    """How many transforms to do at a time: enough to fill the vector registers, and few enough to stay in cache."""
    if n > 2**15:
        return max(1, 2**19 // n)
    if n > 2**11:
        return 16 if n > 2**12 else 32
    return max(64, 32 * -(-(2**10) // n))


def piece_for(width: int, block: int) -> int:
    """How much of each row of a block to transpose at a time.

    Rows that lie a large power of two apart share a few sets of the first-level cache and evict one another, which
    makes a Transpose three times slower. Such rows are cut into pieces, and each piece of all the rows fits the cache.
    """
    if block * math.gcd(width, _CACHE_WAY) <= _CACHE:
        return width
    return math.gcd(width, 1 << max(_CACHE // block, SHORTEST_PIECE).bit_length() - 1)


def factorisations(n: int, stages: int = MOST_STAGES) -> Iterator[Radices]:
    if n <= LARGEST_RADIX:
        yield (n,)
    if stages > 1:
        for radix in range(2, min(n // 2, LARGEST_RADIX) + 1):
            if n % radix == 0:
                yield from ((radix, *rest) for rest in factorisations(n // radix, stages - 1))


def stacks(radices: Sequence[int], real: bool) -> list[Stack]:
    """Real input needs only half of the first digit's frequencies."""
    count, shapes = 1, []
    for stage, radix in enumerate(radices):
        halved = real and stage == 0
        digits = radix // 2 + 1 if halved else radix
        shapes.append((count, 2 * digits, radix if halved else 2 * radix))
        count *= digits
    return shapes


def work(radices: Sequence[int], real: bool, transforms: int) -> list[tuple[int, int, int, int]]:
    """For each stage: its products, matrix entries, numbers moved and multiplications."""
    width, counts = math.prod(radices) * transforms, []
    for radix, (count, rows, columns) in zip(radices, stacks(radices, real), strict=True):
        width //= radix
        entries = count * rows * columns
        counts.append((count, entries, count * (rows + columns) * width, entries * max(width, _LANES)))
    return counts


def _stage_times(radices: Radices, real: bool) -> list[float]:
    batch = min(TYPICAL_BATCH, block_size(math.prod(radices)))
    return [sum(map(math.prod, zip(NANOSECONDS, x, strict=True))) for x in work(radices, real, batch)]


def entry_count(radices: Radices, real: bool) -> int:
    return sum(map(math.prod, stacks(radices, real)))


def _complex_bytes(n: int, itemsize: int) -> int:
    """About how much a complex transform stores."""
    if radices := radices_for(n, False, itemsize):
        return entry_count(radices, False) * itemsize + 16 * n
    if halves := halves_for(n):
        return sum(_complex_bytes(half, itemsize) for half in halves) + 2 * n * itemsize
    return COMPLEX_BUDGET


@functools.cache
def radices_for(n: int, real: bool, itemsize: int) -> Radices | None:
    """The fastest stages whose matrices fit the budget, if there are any."""
    budget = COMPLEX_BUDGET // itemsize
    if real:
        others = _complex_bytes(n, itemsize) + n * (8 + itemsize)
        budget = min(REAL_BUDGET, LENGTH_BUDGET - others) // itemsize
    if n > budget:
        return None
    fitting = (radices for radices in factorisations(n) if entry_count(radices, real) <= budget)
    return min(fitting, key=lambda radices: sum(_stage_times(radices, real)), default=None)


def prime_factors(n: int) -> list[int]:
    """In rising order, each as often as it divides n."""
    factors = []
    for factor in range(2, math.isqrt(n) + 1):
        while n % factor == 0:
            factors.append(factor)
            n //= factor
    return [*factors, n] if n > 1 else factors


def halves_for(n: int) -> tuple[int, int] | None:
    """n as a product of two lengths, unless it is prime. A factor that no stage can take is left alone in one."""
    if (inner := prime_factors(n)[-1]) <= LARGEST_RADIX:
        inner = next(d for d in range(math.isqrt(n), 0, -1) if n % d == 0)
    return (n // inner, inner) if 1 < inner < n else None


def convolution_lengths(n: int) -> list[int]:
    """The lengths with small factors that can hold a cyclic convolution of length n, the shortest first."""
    least = 2 * n - 1
    padded = sorted(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 7, 9, 15, 25))
    return [n, *padded] if prime_factors(n)[-1] <= LARGEST_RADIX else padded


def _there_and_back(amounts: Sequence[float]) -> float:
    return 2 * sum(amounts) - amounts[-1]


@functools.cache
def convolution_radices(n: int, itemsize: int) -> Radices | None:
    """The fastest stages for a real cyclic convolution that fit the budget. All but the last run twice."""
    budget = CONVOLUTION_BUDGET // itemsize
    fitting = (
        radices
        for length in convolution_lengths(n)
        if length <= budget
        for radices in factorisations(length)
        if len(radices) > 1 and _there_and_back(list(map(math.prod, stacks(radices, True)))) <= budget
    )
    return min(fitting, key=lambda radices: _there_and_back(_stage_times(radices, True)), default=None)
