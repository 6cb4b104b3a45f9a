"""Factorisations, norms and ranks that torch cannot trace, or traces only for the example's sizes and their order."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, linalg
from torch.fx.experimental.symbolic_shapes import sym_eq

from faithful_ops.frontend.guards.assumptions import require_nonzero
from faithful_ops.ops.symbolic import in_example, is_dynamic, is_symbolic
from faithful_ops.registry import Call, traced_as

_DRIVERS = ("gels", "gelsy", "gelsd", "gelss")
_ORDERS = (1, -1, 2, -2, math.inf, -math.inf)


@traced_as(torch.geqrf, Tensor.geqrf, family="linalg")
def _geqrf(input: Tensor) -> Any:
    return torch.return_types.geqrf(torch.ops.faithful_ops.geqrf(input))


@traced_as(linalg.lstsq, family="linalg")
def _lstsq(input: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None) -> Any:
    """Each driver gives only some of the four results, and empty tensors for the others."""
    driver = (driver or ("gelsy" if input.device.type == "cpu" else "gels")).lower()
    if driver not in _DRIVERS:
        raise ValueError(f"torch.linalg.lstsq: the driver must be one of {', '.join(_DRIVERS)}, and is {driver!r}.")
    is_vectors = b.ndim == 1 or (b.ndim == input.ndim - 1 and bool(sym_eq(b.shape, input.shape[:-1])))
    b = b.unsqueeze(-1) if is_vectors else b
    torch._check(input.shape[-2] == b.shape[-2], lambda: "torch.linalg.lstsq: A and B must have as many rows")
    # A test on the sizes would bind the whole file. This one is checked at run time, and only if residuals are read.
    rows, columns = map(in_example, input.shape[-2:])
    is_tall = rows is None or columns is None or rows > columns
    if driver != "gelsy" and is_symbolic(*input.shape[-2:]):
        # That check is made for each matrix, so an empty batch would pass it.
        for size in input.shape[:-2]:
            require_nonzero(size)
    solution, residuals, rank, values = torch.ops.faithful_ops.least_squares(input, b, rcond, driver, is_tall)
    residuals = residuals.new_zeros(0) if driver == "gelsy" else residuals if is_tall else residuals.flatten()[:0]
    return torch.return_types.linalg_lstsq(  # type: ignore[attr-defined]
        (
            solution.squeeze(-1) if is_vectors else solution,
            residuals,
            rank if driver != "gels" else rank.new_zeros(0),
            values if driver in ("gelsd", "gelss") else values.new_zeros(0),
        )
    )


def _has_free_sizes(call: Call) -> bool:
    return call.out is None and call.input.ndim >= 2 and is_dynamic(call.input)


def _is_of_matrices(call: Call) -> bool:
    axes = range(call.input.ndim) if call.dim is None else call.dim
    return _has_free_sizes(call) and call.ord in _ORDERS and not isinstance(axes, int) and len(axes) == 2


@traced_as(linalg.matrix_norm, family="linalg", when=_is_of_matrices)
def _matrix_norm(
    input: Tensor,
    ord: Any = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: None = None,
) -> Tensor:
    a = input.to(dtype or input.dtype).movedim(tuple(dim), (-2, -1))
    sizes = linalg.svdvals(a) if abs(ord) == 2 else a.abs().sum(-2 if abs(ord) == 1 else -1)
    # The largest of no items is -inf in the file, where eager gives the norm 0.
    norm = sizes.amax(-1).clamp(min=0) if ord > 0 else sizes.amin(-1)
    return norm[..., None, None].movedim((-2, -1), tuple(dim)) if keepdim else norm


@traced_as(linalg.norm, family="linalg", when=_is_of_matrices)
def _norm(input: Tensor, ord: Any = None, dim: Any = None, *args: Any, out: None = None, **options: Any) -> Tensor:
    return _matrix_norm(input, ord, dim or (0, 1), *args, **options)


@traced_as(
    linalg.cond,
    family="linalg",
    when=lambda call: _has_free_sizes(call) and call.p in (1, -1, math.inf, -math.inf, "fro", "nuc"),
)
def _cond(input: Tensor, p: Any = None, *, out: None = None) -> Tensor:
    torch._check(input.shape[-2] == input.shape[-1], lambda: "linalg.cond: the matrices must be square")
    if p == "nuc":
        values = linalg.svdvals(input)
        return values.sum(-1) * values.reciprocal().sum(-1)
    norm = linalg.matrix_norm if p == "fro" else _matrix_norm
    inverse, info = linalg.inv_ex(input)
    product = norm(input, p) * norm(inverse, p)
    return torch.where((info > 0) | product.isnan(), math.inf, product)


@traced_as(
    linalg.matrix_rank,
    family="linalg",
    when=lambda call: _has_free_sizes(call) and call.tol is None and call.rtol is None,
)
def _matrix_rank(
    input: Tensor, tol: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None, out: None = None
) -> Tensor:
    longer = input.new_full((), torch.sym_max(*input.shape[-2:]), dtype=input.dtype.to_real())
    atol = atol if isinstance(atol, Tensor) else torch.full_like(longer, atol or 0)
    rtol = torch.where(atol > 0, 0, longer * torch.finfo(input.dtype).eps)
    return linalg.matrix_rank(input, atol=atol, rtol=rtol, hermitian=hermitian)


@traced_as(torch.svd, Tensor.svd, family="linalg", when=lambda call: _has_free_sizes(call) and not call.compute_uv)
def _svd(input: Tensor, some: bool = True, compute_uv: bool = True, *, out: None = None) -> Any:
    u, v = (input.new_zeros((*input.shape[:-2], side, side)) for side in input.shape[-2:])
    return torch.return_types.svd((u, linalg.svdvals(input), v))
