"""Judging eigenvectors and singular vectors, which the input does not determine.

Each vector is free up to a sign or phase, and those of a repeated value up to a rotation among them. What is
determined is the values, that the vectors are orthonormal, and that together they give back the matrix.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from faithful_ops.catalogue import named_arguments

aten = torch.ops.aten

WITH_FREE_VECTORS = (aten._linalg_eigh.default, aten._linalg_svd.default)
"""Every spelling of `eigh` and `svd` comes down to one of these."""
NOTE = (
    "Eigenvectors and singular vectors are free up to sign or phase, so they were judged by what is determined: "
    "the values, orthogonality, and the matrix that they give back."
)


def has_free_vectors(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if op not in WITH_FREE_VECTORS:
        return False
    call = named_arguments(op, args, kwargs)
    return bool(call.get("compute_v", call.get("compute_uv")))


def _phases(vectors: Tensor) -> Tensor:
    """The sign or phase of each column's largest entry."""
    return vectors.gather(-2, vectors.abs().argmax(-2, keepdim=True)).sgn()


def in_our_convention(op: Any, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Eager's results, with the largest entry of each eigenvector or right singular vector real and positive.

    A file gives these too, except where values repeat or two entries tie for the largest.
    """
    if not results[-1].numel():
        return tuple(results)
    if op is aten._linalg_eigh.default:
        values, vectors = results
        return values, vectors * _phases(vectors).conj()
    u, values, vh = results
    phases, count = _phases(vh.mH).conj(), values.shape[-1]
    u = torch.cat([u[..., :count] * phases[..., :count], u[..., count:]], -1)
    return u, values, vh * phases.mH


def _hermitian(a: Tensor, triangle: str) -> Tensor:
    """The matrix that `eigh` sees: it reads one triangle, and the diagonal's real part."""
    below = (a if triangle.upper() == "L" else a.mH).tril(-1)
    return below + below.mH + torch.diag_embed(a.diagonal(0, -2, -1).real)


def flaw_in(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], got: Sequence[Tensor]) -> str | None:
    """Why `got` is not a right result of this call, or None. Complex results may be pairs, as a file gives them."""
    call, want = named_arguments(op, args, kwargs), op(*args, **kwargs)
    pairs = zip(got, want, strict=True)
    got = [torch.view_as_complex(x.contiguous()) if w.is_complex() and not x.is_complex() else x for x, w in pairs]
    for x, w in zip(got, want, strict=True):
        if (x.dtype, x.shape) != (w.dtype, w.shape):
            return f"{x.dtype}{list(x.shape)} for {w.dtype}{list(w.shape)}"
    if not call["A"].numel():
        return None
    a, *got = (x.to(torch.complex128) for x in (call["A"], *got))
    if op is aten._linalg_eigh.default:
        a, (values, u) = _hermitian(a, call["UPLO"]), got
        vh, right_values = u.mH, want[0]
    else:
        (u, values, vh), right_values = got, want[1]
    # A matrix with a NaN has no right result but NaN, and dividing by the largest entry keeps the squares in range.
    finite, count = a.isfinite().all(-1).all(-1), values.shape[-1]
    scale = a.abs().amax((-2, -1)).clamp_min(torch.finfo(right_values.dtype).tiny).unsqueeze(-1)
    a, values, right_values = a / scale.unsqueeze(-1), values / scale, right_values / scale
    norm = torch.linalg.matrix_norm
    size = norm(a).clamp_min(1)
    errors = {
        "the values are off": torch.linalg.vector_norm(values - right_values, dim=-1) / size,
        "the vectors do not give back the matrix": norm(u[..., :count] * values[..., None, :] @ vh[..., :count, :] - a)
        / size,
        "the vectors are not orthonormal": torch.maximum(
            *(norm(x.mH @ x - torch.eye(x.shape[-1], device=x.device)) / math.sqrt(x.shape[-1]) for x in (u, vh.mH))
        ),
    }
    allowed = (8 + 2 * max(a.shape[-2:])) * torch.finfo(call["A"].dtype).eps
    for flaw, error in errors.items():
        if not (error[finite] <= allowed).all():
            return f"{flaw}, by {error[finite].max():.1e} where {allowed:.1e} is allowed"
    return None
