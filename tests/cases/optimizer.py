"""Programs that onnxscript's default rewrites, or ONNX Runtime's own, would change."""

import torch
import torch.nn.functional as F
from torch import randn, tensor

from tests.harness import ANY, exact


def scatters(x, i, v):
    columns = i[:, None].expand_as(v)
    return x.index_put((i,), v, accumulate=True), x.index_add(0, i, v), x.scatter_add(0, columns, v)


def whole_numbers(rows, updates):
    """Inputs for `scatters`, whose sums are exact in any order."""
    return randn(rows, 64).round(), torch.randint(rows, (updates,)), randn(updates, 64).round()


def rewrite(name, fn, *args, **rest):
    return exact(f"rewrite/{name}", None, fn, *args, **rest)


TINY = tensor([0.0, -0.0, 1e-9, 1.0, 3.0])

CASES = [
    rewrite(
        "two-layers-on-one-input",
        lambda x, w: (F.linear(x, w, w[0]), F.linear(x, -w, w[1])),
        torch.randint(9, (2, 3, 4)).half(),
        torch.randint(9, (4, 4)).half(),
    ),
    rewrite(
        "one-bound", lambda x: (x.clamp(min=1), x.clamp_max(1), x.half().clamp_min(1)), tensor([torch.inf, -torch.inf])
    ),
    rewrite("nearly-no-ops", lambda x: (x + 1e-9, x - 1e-8, x * 1.000005, x / 0.999995, x + 0.0, 1e-9 + x), TINY),
    rewrite(
        "float64-nearly-no-ops",
        lambda x: [-(-x + 1e-50), -(-x - 1e-50), -(-x * (1 + 1e-9)), -(-x / (1 + 1e-9))],
        TINY.double(),
    ),
    rewrite("true-no-ops", lambda x: -((x * 1 - 0) / 1), TINY, forbid=("Mul", "Sub", "Div")),
    rewrite(
        "clamps",
        lambda x: (x.clamp(0, 1).clamp(2, 3), x.clamp(-3, -2).relu(), x.relu().clamp(max=0.5), x.relu().clamp(max=2)),
        randn(8),
    ),
    rewrite(
        "min-max",
        lambda x: (x.maximum(tensor([[0.0]])).minimum(tensor([[1.0]])), x.maximum(tensor(0.5)).minimum(tensor(2.0))),
        randn(8),
    ),
    rewrite("odd-halves", lambda x: (x[:, :2], x[:, 2:5]), randn(3, 5)),
    rewrite(
        "reshaped-product",
        lambda a, b: (a.reshape(2, 2, 3, 4) @ b.reshape(2, 1, 4, 5)).reshape(2, 2, 3, 5),
        torch.randint(9, (2, 2, 3, 4)).float(),
        torch.randint(9, (2, 4, 5)).float(),
    ),
    rewrite("cast-chain", lambda x: x.half().float().bfloat16().float().half().float(), randn(999)),
    rewrite(
        "transpose-cast-product",
        lambda x, w: x.transpose(0, 1).float() @ w,
        torch.randint(9, (2, 3, 4)).double(),
        torch.randint(9, (4, 5)).float(),
    ),
    rewrite(
        "empty-reshape",
        lambda x: x[:, :0].reshape(x.shape[0], 0, 3),
        randn(3, 4),
        dynamic=({0: ANY},),
        more=[(randn(5, 4),)],
    ),
    rewrite(
        "dynamic-split",
        lambda x: x.split((x.shape[0] + 1) // 2)[1] * 2,
        randn(8),
        dynamic=({0: ANY},),
        more=[(randn(11),)],
    ),
    rewrite(
        "accumulate-everywhere",
        lambda x, v: x.index_put((torch.arange(4),), v, accumulate=True),
        randn(4, 3),
        randn(4, 3),
    ),
    rewrite("many-duplicates", scatters, torch.zeros(4, 64), torch.randint(4, (5000,)), torch.ones(5000, 64)),
    rewrite(
        "any-number-of-duplicates",
        scatters,
        *whole_numbers(5, 9),
        dynamic=({0: ANY},) * 3,
        more=[whole_numbers(3, 0), whole_numbers(70, 3500)],
    ),
    rewrite(
        "duplicates-in-two-axes",
        lambda x, i, j: x.index_put((i, j), tensor(1.0), accumulate=True),
        torch.zeros(3, 4, 2),
        torch.randint(-3, 3, (50, 9)),
        torch.randint(-4, 4, (9,)),
    ),
]
