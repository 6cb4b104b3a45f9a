"""Which decomposition a call gets, if any."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faithful_ops.frontend import private
from faithful_ops.frontend.nodes import named_arguments
from faithful_ops.frontend.options import Options
from faithful_ops.frontend.translation import Translator
from faithful_ops.onnx.context import using
from faithful_ops.registry import Entry

_COMPLEX_TYPES = (torch.complex32, torch.complex64, torch.complex128)
# What torch.fft, stft and istft put around a transform. The "fft" family needs these even without "complex".
_AROUND_TRANSFORMS = frozenset(
    """
    constant_pad_nd pad reflection_pad1d replication_pad1d slice slice_scatter copy narrow select cat flip index_select
    _conj _conj_physical conj_physical _neg_view clone resolve_conj _to_copy new_empty zeros new_zeros sym_size
    view _unsafe_view reshape squeeze unsqueeze transpose permute view_as_real view_as_complex mul div
    """.split()  # noqa: SIM905
)


def involves_complex(arguments: Any) -> bool:
    return any(
        isinstance(x, complex) or (x.dtype if isinstance(x, Tensor) else x) in _COMPLEX_TYPES
        for x in private.tree_leaves(arguments)
        if isinstance(x, complex | Tensor | torch.dtype)
    )


def lowers_complex(op: Any, options: Options) -> bool:
    """Whether a call of `op` on complex tensors is to become real ops."""
    return "complex" in options or ("fft" in options and op.overloadpacket.__name__ in _AROUND_TRANSFORMS)


def decomposition_for(translator: Translator, op: Any, args: Any, kwargs: Any, *, nested: bool = False) -> Entry | None:
    """A `nested` call is one that another decomposition makes. It relies on the result, so no family can be off."""
    if op not in translator.decompositions:
        return None
    inputs = "complex" if involves_complex((args, kwargs)) else "real"
    with using(dataclasses.replace(translator.context, op=op, traced=named_arguments(op, args, kwargs))):
        for entry in translator.decompositions[op]:
            is_on = entry.family in translator.options or (
                entry.family == "complex" and lowers_complex(op, translator.options)
            )
            if (nested or is_on) and inputs in entry.inputs and entry.applies(args, kwargs):
                return entry
    return None


def keep_ours_whole(table: dict[Any, Callable[..., Any]], translator: Translator) -> dict[Any, Callable[..., Any]]:
    """torch's own table of decompositions, made to leave alone each call that one of ours takes."""

    def unless_ours(op: Any, *args: Any, **kwargs: Any) -> Any:
        # A composite op of complex tensors comes down to simpler ones, and those have decompositions too.
        passes_through = private.is_composite(op) and involves_complex((args, kwargs))
        if not passes_through and decomposition_for(translator, op, args, kwargs):
            return NotImplemented
        return table[op](*args, **kwargs)

    def may_be_ours(op: Any) -> bool:
        return not private.is_composite(op) or any("real" in entry.inputs for entry in translator.decompositions[op])

    ours = (op for op in translator.decompositions if op in table and may_be_ours(op))
    return table | {op: functools.partial(unless_ours, op) for op in ours}
