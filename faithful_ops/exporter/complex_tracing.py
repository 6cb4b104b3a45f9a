"""Complex covariances in a form that can be traced: torch's own checks the values of its weights."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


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


def _corrcoef(input: Tensor) -> Tensor:
    covariance = _cov(input)
    if covariance.ndim == 0:
        return covariance / covariance
    spread = covariance.diagonal().real.sqrt()
    ratio = covariance / spread.unsqueeze(1) / spread
    return torch.complex(ratio.real.clamp(-1, 1), ratio.imag.clamp(-1, 1))


_FORMS: dict[Any, Any] = {torch.cov: _cov, Tensor.cov: _cov, torch.corrcoef: _corrcoef, Tensor.corrcoef: _corrcoef}


class TraceableCovariances(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FORMS and (args[0] if args else kwargs["input"]).is_complex():
            func = _FORMS[func]
        return func(*args, **kwargs)
