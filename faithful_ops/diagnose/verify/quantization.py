"""Judging a quantised model, whose file may round a value to the step beside eager's.

How far that moves an output depends on the layers after it. So eager runs again with a few values of each rounding
moved by one step, and what that does to the output is the unit that the file's error is counted in.
"""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from faithful_ops.frontend import private
from faithful_ops.ops.quantized.tensors import AVERAGES, name_of
from faithful_ops.registry import define_own_ops, traced_forms

NOTE = (
    "The model is quantised, so its outputs are judged in steps. The noise is what it does to an output if a few "
    "values of each rounding move by one step."
)
_SHARE, _SHARE_OF_MEANS, _SHARE_OF_DYNAMIC = 1 / 64, 1 / 16, 1 / 256
"""How many values move. An integer kernel rounds its bias, a mean has many ties, and a dynamic layer has neither."""
_DYNAMIC_STEPS = 127
_ROUNDS = ("fake_quant", "_fake_quantize", "quantize_per_", "rounded", "fused_moving_avg")
_CURVES = ("sigmoid", "hardsigmoid", "tanh", "gelu", "leaky_relu")


def _is_dynamic(name: str) -> bool:
    is_layer = name.endswith("_dynamic") or name in ("quantized_lstm", "quantized_gru")
    return is_layer or name in ("dynamic_linear", "dynamic_sweep")


@functools.cache
def _float_forms() -> dict[Any, Any]:
    """Our forms of the ops that have packed weights, and floats for their inputs and results."""
    define_own_ops()
    forms = ((name_of(form.original), form) for form in traced_forms() if form.family == "quantized")
    wanted = ((name, form) for name, form in forms if not name.endswith("unpack"))
    return {x.original: x.function for name, x in wanted if _is_dynamic(name) or "embedding" in name or "fp16" in name}


class TrueValues(TorchFunctionMode):
    """For the float64 run. torch has those ops in float32 only, so their noise would not show."""

    rounds = False
    """Whether the model has rounded a value to a grid."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        self.rounds |= name.startswith(_ROUNDS) or _is_dynamic(name)
        return _float_forms().get(func, func)(*args, **(kwargs or {}))


class OffByAStep(TorchFunctionMode):
    """Weights and the model's own inputs are rounded exactly, so only what is computed from an input moves."""

    def __init__(self, module: torch.nn.Module, seed: int) -> None:
        super().__init__()
        self._module, self._generator = module, torch.Generator().manual_seed(seed)
        self._computed, self._fixed = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def _moved(self, x: Tensor, step: float, share: float) -> Tensor:
        moves = torch.zeros(x.numel())
        places = torch.randint(
            max(x.numel(), 1), (min(int(x.numel() * share) + 1, x.numel()),), generator=self._generator
        )
        moves[places] = (torch.randint(2, places.shape, generator=self._generator) * 2 - 1) * step
        return x + moves.view(x.shape).to(x)

    def _with_moved_input(self, name: str, args: Any) -> Any:
        x = args[0]
        if _is_dynamic(name) and x.numel():
            step = float(x.max().clamp(min=0) - x.min().clamp(max=0)) / _DYNAMIC_STEPS
            return self._moved(x, step, _SHARE_OF_DYNAMIC), *args[1:]
        if name.startswith(_ROUNDS) and x in self._computed and len(args) > 1:
            scale = args[5 if name.startswith("fused") else 1]
            return self._moved(x, float(torch.as_tensor(scale).max()), _SHARE), *args[1:]
        return args

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._fixed:  # Only now does the module hold the tensors of this run.
            self._fixed.update((x, True) for x in itertools.chain(self._module.parameters(), self._module.buffers()))
        name, operands = name_of(func), [x for x in private.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        result = func(
            *(self._with_moved_input(name, args) if args and isinstance(args[0], Tensor) else args), **(kwargs or {})
        )
        is_mean = name.startswith(AVERAGES)
        is_new = is_mean or name in _CURVES or str(func).startswith("quantized.")
        if is_new and isinstance(result, Tensor) and result.is_quantized and not name.endswith("unpack"):
            moved = self._moved(result.dequantize(), result.q_scale(), _SHARE_OF_MEANS if is_mean else _SHARE)
            result = torch.quantize_per_tensor(moved, result.q_scale(), result.q_zero_point(), result.dtype)
        kind = self._fixed if all(x in self._fixed for x in operands) else self._computed
        kind.update((x, True) for x in private.tree_leaves(result) if isinstance(x, Tensor))
        return result
