"""Letting eager go on with the file's own eigenvectors and singular vectors, once they have proved right.

Such vectors are free up to sign or phase, and up to a rotation where values repeat, so two right programs can differ
in everything that follows them. Vectors are right if they are orthonormal and belong to their values. Eager only ever
takes vectors that are, so a wrong file cannot pass by this.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.linalg import matrix_norm
from torch.overrides import TorchFunctionMode

from faithful_ops.diagnose import places
from faithful_ops.diagnose.verify.measure import ALLOWED
from faithful_ops.diagnose.verify.segments import reads

NOTE = (
    "Eigenvectors and singular vectors are free up to sign or phase, so they were judged by what is determined: "
    "the values, orthogonality, and the matrix that they give back."
)
_SPELLINGS = re.compile(r"_?(linalg_eigh|linalg_svd|svd)(\.default)?")
_MOST_INPUT_NOISE = 5e-3


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.complex128 if tensor.is_complex() else torch.float64, copy=True)


@dataclass(frozen=True)
class Factors:
    """A matrix as `left @ diag(values) @ right.mH`. For `eigh` the two sides are one tensor."""

    left: Tensor
    values: Tensor
    right: Tensor

    @classmethod
    def of(cls, function: Any, results: Any) -> "Factors | None":
        """Views of a call's results, if it gave such vectors."""
        if not (spelling := _SPELLINGS.fullmatch(getattr(function, "__name__", ""))) or not results[-1].any():
            return None
        if spelling[1] == "linalg_eigh":
            return cls(results[1], results[0], results[1])
        return cls(results[0], results[1], results[2] if spelling[1] == "svd" else results[2].mH)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        count = self.values.shape[-1]
        # Dividing by the largest value keeps the squares in range.
        values = _wide(self.values) / _wide(self.values).abs().amax(-1, keepdim=True).clamp_min(1e-300)
        return _wide(left)[..., :count] * values.unsqueeze(-2) @ _wide(right)[..., :count].mH

    @property
    def matrix(self) -> Tensor:
        return self.product(self.left, self.right)

    def error(self, left: Tensor | None, right: Tensor | None) -> Tensor:
        """For each matrix of the batch, how far other vectors are from being right. A side may be left out."""
        size, errors = matrix_norm(self.matrix).clamp_min(1), []
        for other, own in ((left, self.left), (right, self.right)):
            if other is not None:
                count, gram = other.shape[-1], _wide(other).mH @ _wide(other)
                errors.append(matrix_norm(gram - torch.eye(count)) / count**0.5)
                errors.append(matrix_norm(self.product(other, other) - self.product(own, own)) / size)
        if left is not None and right is not None:
            errors.append(matrix_norm(self.product(left, right) - self.matrix) / size)
        return torch.stack(errors).nan_to_num(torch.inf).amax(0)

    @property
    def allowed(self) -> float:
        """What a backward-stable method may lose, and as much again for eager's."""
        return 2 * (8 + 2 * max(self.left.shape[-2], self.right.shape[-2])) * torch.finfo(self.values.dtype).eps

    def forms(self, value: Tensor, side: Tensor, as_rows: bool = False) -> Iterator[Tensor]:
        """A value of the file, in each way in which it could be this side."""
        if side.is_complex() and value.shape[-1:] == (2,) and value.dtype == self.values.dtype:
            value = torch.view_as_complex(value.contiguous())
        if value.ndim >= 2 and value.dtype == side.dtype:
            forms = [*[value, value.mH][:: -1 if as_rows else 1], *[value.conj(), value.mT] * side.is_complex()]
            for form in forms:
                if form.shape[-2:] == side.shape[-2:] and form.numel() == side.numel():
                    yield form.reshape(side.shape)

    def partner(self, other: Tensor, own: Tensor, side: Tensor) -> Tensor:
        """`side`, turned as `other` is against `own`."""
        count = self.values.shape[-1]
        u, _, vh = torch.linalg.svd(_wide(own)[..., :count].mH @ _wide(other)[..., :count])
        return torch.cat([_wide(side)[..., :count] @ u @ vh, _wide(side)[..., count:]], -1)

    def right_ones(self, values: Sequence[Tensor], allowed: Tensor) -> Iterator[tuple[Tensor, Tensor, int]]:
        """Left and right vectors from among `values` that are right, and how many of the two sides came from there."""

        def are_right(left: Tensor | None, right: Tensor | None) -> bool:
            return bool((self.error(left, right) <= allowed).all())

        lefts = [_wide(form) for x in values for form in self.forms(x, self.left) if are_right(form, None)]
        if self.left is self.right:
            yield from ((form, form, 2) for form in lefts)
            return
        # A file has the right vectors as rows, and has them after the left ones.
        forms = (form for x in values[::-1] for form in self.forms(x, self.right, as_rows=True))
        rights = [_wide(form) for form in forms if are_right(None, form)]
        yield from ((left, right, 2) for left in lefts for right in rights if are_right(left, right))
        # If the model reads one side only, the file does not have the other.
        yield from ((self.partner(form, self.right, self.left), form, 1) for form in rights)
        yield from ((form, self.partner(form, self.left, self.right), 1) for form in lefts)


class Matrices(TorchFunctionMode):
    """Records the matrix of each call that gives such vectors."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        if factors := Factors.of(func, results):
            self.found.append(factors.matrix)
        return results


@dataclass(frozen=True)
class _Taken:
    matrix: Tensor
    left: Tensor
    right: Tensor
    sides: int
    """How many of the two sides are the file's."""


class FileVectors(TorchFunctionMode):
    """The first run under this mode looks among the file's values for right vectors. Later runs get the same.

    `groups` has the values, those of one op together. `exact` has the matrices of the float64 run. Several values may
    be right, and `choice` says which to take.
    """

    def __init__(self, groups: Sequence[Sequence[Tensor]], exact: Sequence[Tensor], choice: int) -> None:
        super().__init__()
        self.groups, self.exact, self.choice = list(groups), list(exact), choice
        self.choosing, self.has_more = True, False
        self._taken: list[_Taken] = []

    def _allowed(self, factors: Factors) -> Tensor:
        """The file factors its own matrix, which is as far from eager's as rounding has made it."""
        matrix, allowed = factors.matrix, torch.tensor(factors.allowed)
        if not self.exact or (exact := self.exact.pop(0)).shape != matrix.shape:
            return allowed
        noise = matrix_norm(matrix - exact) / matrix_norm(matrix).clamp_min(1)
        return allowed + ALLOWED * noise.where(noise < _MOST_INPUT_NOISE, 0.0)

    def _choose(self, factors: Factors) -> _Taken:
        allowed, found = self._allowed(factors), list[tuple[int, Tensor, Tensor, int]]()
        for i, group in enumerate(self.groups):
            for left, right, sides in factors.right_ones(group, allowed):
                if not any(torch.equal(left, other[1]) and torch.equal(right, other[2]) for other in found):
                    found.append((i, left, right, sides))
        self.has_more |= len(found) > self.choice + 1
        if not found:
            return _Taken(factors.matrix, _wide(factors.left), _wide(factors.right), 0)
        i, left, right, sides = found[min(self.choice, len(found) - 1)]
        self.groups.append(self.groups.pop(i))  # the next call most likely has the next op's
        return _Taken(factors.matrix, left, right, sides)

    def follow(self, function: Any, results: Any) -> Any:
        if (factors := Factors.of(function, results)) is None:
            return results
        matrix = factors.matrix
        if self.choosing:
            self._taken.append(self._choose(factors))
        kind = factors.left.shape, factors.right.shape, matrix.dtype
        fitting = [taken for taken in self._taken if (taken.left.shape, taken.right.shape, taken.matrix.dtype) == kind]
        if not fitting:
            return results
        taken = min(fitting, key=lambda taken: (float((taken.matrix - matrix).norm()), -taken.sides))
        left, right = taken.left, taken.right
        if not taken.sides:
            # Eager keeps its own vectors, with the same signs in every run, or the noise would drown them.
            count, signs = factors.values.shape[-1], (_wide(factors.left).conj() * left).sum(-2, keepdim=True).sgn()
            left, right = _wide(factors.left) * signs.where(signs != 0, 1), _wide(factors.right)
            right[..., :count] *= signs.where(signs != 0, 1)[..., :count]
        factors.left.copy_(left)
        factors.right.copy_(right)
        return results

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.follow(func, func(*args, **(kwargs or {})))


def _call_of(node: onnx.NodeProto) -> str | None:
    """The name of the traced `eigh` or `svd` call that a node is part of."""
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    is_part = re.search(r"_linalg_(eigh|svd)$", places.origin_of(metadata) or "")
    return metadata.get("namespace") if is_part else None


def with_vectors_exposed(path: Path) -> tuple[onnx.ModelProto, list[list[int]]]:
    """The file with more outputs, and for each `eigh` and `svd` the positions of the outputs that are its results.

    If the file does not say where its nodes came from, every float tensor is a candidate.
    """
    model = onnx.load(path, format="protobuf")
    graph, groups = model.graph, dict[str | None, list[str]]()
    outputs, calls = [spec.name for spec in graph.output], list(map(_call_of, graph.node))
    readers: dict[str, set[str | None]] = {name: {None} for name in outputs}
    for node, call in zip(graph.node, calls, strict=True):
        for name in reads(node):
            readers.setdefault(name, set()).add(call)
    for node, call in zip(graph.node, calls, strict=True):
        if call:
            groups.setdefault(call, []).extend(
                name for name in node.output if name and readers.get(name, set()) - {call}
            )
    if not groups:
        floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
        tensors = {spec.name for spec in graph.value_info if spec.type.tensor_type.elem_type in floats}
        groups[None] = [name for node in graph.node for name in node.output if name in tensors]
    added = [name for names in groups.values() for name in names if name not in outputs]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in added)
    return model, [list(map((outputs + added).index, names)) for names in groups.values()]
