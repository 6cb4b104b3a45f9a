"""The ends of a type's range, and axes so long that one running sum drifts."""

import math

import torch
import torch.nn.functional as F
from torch import randn, tensor

from tests.harness import ANY, accurate, exact

INF, NAN = math.inf, math.nan
LOWEST = torch.finfo().min
SIGNAL = randn(1, 4, 300_007).relu()
WHOLE = tensor([2**32 + 1, 2**62, -(2**63), 5, 2**53 + 1, 0, 2**24 + 1, 300])
NEARBY = tensor([2**32, 2**62 + 1, 2**63 - 1, 5, 2**53, 1, 2**24, 302])
ROWS = tensor([[1, NAN], [0, 2], [0, 2], [1, NAN], [NAN, 5]])
BITS, COUNTS = tensor([300, -300, 5, -1, 7, -7, 2**20]), tensor([2, 2, 0, 30, 6, 7, 1])
NO_NUMBERS = tensor([[[[1, 2, -INF, -INF, -INF, LOWEST, 3, INF]]]])


def largest(dtype):
    """The six largest finite numbers, those below zero, and others, in no order."""
    steps = [tensor(torch.finfo(dtype).max, dtype=dtype)]
    for _ in range(5):
        steps.append(steps[-1].nextafter(torch.zeros((), dtype=dtype)))
    x = torch.cat([torch.stack(steps), -torch.stack(steps), tensor([INF, -INF, 0, 1], dtype=dtype)])
    return torch.cat([x, x, tensor([NAN], dtype=dtype)])[torch.randperm(33)]


def orders(x):
    return x.sort()[0], *x.sort(stable=True, descending=True), x.topk(4)[0], x.topk(9, largest=False)[0], x.unique()


def pools(x):
    plain = (
        F.max_pool2d(x, (1, 2)),
        F.max_pool2d(x[..., 2:], (1, 2), None, (0, 1)),
        F.max_pool2d(x, (1, 2), 1, dilation=(1, 2)),
    )
    return *plain, F.max_pool2d(x.relu(), (1, 2)), F.max_pool1d(x[0], 2), F.adaptive_max_pool1d(x[0], 4)


def closeness(a, b):
    narrow = torch.isclose(a.int(), b.int(), 0, 1), torch.isclose(a.byte(), b.byte(), 0.5)
    return torch.isclose(a, b), torch.isclose(a, b, 0, 0), torch.isclose(a, b, 0, 1.5), *narrow


def shifts(a, b):
    return a >> b, a << b, a.int() >> b.int(), a.byte() >> b.byte(), a.short() << b[0], a.int() >> b


def distinct_slices(x):
    return *x.unique(dim=0, return_inverse=True, return_counts=True), x.T.unique(dim=1), x[:, 0].unique(dim=0)


def sequence_norms(x):
    return F.group_norm(x, 1), F.group_norm(x, 2, x[0, :, 0], x[0, :, 1]), F.instance_norm(x)


def whole_signal_norms(x):
    return F.layer_norm(x, x.shape[1:]), *torch.native_layer_norm(x, x.shape[2:], None, None, 1e-5)


def statistics(x):
    return x.var(-1), x.norm(dim=-1), x.norm(1), F.batch_norm(x, None, None, training=True)


LENGTHS = {"dynamic": ({2: ANY},), "more": [(SIGNAL[..., :n],) for n in (2, 4096, 4097, 5120, 300_007)]}
CASES = [
    exact("edges/largest", "aten_sort", orders, largest(torch.float32)),
    exact("edges/largest-float64", "aten_sort", orders, largest(torch.float64)),
    exact("edges/pools", "aten_max_pool", pools, NO_NUMBERS),
    exact("edges/pool-indices", "aten_max_pool", lambda x: F.max_pool2d(x, (1, 2), return_indices=True), NO_NUMBERS),
    exact("edges/isclose", "whole_numbers_are_close", closeness, WHOLE, NEARBY),
    exact(
        "edges/wrapping-powers",
        "aten_pow",
        lambda a, b: (a**b, 3**b, a.int() ** b.int().abs(), a.byte() ** b.byte()),
        tensor([3, 2, -3, 7, -1, 6, 5]),
        tensor([70, 64, 101, 1000, 2**40 + 1, 65, 2**62 + 12345]),
    ),
    exact("edges/shifts", "shift_by_tensor", shifts, BITS, COUNTS),
    exact("edges/unique-slices", "aten_unique_dim", distinct_slices, ROWS),
    exact(
        "edges/bytes-resized-directly",
        "aten_upsample_linear_vec",
        lambda x: torch.ops.aten.upsample_bilinear2d(x, [16, 4], False),
        torch.randint(256, (1, 3, 8, 8), dtype=torch.uint8),
    ),
    exact(
        "edges/bytes-of-a-fixed-size",
        "aten_upsample_bicubic2d_vec",
        lambda x: [F.interpolate(x, (23, 7), mode="bicubic", antialias=smooth) for smooth in (False, True)],
        torch.randint(256, (1, 3, 14, 10), dtype=torch.uint8),
    ),
    # The bound of a norm is that of one sum of 4,096 items, 1e-6, and the roundings after it.
    accurate("edges/long-norms", "row_moments", sequence_norms, SIGNAL, tol=2e-6),
    accurate("edges/long-even-norms", "row_moments", sequence_norms, SIGNAL[..., :48_000], tol=2e-6),
    accurate("edges/long-norms-dynamic", "row_moments", sequence_norms, SIGNAL[..., :50], tol=2e-6, **LENGTHS),
    accurate("edges/long-layer-norms", "long_layer_norm", whole_signal_norms, SIGNAL, tol=2e-6),
    accurate("edges/long-statistics", None, statistics, SIGNAL, tol=2e-6),
    accurate("edges/long-statistics-dynamic", None, statistics, SIGNAL[..., :50], tol=2e-6, **LENGTHS),
]
