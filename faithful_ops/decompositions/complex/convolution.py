"""Complex convolutions, as four real ones each."""

from typing import Any

import torch
from torch import Tensor

from faithful_ops.catalogue import named_arguments
from faithful_ops.context import context
from faithful_ops.decompositions.complex.products import bilinear
from faithful_ops.decompositions.complex.rules import rule
from faithful_ops.decompositions.convolution import with_bias

aten = torch.ops.aten

_BOUND = "that of a real convolution with twice the taps"


@rule("convolution", bound=_BOUND, fixes="no complex128, nor an output_padding as large as the stride")
def convolution(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    return with_bias(bilinear(lambda x, w: aten.convolution(x, w, None, *options), input, weight), bias)


@rule("conv1d conv2d conv3d", bound=_BOUND, fixes="no complex128, and no input without a batch axis")
def conv(*args: Any) -> Tensor:
    x, weight, bias, *sizes, groups = named_arguments(context().op, args, {}).values()
    batched = x.ndim == weight.ndim
    stride, padding, dilation = ([n] if isinstance(n, int) else n for n in sizes)
    y = convolution(x if batched else x.unsqueeze(0), weight, bias, stride, padding, dilation, False, [0], groups)
    return y if batched else y.squeeze(0)
