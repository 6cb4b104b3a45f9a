"""PyTorch's own op tests (OpInfo), exported, run in ONNX Runtime and judged against eager. See docs/accuracy.md."""

import torch

from tools.sweep.exports import run_samples
from tools.sweep.samples import Key, entries, samples_of, spread
from tools.sweep.verdicts import MATCH, REFUSED, UNSUITED, WRONG, Verdict

__all__ = ["MATCH", "REFUSED", "UNSUITED", "WRONG", "Verdict", "faults", "sweep"]


def sweep(
    patterns: list[str], dtype: torch.dtype = torch.float32, *, stock: bool = False, limit: int | None = None
) -> dict[Key, Verdict]:
    """Each sample's verdict, from this process. `limit` caps an entry's samples."""
    names = entries(patterns, dtype)
    if not names:
        raise ValueError(f"No OpInfo entry that takes {dtype} is named like {patterns}.")
    keys = [Key(name, dtype, number) for name in names for number in spread(len(samples_of(name, dtype)))[:limit]]
    return run_samples(keys, stock)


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
    found = sweep(patterns, dtype, stock=stock, limit=limit)
    return [f"{key}: {verdict.why}" for key, verdict in found.items() if verdict.kind in bad]
