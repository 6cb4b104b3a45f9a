"""A batch of gradients at once, as `jacobian(..., vectorize=True)` asks for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faithful_ops.registry import traced_as


@traced_as(torch.autograd.grad, family="missing", when=lambda call: call.is_grads_batched)
def _batched(
    outputs: Any, inputs: Any, grad_outputs: Sequence[Tensor], is_grads_batched: bool = False, **options: Any
) -> Any:
    """torch uses an older `vmap` here, which takes no symbolic size."""
    found: list[Tensor | None] = []

    def for_one(row: Any) -> list[Tensor]:
        found[:] = torch.autograd.grad(outputs, inputs, row, **options)
        return [x for x in found if x is not None]

    batches = iter(torch.vmap(for_one)(grad_outputs))
    return tuple(None if x is None else next(batches) for x in found)
