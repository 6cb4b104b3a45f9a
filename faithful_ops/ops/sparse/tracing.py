"""Building a sparse matrix, reading its items, and its products with dense ones."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from faithful_ops.ops.sparse.matrices import Items, flat_places, items_of, stand_in
from faithful_ops.ops.tensors import along
from faithful_ops.registry import Call, Function, traced_as


def _items(x: Tensor) -> Items:
    items = items_of(x)
    assert items is not None
    return items


def _is_matrix(x: Any) -> bool:
    return (items := items_of(x)) is not None and x.ndim == 2 and items.values.ndim == 1


def _of_sparse(*originals: Any, also: Callable[[Call], bool] = lambda _: True) -> Callable[[Function], Function]:
    return traced_as(*originals, family="missing", when=lambda call: items_of(call.input) is not None and also(call))


@traced_as(torch.sparse_coo_tensor, family="missing")
def _coo(indices: Any, values: Any, size: Any = None, *, dtype: Any = None, device: Any = None, **hints: Any) -> Tensor:
    values = torch.as_tensor(values, dtype=dtype, device=device)
    indices = torch.as_tensor(indices, dtype=torch.int64, device=values.device)
    shape = [*(indices.amax(1) + 1).tolist(), *values.shape[1:]] if size is None else size
    for length in shape:
        torch._check(length >= 0)
    return stand_in(Items(indices, values, is_coalesced=bool(hints.get("is_coalesced"))), shape)


@traced_as(torch.sparse_csr_tensor, family="missing", when=lambda call: getattr(call.crow_indices, "ndim", 1) == 1)
def _csr(crow_indices: Any, col_indices: Any, values: Any, size: Any, *, dtype: Any = None, **_: Any) -> Tensor:
    values = torch.as_tensor(values, dtype=dtype)
    starts, columns = (torch.as_tensor(x, dtype=torch.int64, device=values.device) for x in (crow_indices, col_indices))
    rows = torch.searchsorted(starts, torch.arange(columns.shape[0], device=values.device), right=True) - 1
    return stand_in(Items(torch.stack([rows, columns]), values, torch.sparse_csr, is_coalesced=True), size)


@_of_sparse(Tensor.coalesce)
def _coalesce(input: Tensor) -> Tensor:
    if (items := _items(input)).is_coalesced:
        return input
    places, slots = flat_places(items.indices, input.shape).unique(return_inverse=True)
    values = items.values.new_zeros((places.shape[0], *items.values.shape[1:])).index_add(0, slots, items.values)
    indices = []
    for length in reversed(input.shape[: items.indices.shape[0]]):
        indices.append(places % length)
        places = places // length
    return stand_in(Items(torch.stack(indices[::-1]), values, is_coalesced=True), input.shape)


_ANSWERS: dict[Any, Callable[[Items], Any]] = {
    Tensor.indices: lambda items: items.indices,
    Tensor.values: lambda items: items.values,
    "unchecked_indices": lambda items: items.indices,
    "unchecked_values": lambda items: items.values,
    Tensor.is_coalesced: lambda items: items.is_coalesced,
    Tensor.layout.__get__: lambda items: items.layout,  # type: ignore[attr-defined]
    Tensor.is_sparse.__get__: lambda items: items.layout == torch.sparse_coo,  # type: ignore[attr-defined]
}


def _enter_answer(original: Any, answer: Callable[[Items], Any]) -> None:
    _of_sparse(original)(lambda input: answer(_items(input)))


for _question in _ANSWERS.items():
    _enter_answer(*_question)


@_of_sparse(Tensor.to_dense)
def _dense(input: Tensor) -> Tensor:
    return input.clone()


@_of_sparse(Tensor.to_sparse, Tensor.to_sparse_coo, Tensor.to_sparse_csr)
def _in_another_layout(input: Tensor) -> Tensor:
    return input


@_of_sparse(
    Tensor.mul, torch.mul, Tensor.__mul__, Tensor.__rmul__, also=lambda call: isinstance(call.other, int | float)
)
def _scaled(input: Tensor, other: float) -> Tensor:
    return stand_in(dataclasses.replace(items := _items(input), values=items.values * other), input.shape)


@_of_sparse(
    Tensor.t,
    torch.t,
    Tensor.transpose,
    torch.transpose,
    Tensor.T.__get__,  # type: ignore[attr-defined]
    also=lambda call: _is_matrix(call.input) and (call.dim0 - call.dim1) % 2 == 1,
)
def _transposed(input: Tensor, dim0: int = 0, dim1: int = 1) -> Tensor:
    items = _items(input)
    return stand_in(Items(items.indices.flip(0), items.values, items.layout), input.shape[::-1])


def _times(matrix: Tensor, dense: Tensor, dim: int) -> Tensor:
    """Each item adds its multiple of one slice of `dense` along `dim` to one slice of the result."""
    items, shape = _items(matrix), list(dense.shape)
    shape[dim], wide = (
        matrix.shape[0],
        torch.promote_types(dense.dtype, torch.float32 if dense.is_floating_point() else dense.dtype),
    )
    terms = dense.index_select(dim, items.indices[1]).to(wide) * along(items.values, dim, dense.ndim)
    return terms.new_zeros(shape).index_add(dim, items.indices[0], terms).to(dense.dtype)


@traced_as(
    *(torch.mm, Tensor.mm, torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mv, Tensor.mv),
    "sparse_product",
    family="missing",
    when=lambda call: _is_matrix(call.input) or _is_matrix(call.other),
)
def _product(input: Tensor, other: Tensor) -> Tensor:
    return _times(input, other, max(other.ndim - 2, 0)) if _is_matrix(input) else _times(_transposed(other), input, -1)


@traced_as(F.linear, family="missing", when=lambda call: _is_matrix(call.weight))
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _times(weight, input, -1) if bias is None else _times(weight, input, -1) + bias


@traced_as(torch.addmm, Tensor.addmm, torch.sparse.addmm, family="missing", when=lambda call: _is_matrix(call.mat1))
def _added(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = _times(mat1, mat2, 0) * alpha
    return torch.add(product, input, alpha=beta) if beta else product
