"""Ops whose stock export keeps something of the example's size. Each file also runs at sizes that it has not seen."""

import torch
import torch.nn.functional as F
from torch import nn, randn

from tests.harness import Case, computed_in, exact

AUTO = torch.export.Dim.AUTO
FILTERS = [[(2, 3, length), (3, 3, taps)] for length, taps in ((20, 5), (31, 4), (9, 1))]


def resized(name, kernel, fn, example, *others, tol=1e-6):
    """The axes in which the others differ from the example are free. A shape stands for a random tensor."""
    calls = [tuple(x if torch.is_tensor(x) else randn(x) for x in call) for call in (example, *others)]
    free = tuple(
        {k: AUTO for k in range(x.ndim) if any(call[i].shape[k] != x.shape[k] for call in calls)} or None
        for i, x in enumerate(calls[0])
    )
    oracle = computed_in(torch.float64, fn) if tol else None
    return Case(f"sizes/{name}", kernel, fn, calls[0], tol, oracle, dynamic=free, more=calls[1:])


def images(name, kernel, fn, make=randn, **rest):
    return resized(name, kernel, fn, *([make(1, 2, *size)] for size in [(12, 12), (13, 17), (5, 4), (1, 1)]), **rest)


def rows(name, kernel, fn, *counts, **rest):
    return resized(name, kernel, fn, *([(n, 3)] for n in counts), **rest)


def with_ties_and_nan(*shape):
    x = randn(shape).round() + 0.0
    x.view(-1)[5::7][:9] = torch.nan
    return x


def filled_through_expand(x, y):
    row, scalar = x[:1].clone(), y.sum()
    row.expand(2, *y.shape)[:, 1:, 0].fill_(2)
    row.expand_as(y)[-1, 1:] = y[0, 1:]
    scalar.expand_as(y)[1:].zero_()
    return row, scalar


def written_through_expand(x, y):
    numbers, mask = x.flip(0).expand_as(y), (y > 0).expand_as(x)
    numbers[:, :2] = y[:, :2]
    mask[:, 0] = False
    return numbers, mask


def grids(x):
    theta = x.flatten()[0] + torch.arange(6.0, dtype=x.dtype).view(1, 2, 3)
    return F.affine_grid(theta, x.shape, align_corners=False), F.affine_grid(theta, x.shape, align_corners=True)


def spaced(x):
    n = x.shape[0]
    return (
        torch.linspace(-1, 2, n, dtype=x.dtype),
        torch.logspace(0, 2, n, dtype=x.dtype),
        torch.linspace(-3, n, n, dtype=torch.int64),
    )


def transforms(x):
    spectra = torch.fft.rfft(x, n=16), torch.fft.fft2(x, s=(4, 16))
    return *map(torch.view_as_real, spectra), torch.fft.irfft(x, n=30)


def cut_by_a_tensor(x):
    return x.repeat(2, 1)[: torch.ceil(torch.as_tensor(160 * x.shape[0] / 441)).long()]


def broadcasts(x, y):
    return (
        torch.take_along_dim(x, y.argsort(1), 1),
        *torch.broadcast_tensors(x, y),
        torch.view_as_real(torch.complex(x, y)),
    )


PAIRS = [(4, 5), (4, 5)], [(6, 3), (1, 3)], [(1, 3), (6, 3)]

CASES = [
    images("adaptive-average", "adaptive_average", lambda x: F.interpolate(x, (6, 5), mode="area")),
    images(
        "adaptive-maximum",
        "adaptive_maximum",
        lambda x: F.adaptive_max_pool2d(x, (3, 5), return_indices=True),
        with_ties_and_nan,
        tol=0,
    ),
    images("affine-grid", None, grids),
    rows("spaced", None, spaced, 5, 9, 2, 1, 0),
    resized("transforms", None, transforms, [(4, 16)], [(7, 40)], [(2, 5)]),
    rows("pieces", None, lambda x: (x.diff(n=3, dim=0), *x.tensor_split(3), *x.chunk(3)), 3, 6, 7, 15, tol=0),
    rows("cut-by-a-tensor", None, cut_by_a_tensor, 20, 441, 3, tol=0),
    rows("no-rows", "aten_mean", lambda x: (x.repeat_interleave(2, 0), x.mean(0), x.var(0)), 4, 3, 0),
    # The example's first count is 0, so that count alone would show no fault.
    exact(
        "sizes/one-count-for-all",
        None,
        lambda x, counts: x.repeat_interleave(counts, 0),
        torch.randn(3, 4),
        torch.tensor([0, 1, 2]),
        dynamic=({0: torch.export.Dim.AUTO},) * 2,
        more=[(torch.randn(3, 4), torch.tensor([2])), (torch.randn(5, 4), torch.tensor([1, 0, 2, 3, 1]))],
    ),
    rows("products", None, lambda x: (torch.kron(x, x[0]), torch.linalg.multi_dot([x, x.T, x])), 4, 7, 1),
    # Whole coordinates, since a difference of rounded ones would cancel.
    rows(
        "slopes",
        None,
        lambda x: torch.gradient(x, spacing=[(x[:, 0].abs().round() + 1).cumsum(0)], dim=0, edge_order=2),
        5,
        9,
        3,
    ),
    resized("broadcasts", "broadcast_against", broadcasts, *PAIRS, tol=0),
    resized("loss-that-broadcasts", "broadcast_together", F.l1_loss, *PAIRS),
    resized("cosines", "cosine_similarity", F.cosine_similarity, *PAIRS, [(2, 1), (2, 4)]),
    resized(
        "scatter-of-a-part",
        "scatter_reduce_of_a_part",
        lambda x, y: x.scatter_reduce(0, y.argsort(0), x + 1, "sum"),
        *PAIRS[:2],
    ),
    resized(
        "cropped-edges", "replicate_then_crop", lambda x: F.pad(x, (-2, 3), "replicate"), [(2, 5)], [(2, 2)], tol=0
    ),
    resized(
        "padding-follows-the-filter",
        "convolution_by_products",
        lambda x, w: (F.conv1d(x, w, padding="same"), F.conv1d(x[0], w, stride=2, padding=w.shape[-1] - 1)),
        *FILTERS,
    ),
    resized(
        "crop-follows-the-filter",
        "real_convolution",
        lambda x, w: F.conv_transpose1d(x, w, stride=2, padding=w.shape[-1] // 2),
        *FILTERS,
    ),
    resized("kept-axis", "prims_broadcast_in_dim", lambda x: x.std(0, keepdim=True), [(3, 5)], [(4, 2)], [(3, 0)]),
    resized(
        "pieces-of-bytes",
        "aten_split",
        lambda x: (*x.split(2), *x.split([2, x.shape[0] - 2]), *x.split((x.shape[0] + 1) // 2)),
        *([torch.randint(256, (n, 3), dtype=torch.uint8)] for n in (6, 5)),
        tol=0,
    ),
    resized(
        "places-of-places",
        "below_any_bound",
        lambda x: x.nonzero().nonzero(),
        *([torch.randint(3, shape)] for shape in ((6, 5), (3, 8))),
        tol=0,
    ),
    resized(
        "squeezed-selection",
        "aten_squeeze_dim",
        lambda x: x[x > 0].squeeze(-1),
        *([torch.arange(n) - 2.0] for n in (6, 9, 2)),
        tol=0,
    ),
    resized(
        "pooled-signal",
        "aten_max_pool",
        lambda x: (F.max_pool1d(x, 2), nn.MaxPool1d(3, 2, 1, ceil_mode=True)(x[0]), torch.max_pool1d(x, [2], [1])),
        *([shape] for shape in ((2, 3, 16), (5, 3, 31), (1, 3, 2))),
        tol=0,
    ),
    resized(
        "write-through-expand",
        None,
        written_through_expand,
        *([randn(n, 3) * torch.tensor([1e9, torch.inf, 1]), randn(n, 3)] for n in (6, 4)),
        tol=0,
    ),
    resized(
        "fill-through-expand",
        "written_back",
        filled_through_expand,
        *([randn(n, 3) * torch.tensor([torch.nan, torch.inf, 1e9]), randn(n, 3)] for n in (6, 4)),
        tol=0,
    ),
    resized("one-neuron", "linear_of_a_vector", lambda x, w: F.linear(x, w, w.sum()), [(4,), (4,)], [(9,), (9,)]),
    resized("projected-lstm", "recurrent_layer", nn.LSTM(4, 5, proj_size=2), [(7, 3, 4)], [(2, 1, 4)]),
]
