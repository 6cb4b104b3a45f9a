"""Covariances in a form that can be traced: torch's own read the values of tensors to check them."""

from collections.abc import Callable

import torch
from torch import Tensor

from faithful_ops.registry import Function, traced_as


def _for_real_and_complex(*originals: Callable[..., Tensor]) -> Callable[[Function], Function]:
    """An input of more than two axes is left to torch, which says what is wrong with it."""
    for_real = traced_as(*originals, family="missing", when=lambda c: c.input.ndim <= 2 and not c.input.is_complex())
    for_complex = traced_as(*originals, family="complex", when=lambda c: c.input.ndim <= 2 and c.input.is_complex())
    return lambda function: for_real(for_complex(function))


def _covariance_matrix(x: Tensor, correction: int, fweights: Tensor | None, aweights: Tensor | None) -> Tensor:
    x, provided = torch.atleast_2d(x), torch.ops.faithful_ops.provided
    has_float64_weights = aweights is not None and aweights.dtype == torch.float64
    x = x.to(torch.promote_types(x.dtype, torch.float64 if has_float64_weights else torch.float32))
    weights = x.real.new_ones(x.shape[1])
    for factor in (fweights, aweights):
        if factor is not None:
            weights = provided(weights * factor.to(weights.dtype), ~(factor < 0), "cov: a weight must not be negative")
    total = weights.sum()
    if fweights is not None or aweights is not None:
        total = provided(total, (total != 0) | (weights.new_full((), x.shape[1]) == 0), "cov: the weights add up to 0")
    # Shares of the total, so that a single observation is exactly its own mean.
    centred = x - (x * (weights / total)).sum(1, keepdim=True)
    freedom = total - correction * (1 if aweights is None else (weights * aweights).sum() / total)
    return centred @ (centred * weights).mH / freedom.clamp(min=0).to(weights.dtype)


def _as_eager_gives(matrix: Tensor, input: Tensor, aweights: Tensor | None = None) -> Tensor:
    dtype = torch.result_type(input, 1.0)
    matrix = matrix.to(dtype if aweights is None else torch.promote_types(dtype, aweights.dtype))
    is_one_variable = input.ndim < 2 or input.shape[0] == 1
    return matrix[0, 0] if is_one_variable else matrix


@_for_real_and_complex(torch.cov, Tensor.cov)
def _cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    return _as_eager_gives(_covariance_matrix(input, correction, fweights, aweights), input, aweights)


@_for_real_and_complex(torch.corrcoef, Tensor.corrcoef)
def _corrcoef(input: Tensor) -> Tensor:
    covariance = _covariance_matrix(input, 1, None, None)
    spread = covariance.diagonal().real.sqrt()
    ratio = covariance / spread.unsqueeze(1) / spread
    if ratio.is_complex():
        return _as_eager_gives(torch.complex(ratio.real.clamp(-1, 1), ratio.imag.clamp(-1, 1)), input)
    return _as_eager_gives(ratio.clamp(-1, 1), input)
