"""Reading and writing by index or mask."""

import torch
from torch import Tensor

from faithful_ops.onnx.context import context
from faithful_ops.ops.complex.movement import each_part
from faithful_ops.ops.complex.reductions import from_logarithm
from faithful_ops.ops.complex.rules import Operand, rule
from faithful_ops.ops.scatters.decompositions import scatter_operands
from faithful_ops.ops.tensors import is_empty

aten = torch.ops.aten

_REAL = "that of the real op"


@rule("index.Tensor _unsafe_index.Tensor", bound="exact")
def index(self: Tensor, indices: list[Tensor | None]) -> Tensor:
    """Always on the pair: a mask would give each part a size of its own, not known to be the other's."""
    return torch.view_as_complex(aten.index.Tensor(torch.view_as_real(self), indices))


@rule("index_add", bound=_REAL)
def index_add(self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Operand = 1) -> Tensor:
    source = source if alpha == 1 else source * alpha
    return each_part(aten.index_add.default, self.dtype, self, dim, index, source)


@rule("gather", bound="exact")
def gather(self: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    z, places = torch.atleast_1d(self), torch.atleast_1d(index)
    if places.ndim != z.ndim:  # Only an empty index may have another rank.
        return self.new_zeros(index.shape)
    return each_part(aten.gather.default, self.dtype, z, dim, places).reshape(index.shape)


@rule("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add", bound=_REAL)
def scatter(self: Tensor, dim: int, index: Tensor, src: Operand, *, reduce: str | None = None) -> Tensor:
    op = context().op
    if is_empty(index):
        return self
    z, index, src = scatter_operands(self, index, src)
    if reduce == "multiply":
        logs = torch.zeros_like(z, dtype=torch.complex128).scatter_add(dim, index, src.to(torch.complex128).log())
        return (z * from_logarithm(logs)).to(self.dtype).reshape(self.shape)
    op = aten.scatter_add.default if reduce or op is aten.scatter_add.default else aten.scatter.src
    return each_part(op, self.dtype, z, dim, index, src).reshape(self.shape)
