"""`torch.complex` of parts that may broadcast at run time."""

import torch
from torch import Tensor

from faithful_ops.ops.symbolic import is_dynamic
from faithful_ops.registry import traced_as


@traced_as(torch.complex, family="complex", when=lambda call: is_dynamic(call.real) and is_dynamic(call.imag))
def _complex(real: Tensor, imag: Tensor) -> Tensor:
    """The two parts are put side by side, which does not broadcast."""
    return torch.complex(*torch.broadcast_tensors(real, imag))
