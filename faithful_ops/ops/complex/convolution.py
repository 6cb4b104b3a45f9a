"""Complex convolutions, as four real ones each."""

from typing import Any

import torch
from torch import Tensor

from faithful_ops.frontend.nodes import named_arguments
from faithful_ops.onnx.context import context
from faithful_ops.ops.complex.products import bilinear
from faithful_ops.ops.complex.rules import rule
from faithful_ops.ops.convolution.decompositions import with_bias

aten = torch.ops.aten

_BOUND = "that of a real convolution with twice the taps"


@rule("conv1d conv2d conv3d", bound=_BOUND, fixes="no complex128, and no input without a batch axis")
def conv(*args: Any) -> Tensor:
    x, weight, bias, *sizes, groups = named_arguments(context().op, args, {}).values()
    batched = x.ndim == weight.ndim
    stride, padding, dilation = ([n] if isinstance(n, int) else n for n in sizes)
    options = stride, padding, dilation, False, [0], groups
    y = bilinear(lambda a, w: aten.convolution(a, w, None, *options), x if batched else x.unsqueeze(0), weight)
    y = with_bias(y, bias)
    return y if batched else y.squeeze(0)
