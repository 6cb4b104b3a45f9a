"""Products and orders of bytes and booleans. Their rows in tests/cases have only ops that every target runs."""

import torch

from tests.harness import check, exact


def test_products_and_orders():
    def fn(x, mask):
        products = x @ x, torch.einsum("ij,ij->i", x, x), torch.einsum("ij,ij->ij", mask, mask.T)
        return *products, *mask.max(1), mask.sort()[0]

    check(exact("short", None, fn, torch.randint(256, (3, 3), dtype=torch.uint8), torch.randn(3, 3) > 0))
