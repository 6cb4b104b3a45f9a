"""The rows that cannot hold as they stand on some target, each with its reason. docs/targets.md lists them."""

import fnmatch
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Limit:
    targets: tuple[str, ...]
    rows: str
    """Patterns of names, with spaces between them."""
    reason: str
    inputs: Callable | None = None
    """Brings an input inside the limit. The row must then hold."""
    tol: float = 0.0
    """The bound that holds in place of the row's own. With neither, the row must raise."""
    raises: type[Exception] = AssertionError


def moderate(x):
    """Finite values other than zero, between 2^-20 and 2^20."""
    if not x.is_floating_point():
        return x
    return torch.where(x.isfinite() & (x != 0), x.float().abs().clamp(2.0**-20, 2.0**20).to(x.dtype) * x.sign(), x)


def small(x):
    """Integers under 2^10, whose sums and products fit 32 bits."""
    return x.fmod(2**10) if x.dtype == torch.int64 else x


OWN_FLOAT64 = ()
"""Rows that use float64 inside only."""
OWN_PRODUCTS = ()
"""Rows with float32 products of the model's own, which stay as they are. TF32 in those is the user's choice."""

LIMITS = ()


def of(name, target):
    matches = (limit for limit in LIMITS if any(fnmatch.fnmatch(name, pattern) for pattern in limit.rows.split()))
    return next((limit for limit in matches if target in limit.targets), None)
