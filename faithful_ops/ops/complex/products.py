"""Matrix products and convolutions: four real ones each. Gauss's three lose the smaller part's accuracy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faithful_ops.frontend.nodes import named_arguments
from faithful_ops.onnx.context import context
from faithful_ops.ops.complex.rules import Operand, rule
from faithful_ops.ops.convolution.decompositions import with_bias

aten = torch.ops.aten

_BOUND = "that of a real product with twice the terms"
_CONVOLUTION_BOUND = "that of a real convolution with twice the taps"


def bilinear(function: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    a, b, c, d = x.real, x.imag, y.real, y.imag
    return torch.complex(function(a, c) - function(b, d), function(a, d) + function(b, c))


@rule("matmul mm bmm mv dot", bound=_BOUND)
def matrix_product(self: Tensor, other: Tensor) -> Tensor:
    return bilinear(torch.matmul, self, other)


@rule("vdot", bound=_BOUND)
def vdot(self: Tensor, other: Tensor) -> Tensor:
    return self.conj() @ other


@rule("linear", bound=_BOUND)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = input @ weight.t()
    return product if bias is None else product + bias


@rule("addmm addmv addr baddbmm addbmm", bound=_BOUND)
def add_product(self: Tensor, x: Tensor, y: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    op = context().op
    product = x.unsqueeze(1) * y if op is aten.addr.default else x @ y
    product = product.sum(0) if op is aten.addbmm.default else product
    product = product if alpha == 1 else product * alpha
    # With beta zero, eager does not read `self`, so a NaN in it is lost.
    return product if beta == 0 else product + (self if beta == 1 else self * beta)


@rule("linalg_cross", bound="2 ULP of the larger term")
def cross(self: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    def turned(z: Tensor, by: int) -> Tensor:
        return torch.cat([z.narrow(dim, by, 3 - by), z.narrow(dim, 0, by)], dim)

    return turned(self, 1) * turned(other, 2) - turned(self, 2) * turned(other, 1)


@rule("conv1d conv2d conv3d", bound=_CONVOLUTION_BOUND, fixes="no complex128, and no input without a batch axis")
def conv(*args: Any) -> Tensor:
    x, weight, bias, *sizes, groups = named_arguments(context().op, args, {}).values()
    batched = x.ndim == weight.ndim
    stride, padding, dilation = ([n] if isinstance(n, int) else n for n in sizes)
    options = stride, padding, dilation, False, [0], groups
    y = bilinear(lambda a, w: aten.convolution(a, w, None, *options), x if batched else x.unsqueeze(0), weight)
    y = with_bias(y, bias)
    return y if batched else y.squeeze(0)
