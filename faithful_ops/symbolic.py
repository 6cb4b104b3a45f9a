"""Telling a dynamic size from a static one, without making tracing assume anything about it."""

from typing import Any

import torch


def is_symbolic(*numbers: Any) -> bool:
    """Whether any of these is known only at run time. A size that tracing has fixed is not."""
    return any(isinstance(x, torch.SymInt | torch.SymFloat) and not x.node.expr.is_number for x in numbers)


def is_dynamic(*tensors: Any) -> bool:
    return any(isinstance(x, torch.Tensor) and is_symbolic(*x.shape) for x in tensors)


def in_example(size: Any) -> int | None:
    """None for a size that depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


NEVER_EMPTY = "faithful_ops.never_empty"
"""A key in a reduction's `meta`: its kernel knows that the axis has an item, though no shape says so."""
