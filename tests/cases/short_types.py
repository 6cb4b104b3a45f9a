"""Integers and booleans in ops that ONNX defines only for wider types."""

import torch

from tests.harness import exact

WHOLE = torch.randint(-99, 99, (3, 3))
BYTES = torch.randint(256, (3, 3), dtype=torch.uint8)


def in_short_types(x, mask):
    return -x, x.tril(), torch.where(mask.T, mask, ~mask), mask.masked_fill(mask.T, False)


def with_no_axes(x):
    y = x.flip(0)
    y[y > 0] = 3
    return y, x[x > 0], x[x < 0], x.std(0, correction=0, keepdim=True)


CASES = [
    exact("short/rounding", "rounded_integers", lambda x: (x.floor() + 1, x.ceil() + 2, x.round() + 3), WHOLE),
    exact("short/nan", "never_nan", lambda x: x.isnan() | (x > 0), WHOLE),
    exact("short/relu", "integer_relu", lambda x, y: (x.relu(), y.relu() + 1), WHOLE, BYTES),
    exact("short/widened", "in_a_wider_type", in_short_types, BYTES, WHOLE > 0),
    exact("short/far-bounds", "clamp_within_type", lambda x: (x.clamp(-99, 200), x.clamp_min(-200)), BYTES),
    exact("short/stack", "stack_in_one_type", lambda x: torch.stack([x, x > 0, x / 4], -1), WHOLE),
    exact("short/transposed-fill", "prims_copy_strided", lambda x: x.T.index_fill(0, torch.tensor([1]), 7), WHOLE),
    exact("short/no-axes", None, with_no_axes, torch.tensor(2.0)),
]
