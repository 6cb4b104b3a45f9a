"""Complex covariances in a form that can be traced: torch's own checks the values of its weights."""

import torch
from torch import Tensor

from faithful_ops.exporter.tracing.forms import traced_as


@traced_as(torch.cov, Tensor.cov, family="complex", when=lambda call: call.input.is_complex())
def _cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    if input.ndim > 2:
        return torch.cov(input)  # Raises eager's error.
    z = torch.atleast_2d(input)
    weights = z.real.new_ones(z.shape[1])
    for factor in (fweights, aweights):
        weights = weights if factor is None else weights * factor
    total = weights.sum()
    centred = z - (z * weights).sum(1, keepdim=True) / total
    freedom = total - correction * (1 if aweights is None else (weights * aweights).sum() / total)
    return (centred @ (centred * weights).mH / freedom.clamp(min=0)).squeeze()


@traced_as(torch.corrcoef, Tensor.corrcoef, family="complex", when=lambda call: call.input.is_complex())
def _corrcoef(input: Tensor) -> Tensor:
    covariance = _cov(input)
    if covariance.ndim == 0:
        return covariance / covariance
    spread = covariance.diagonal().real.sqrt()
    ratio = covariance / spread.unsqueeze(1) / spread
    return torch.complex(ratio.real.clamp(-1, 1), ratio.imag.clamp(-1, 1))
