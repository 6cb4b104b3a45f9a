import math

import torch
from torch import randn
from torch.nn.functional import scaled_dot_product_attention as attend

from tests.harness import ANY, accurate

QUERY, KEY = randn(2, 4, 3, 8), randn(2, 2, 5, 8)
# The first query sees no key.
SEEN = torch.ones(3, 3, dtype=torch.bool).tril(-1)
BIAS = randn(3, 3).masked_fill(~SEEN, -math.inf)


def attention(name, fn, *args, **rest):
    return accurate(f"attention/{name}", "aten_scaled_dot_product_attention", fn, *args, **rest)


CASES = [
    accurate("attention/all-masked", None, lambda q, mask: attend(q, q, q, mask), QUERY, SEEN),
    attention("all-masked-float", lambda q, mask: attend(q, q, q, mask), QUERY, BIAS),
    attention("scale", lambda q, mask: (attend(q, q, q, mask, scale=-0.3), attend(q, q, q, scale=0.0)), QUERY, BIAS),
    attention("ranks", lambda q, mask: (attend(q[0], q[0], q[0], mask), attend(q[None], q, q)), QUERY, SEEN),
    attention(
        "grouped-causal",
        lambda q, k: attend(q[0], k[0], k[0], is_causal=True, enable_gqa=True),
        QUERY,
        KEY,
        dynamic=({2: ANY}, {2: ANY}),
        more=[(randn(2, 4, 6, 8), randn(2, 2, 2, 8))],
    ),
]
