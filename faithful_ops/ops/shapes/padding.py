"""Padding that wraps around, or that crops."""

import torch
from torch import Tensor

from faithful_ops.onnx.context import context
from faithful_ops.ops.entries import arguments_decomposition, missing
from faithful_ops.ops.symbolic import is_symbolic
from faithful_ops.ops.tensors import is_empty
from faithful_ops.registry import Call

aten = torch.ops.aten

_FIRST_OPSET_THAT_WRAPS = 19


def grown_and_cropped(pad: list[int]) -> tuple[list[int], list[int]]:
    """The positive and the negative part of a padding. The second is empty if nothing can be cropped."""
    grow, crop = [torch.sym_max(n, 0) for n in pad], [torch.sym_min(n, 0) for n in pad]
    return grow, crop if is_symbolic(*crop) or any(crop) else []


def _is_beyond_wrap(call: Call) -> bool:
    has_wrap = context().opset >= _FIRST_OPSET_THAT_WRAPS
    return call.mode == "circular" and (not has_wrap or is_empty(call.self) or bool(grown_and_cropped(call.pad)[1]))


@missing(
    "pad",
    bound="exact",
    fixes="circular padding is not valid before opset 19, and fails on an empty batch",
    when=_is_beyond_wrap,
    takes_half=True,
)
def circular_pad(self: Tensor, pad: list[int], mode: str = "constant", value: float | None = None) -> Tensor:
    grow, crop = grown_and_cropped(pad)
    self = aten.constant_pad_nd(self, crop) if crop else self
    for back, (before, after) in enumerate(zip(grow[::2], grow[1::2], strict=True), 1):
        ends = self.narrow(-back, self.shape[-back] - before, before), self.narrow(-back, 0, after)
        self = torch.cat([ends[0], self, ends[1]], -back)
    return self


@arguments_decomposition(
    "pad",
    fixes="replicate padding does not run at a size where its negative part crops the whole axis",
    bound="exact",
    when=lambda call: call.mode == "replicate" and bool(grown_and_cropped(call.pad)[1]) and not is_symbolic(*call.pad),
    takes_half=True,
)
def replicate_then_crop(self: Tensor, pad: list[int], mode: str = "constant", value: float | None = None) -> Tensor:
    grow, crop = grown_and_cropped(pad)
    return torch.constant_pad_nd(torch.ops.aten.pad(self, grow, mode), crop)
