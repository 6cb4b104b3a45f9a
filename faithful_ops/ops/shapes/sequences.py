"""`pad_sequence`, which torch traces by asking which piece is the longest."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from faithful_ops.ops.symbolic import is_symbolic
from faithful_ops.registry import traced_as


@traced_as("pad_sequence", family="arguments", when=lambda call: is_symbolic(*(x.shape[0] for x in call.sequences)))
def _pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    longest = functools.reduce(torch.sym_max, (x.shape[0] for x in sequences))
    places = torch.arange(longest, device=sequences[0].device)
    rows = []
    for x in sequences:
        # Each place past the piece reads the one padded item. The sizes of all rows are then plainly equal.
        own = places if padding_side == "right" else places - (longest - x.shape[0])
        own = torch.where((own >= 0) & (own < x.shape[0]), own, x.shape[0])
        padded = F.pad(x.to(sequences[0].dtype), [0, 0] * (x.ndim - 1) + [0, 1], value=padding_value)
        rows.append(padded.index_select(0, own))
    return torch.stack(rows, 0 if batch_first else 1)
