"""Resizes that torch would trace as other formulas."""

from typing import Any

import torch
from torch import Tensor

from faithful_ops.onnx.context import RefusedError
from faithful_ops.registry import traced_as


def _through_its_vec_form(packet: Any) -> None:
    """While it traces, torch replaces the plain overload by a formula that rounds bytes otherwise than eager."""

    @traced_as(packet, packet.default, family="arguments", when=lambda call: call.self.dtype == torch.uint8)
    def resize(
        self: Tensor, output_size: Any, align_corners: bool, scales_h: Any = None, scales_w: Any = None
    ) -> Tensor:
        scales = [scales_h, scales_w]
        if scales == [None, None]:
            return packet.vec(self, output_size, align_corners, None)
        result = None if None in scales else packet.vec(self, None, align_corners, scales)
        if result is None or list(result.shape[2:]) != [*output_size]:
            cause = "the scales of a uint8 image do not give its `output_size`"
            raise RefusedError(cause, "call `interpolate`, or convert the image to float").at(str(packet), None)
        return result


for _packet in (torch.ops.aten.upsample_bilinear2d, torch.ops.aten.upsample_bicubic2d):
    _through_its_vec_form(_packet)
