"""What decides a sample where eager cannot: its float64 is itself inexact, or it leaves the result open."""

import functools
from typing import Any

import torch
from torch import Tensor

from tools.sweep.samples import Key, Sample
from tools.ulp.measure import true_values
from tools.ulp.special import SPECIAL_FUNCTIONS


def _by_mpmath(name: str, x: Tensor) -> Tensor:
    values, _ = true_values(SPECIAL_FUNCTIONS[name], (x.flatten(),))
    return values.reshape(x.shape).to(x.dtype)


def _trigamma_by_mpmath(x: Tensor, n: int) -> Tensor:
    return _by_mpmath("polygamma(1)", x) if n == 1 else torch.polygamma(n, x)


def _index_among_equals(select: Any, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Eager's values, with the index that a stable sort leads to: the kth item's, or the last of the mode's."""
    values, indices = select(x, *args, **kwargs)
    named = dict(zip(("k", "dim") if select is torch.kthvalue else ("dim",), args, strict=False)) | kwargs
    dim = named.get("dim", -1)
    ordered, places = x.sort(dim=dim, stable=True)
    if select is torch.kthvalue:
        return values, places.select(dim, named["k"] - 1).reshape(indices.shape)
    is_mode = ordered == (values if values.ndim == x.ndim else values.unsqueeze(dim))
    return values, (places * is_mode).amax(dim).reshape(indices.shape)


_INEXACT_IN_EAGER = ("airy_ai", "bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1")


def second_opinion(key: Key) -> Sample | None:
    """The sample with another function in eager's place, if its entry has one."""
    sample, name = key.sample, key.name.removeprefix("special.")
    if name in _INEXACT_IN_EAGER:
        return Sample(functools.partial(_by_mpmath, name), sample.arguments)
    if name.startswith("polygamma."):
        return Sample(_trigamma_by_mpmath, sample.arguments)
    if name in ("kthvalue", "mode") and sample.tensors[0].ndim:
        return Sample(functools.partial(_index_among_equals, sample.function), sample.arguments)
    return None
