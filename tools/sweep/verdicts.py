"""Whether a file's results are eager's. Eigenvectors and singular vectors are judged by what is determined."""

from typing import Any, NamedTuple

import torch

from faithful_ops.diagnose.verify.vectors import Factors
from tools.sweep.samples import Sample

MATCH, REFUSED, WRONG, UNSUITED, NOT_RUN = "m", "r", "W", "x", "."

WIDEST = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64)
WIDEST[torch.complex64] = torch.complex128
# Allowance for another order of summation, in units of eps. Half types sum in float32, so they get one last place.
NOISE = {torch.float64: 512, torch.float32: 32, torch.float16: 1, torch.bfloat16: 1}


class Verdict(NamedTuple):
    kind: str
    why: str = ""


def eager(sample: Sample) -> list[Any] | None:
    """None if eager rejects the sample, or draws random numbers for it, or it is not made of dense tensors."""
    state = torch.get_rng_state()
    try:
        results = sample.call(sample.tensors)
        dense = all(torch.as_tensor(x).layout == torch.strided for x in (*results, *sample.tensors))
    except Exception:
        return None
    return results if results and dense and torch.equal(state, torch.get_rng_state()) else None


def _as_pairs(result: Any) -> torch.Tensor:
    tensor = torch.as_tensor(result).detach().resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _with_stable_order(sample: Sample) -> Sample:
    """Unless a sort is stable, eager's order of equal items depends on the CPU, and PyTorch allows any."""

    def stable_sort(x: torch.Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
        return sample.function(x, dim=dim, descending=descending, stable=True)

    return Sample(stable_sort, sample.arguments) if sample.function in (torch.sort, torch.argsort) else sample


def _in_float64(sample: Sample, want: list[Any]) -> list[Any]:
    try:
        exact = _with_stable_order(sample).call([t.to(WIDEST.get(t.dtype, t.dtype)) for t in sample.tensors], WIDEST)
    except Exception:
        return want
    return exact if [_as_pairs(x).shape for x in exact] == [_as_pairs(x).shape for x in want] else want


def _largest(x: torch.Tensor) -> float:
    return x.double().abs().nan_to_num(0, 0, 0).max().item() if x.numel() else 0.0


def _difference(got: torch.Tensor, want: torch.Tensor, exact: torch.Tensor, inputs: list[torch.Tensor]) -> str | None:
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}"
    if want.is_floating_point():
        # A float64 result of float32 inputs, or the like, is only as good as its coarsest input.
        coarsest = max((t.dtype for t in (want, *inputs) if t.dtype in NOISE), key=lambda t: torch.finfo(t).eps)
        rounded, (got, want, exact) = exact.to(want.dtype).double(), (x.double() for x in (got, want, exact))
        typical = want.abs().nan_to_num(0, 0, 0).mean()
        # A sum that cancels keeps the noise of its terms.
        floor = min(1.0, max((_largest(t) for t in inputs), default=0.0))
        noise = NOISE[coarsest] * torch.finfo(coarsest).eps * (want.abs() + typical + floor)
        allowed = (noise + 2 * _largest(want - exact)).nan_to_num(0, 0, 0)
        good = torch.zeros_like(got, dtype=torch.bool)
        for right in (want, rounded):
            good |= ((got - right).abs() <= allowed) | (got == right) | (got.isnan() & right.isnan())
    else:
        good = (got == want) | (got == exact)
    if good.all():
        return None
    return f"{(~good).sum()} of {good.numel()} differ, first {got[~good][0].item()} for {want[~good][0].item()}"


def _flaw_in_vectors(sample: Sample, right: Factors, got: list[torch.Tensor], want: list[Any]) -> str | None:
    """Whether the file's vectors are orthonormal, and give back the matrix with eager's values."""
    if [(x.dtype, x.shape) for x in got] != [(x.dtype, x.shape) for x in map(_as_pairs, want)]:
        return "the results have other shapes or types"
    results = [torch.complex(*x.unbind(-1)) if w.is_complex() else x for x, w in zip(got, want, strict=True)]
    if (ours := Factors.of(sample.function, results)) is None:
        return "the vectors are zero"
    error = right.error(ours.left, ours.right).max()
    return None if error <= right.allowed else f"the vectors are off by {error:.1e}"


def judge(sample: Sample, got: list[torch.Tensor], want: list[Any]) -> Verdict:
    if len(got) != len(want):
        return Verdict(WRONG, f"{len(got)} results for {len(want)}")
    right_factors = Factors.of(sample.function, want) if all(_as_pairs(x).numel() for x in want) else None
    if right_factors and (flaw := _flaw_in_vectors(sample, right_factors, got, want)):
        return Verdict(WRONG, f"judged by what is determined, {flaw}")
    inputs = [_as_pairs(t) for t in sample.tensors]
    for index, (result, right, exact) in enumerate(zip(got, want, _in_float64(sample, want), strict=True)):
        if right_factors and right is not right_factors.values:
            continue
        if not isinstance(right, torch.Tensor):
            # A Python number has no dtype to keep.
            right = _as_pairs(right).to(result.dtype) if isinstance(right, complex) else result.new_tensor(right)
        if why := _difference(result, _as_pairs(right), _as_pairs(exact), inputs):
            return Verdict(WRONG, f"result {index}: {why}")
    return Verdict(MATCH)
