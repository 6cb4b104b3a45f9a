"""Whether a file's results are eager's. Eigenvectors and singular vectors are judged by what is determined."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from faithful_ops.diagnose.verify import determined
from tools.sweep.samples import Sample

MATCH, REFUSED, WRONG, UNSUITED, NOT_RUN = "m", "r", "W", "x", "."

WIDEST = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64)
WIDEST[torch.complex64] = torch.complex128
# Room for another order of summation, in units of eps. Half types sum in float32, so they get one last place.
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


def _as_svd(input: torch.Tensor, some: bool = True, compute_uv: bool = True) -> tuple[Any, ...]:
    return input, not some, compute_uv


def _call_with_free_vectors(sample: Sample) -> tuple[Any, tuple[Any, ...]] | None:
    """The ATen op and its arguments, if the sample's results are eigenvectors or singular vectors."""
    aten, (args, kwargs) = torch.ops.aten, sample.arguments
    spellings: dict[Any, tuple[Any, Callable[..., tuple[Any, ...]]]] = {
        torch.linalg.eigh: (aten._linalg_eigh.default, lambda A, UPLO="L": (A, UPLO)),
        torch.linalg.svd: (aten._linalg_svd.default, lambda A, full_matrices=True: (A, full_matrices)),
        torch.svd: (aten._linalg_svd.default, _as_svd),
    }
    if sample.function not in spellings:
        return None
    op, arguments_of = spellings[sample.function]
    arguments = arguments_of(sample.tensors[0], *args[1:], **kwargs)
    return (op, arguments) if determined.has_free_vectors(op, arguments, {}) else None


def _by_what_is_determined(sample: Sample, got: list[torch.Tensor], op: Any, arguments: tuple[Any, ...]) -> Verdict:
    if sample.function is torch.svd:
        v = torch.complex(*got[2].unbind(-1)) if arguments[0].is_complex() else got[2]
        got = [*got[:2], v.mH]
    flaw = determined.flaw_in(op, arguments, {}, got)
    return Verdict(WRONG, f"judged by what is determined, {flaw}") if flaw else Verdict(MATCH)


def judge(sample: Sample, got: list[torch.Tensor], want: list[Any]) -> Verdict:
    if len(got) != len(want):
        return Verdict(WRONG, f"{len(got)} results for {len(want)}")
    if call := _call_with_free_vectors(sample):
        return _by_what_is_determined(sample, got, *call)
    inputs = [_as_pairs(t) for t in sample.tensors]
    for index, (result, right, exact) in enumerate(zip(got, want, _in_float64(sample, want), strict=True)):
        if not isinstance(right, torch.Tensor):
            # A Python number has no dtype to keep.
            right = _as_pairs(right).to(result.dtype) if isinstance(right, complex) else result.new_tensor(right)
        if why := _difference(result, _as_pairs(right), _as_pairs(exact), inputs):
            return Verdict(WRONG, f"result {index}: {why}")
    return Verdict(MATCH)
