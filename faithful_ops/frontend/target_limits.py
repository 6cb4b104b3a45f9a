"""What the traced model asks of its target, and the refusals when the target would get that wrong."""

import warnings
from collections.abc import Iterator, Sequence

import onnx_ir as ir
import torch
from torch.fx import Node

from faithful_ops.frontend import private
from faithful_ops.frontend.nodes import graph_modules, source_line, tensors_in
from faithful_ops.onnx.context import RefusedError
from faithful_ops.onnx.precision.float64 import MODEL_HAS_FLOAT64
from faithful_ops.onnx.target import Fault, Target

_INT32 = torch.iinfo(torch.int32)
_TAKE_ANY_BOUND = ("slice", "clamp", "clip", "narrow")
"""A bound that is cut to 32 bits does what it did before, to items that fit."""
_ONLY_PASS_ON = ("aten::to", "aten::_to_copy", "aten::_assert", "aten::sym_")


def _name(node: Node) -> str:
    return str(node.target.name()) if isinstance(node.target, private.OpOverload) else ""


def _has(dtype: torch.dtype, node: object) -> bool:
    return any(x.dtype.to_real() == dtype for x in tensors_in(node))


def _float64_refusals(nodes: list[Node], inputs: set[str]) -> Iterator[RefusedError]:
    """One step in float32 from float32 values is one rounding off. A second step could need the digits it lost."""
    varying, computed = set[Node](), set[Node]()
    for node in nodes:
        is_input, sources = node.name in inputs, node.all_input_nodes
        if is_input or not varying.isdisjoint(sources):
            varying.add(node)
        computes = bool(_name(node)) and not _name(node).startswith(_ONLY_PASS_ON) and not node.target.is_view  # type: ignore[union-attr]
        if computes and node in varying and not computed.isdisjoint(sources):
            cause = "it computes on float64 values, which this target would do in float32"
            yield RefusedError(cause, "convert the model with `.float()`").at(_name(node), source_line(node))
        if _has(torch.float64, node) and node in varying and (is_input or computes or not computed.isdisjoint(sources)):
            computed.add(node)


def _int64_refusals(program: torch.export.ExportedProgram, nodes: list[Node]) -> Iterator[RefusedError]:
    way_out = "keep the integers under 2^31, or use another runtime"
    for node in nodes:
        scalars = (x for x in private.tree_leaves((node.args, node.kwargs)) if isinstance(x, int))
        is_large = any(not _INT32.min <= x <= _INT32.max for x in scalars) and _has(torch.int64, node)
        if is_large and not any(word in _name(node) for word in _TAKE_ANY_BOUND):
            refusal = RefusedError("its scalar needs more than this target's 32 bits", way_out)
            yield refusal.at(_name(node), source_line(node))
    for name, x in {**program.state_dict, **program.constants}.items():
        if isinstance(x, torch.Tensor) and x.dtype == torch.int64 and not torch.equal(x, x.int().long()):
            yield RefusedError("its items need more than this target's 32 bits", way_out).at(f"the tensor {name}", None)


class Traced:
    """What is known of the model's own tensors, before any decomposition has added others."""

    def __init__(self, programs: Sequence[torch.export.ExportedProgram], target: Target) -> None:
        program = programs[0]
        nodes = [node for path in programs for module in graph_modules(path) for node in module.graph.nodes]
        self._target, self._has_float64 = target, _has(torch.float64, nodes)
        is_narrow = _has(torch.int64, nodes) and Fault.INT64_HAS_32_BITS in target.faults
        self._refusals = list(_int64_refusals(program, nodes)) if is_narrow else []
        if self._lacks_float64() and not target.runs_missing_types_elsewhere:
            self._refusals += _float64_refusals(nodes, set(map(str, program.graph_signature.user_inputs)))

    def _lacks_float64(self) -> bool:
        return self._has_float64 and not self._target.has_type(ir.DataType.DOUBLE)

    def hand_over(self, model: ir.Model) -> None:
        """Tell the passes, and warn or refuse the user."""
        if self._refusals:
            raise self._refusals[0]
        model.meta[MODEL_HAS_FLOAT64] = self._has_float64
        if self._lacks_float64():
            warnings.warn(
                f'The model has float64 tensors, which target="{self._target.name}" lacks. They stay in the file, and '
                "the runtime will compute them in float32 or on another device. Convert the model with `.float()`.",
                stacklevel=2,
            )
