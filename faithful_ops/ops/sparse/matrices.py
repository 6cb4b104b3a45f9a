"""A sparse tensor while it is traced: a dense one that remembers its items.

A product reads only the items, so the dense tensor is then never computed. Any other op gets that dense tensor.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from faithful_ops.frontend import private
from faithful_ops.ops.entries import SUMS, missing
from faithful_ops.registry import own_op

_ITEMS = "faithful_ops_items"


@dataclass(frozen=True)
class Items:
    indices: Tensor
    values: Tensor
    layout: torch.layout = torch.sparse_coo
    is_coalesced: bool = False
    """They are in order, and no place has two."""


def flat_places(indices: Tensor, shape: Sequence[Any]) -> Tensor:
    places = indices[0]
    for axis in range(1, indices.shape[0]):
        places = places * shape[axis] + indices[axis]
    return places


@missing("faithful_ops::to_dense", fixes="a sparse tensor does not export", bound=SUMS)
def to_dense(indices: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    zeros = values.new_zeros((math.prod(shape[: indices.shape[0]]), *values.shape[1:]))
    return zeros.index_add(0, flat_places(indices, shape), values).reshape(shape)


@own_op("to_dense(Tensor indices, Tensor values, SymInt[] shape) -> Tensor", eager=to_dense)
def _traced_dense(indices: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    return values.new_empty(shape)


def stand_in(items: Items, shape: Sequence[Any]) -> Tensor:
    dense = torch.ops.faithful_ops.to_dense(items.indices, items.values, list(shape))
    vars(dense)[_ITEMS] = items, private.writes_to(dense)
    return dense


def items_of(x: Any) -> Items | None:
    """None for a dense tensor, and for a stand-in that has been written to."""
    items, writes = vars(x).get(_ITEMS, (None, 0)) if isinstance(x, Tensor) else (None, 0)
    return items if items and writes == private.writes_to(x) else None


def stored_items(sparse: Tensor) -> Items:
    """Those of a true sparse tensor, in any layout."""
    coo = sparse.detach().to_sparse_coo().coalesce()
    return Items(coo.indices().clone(), coo.values().clone(), sparse.layout, is_coalesced=True)
