"""PyTorch's own op tests (OpInfo), exported, run in ONNX Runtime and judged against eager. See docs/coverage.md."""

import torch

from tools.sweep.exports import run_samples
from tools.sweep.samples import entries, samples_of, spread
from tools.sweep.verdicts import MATCH, REFUSED, UNSUITED, WRONG, Verdict

__all__ = ["MATCH", "REFUSED", "UNSUITED", "WRONG", "Verdict", "faults", "sweep"]


def sweep(
    patterns: list[str], dtype: torch.dtype = torch.float32, *, stock: bool = False, limit: int | None = None
) -> dict[str, dict[int, Verdict]]:
    """Each sample's verdict, by entry and sample number, from this process. `limit` caps an entry's samples."""
    found = {}
    for name in entries(patterns, dtype):
        numbers = spread(len(samples_of(name, dtype)))[:limit]
        found[name] = run_samples(name, dtype, numbers, stock)
    if not found:
        raise ValueError(f"No OpInfo entry that takes {dtype} is named like {patterns}.")
    return found


def faults(
    patterns: list[str],
    dtype: torch.dtype = torch.float32,
    *,
    stock: bool = False,
    limit: int | None = None,
    allow_refusal: bool = False,
) -> list[str]:
    """One line for each sample that does not match, so that a test can `assert not faults(["fft.*"])`."""
    bad = (WRONG,) if allow_refusal else (WRONG, REFUSED)
    return [
        f"{name}[{number}] {samples_of(name, dtype)[number]}: {verdict.why}"
        for name, verdicts in sweep(patterns, dtype, stock=stock, limit=limit).items()
        for number, verdict in verdicts.items()
        if verdict.kind in bad
    ]
