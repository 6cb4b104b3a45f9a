"""The torch calls that a model made while it was traced. Two runs that make the same calls give the same graph."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from faithful_ops.frontend.paths.path import Decision

CALL = "faithful_ops.call"
"""The key, in the "custom" metadata of a traced node, of the position in the log of the call that made it."""

_QUERIES = frozenset(
    """
    size dim ndimension numel nelement stride storage_offset element_size __len__ __hash__ is_floating_point is_complex
    is_contiguous get_device device result_type promote_types _set_grad_enabled _enter_autocast _exit_autocast
    """.split()  # noqa: SIM905
)
_TENSOR_PROPERTIES = ("T", "mT", "H", "mH", "data", "real", "imag", "grad")
_CHANGE_SHAPES = frozenset(
    "squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ resize_ resize_as_ as_strided_ set_".split()  # noqa: SIM905
)


def is_query(func: Any) -> bool:
    """Whether the call adds nothing to the graph. It is then left out of the log."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(func.__self__, "__name__", "") not in _TENSOR_PROPERTIES
    return name in _QUERIES or name.startswith("sym_")


def changes_a_shape(func: Any) -> bool:
    return getattr(func, "__name__", "").partition(".")[0] in _CHANGE_SHAPES


def flattened(arguments: Any) -> tuple[Any, list[Any]]:
    """The nesting, slices too, and the leaves."""
    leaves: list[Any] = []
    return torch.fx.node.map_aggregate(arguments, leaves.append), leaves


@dataclass
class Call:
    func: Any
    """None for a decision on data that the model made in Python."""
    nesting: Any
    leaves: list[Any]
    settings: tuple[Any, ...]
    result: Any = None
    decisions: list[Decision] = field(default_factory=list)
    """Those made inside it."""

    @classmethod
    def of(cls, func: Any, args: Sequence[Any] = (), kwargs: Any = None) -> "Call":
        casts = (torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda"))
        return cls(func, *flattened((args, kwargs)), (torch.get_default_dtype(), *casts))


@dataclass
class Log:
    inputs: list[Any]
    input_nesting: Any
    weights: dict[str, Tensor]
    surroundings: Callable[[Any], AbstractContextManager[None]]
    """What was around the model when it was traced."""
    calls: list[Call] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    """The leaves of what `forward` returned, and then the weights as it left them."""
    result_nesting: Any = None
    is_whole: bool = True
    """It holds all that a second run needs."""
