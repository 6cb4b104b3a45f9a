"""Decompositions of ops on real tensors, in graphs that have no complex tensor."""

import torch
import torch.nn.functional as F
from torch import randn, tensor

from tests.harness import ANY, Case, accurate, exact

CASES = [
    exact(
        "cumsum/float32-is-added-up-in-float64",
        "cumsum",
        lambda x: (100 * x).cumsum(0),
        torch.rand(3000),
        dynamic=({0: ANY},),
        more=[(torch.rand(17),)],
    ),
    Case(
        "convolution/float64-transposed",
        "real_convolution",
        lambda x, w, b: F.conv_transpose1d(x, w, b, stride=2, padding=1, output_padding=1),
        (randn(2, 3, 5).double(), randn(3, 4, 3).double(), randn(4).double()),
        1e-14,
    ),
    accurate(
        "convolution/output-padding-as-large-as-the-stride",
        "real_convolution",
        lambda x, w: F.conv_transpose1d(x, w, output_padding=1, dilation=2),
        randn(2, 3, 5),
        randn(3, 4, 3),
    ),
    exact(
        "repeat/output-size",
        "repeated_indices",
        lambda x, n: x.repeat_interleave(n, 0, output_size=5),
        randn(3, 2),
        tensor([2, 0, 3]),
    ),
]
