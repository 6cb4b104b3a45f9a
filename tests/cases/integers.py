import torch

from tests.harness import ANY, exact

# Odd, so that no product wraps around to zero.
LARGE = torch.randint(-(2**62), 2**62, (5, 7)) | 1
BYTES, COUNTS = torch.arange(0, 256, 17, dtype=torch.uint8), torch.arange(16, dtype=torch.uint8) % 8
ANY_SIZE = {"dynamic": ({0: ANY, 1: ANY},), "more": [(LARGE[:3, :1],), (LARGE.repeat(3, 5),)]}


def sums(x):
    return x.sum(), x.sum(1), x.sum((0, -1), keepdim=True), x.int().sum(0, dtype=torch.int32)


def products(x):
    return x.prod(), x.prod(-1), x.prod(0, keepdim=True), x.int().prod(1, dtype=torch.int32), x[:0].prod(0)


CASES = [
    exact("integers/sum", "aten_sum", sums, LARGE),
    exact("integers/trace", "aten_diagonal", torch.trace, LARGE),
    exact("integers/sum-dynamic", "aten_sum", sums, LARGE, **ANY_SIZE),
    exact("integers/prod", "aten_prod", products, LARGE, forbid=("Loop",)),
    exact("integers/prod-dynamic", "aten_prod", products, LARGE, **ANY_SIZE),
    exact(
        "integers/left-shift", "aten_bitwise_left_shift", lambda x, n: (x << 3, x.bitwise_left_shift(n)), BYTES, COUNTS
    ),
    exact(
        "integers/right-shift",
        "aten_bitwise_right_shift",
        lambda x, n: (x >> 2, x.bitwise_right_shift(n)),
        BYTES,
        COUNTS,
    ),
]
