"""Questions about symbolic sizes and numbers. None of them makes tracing assume anything about a dynamic size."""

from typing import Any

import torch

from faithful_ops.frontend import private
from faithful_ops.registry import Call


def is_symbolic(*numbers: Any) -> bool:
    """Whether any of these is known only at run time. A size that tracing has fixed is not."""
    return any(isinstance(x, torch.SymInt | torch.SymFloat) and not x.node.expr.is_number for x in numbers)


def is_dynamic(*tensors: Any) -> bool:
    return any(isinstance(x, torch.Tensor) and is_symbolic(*x.shape) for x in tensors)


def in_example(size: Any) -> int | None:
    """None for a size that depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def has_symbolic_number(call: Call) -> bool:
    """Some argument is a size, or was computed from one."""
    return any(isinstance(x, torch.SymInt | torch.SymFloat) for x in private.tree_leaves(list(vars(call).values())))
