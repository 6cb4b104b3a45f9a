"""The masks of `nn.TransformerEncoder` and `nn.TransformerDecoder`.

With a padding mask, eager's encoder packs the sequences into a nested tensor, and fills the padded places with zeros
afterwards. It does that only if each sequence's padding follows its items. Tracing takes the other path, which computes
those places too.
"""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from faithful_ops.registry import Call, traced_as


def _looks_for_a_causal_mask(_: Call) -> bool:
    return any(frame.f_code.co_name == "_detect_is_causal_mask" for frame, _ in traceback.walk_stack(sys._getframe()))


@traced_as(Tensor.all, family="arguments", when=_looks_for_a_causal_mask)
def _is_causal(self: Tensor) -> bool:
    """A yes would only be a hint. Without it the mask itself is applied, and the file needs no branch."""
    return False


@traced_as("is_left_aligned", family="arguments")
def _may_pack(t: Tensor, mask: Tensor) -> bool:
    """Old torch asks this of the mask's values even while it traces."""
    return False


def _encoder_that_packs() -> nn.TransformerEncoder | None:
    """The one whose `forward` is calling a layer, if nothing but the mask's values could keep it from packing."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    if (frame := next((x for x in frames if x.f_code is nn.TransformerEncoder.forward.__code__), None)) is None:
        return None
    encoder, src, mask, padding = (frame.f_locals[name] for name in ("self", "src", "mask", "src_key_padding_mask"))
    is_on = torch.backends.mha.get_fastpath_enabled() and getattr(encoder, "use_nested_tensor", False)
    is_plain = not encoder.layers[0].training and not torch.is_autocast_enabled() and src.ndim == 3 and mask is None
    needs_autograd = torch.is_grad_enabled() and src.is_leaf and src.requires_grad
    return encoder if is_on and is_plain and padding is not None and not needs_autograd else None


def _dropped(encoder: nn.TransformerEncoder, padding: Tensor) -> Tensor:
    """The places that packing leaves out. There are none if eager would not pack."""
    is_padding = padding != 0
    beyond = torch.arange(padding.shape[1], device=padding.device) >= (~is_padding).sum(1, keepdim=True)
    return beyond & (beyond == is_padding).all() if getattr(encoder, "mask_check", True) else beyond


def _mask_as_packed(_: Any, args: Any, kwargs: Any) -> Any:
    """Packing reads any number but 0 in a float mask as padding, and without `mask_check` only counts the items."""
    if (encoder := _encoder_that_packs()) is None:
        return None
    padding = kwargs["src_key_padding_mask"]
    dropped = _dropped(encoder, padding)
    rest = padding if getattr(encoder, "mask_check", True) else torch.zeros_like(padding)
    return args, kwargs | {"src_key_padding_mask": rest.masked_fill(dropped, -torch.inf)}


def _zero_padding(_: Any, args: Any, kwargs: Any, result: Tensor) -> Tensor:
    if (encoder := _encoder_that_packs()) is None:
        return result
    return result.masked_fill(_dropped(encoder, kwargs["src_key_padding_mask"]).unsqueeze(2), 0)


@contextlib.contextmanager
def padding_as_in_inference(model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for part in model.modules() if isinstance(model, nn.Module) else ():
            if isinstance(part, nn.TransformerEncoder) and part.layers:
                for layer in dict.fromkeys(part.layers):
                    hooks.enter_context(layer.register_forward_pre_hook(_mask_as_packed, with_kwargs=True))
                hooks.enter_context(part.layers[-1].register_forward_hook(_zero_padding, with_kwargs=True))
        yield
