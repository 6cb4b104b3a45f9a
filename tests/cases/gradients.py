"""Gradients that a model takes in its `forward`."""

import torch
import torch.nn.functional as F
from torch import randn

from tests.cases.sizes import resized


def slope(fn):
    """The gradient of a loss whose own gradient differs from item to item."""

    def of(*args):
        with torch.enable_grad():
            args = [x.detach().requires_grad_() for x in args]
            return torch.autograd.grad(sum(y.pow(2).sum() for y in fn(*args)), args)

    return of


def row(name, kernel, fn, *calls):
    case = resized(name, kernel, slope(fn), *calls, tol=2e-6)
    case.name = f"gradients/{name}"
    return case


IMAGES = [(2, 2, 8, 8)], [(3, 2, 11, 10)]

CASES = [
    row("silu", "silu_backward", lambda x: [F.silu(x)], [(9,)]),
    row("mish", "mish_backward", lambda x: [F.mish(x)], [(9,)]),
    row("distances", "cdist_backward", lambda x, y: [torch.cdist(x, y)], [(4, 3), (5, 3)]),
    row(
        "convolution",
        "convolution_backward",
        lambda x, w, b: [F.conv2d(x, w, b, 2, 1)],
        *([*image, randn(4, 2, 3, 3), randn(4)] for image in IMAGES),
    ),
    row("average", "avg_pool_backward", lambda x: [F.avg_pool2d(x, 3, 2, 1, True, False)], IMAGES[0]),
    row("adaptive", "adaptive_avg_pool_backward", lambda x: [F.adaptive_avg_pool2d(x, (3, 2))], IMAGES[0]),
    row("largest", "max_pool_backward", lambda x: [F.adaptive_max_pool2d(x, (3, 5))], IMAGES[0]),
    row("edges", "replication_pad_backward", lambda x: [F.pad(x, (2, 1, 0, 3), "replicate")], IMAGES[0]),
]
