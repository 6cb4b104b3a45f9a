"""Whether a file holds the model's weights.

Most weights keep their names in the file. Optimisers transpose some, store equal ones once, and fold a batch norm
into the weights before it, and none of that makes them other weights.
"""

import collections
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from pathlib import Path

import onnx_ir as ir
import torch

from faithful_ops.diagnose import places
from faithful_ops.diagnose.calls import as_real
from faithful_ops.diagnose.verify.measure import identical
from faithful_ops.frontend import isolation
from faithful_ops.onnx.graph import onnx_type


def _read(stored: ir.Value, like: torch.Tensor) -> Iterator[torch.Tensor]:
    """The initializer as a tensor of this shape and type, in each way in which it can be one."""
    tensor = stored.const_value
    if tensor is None or tensor.dtype != onnx_type(like.dtype) or tensor.size != like.numel() or not tensor.size:
        return
    values = torch.frombuffer(bytearray(tensor.tobytes()), dtype=like.dtype).reshape(tensor.shape.numpy())
    forms = [values.T, values] if values.ndim == 2 else [values]
    yield from (form for form in forms if form.shape == like.shape)


def _is_rescaled(stored: torch.Tensor, own: torch.Tensor, grouped: bool) -> bool:
    """Whether each channel is the model's times one number, as after a fold. Any bias can come of one."""
    if own.ndim < 2 or not own.is_floating_point():
        return own.is_floating_point()
    stored, own, eps = stored.double(), own.double(), torch.finfo(own.dtype).eps
    # A transposed convolution's output channel depends on both of the first two axes, if it has groups.
    pairs = [(stored.flatten(0, 1), own.flatten(0, 1))] * grouped
    for a, b in ((stored, own), (stored.transpose(0, 1), own.transpose(0, 1)), *pairs):
        a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
        scale = ((a * b).sum(1, keepdim=True) / (b * b).sum(1, keepdim=True)).nan_to_num()
        if (a - scale * b).norm() <= 4 * eps * a.norm():
            return True
    return False


class Weights:
    def __init__(self, path: Path, module: torch.nn.Module, state: Collection[str]) -> None:
        self.model = ir.load(path, format="protobuf")
        self.stored = self.model.graph.initializers
        self.own = {
            f"{prefix}.{name}".lstrip("."): value
            for prefix, part in module.named_modules(remove_duplicate=False)
            for name, value in chain(
                vars(part).items(), part.named_parameters("", False, False), part.named_buffers("", False, False)
            )
            if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized
        }
        self.own = {name: value for name, value in self.own.items() if name not in state}

    def _named(self) -> dict[str, torch.Tensor]:
        """The file's values of the weights that it has under their own names, where they differ."""
        found = {}
        for name in filter(self.stored.__contains__, self.own):
            own = as_real(self.own[name])
            forms = list(_read(self.stored[name], own))
            if forms and not any(identical(form, own) for form in forms):
                found[name] = forms[-1]
        return found

    def _holds(self, stored: ir.Value, name: str) -> bool:
        own = as_real(self.own[name])
        return any(identical(form, own) for form in _read(stored, own))

    def _renamed(self) -> dict[str, torch.Tensor]:
        """A guess at the others: an initializer of the right shape that the weight's module reads."""
        read_by: dict[str, list[ir.Value]] = collections.defaultdict(list)
        for node in self.model.graph:
            module = places.of_onnx_node(node.metadata_props)[1].module
            read_by[module] += [x for x in node.inputs if x is not None and x.is_initializer()]
        found = {}
        for name in (name for name in self.own if name not in self.stored):
            module = name.rpartition(".")[0]
            siblings = [other for other in self.own if other.rpartition(".")[0] == module]
            if any(self._holds(stored, name) for stored in read_by[module]):
                continue
            for stored in read_by[module]:
                forms = list(_read(stored, as_real(self.own[name])))
                if forms and stored.name not in siblings and not any(self._holds(stored, other) for other in siblings):
                    found[name] = forms[0]
                    read_by[module].remove(stored)
                    break
        return found

    def _has_folded_norms(self) -> bool:
        norms = {id(value) for name, value in self.own.items() if name.endswith("running_var")}
        return sum(node.op_type == "BatchNormalization" for node in self.model.graph) < len(norms)

    def _swap(self, found: dict[str, torch.Tensor]) -> isolation.Convert:
        by_id = {id(self.own[name]): value for name, value in found.items()}

        def swapped(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in by_id:
                return tensor
            value = by_id[id(tensor)].contiguous().to(tensor.device)
            return torch.view_as_complex(value) if tensor.is_complex() else value

        return swapped

    def differing(self, holds_with: Callable[[isolation.Convert], bool] | None) -> list[str]:
        """The names of the weights that the file has other values for.

        If the outputs failed, `holds_with` says whether they hold against the model with its weights converted.
        """
        found = self._named()
        if holds_with and (renamed := self._renamed()) and holds_with(self._swap(found | renamed)):
            return [name for name in self.own if name in found or name in renamed]
        if holds_with and found and (not self._has_folded_norms() or holds_with(self._swap(found))):
            return list(found)
        grouped = {name for name in found if any(x.op_type == "ConvTranspose" for x in self.stored[name].consumers())}
        return [name for name, x in found.items() if not _is_rescaled(x, as_real(self.own[name]), name in grouped)]
