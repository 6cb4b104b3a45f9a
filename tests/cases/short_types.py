"""Integers and booleans in ops that ONNX defines only for wider types."""

import torch

from tests.harness import exact

WHOLE = torch.randint(-99, 99, (3, 3))
BYTES = torch.randint(256, (3, 3), dtype=torch.uint8)


def in_short_types(x, mask):
    chosen = torch.where(mask.T, mask, ~mask), mask.masked_fill(x > 99, True)
    return -x, x.tril(), x @ x, torch.einsum("ij,ij->i", x, x), *chosen, *mask.max(1), mask.sort()[0]


CASES = [
    exact("short/rounding", "rounded_integers", lambda x: (x.floor() + 1, x.ceil() + 2, x.round() + 3), WHOLE),
    exact("short/nan", "never_nan", lambda x: x.isnan() | (x > 0), WHOLE),
    exact("short/relu", "integer_relu", lambda x, y: (x.relu(), y.relu() + 1), WHOLE, BYTES),
    exact("short/widened", "in_int32", in_short_types, BYTES, WHOLE > 0),
]
