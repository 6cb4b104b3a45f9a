"""Exporting elementwise functions, and measuring how far their results are from the true ones."""

import contextlib
import math
from typing import NamedTuple

import mpmath as mp
import torch

import faithful_ops
from faithful_ops.diagnose.runtime import CPU, Runner
from tools.ulp.functions import FUNCTIONS, Function, domain
from tools.ulp.special import SPECIAL_FUNCTIONS


class Errors(NamedTuple):
    """One function at each point of its domain. An error is infinite where one of two values is not finite."""

    operands: tuple[torch.Tensor, ...]
    got: torch.Tensor
    right: torch.Tensor
    file: torch.Tensor
    eager: torch.Tensor

    @property
    def absolute(self) -> torch.Tensor:
        """The file's error, as a share of the result or of 1, whichever is larger."""
        return torch.where(self.file > 0, (self.got - self.right).abs() / self.right.abs().clamp(min=1), 0)

    @property
    def lost_signs(self) -> torch.Tensor:
        return (self.got == 0) & (self.right == 0) & (self.got.signbit() != self.right.signbit())


class _Calls(torch.nn.Module):
    def __init__(self, functions: list[Function]) -> None:
        super().__init__()
        self.functions, self.training = functions, False

    def forward(self, *operands: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
        return [function.eager(*own) for function, own in zip(self.functions, operands, strict=True)]


def true_values(function: Function, operands: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """Each as a float64 and the remainder. mpmath leaves infinities, NaN and signed zeros to eager."""
    high = function.eager(*(x.double() for x in operands)).double()
    low = torch.zeros_like(high)
    if function.exact is None or (operands[0].dtype != torch.float64 and not function.float64_is_off):
        return high, low
    with mp.workprec(160):
        for i, point in enumerate(zip(*(x.tolist() for x in operands), strict=True)):
            if all(x and math.isfinite(x) for x in point):
                with contextlib.suppress(ZeroDivisionError):
                    value = function.exact(*map(mp.mpf, point))
                    if isinstance(value, mp.mpf) and (function.float64_is_off or (value and math.isfinite(value))):
                        high[i] = float(value)
                        low[i] = float(value - float(value)) if math.isfinite(value) else 0
    return high, low


def _in_ulp(
    got: torch.Tensor, true: tuple[torch.Tensor, torch.Tensor], scale: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    info, (high, low) = torch.finfo(dtype), true
    got, rounded = got.double(), high.to(dtype).double()
    unit = (high.abs().fmax(scale).clamp(info.tiny, info.max).frexp().exponent - 1).double().exp2()
    error = ((got - high - low).abs() / unit / info.eps).nan_to_num(math.inf, math.inf)
    return torch.where(~rounded.isfinite() & ((got == rounded) | (got.isnan() & rounded.isnan())), 0, error)


def measure(names: list[str], dtype: torch.dtype, count: int, stock: bool = False, provider: str = CPU) -> list[Errors]:
    """All the functions go into one file."""
    functions = [(FUNCTIONS | SPECIAL_FUNCTIONS)[name] for name in names]
    inputs = tuple(f.points(dtype, count) if f.points else domain(dtype, count, f.operands) for f in functions)
    with contextlib.nullcontext() if stock else faithful_ops.register():
        model = torch.onnx.export(_Calls(functions), inputs, dynamo=True, verbose=False).model_proto
    results = Runner(model, provider, threads=1)([x for operands in inputs for x in operands])
    found = []
    for function, operands, got in zip(functions, inputs, results, strict=True):
        true, scale = true_values(function, operands), function.term(*operands).abs()
        errors = (_in_ulp(values, true, scale, dtype) for values in (got, function.eager(*operands)))
        found.append(Errors(operands, got.double(), true[0], *errors))
    return found
