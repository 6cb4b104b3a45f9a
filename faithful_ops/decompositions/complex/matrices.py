"""Inverses, linear systems and the exponential, by way of the real matrix that does the same to pairs."""

import math

import torch
from torch import Tensor

from faithful_ops.context import RefusedError
from faithful_ops.decompositions.complex.rules import rule

MOST_ROWS = 64
"""Elimination is unrolled, so its nodes grow with the rows."""
_SQUARINGS = 24
_BOUND = "that of elimination with partial pivoting"


def _stacked(z: Tensor) -> Tensor:
    """[..., n, m] -> [..., 2n, m], with each row's imaginary part under its real one."""
    return torch.stack([z.real, z.imag], -2).reshape(*z.shape[:-2], 2 * z.shape[-2], z.shape[-1])


def _unstacked(x: Tensor) -> Tensor:
    return torch.complex(x[..., 0::2, :], x[..., 1::2, :])


def _as_real_matrix(z: Tensor) -> Tensor:
    columns = torch.stack([_stacked(z), _stacked(torch.complex(-z.imag, z.real))], -1)
    return columns.reshape(*columns.shape[:-2], 2 * z.shape[-1])


def _eliminate(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Jordan: x with a @ x = b, and the number of the first column with no pivot, or 0."""
    if not isinstance(n := a.shape[-1], int) or n > MOST_ROWS:
        raise RefusedError(
            f"the matrix must have a fixed size of at most {MOST_ROWS} rows", "solve it outside the model"
        )
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    table = torch.cat([x.expand(*batch, -1, -1) for x in (_as_real_matrix(a), _stacked(b))], -1)
    rows, info = torch.arange(2 * n, device=a.device).unsqueeze(1), a.new_zeros(batch, dtype=torch.int32)
    for k in range(2 * n):
        best = torch.where(rows < k, -1.0, table[..., :1].abs()).argmax(-2, keepdim=True)
        pivot = table.gather(-2, best.expand(*batch, 1, table.shape[-1]))
        info = torch.where((info == 0) & (pivot[..., 0, 0] == 0), k // 2 + 1, info)
        table, pivot = torch.where(rows == best, table[..., k : k + 1, :], table), pivot[..., 1:] / pivot[..., :1]
        table = torch.where(rows == k, pivot, table[..., 1:] - table[..., :1] * pivot)
    return _unstacked(table), info


@rule("linalg_inv_ex", bound=_BOUND)
def inverse(A: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    return _eliminate(A, torch.eye(A.shape[-1], dtype=A.dtype, device=A.device))


@rule("_linalg_solve_ex", bound=_BOUND)
def solve(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, None, None, Tensor]:
    vectors = B.ndim == 1 or (B.ndim == A.ndim - 1 and B.shape == A.shape[:-1])
    B = B.unsqueeze(-1) if vectors else B
    x, info = _eliminate(A, B) if left else _eliminate(A.mT, B.mT)
    x = x if left else x.mT
    if info.ndim > A.ndim - 2 or info.shape != A.shape[:-2]:
        info = _eliminate(A, A[..., :1])[1]
    # The LU factors and their pivots are kept for autograd alone.
    return x.squeeze(-1) if vectors else x, None, None, info


@rule("linalg_matrix_exp", bound=f"eps times the 1-norm, which past 2^{_SQUARINGS} gives NaN")
def matrix_exp(self: Tensor) -> Tensor:
    """Scaling and squaring. At a norm of 1, Taylor's series is within eps after 10 terms, or 18 in float64."""
    x = _as_real_matrix(self)
    if x.numel() == 0:
        return self
    halvings = (x.abs().sum(-2, keepdim=True).amax(-1, keepdim=True).log() / math.log(2)).ceil().clamp(min=0)
    x = x / torch.where(halvings > _SQUARINGS, math.nan, torch.pow(2.0, halvings))
    rest = x / (terms := 18 if x.dtype == torch.float64 else 10)
    for k in range(terms - 1, 0, -1):
        rest = (x + x @ rest) / k
    power = rest + torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
    for k in range(_SQUARINGS):
        power = torch.where(halvings > k, power @ power, power)
    return _unstacked(power[..., 0::2])
