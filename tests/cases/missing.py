"""Ops that the stock exporter lacks. Most rows run at several sizes, and on ties, NaN, infinities and empty inputs."""

import math

import torch
import torch.nn.functional as F
from torch import randn

from tests.harness import ANY, Case, accurate, exact


def awkward(*shape, nan=True):
    """Many ties, with both infinities and NaN among them. The first row has only numbers."""
    x = (randn(shape) * 2).round() + 0.0
    for value in (math.inf, -math.inf, math.nan)[: 2 + nan]:
        x[1:][torch.rand(x[1:].shape) < 0.1] = value
    return x


def whole(*shape, low=-9, high=9, dtype=torch.int64):
    return torch.randint(low, high, shape, dtype=dtype)


def resized(make, name, kernel, fn, first, *others, **rest):
    """Exported on the first inputs, with the axes left free that differ in the others."""
    free = tuple(
        {axis: ANY for axis in range(x.ndim) if any(other[i].shape[axis] != x.shape[axis] for other in others)} or None
        for i, x in enumerate(first)
    )
    return make(f"missing/{name}", kernel, fn, *first, dynamic=free, more=list(others), **rest)


def on_rows(name, kernel, fn, *shapes, **rest):
    return resized(exact, name, kernel, fn, *((awkward(*shape),) for shape in shapes), **rest)


def table(*shape):
    return awkward(*shape).sort().values


def searches(boundaries, x):
    return torch.searchsorted(boundaries, x), torch.searchsorted(boundaries, x, side="right", out_int32=True)


def kth_of_a_stable_sort(x):
    return [[found[:, k - 1] for found in x.sort(stable=True)] for k in (1, 3)]


def mode_and_what_it_points_at(x):
    """Eager's index among equal items is not defined, so the test takes the value that it points at."""
    values, indices = x.mode(1)
    return values, x.gather(1, indices[:, None])


def write_through_views(x):
    x = x.clone()
    x.diagonal(1).add_(1)
    x.t().diagonal(2).mul_(3)
    return x.fill_diagonal_(7)


def segments(x, lengths):
    return [torch.segment_reduce(x, how, lengths=lengths) for how in ("sum", "mean", "max", "min", "prod")]


def scatters(x, index, source):
    return (
        x.scatter(1, index, source),
        x.scatter(1, index, 2.5),
        x.scatter_add(1, index, source),
        x.scatter(1, index, 2.0, reduce="multiply"),
        x[0, 0].scatter(0, index[0, 0] * 0, source[0, 0]),
    )


def scatter_inputs(rows, columns, written, taken):
    return awkward(rows, columns), randn(written, columns).argsort(1)[:, :taken].contiguous(), awkward(rows, columns)


def selections(x, start):
    comparisons = x.equal(x.round()), torch.allclose(x, x.round(), atol=0.1)
    return x.narrow(0, start, 2), x[0].topk(1), torch.combinations(x, 3), comparisons


def distances(a, b):
    return [torch.cdist(a, b, p) for p in (0, 1, 2, 3, math.inf)]


def ctc(scores, targets, frames, labels):
    return [F.ctc_loss(scores, targets, frames, labels, reduction=how, zero_infinity=how == "mean") for how in MEANS]


def ctc_inputs(frames, labels):
    scores = randn(max(frames), len(frames), 4).log_softmax(2)
    return scores, whole(len(frames), max(labels), low=1, high=4), torch.tensor(frames), torch.tensor(labels)


def volumes(x, grid):
    options = ((0, 2, False), (1, 0, True))
    return [torch.grid_sampler_3d(x, grid, *each) for each in options]


def wrapped_and_not(x):
    return F.pad(x, (2, -1, 1, 2), "circular"), F.pad(x, (1, -1))


def max_pools(x):
    return F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x[0], 2, 1, dilation=2)


def without_minus_inf(*shape):
    return awkward(*shape).clamp(min=-9).flip(0)


MEANS = ("none", "mean")
SHORT = torch.int16
# 0 and then a run that overflows by itself; an overflow that a zero turns into NaN; signs of zeros.
PRODUCTS = torch.tensor([[0.0] + [2.0**100] * 15, [-3, 0.5, -0.0, -2] * 4, [2, math.inf, -1, 0] * 4, [1.5, -1.25] * 8])
SAMPLES = torch.rand(2, 3, 2)

# fmt: off
CASES = [
    resized(
        exact, "searchsorted", "searchsorted", searches,
        *((table(rows, n), awkward(rows, m)) for rows, n, m in ((3, 8, 9), (2, 300, 50), (4, 1, 3), (2, 0, 2))),
    ),
    exact(
        "missing/searchsorted-options", "bisect",
        lambda t, x: (torch.searchsorted(t, x, sorter=t.argsort()), torch.searchsorted(t.sort()[0], 2.5)),
        whole(21), whole(3, 4, dtype=SHORT),
    ),
    resized(
        exact, "bucketize", "bucketize", lambda x, b: (torch.bucketize(x, b), torch.bucketize(x[0, 0], b, right=True)),
        *((awkward(5, 6), table(1, n)[0]) for n in (4, 19, 1)),
    ),
    resized(exact, "isin", "isin", torch.isin, *((awkward(5, 6), awkward(n)) for n in (4, 30, 0))),
    on_rows("median", "median_along", lambda x: (x.median(1), x.nanmedian(1, True)), (9, 8), (30, 13), (20, 1)),
    on_rows("median-of-all", "median", lambda x: (x.median(), x.nanmedian()), (3, 8), (1, 7), (0, 2)),
    exact("missing/median-of-integers", "median_along", lambda x: (x.median(0), x.median()), whole(6, 3, dtype=SHORT)),
    on_rows(
        "kthvalue", "kthvalue", lambda x: (x.kthvalue(1, 1), x.kthvalue(3, 1)), (9, 8), (60, 3),
        expect=kth_of_a_stable_sort,
    ),
    resized(exact, "mode", "mode", mode_and_what_it_points_at, *((awkward(9, n, nan=False),) for n in (8, 40, 1))),
    on_rows("cummax", "running_extreme", lambda x: (x.cummax(1), x.cummin(0)), (4, 8), (7, 33), (2, 1), (3, 0)),
    resized(accurate, "cumprod", "cumprod", lambda x: x.cumprod(1), (1 + randn(3, 9) / 9,), (1 + randn(2, 999) / 9,)),
    exact("missing/cumprod-edges", "cumprod", lambda x: (x.cumprod(1), (x[:3].double() ** 3).cumprod(1)), PRODUCTS),
    accurate(
        "missing/cumprod-wide", "cumprod", lambda x: x.cumprod(0).log(),
        torch.tensor([1e-300, 1e300, 1e300, 1e-290, 1e-305, 3], dtype=torch.float64), tol=1e-14,
    ),
    resized(exact, "cumprod-integers", "running", lambda x: x.cumprod(0), (whole(5),), (whole(70, low=3) | 1,)),
    exact("missing/fmax", "extreme_of_numbers", lambda a, b: (a.fmax(b), a.fmin(b)), awkward(9, 9), awkward(9, 9)),
    resized(
        exact, "unique-consecutive-slices", "unique_consecutive_slices",
        lambda x: x.unique_consecutive(True, True, dim=1), *((whole(2, n, low=0, high=2),) for n in (9, 30, 1)),
    ),
    resized(
        exact, "bincount", "aten_bincount", lambda i, w: (i.bincount(), i.bincount(w, minlength=7)),
        *((whole(n, low=0, high=top), whole(n).float()) for n, top in ((9, 4), (200, 50))),
    ),
    resized(
        accurate, "histogram", "bisect", lambda x, w: (x.histogram(7), x.histogram(4, range=(-1, 1), weight=w)),
        *((randn(n), torch.rand(n)) for n in (50, 9, 1)),
    ),
    accurate(
        "missing/histogram-edges", "histogram", lambda x, e: x.histogram(e, density=True),
        awkward(40), torch.tensor([-2.0, 0, 0.5, 3]),
    ),
    *(
        accurate(f"missing/{name}", name, lambda x: torch.histogramdd(x, [2, 3]), randn(30, 2))
        for name in ("histogram_edges", "histogram_of_even_bins")
    ),
    exact(
        "missing/histogramdd", "histogram_between_edges", lambda x, e: torch.histogramdd(x, [e, e * 2]).hist,
        awkward(30, 2), torch.tensor([-2.0, 0, 1]),
    ),
    on_rows("masked-select", "masked_select", lambda x: x.masked_select(x[0] > 0), (4, 5), (2, 9)),
    resized(
        exact, "put-and-take", "put", lambda x, i: (x.put(i, x[0, :3]), x.put(i * 0, x[0, :3], True), x.take(i[0])),
        *((awkward(*shape), torch.tensor([5, -1, 2])) for shape in ((3, 4), (5, 7))),
    ),
    on_rows("write-diagonal", "diagonal_scatter", write_through_views, (4, 5), (7, 4), (5, 5)),
    exact("missing/fill-diagonal", "as_strided_scatter", lambda x: x.clone().fill_diagonal_(7), randn(4, 5)),
    resized(exact, "scatter", "real_scatter", scatters, scatter_inputs(4, 6, 4, 6), scatter_inputs(6, 9, 5, 3)),
    resized(
        exact, "index-reduce", "index_reduce",
        lambda x, i, s: [x.index_reduce(0, i, s, how, include_self=how == "prod") for how in ("prod", "mean", "amax")],
        *((awkward(4, 3), whole(n, low=0, high=3), awkward(n, 3)) for n in (5, 12)),
    ),
    resized(
        accurate, "segment-reduce", "segment_reduce", segments,
        *((awkward(sum(lengths), 3), torch.tensor(lengths)) for lengths in ([2, 0, 3], [0, 1, 5, 4, 0])),
    ),
    on_rows("nonzero-static", "nonzero_static", lambda x: x.nonzero_static(size=9, fill_value=-2), (4, 5), (2, 3)),
    exact("missing/nonzero-float64", "nonzero", torch.nonzero, awkward(4, 5).double()),
    exact("missing/gather-nothing", "gather_nothing", lambda x, i: x.gather(0, i), randn(5), whole(2, 0)),
    exact("missing/empty", "of_nothing", lambda x: (F.unfold(x, 2), F.pixel_shuffle(x, 1)), randn(0, 1, 4, 4)),
    exact("missing/squeeze-nothing", "view_of", lambda x: x.squeeze(()), randn(1, 2)),
    on_rows("circular-pad", "circular_pad", wrapped_and_not, (2, 4, 5), (2, 6, 9)),
    accurate(
        "missing/einsum", "einsum", lambda a, b: torch.einsum("...ik,...k", a, b),
        randn(2, 3, 4, 5), randn(3, 5),
    ),
    exact(
        "missing/einsum-int64", "einsum", lambda a: (torch.einsum("ij->i", a), torch.einsum("ii", a)),
        whole(3, 3) + 2**60,
    ),
    exact(
        "missing/einsum-int64-from-int32", "einsum",
        lambda a: (torch.einsum("ij->i", a.int()), torch.einsum("ij,ij->i", a.int(), a.int()[:, :1] // 2**29)),
        whole(3, 3) + 2**30,
    ),
    Case(
        "missing/logsumexp", "aten_logsumexp", lambda x: (x.logsumexp((0, 1)), x.logsumexp(1, True)),
        (torch.tensor([[math.inf, math.nan], [math.nan, math.inf], [1, 2]]),), 1e-6,
    ),
    exact(
        "missing/integer-linspace", "integer_linspace", lambda t: torch.linspace(t, 7.9, 5, dtype=torch.int64),
        torch.tensor(-2.7),
    ),
    exact(
        "missing/selections", None, selections, randn(5), torch.tensor(-3),
        more=[(randn(5).round(), torch.tensor(1)), (randn(5).round() + 0.01, torch.tensor(0))],
    ),
    resized(
        accurate, "cdist", "aten__cdist_forward", distances,
        *((randn(2, n, d), randn(1, m, d)) for n, m, d in ((5, 7, 3), (90, 80, 50), (1, 2, 1))),
    ),
    accurate("missing/pdist-static", "pdist", F.pdist, randn(5, 3)),
    resized(accurate, "pdist", None, lambda x: F.pdist(x, 1.5), (randn(5, 3),), (randn(30, 4),), (randn(1, 2),)),
    resized(
        accurate, "covariance", None, lambda x, w: (x.cov(), x.corrcoef(), x.cov(aweights=w, correction=0), x[0].cov()),
        *((randn(rows, n), torch.rand(n)) for rows, n in ((3, 20), (5, 7))),
    ),
    resized(accurate, "ctc", "ctc_losses", ctc, ctc_inputs([9, 7], [3, 2]), ctc_inputs([30, 2, 12], [6, 4, 0])),
    accurate(
        "missing/gaussian-nll", "provided", lambda x, y, v: F.gaussian_nll_loss(x, y, v, full=True),
        randn(4, 3), randn(4, 3), torch.tensor([0.0, 0.5, 1, 9]),
    ),
    accurate("missing/unbatched-cross-entropy", "aten_cross_entropy_loss", F.cross_entropy, randn(5), torch.tensor(2)),
    resized(
        accurate, "volumes", "sample_volume", volumes,
        *((randn(2, 2, depth, 4, 5), randn(2, 2, 3, 4, 3)) for depth in (3, 1)), tol=3e-6, options={"opset": 18},
    ),
    exact("missing/rrelu", "rrelu", lambda x: F.rrelu(x, 0.25, 0.75), awkward(4, 5)),
    resized(
        accurate, "instance-norm", "instance_norm", lambda x, w: F.instance_norm(x, weight=w, bias=w),
        (randn(2, 2, 5, 6), randn(2)), (randn(1, 2, 256, 512).relu(), randn(2)), (randn(2, 2, 3, 0), randn(2)),
        tol=2e-7,
    ),
    resized(
        accurate, "group-norm", "group_norm", lambda x, w: F.group_norm(x, 2, w, w),
        *((randn(*shape), randn(4)) for shape in ((2, 4, 5, 6), (1, 4, 200, 300), (0, 4, 2, 2))), tol=2e-7,
    ),
    Case(
        "missing/group-norm-float64", "native_group_norm",
        lambda x: torch.native_group_norm(x, None, None, 2, 6, 5, 3, 1e-5), (randn(2, 6, 5).double(),), 1e-14,
    ),
    resized(exact, "max-pool", "aten_max_pool", max_pools, *((without_minus_inf(2, 2, n, 8),) for n in (8, 12))),
    exact(
        "missing/fractional-max-pool", "fractional_max_pool",
        lambda x, r: F.fractional_max_pool2d(x, (2, 3), (4, 5), return_indices=True, _random_samples=r),
        awkward(2, 3, 9, 11), SAMPLES,
    ),
    exact(
        "missing/integer-max-pool", "largest_of_windows",
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), whole(2, 7, 8),
    ),
    resized(
        exact, "integer-average-pool", "average_of_windows",
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        (whole(1, 2, 7, 8),), (whole(1, 2, 10, 5),),
    ),
    Case(
        "missing/float64-convolution", "convolution_by_products", lambda x, w: F.conv2d(x, w, None, 2, 1, groups=2),
        (randn(2, 4, 7, 8).double(), randn(6, 2, 3, 2).double()), 1e-14,
    ),
    exact(
        "missing/integer-layers", "integer_linear",
        lambda x, w: (F.linear(x, w, w[:, 0]), F.conv1d(x, w.t()[..., None])),
        whole(5, 4, high=99, dtype=torch.int8), whole(5, 4, high=99, dtype=torch.int8),
    ),
]
# fmt: on
