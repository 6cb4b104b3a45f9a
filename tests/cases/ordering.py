import math

import torch
from torch import randn, tensor

from tests.harness import ANY, exact

EDGES = tensor([math.inf, 1, -math.inf, math.nan, 3e38, torch.finfo().max, -2, torch.finfo().min, 0.5, 7, 1e-30])
TIES = torch.cat([EDGES, EDGES, torch.randint(-3, 3, (578,)).float(), tensor([-0.0])])[torch.randperm(601)]
DEEP = randn(2, 3, 1, 2, 2, 3, 2, 2, 2)


def stable_sorts(x):
    return *x.sort(stable=True), *x.view(1, -1).T.sort(stable=True, dim=0, descending=True)


def many_axes(x):
    y = x.permute(8, 6, 4, 2, 0, 7, 5, 3, 1)
    padded = torch.nn.functional.pad(x, (1, 2, 0, 1), value=0.5)
    grown = x[:, :1, :, :, :1].expand(-1, 4, 5, -1, 3, -1, -1, -1, -1)
    return y, x[1:, ..., ::2], x.flip(1, 5, 8), x * x[0, :, :, :, :1, :1], padded, grown, x.amax((1, 8)), x.argmax(5)


LEVEL = torch.tensor([[0.5] * 8, [3.0, 1, 4, 0, 5, 9, 2, 6], [0.0] * 8])

CASES = [
    exact("order/sort", "aten_sort", lambda x: (*x.sort(), *x.sort(descending=True)), EDGES),
    exact("order/level-rows", "aten_topk", lambda x: (*x.topk(2), *x.mT.topk(3, 0, largest=False)), LEVEL),
    exact("order/topk", "aten_topk", lambda x: (*x.topk(10), *x.topk(3, largest=False)), EDGES),
    exact("order/stable", "aten_sort_stable", stable_sorts, TIES, dynamic=({0: ANY},), more=[(TIES[:5],)]),
    exact("order/stable-integers", "aten_sort_stable", stable_sorts, torch.randint(-9, 9, (300,))),
    exact("axes/nine", None, many_axes, DEEP),
    exact(
        "axes/nine-dynamic",
        None,
        many_axes,
        DEEP,
        dynamic=({0: ANY, 3: ANY},),
        more=[(DEEP.repeat(2, 1, 1, 3, *[1] * 5),)],
    ),
    exact(
        "axes/eight-complex",
        None,
        lambda z: (z.real, z[1:].permute(7, 6, 5, 4, 3, 2, 1, 0), z * z.imag[0, 0, :, :1]),
        torch.view_as_complex(DEEP),
    ),
    exact(
        "axes/empty-sum",
        None,
        lambda x: (x.sum(1), x.sum()),
        torch.ones(3, 4),
        dynamic=({1: ANY},),
        more=[(torch.ones(3, 0),)],
    ),
]
