"""A model's sparse parameters, buffers and attributes, which torch cannot trace and a file cannot hold.

Tracing sees an empty tensor in each one's place. `forward` sees a stand-in, whose items are constants.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from faithful_ops.frontend.patching import around_forward
from faithful_ops.ops.sparse.matrices import Items, stand_in, stored_items


def _is_sparse(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout not in (torch.strided, torch.jagged)


class SparseWeights:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._held: list[tuple[nn.Module, str, Items, torch.Size, Tensor]] = []
        for part in model.modules():
            for name, x in (
                *vars(part).items(),
                *part.named_buffers("", False, False),
                *part.named_parameters("", False, False),
            ):
                if _is_sparse(x):
                    empty = torch.empty(0, device=x.device)
                    empty = nn.Parameter(empty) if isinstance(x, nn.Parameter) else empty
                    self._held.append((part, name, stored_items(x), x.shape, empty))

    def _with_stand_ins(self, forward: Any, args: Any, kwargs: Any) -> Any:
        # An instance's own attribute goes before a weight of that name.
        before = [(vars(part), name, vars(part).get(name)) for part, name, *_ in self._held]
        for part, name, items, shape, _ in self._held:
            vars(part)[name] = stand_in(items, shape)
        try:
            return forward(*args, **kwargs)
        finally:
            for attributes, name, plain in before:
                attributes.pop(name) if plain is None else attributes.update({name: plain})

    def hidden(self) -> contextlib.AbstractContextManager[None]:
        """The caller's `standing_in` puts the weights back."""
        for part, name, *_, empty in self._held:
            setattr(part, name, empty)
        return around_forward(self._model, self._with_stand_ins) if self._held else contextlib.nullcontext()
