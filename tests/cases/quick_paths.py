"""Large and dynamic tensors, which take a quick way unless a test finds a rare item. Each row takes both ways."""

import math

import torch
import torch.nn.functional as F
from torch import randn, tensor

from tests.harness import ANY, Case, U, accurate, exact

INF, NAN = math.inf, math.nan
ROWS = ({0: ANY},)
FLOAT32 = 8 * U[torch.float32]


def spoiled(x, *items):
    """x, with these items in the middle of its last row."""
    x = x.clone()
    x.view(-1)[-len(items) - 2 : -2] = tensor(items, dtype=x.dtype)
    return x


def with_each(x, *kinds):
    return [(spoiled(x, *items),) for items in kinds]


def extremes(x):
    return x.amax(-1), *x.min(0), x.argmax(1), x.amax(), (x > 0).float().amax(0), x.clamp(-1, 1), x.clamp(min=0.5)


def pools(x):
    return F.max_pool2d(x, (1, 2)), F.max_pool2d(x, 3, 2, 1), F.max_pool2d((x > 0).float(), 2)


def divisions(a, b):
    return a % 0.7, a // 0.7, a % -3, a // -3, a % b, a // b


def sums(x):
    return (x > 0).sum(-1), (x > 0).sum(0), x.char().sum(), x.sum(1), x.sum(0, keepdim=True)


def windows(x):
    return F.unfold(x, 3, padding=1), F.unfold(x, (2, 3), (2, 1), (0, 2), (3, 2)), F.unfold(x[0], (1, 4), stride=4)


def cubic(x):
    return (
        F.interpolate(x, scale_factor=2.0, mode="bicubic"),
        F.interpolate(x, (5, 13), mode="bicubic", align_corners=True),
    )


def row_extremes(x, index):
    places, table = index[:, None].expand(-1, 4), x.new_ones(9, 4)
    return table.scatter_reduce(0, places, x, "amax", include_self=False), table.scatter_reduce(0, places, x, "amin")


def activations(x):
    return F.softplus(x), F.softplus(x, 0.7, 2.1), F.mish(x)


def routers(x):
    return x[:5].softmax(-1).topk(2)[0], x.sigmoid().topk(2)[0]


def norms(x):
    return F.layer_norm(x, x.shape[-2:]), F.instance_norm(x)


WIDE, IMAGE, EDGES = randn(3, 512), randn(2, 2, 8, 8), (randn(50, 4), torch.randint(8, (50,)))
DIVISORS = randn(64).sign() * (torch.rand(64) + 0.01)
# Whole multiples and their neighbours, where a float32 quotient rounds to the wrong side.
MULTIPLES = torch.cat([torch.arange(-30, 30) * tensor(0.7), tensor([-0.0, -6, -1e-30, 1e-30])])
COUNTS = torch.randint(-100, 100, (5, 7))
ROUTER = spoiled(randn(6, 8), NAN)

CASES = [
    exact(
        "quick/extremes", "aten_amax", extremes, WIDE, dynamic=ROWS,
        more=[*with_each(WIDE, [NAN], [INF, -INF], [-INF], [NAN, INF, NAN]), (WIDE[:1],)],
    ),
    exact(
        "quick/pools", "aten_max_pool", pools, IMAGE, dynamic=ROWS,
        more=with_each(IMAGE, [NAN], [-INF, -INF], [INF], [torch.finfo().min, -INF]),
    ),
    exact(
        "quick/divisions", "aten_remainder", divisions, MULTIPLES, DIVISORS, dynamic=ROWS * 2,
        more=[
            (DIVISORS * torch.arange(64) * 37, DIVISORS),
            (spoiled(MULTIPLES, 3e9, -7e12, INF, NAN), DIVISORS),
            (MULTIPLES, spoiled(DIVISORS, INF, -INF)),
            (MULTIPLES, spoiled(DIVISORS, 0)),
        ],
    ),
    exact("quick/sums", "aten_sum", sums, COUNTS, dynamic=ROWS, more=[(COUNTS[:1],)]),
    exact("quick/unfold", "aten_im2col", windows, IMAGE, dynamic=({0: ANY, 2: ANY},), more=[(randn(1, 2, 5, 8),)]),
    # Each result is a sum of 16 products, whose weights add up to at most 2 in size.
    Case(
        "quick/bicubic", "aten_upsample_bicubic2d_vec", cubic, (IMAGE,), 2 * FLOAT32, dynamic=ROWS,
        more=[(IMAGE[:1],)],
    ),
    exact(
        "quick/row-extremes", "aten_scatter_reduce", row_extremes, *EDGES, dynamic=ROWS * 2,
        more=[(spoiled(EDGES[0], *items), EDGES[1]) for items in ([NAN], [-INF])],
    ),
    accurate(
        "quick/activations", "aten_softplus", activations, 9 * WIDE, tol=FLOAT32, dynamic=ROWS,
        more=with_each(WIDE, [NAN, INF, -INF, 0, -200]),
    ),
    # Inputs that are 100 deviations from zero lose as many roundings when the mean is taken off.
    accurate("quick/norms", None, norms, randn(2, 2, 16, 16) + 100, tol=100 * FLOAT32, dynamic=ROWS),
    Case("quick/router", "aten_topk", routers, (ROUTER,), FLOAT32),
]  # fmt: skip
