"""Questions about symbolic sizes and numbers. None of them makes tracing assume anything about a dynamic size."""

from typing import Any

import sympy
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


def has_long_formula(number: Any) -> bool:
    """Whether it is a float's whole part that follows data, or the longer or the shorter of an image's sides."""
    formula = number.node.expr if isinstance(number, torch.SymInt) else sympy.S.One
    has_floats = any(type(x).__name__.endswith("ToInt") for x in formula.atoms(sympy.Function))
    return has_floats and ("Min(" in str(formula) or "Max(" in str(formula) or in_example(number) is None)


def under_a_name(size: Any, least: int) -> Any:
    """The size with a symbol of its own, as if it came from data.

    torch works through each later size's formula at every op, which for a detector would take minutes.
    """
    if not has_long_formula(size):
        return size
    named = torch.scalar_tensor(size, dtype=torch.int64).item()
    torch._check(named >= least)
    return named
