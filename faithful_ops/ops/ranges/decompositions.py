"""Evenly spaced integers."""

from typing import Any

import torch
from torch import Tensor

from faithful_ops.registry import Call, decomposition


def _has_a_fraction_to_drop(call: Call) -> bool:
    dtype = call.options.get("dtype")
    is_integer = dtype is not None and not (dtype.is_floating_point or dtype.is_complex)
    return is_integer and any(isinstance(end, float) for end in (call.start, call.end))


@decomposition(
    "aten::linspace.Tensor_Scalar",
    "aten::linspace.Scalar_Tensor",
    family="arguments",
    fixes="beside a tensor, a float end of an integer range is not truncated first",
    bound="that of linspace",
    when=_has_a_fraction_to_drop,
)
def integer_linspace(start: Tensor | float, end: Tensor | float, steps: int, **options: Any) -> Tensor:
    start, end = (x.to(options["dtype"]) if isinstance(x, Tensor) else int(x) for x in (start, end))
    return torch.linspace(start, end, steps, **options)
