"""Products whose C++ code reads its arguments' sizes as plain numbers."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faithful_ops.frontend.guards.assumptions import require_nonzero
from faithful_ops.ops.symbolic import in_example, is_dynamic
from faithful_ops.registry import traced_as


@traced_as(torch.kron, Tensor.kron, family="arguments", when=lambda call: is_dynamic(call.input, call.other))
def _kron(input: Tensor, other: Tensor) -> Tensor:
    rank = max(input.ndim, other.ndim)
    outer, inner = ([1] * (rank - x.ndim) + list(x.shape) for x in (input, other))
    blocks = input.view([n for size in outer for n in (size, 1)]) * other.view([n for size in inner for n in (1, size)])
    return blocks.contiguous().view([a * b for a, b in zip(outer, inner, strict=True)])


@traced_as(
    torch.linalg.multi_dot, family="arguments", when=lambda call: len(call.tensors) > 1 and is_dynamic(*call.tensors)
)
def _multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The file has one order for all sizes. It gets rid of the example's longest inner axis first."""
    chain = list(tensors)
    while len(chain) > 1:
        lengths = [in_example(x.shape[-1]) or 0 for x in chain[:-1]]
        i = lengths.index(max(lengths))
        chain[i : i + 2] = [chain[i] @ chain[i + 1]]
    return chain[0]


@traced_as(
    torch.chain_matmul, family="arguments", when=lambda call: len(call.matrices) > 1 and is_dynamic(*call.matrices)
)
def _chain_matmul(*matrices: Tensor, out: None = None) -> Tensor:
    return _multi_dot(matrices)


@traced_as(torch.bilinear, family="arguments", when=lambda call: is_dynamic(call.input1, call.input2, call.weight))
def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    weighted = (input1 @ weight.transpose(0, 1).flatten(1)).unflatten(-1, weight.shape[::2])
    result = (weighted * input2.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


@traced_as(
    torch.addmv,
    Tensor.addmv,
    family="guards",
    when=lambda call: all(in_example(n) == 1 for n in call.input.shape) and is_dynamic(call.mat),
)
def _addmv(input: Tensor, mat: Tensor, vec: Tensor, **options: Any) -> Tensor:
    """For an empty matrix, eager gives a single item back as it is, and does not broadcast it."""
    for size in mat.shape:
        require_nonzero(size)
    return torch.addmv(input, mat, vec, **options)


@traced_as(
    torch.tensordot,
    family="arguments",
    when=lambda call: is_dynamic(call.a, call.b) and call.out is None and not isinstance(call.dims, Tensor),
)
def _tensordot(a: Tensor, b: Tensor, dims: Any = 2, out: None = None) -> Tensor:
    """torch takes another path for each axis that is 1."""
    asked = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    summed = [[range(x.ndim)[axis] for axis in axes] for x, axes in zip((a, b), asked, strict=True)]
    for j, k in zip(*summed, strict=True):
        if a.shape[j] != b.shape[k]:
            a, b = (a, b.sum(k, True, dtype=b.dtype)) if a.shape[j] == 1 else (a.sum(j, True, dtype=a.dtype), b)
            torch._check(a.shape[j] == b.shape[k], lambda: "tensordot: the summed axes must match, or be 1")
    kept = [[axis for axis in range(x.ndim) if axis not in axes] for x, axes in zip((a, b), summed, strict=True)]
    rows, columns = ([x.shape[axis] for axis in axes] for x, axes in zip((a, b), kept, strict=True))
    depth = math.prod(a.shape[j] for j in summed[0])
    left = a.permute(kept[0] + summed[0]).reshape(math.prod(rows), depth)
    right = b.permute(summed[1] + kept[1]).reshape(depth, math.prod(columns))
    return torch.mm(left, right).reshape(rows + columns)


@traced_as(torch.cross, Tensor.cross, family="guards", when=lambda call: call.dim is None and is_dynamic(call.input))
def _cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """Eager takes the first axis of 3, which is the batch's if there are three vectors. That is a branch."""
    return torch.cross(input, other, next((axis for axis, size in enumerate(input.shape) if size == 3), None))
