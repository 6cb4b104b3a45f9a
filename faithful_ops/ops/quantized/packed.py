"""The weights that torch keeps packed for its own kernels, read out into plain tensors that can be traced."""

import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from faithful_ops.frontend import private

Result = TypeVar("Result")


@dataclass(eq=False)
class Packed:
    """Stands for a packed object, or for a quantised tensor, while the model is traced."""

    source: Any
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """A layer's "weight", with its "scale" and "zero_point" if it has integers, and its "bias". Or a "table"."""
    axis: int = 0
    bits: int = 8
    reduce_range: bool = False
    window: dict[str, Any] = field(default_factory=dict)
    """A convolution's stride and the like."""
    parts: tuple["Packed", ...] = ()
    """A recurrent cell's two linear layers."""

    @property
    def operands(self) -> list[Tensor | None]:
        return [self.tensors.get(name) for name in ("weight", "scale", "zero_point", "bias")]

    def widened(self) -> Tensor:
        weight, scale, zero_point, _ = self.operands
        if scale is None:
            return self.tensors["weight"].float()
        return torch.ops.faithful_ops.widened(weight, scale, zero_point, self.axis)

    def unpack(self) -> Any:
        """A layer's `weight()` and its `repr` ask for this."""
        return outside_the_trace(self.source.unpack)

    def named_tensors(self) -> dict[str, Tensor]:
        inner = {f"{name}_{k}": x for k, part in enumerate(self.parts) for name, x in part.tensors.items()}
        return self.tensors | inner


def outside_the_trace(work: Callable[[], Result]) -> Result:
    """torch's modes belong to a thread, so another one computes real values in the middle of a trace."""
    with ThreadPoolExecutor(1) as worker:
        return worker.submit(torch.no_grad()(work)).result()


def _layer(source: Any, weight: Tensor, bias: Tensor | None = None) -> Packed:
    packed = Packed(source, {} if bias is None else {"bias": bias.detach().clone()})
    if not weight.is_quantized:
        packed.tensors["weight"] = weight.half()
        return packed
    if weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        scale, zero_point = torch.tensor(weight.q_scale()), torch.tensor(weight.q_zero_point())
    else:
        scale, zero_point = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
        zero_point = zero_point[0].clone() if (zero_point == zero_point[0]).all() else zero_point
        packed.axis = weight.q_per_channel_axis()
    integers = weight.int_repr().contiguous()
    packed.tensors |= {"weight": integers, "scale": scale.float(), "zero_point": zero_point.to(integers.dtype)}
    return packed


def _convolution(source: Any) -> Packed:
    packed = _layer(source, *source.unpack())
    names = "stride", "padding", "dilation", "groups", *["output_padding"] * source.transpose()
    packed.window = {name: getattr(source, name)() for name in names}
    return packed


def _table(source: Any) -> Packed:
    """Each row's bytes, then its scale and its offset, as the `rowwise_offsets` ops take it."""
    weight, bits = source.unpack(), source.bit_rate()
    scale = weight.q_per_channel_scales().float()
    offset = -weight.q_per_channel_zero_points().float() * scale
    # A row whose scale is 0 has no zero point. It holds its offset in every place.
    if len(flat := (scale == 0).nonzero().flatten()):
        lookup = torch.ops.quantized.embedding_byte if bits == 8 else torch.ops.quantized.embedding_4bit
        offset[flat] = lookup(source, flat)[:, 0]
    factors = torch.stack([scale, offset], 1).to(torch.float32 if bits == 8 else torch.float16)
    table = torch.cat([weight.int_repr().view(len(scale), -1), factors.view(torch.uint8)], 1)
    return Packed(source, {"table": table}, bits=bits)


def _cell(source: Any) -> Packed:
    _, _, _, flags, layers = source.__getstate__()[0]
    return Packed(source, parts=tuple(_layer(x, *x.unpack()) for x in layers), reduce_range=any(flags))


_READERS: dict[str, Callable[[Any], Packed]] = {
    "LinearPackedParamsBase": lambda source: _layer(source, *source.unpack()),
    "Conv2dPackedParamsBase": _convolution,
    "Conv3dPackedParamsBase": _convolution,
    "EmbeddingPackedParamsBase": _table,
    "CellParamsBase": _cell,
}
_READ = weakref.WeakValueDictionary[int, Packed]()
"""By the id of the source. A second run of the model's code must meet the very objects that the first one did."""


def is_packed(value: Any) -> bool:
    if isinstance(value, torch.ScriptObject):
        return private.script_class(value) in _READERS
    return type(value) is Tensor and value.is_quantized


def unpacked(value: Any) -> Packed:
    if isinstance(value, Packed):
        return value
    if (packed := _READ.get(id(value))) is None:
        read = (lambda x: _layer(x, x)) if isinstance(value, Tensor) else _READERS[private.script_class(value)]
        packed = _READ[id(value)] = outside_the_trace(lambda: read(value))
    return packed
