"""Running totals along an axis."""

from collections.abc import Callable

import onnx_ir as ir
import torch
from torch import Tensor

from faithful_ops.catalogue import decomposition
from faithful_ops.context import context
from faithful_ops.scans import Scan


class _TensorScan(Scan[Tensor]):
    def split(self, x: Tensor, distance: int) -> tuple[Tensor, Tensor, Tensor]:
        rest = x.shape[self.axis] - distance
        return x.narrow(self.axis, 0, distance), x.narrow(self.axis, 0, rest), x.narrow(self.axis, distance, rest)

    def join(self, head: Tensor, tail: Tensor) -> Tensor:
        return torch.cat([head, tail], self.axis)


def running_totals(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    """The total of each prefix under `combine(earlier, later)`. The axis must have a static length."""
    return _TensorScan(combine, dim).unrolled(x, x.shape[dim])


@decomposition(
    "aten::cumsum",
    family="math",
    fixes="a float32 total, such as a phase, drifts from eager's, which on the CPU is added up in float64",
    bound="one rounding of the exact sum",
    when=lambda call: (
        (call.dtype or call.self.dtype) == torch.float32 and context().target.has_type(ir.DataType.DOUBLE)
    ),
)
def cumsum(self: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return self.float().double().cumsum(dim).float()
