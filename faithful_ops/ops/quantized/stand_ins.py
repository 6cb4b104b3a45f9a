"""What quantised modules hold and do while they are traced, where torch cannot trace them as they are."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.ao.nn.intrinsic.qat as fused
from torch import Tensor
from torch.ao.nn.quantized import Quantize, dynamic
from torch.nn import Module
from torch.nn.utils.rnn import PackedSequence

from faithful_ops.frontend import private
from faithful_ops.onnx.context import RefusedError
from faithful_ops.ops.quantized.packed import is_packed, outside_the_trace, unpacked
from faithful_ops.ops.recurrent.packing import batch_of

_WITH_NORM = (fused.ConvBn1d, fused.ConvBn2d, fused.ConvBn3d)


@contextlib.contextmanager
def _having(module: Module, attributes: dict[str, Any]) -> Iterator[None]:
    before = {name: vars(module)[name] for name in attributes if name in vars(module)}
    try:
        vars(module).update(attributes)
        yield
    finally:
        for name in attributes:
            vars(module).pop(name, None)
        vars(module).update(before)


def _refuse_observer(name: str, way_out: str, *_: Any, **__: Any) -> None:
    cause = "it is still on, so each call would change how the model rounds"
    raise RefusedError(cause, way_out).at(f"the observer {name}".strip(), None)


def _keeps_statistics(module: Module) -> bool:
    """It goes by the interface, which torchao's own classes have too."""
    return hasattr(module, "calculate_qparams") and hasattr(module, "min_val")


def _is_observing(module: Any) -> bool:
    flag = module.static_enabled if hasattr(module, "static_enabled") else module.observer_enabled
    return _keeps_statistics(module.activation_post_process) and bool(flag.any())


def _rounded(module: Any, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    learns = hasattr(module, "static_enabled")
    limits = module if learns else module.activation_post_process
    if module.qscheme in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, limits.quant_min, limits.quant_max)
    return torch.fake_quantize_per_channel_affine(
        x, scale, zero_point, module.ch_axis, limits.quant_min, limits.quant_max
    )


def _by_buffers(module: Any, x: Tensor) -> Tensor:
    return _rounded(module, x, module.scale, module.zero_point)


def _by_parameters(module: Any, least_scale: float, x: Tensor) -> Tensor:
    is_symmetric = module.qscheme in (torch.per_tensor_symmetric, torch.per_channel_symmetric)
    zero_point = (module.zero_point * (not is_symmetric)).round().clamp(module.quant_min, module.quant_max)
    return _rounded(module, x, module.scale.clamp(min=least_scale), zero_point.int())


def _by_statistics(module: Any) -> Callable[[Tensor], Tensor]:
    """The fused kernel works its scale out anew on each call, so the buffers can be out of date."""
    twin, channels = copy.deepcopy(module), module.activation_post_process.min_val
    twin(channels.new_zeros([1] * max(module.ch_axis, 0) + [channels.numel(), 1]))
    if torch.equal(twin.scale, module.scale) and torch.equal(twin.zero_point, module.zero_point):
        return functools.partial(_by_buffers, module)
    scale, zero_point = twin.scale.tolist(), twin.zero_point.tolist()
    return lambda x: _rounded(module, x, x.new_tensor(scale, dtype=torch.float32), x.new_tensor(zero_point).int())


def _fake_quantizer(name: str, module: Any) -> Callable[..., Any] | None:
    """Its `forward` with the flags read already. None for a class with a `forward` of its own."""
    if _is_observing(module):
        way_out = "call `model.apply(torch.ao.quantization.disable_observer)` first"
        if hasattr(module, "static_enabled"):
            way_out = "call its `toggle_observer_update(False)` first"
        return functools.partial(_refuse_observer, name, way_out)
    owner = type(module).forward.__qualname__.removesuffix(".forward")
    if owner not in ("FakeQuantize", "FusedMovingAvgObsFakeQuantize", "_LearnableFakeQuantize"):
        return None
    if not module.fake_quant_enabled.any():
        return lambda x: x
    if owner == "_LearnableFakeQuantize":
        return functools.partial(_by_parameters, module, module.eps.item())
    return functools.partial(_by_buffers, module) if owner == "FakeQuantize" else _by_statistics(module)


def _with_folded_norm(layer: Any, x: Tensor) -> Tensor:
    """The layer scales its weights by the norm, undoes that on the result, and then applies the norm.

    This is the same without the detour, which would keep the convolution from an integer kernel.
    """
    norm = layer.bn
    factor = norm.weight / torch.sqrt(norm.running_var + norm.eps)
    weight = layer.weight_fake_quant(layer.weight * factor.reshape(-1, *[1] * (layer.weight.ndim - 1)))
    shift = -norm.running_mean if layer.bias is None else layer.bias - norm.running_mean
    return private.convolve_as(layer, x, weight, shift * factor + norm.bias)


def _quantize(module: Any, x: Tensor) -> Tensor:
    return torch.quantize_per_tensor(x, module.scale, module.zero_point, module.dtype)


def _forward_packed(layer: Any, input: PackedSequence, hx: Any = None) -> tuple[PackedSequence, Any]:
    """The layer's own turns the number of sequences into a plain number, and does so again to check the state."""
    layer.check_input(input.data, input.batch_sizes)
    with _having(layer, {"check_forward_args": lambda *_: None}):
        sizes = input.batch_sizes
        data, hidden = layer.forward_impl(input.data, hx, sizes, batch_of(sizes), input.sorted_indices)
    return input._replace(data=data), layer.permute_hidden(hidden, input.unsorted_indices)


def _stand_ins(name: str, module: Any) -> dict[str, Any]:
    """The attributes that the module has while it is traced."""
    found: dict[str, Any] = {}
    for attribute, value in vars(module).items():
        if is_packed(value):
            found[attribute] = packed = unpacked(value)
            # torch names a constant after the attribute that holds it.
            prefix = attribute.strip("_").removesuffix("_params")
            found |= {f"{prefix}_{part}": x for part, x in packed.named_tensors().items()}
    if hasattr(module, "fake_quant_enabled") and hasattr(module, "activation_post_process"):
        if forward := outside_the_trace(lambda: _fake_quantizer(name, module)):
            found["forward"] = forward
    elif _keeps_statistics(module):
        way_out = "finish the calibration, and call `torch.ao.quantization.convert`"
        found["forward"] = functools.partial(_refuse_observer, name, way_out)
    elif type(module).forward is Quantize.forward:
        found["forward"] = functools.partial(_quantize, module)
    elif isinstance(module, dynamic.LSTM | dynamic.GRU):
        found["forward_packed"] = functools.partial(_forward_packed, module)
    elif isinstance(module, _WITH_NORM) and not module.bn.training:
        found["_forward"] = functools.partial(_with_folded_norm, module)
    return found


def _in_place_of(forward: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
    """torch matches the example's arguments with the parameters of `forward`."""
    return functools.wraps(forward)(lambda *args, **kwargs: stand_in(*args, *kwargs.values()))


@contextlib.contextmanager
def quantized_stand_ins(model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, module in list(model.named_modules()) if isinstance(model, Module) else ():
            if not isinstance(module, torch.jit.ScriptModule) and (found := _stand_ins(name, module)):
                if "forward" in found:
                    found["forward"] = _in_place_of(module.forward, found["forward"])
                stack.enter_context(_having(module, found))
        yield
