"""Matrix functions that torch cannot trace, or traces only for the example's sizes."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import sym_eq

from faithful_ops.frontend.guards.assumptions import require_nonzero
from faithful_ops.ops.symbolic import in_example, is_symbolic
from faithful_ops.registry import traced_as

_DRIVERS = ("gels", "gelsy", "gelsd", "gelss")


@traced_as(torch.geqrf, Tensor.geqrf, family="linalg")
def _geqrf(input: Tensor) -> Any:
    return torch.return_types.geqrf(torch.ops.faithful_ops.geqrf(input))


@traced_as(torch.linalg.lstsq, family="linalg")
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
