"""Letting eager go on with the file's own eigenvectors and singular vectors, once they have proved right.

Such vectors are free up to sign or phase, and up to a rotation where values repeat, so two right programs can differ
in everything that follows them. Vectors are right if they are orthonormal and belong to their values. Eager only ever
takes vectors that are, so a wrong file cannot pass by this.
"""

import itertools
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

    def forms(self, value: Tensor, side: Tensor) -> Iterator[Tensor]:
        """A value of the file, in each way in which it could be this side."""
        if side.is_complex() and value.shape[-1:] == (2,) and value.dtype == self.values.dtype:
            value = torch.view_as_complex(value.contiguous())
        if value.ndim >= 2 and value.dtype == side.dtype:
            forms = [value, value.mH, *[value.conj(), value.mT] * side.is_complex()]
            for form in forms:
                if form.shape[-2:] == side.shape[-2:] and form.numel() == side.numel():
                    yield form.reshape(side.shape)

    def partner(self, other: Tensor, own: Tensor, side: Tensor) -> Tensor:
        """`side`, turned as `other` is against `own`."""
        count = self.values.shape[-1]
        u, _, vh = torch.linalg.svd(_wide(own)[..., :count].mH @ _wide(other)[..., :count])
        return torch.cat([_wide(side)[..., :count] @ u @ vh, _wide(side)[..., count:]], -1)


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


class FileVectors(TorchFunctionMode):
    """The first run under this mode looks among the file's `values` for right vectors. Later runs get the same.

    `exact` has the matrices of the float64 run. Several values may be right, and `choice` says which to take.
    """

    def __init__(self, values: Sequence[Tensor], exact: Sequence[Tensor], choice: int) -> None:
        super().__init__()
        self.values, self.exact, self.choice = values, list(exact), choice
        self.choosing, self.has_more = True, False
        self._taken: list[tuple[Tensor, Tensor, Tensor, bool]] = []

    def _right_ones(self, factors: Factors) -> list[tuple[Tensor, Tensor]]:
        matrix, allowed = factors.matrix, torch.tensor(factors.allowed)
        # The file factors its own matrix, which is as far from eager's as rounding has made it.
        if self.exact and (exact := self.exact.pop(0)).shape == matrix.shape:
            noise = matrix_norm(matrix - exact) / matrix_norm(matrix).clamp_min(1)
            allowed = allowed + ALLOWED * noise.where(noise < _MOST_INPUT_NOISE, 0.0)

        def right(left: Tensor | None, right: Tensor | None) -> bool:
            return bool((factors.error(left, right) <= allowed).all())

        lefts = [form for value in self.values for form in factors.forms(value, factors.left) if right(form, None)]
        if factors.left is factors.right:
            return [(form, form) for form in lefts]
        rights = [form for value in self.values for form in factors.forms(value, factors.right) if right(None, form)]
        # If the model reads one side only, the file does not have the other.
        return (
            [pair for pair in itertools.product(lefts, rights) if right(*pair)]
            + [(form, factors.partner(form, factors.left, factors.right)) for form in lefts]
            + [(factors.partner(form, factors.right, factors.left), form) for form in rights]
        )

    def _choose(self, factors: Factors) -> None:
        pairs: list[tuple[Tensor, Tensor]] = []
        for pair in self._right_ones(factors):
            if not any(torch.equal(pair[0], left) and torch.equal(pair[1], right) for left, right in pairs):
                pairs.append(pair)
        self.has_more |= len(pairs) > self.choice + 1
        left, right = pairs[min(self.choice, len(pairs) - 1)] if pairs else (factors.left, factors.right)
        self._taken.append((factors.matrix, _wide(left), _wide(right), bool(pairs)))

    def follow(self, function: Any, results: Any) -> Any:
        if (factors := Factors.of(function, results)) is None:
            return results
        if self.choosing:
            self._choose(factors)
        matrix = factors.matrix
        kind = factors.left.shape, factors.right.shape, matrix.dtype
        fitting = [taken for taken in self._taken if (taken[1].shape, taken[2].shape, taken[0].dtype) == kind]
        if not fitting:
            return results
        _, left, right, from_file = min(reversed(fitting), key=lambda taken: float((taken[0] - matrix).norm()))
        if not from_file:
            # Eager keeps its own vectors, with the same signs in every run, or the noise would drown them.
            count, signs = factors.values.shape[-1], (_wide(factors.left).conj() * left).sum(-2, keepdim=True).sgn()
            left, right = _wide(factors.left) * signs.where(signs != 0, 1), _wide(factors.right)
            right[..., :count] *= signs.where(signs != 0, 1)[..., :count]
        factors.left.copy_(left)
        factors.right.copy_(right)
        return results

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.follow(func, func(*args, **(kwargs or {})))


def _gives_vectors(node: onnx.NodeProto) -> bool:
    op = places.origin_of({entry.key: entry.value for entry in node.metadata_props})
    return bool(re.search(r"(\b|_)(eigh|svd)(\b|_)", op or ""))


def with_vectors_exposed(path: Path) -> onnx.ModelProto:
    """The file with more outputs: what its `eigh` and `svd` nodes hand on, or every float tensor if it names no ops."""
    model = onnx.load(path, format="protobuf")
    graph = model.graph
    inside = list(map(_gives_vectors, graph.node))
    made = [name for node, ours in zip(graph.node, inside, strict=True) if ours for name in node.output]
    read = {name for node, ours in zip(graph.node, inside, strict=True) if not ours for name in node.input}
    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
    tensors = {spec.name for spec in graph.value_info if spec.type.tensor_type.elem_type in floats}
    names = (
        [name for name in made if name in read] if made else [x for n in graph.node for x in n.output if x in tensors]
    )
    outputs = {spec.name for spec in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name and name not in outputs)
    return model
