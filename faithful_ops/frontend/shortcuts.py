"""Code that gives attention no mask where nothing is padded, but only in eager, since an export cannot look.

Its author takes the two routes to agree. If they let other tokens meet, the model is traced as eager runs it.
"""

import contextlib
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from faithful_ops.frontend import private
from faithful_ops.frontend.isolation import cloned, standing_in
from faithful_ops.frontend.numbers import Namespace

_HIDDEN = -1e3
"""A float mask adds less than this to the score of a token that must not be seen."""


def _is_real_instance(x: Any, kinds: Any) -> bool:
    return kinds is not private.FakeTensor and isinstance(x, kinds)


def hide_fakes(names: Namespace, undo: contextlib.ExitStack) -> None:
    """A module that asks whether it is traced may also ask whether a tensor is fake."""
    if "isinstance" not in names:
        names["isinstance"] = _is_real_instance
        undo.callback(names.pop, "isinstance")


def _unpadded(x: Tensor) -> Tensor:
    is_mask = not x.is_floating_point() and bool(((x == 0) | (x == 1)).all() and x.any())
    return torch.ones_like(x) if is_mask else cloned(x)


class _Beside(private.TorchDispatchMode):
    """The model sees only fake tensors. Those that need no weight are computed beside them, to answer its questions."""

    def __init__(self) -> None:
        super().__init__()
        self.values = WeakIdKeyDictionary()

    def _forget(self, written: Tensor) -> None:
        for x in [x for x in self.values if x.untyped_storage() is written.untyped_storage()]:
            del self.values[x]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.lift_fresh.default:
            self.values[args[0]] = args[0]  # `torch.tensor` has just made it.
        tensors = [x for x in private.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if func.namespace != "aten" or not all(x in self.values for x in tensors):
            if tensors and private.schema(func).is_mutable:
                self._forget(kwargs.get("out", tensors[0]))
            return func(*args, **kwargs)
        with private.no_dispatch_modes():
            real_args, real_kwargs = private.tree_map_only(Tensor, self.values.__getitem__, (args, kwargs))
            real = func(*real_args, **real_kwargs)
        if not isinstance(real, Tensor | tuple | list):
            return real
        result = func(*args, **kwargs)
        self.values.update(zip(private.tree_leaves(result), private.tree_leaves(real), strict=True))
        return result


class _Attentions(TorchFunctionMode):
    def __init__(self, beside: _Beside) -> None:
        super().__init__()
        self._values = beside.values
        self.calls: list[tuple[tuple[int, int], Tensor | bool | None]] = []
        """The lengths of each, and its mask if that is known. Without a mask, whether it is causal."""

    def _see(
        self,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: Any = 0,
        is_causal: bool = False,
        **_: Any,
    ) -> None:
        self.calls.append(
            ((query.shape[-2], key.shape[-2]), is_causal if attn_mask is None else self._values.get(attn_mask))
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            self._see(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _attentions(model: Any, inputs: Any) -> list[Any]:
    fakes = private.FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    seen = _Attentions(beside := _Beside())

    def without_values(x: Tensor) -> Tensor:
        beside.values[fake := fakes.from_tensor(x)] = _unpadded(x)
        return fake

    # Eager's route may need values, as for a router. The calls up to there still count.
    with contextlib.suppress(Exception, SystemExit), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        args, kwargs = private.tree_map_only(Tensor, without_values, inputs)
        with standing_in(model, lambda x: fakes.from_tensor(x.detach())), torch.no_grad(), fakes, beside, seen:
            model(*args, **kwargs)
    return seen.calls


def changes_attention(model: Any, inputs: Any, askers: list[Namespace]) -> bool:
    """`askers` are the globals of the modules that asked whether they are exported."""
    with contextlib.ExitStack() as undo:
        for names in askers:
            hide_fakes(names, undo)
        eager = _attentions(model, inputs)
    if not any(isinstance(mask, bool) for _, mask in eager):
        return False
    with private.compiling():
        exported = _attentions(model, inputs)
    for (lengths, is_causal), (others, mask) in zip(eager, exported, strict=False):
        if lengths != others:
            break
        if isinstance(is_causal, bool) and isinstance(mask, Tensor):
            meet = mask.new_ones(lengths, dtype=torch.bool)
            if ((mask > _HIDDEN if mask.is_floating_point() else mask) != (meet.tril() if is_causal else meet)).any():
                return True
    return False
