"""Systems with the unknown on the left."""

import torch
from torch import Tensor

from faithful_ops.registry import decomposition


@decomposition(
    "aten::linalg_lu_solve",
    family="linalg",
    fixes="torch traces the result as a lazy conjugate, which cannot be seen as a pair",
    bound="that of the system with the unknown on the right",
    inputs=("complex",),
    when=lambda call: not call.left,
)
def lu_solve_by_adjoints(LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    return torch.linalg.lu_solve(LU, pivots, B.mH, adjoint=not adjoint).mH
