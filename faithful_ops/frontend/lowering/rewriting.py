"""Replacing each node of a traced program that has a decomposition, and each complex node, by simpler real ones.

What stays complex is the borders: inputs, weights, outputs, the transforms and the user's own translations.
There a complex tensor is a pair, to which `view_as_real` and `view_as_complex` do nothing.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from faithful_ops.frontend import private
from faithful_ops.frontend.lowering.choosing import decomposition_for, involves_complex, lowers_complex
from faithful_ops.frontend.lowering.error_checks import CHECKS, move_singularity_checks
from faithful_ops.frontend.lowering.recorder import NEED_CONTIGUOUS, Recorder
from faithful_ops.frontend.nodes import graph_modules, source_line, traced, with_weights
from faithful_ops.frontend.translation import Translator
from faithful_ops.onnx.context import RefusedError
from faithful_ops.registry import Entry

aten = torch.ops.aten


_ON_STORAGE = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


def _values(arguments: Any) -> list[Any]:
    return [x.meta.get("val") if isinstance(x, Node) else x for x in private.tree_leaves(arguments)]


def _is_complex(node: Node) -> bool:
    return node.target is aten._neg_view.default or involves_complex(_values((node, node.args, node.kwargs)))


def _part_taken(node: Node) -> tuple[Node, int] | None:
    """z and 0 if the node is `z.real`, z and 1 if it is `z.imag`."""
    pair: Any = node.args[0] if node.target is aten.select.int else None
    if pair is None or pair.target is not aten.view_as_real.default or not isinstance(index := node.args[2], int):
        return None
    return (pair.args[0], index) if node.args[1] in (-1, pair.meta["val"].ndim - 1) else None


def _check_storage(node: Node) -> None:
    """A file has no strides, so an op that reads the storage is right only if that is the tensor itself."""
    (base,) = _values(node.args[0])
    stored = base.untyped_storage().nbytes() // base.element_size()
    if not (base.is_contiguous() and statically_known_true(sym_eq(stored, base.numel()))):
        raise RefusedError(
            "self is a view, whose storage the file does not have", "clone it to contiguous memory first"
        )


def _is_ours(node: Node, translator: Translator) -> bool:
    if not isinstance(node.target, private.OpOverload):
        return False
    ours = (_is_complex(node) and lowers_complex(node.target, translator.options)) or _entry_of(node, translator)
    return bool(ours) and not translator.is_users(node)


def _entry_of(node: Node, translator: Translator) -> Entry | None:
    return decomposition_for(translator, node.target, traced(node.args), traced(node.kwargs))


class _Lowering:
    def __init__(self, module: GraphModule, translator: Translator) -> None:
        self.graph, self.translator = module.graph, translator
        self.recorder = Recorder(module.graph, translator)
        self.values: dict[Node, Any] = {}
        self.replaced: list[Node] = []
        self.affected: set[Node] = set()
        """The nodes whose strides may differ from the traced ones: the replaced nodes, and all that follows them."""

    def run(self) -> None:
        nodes = list(self.graph.nodes)
        parts = {node: part for node in nodes if (part := _part_taken(node))}
        for node in nodes:
            with self.recorder.before(node):
                if node.target in CHECKS:
                    self.graph.erase_node(node)
                elif node in parts and parts[node][0] in self.values:
                    self._replace(node, self.recorder.parts(self.values[parts[node][0]])[parts[node][1]])
                elif node.target is operator.getitem and isinstance(self.values.get(node.args[0]), list):
                    self._replace(node, self.values[node.args[0]][node.args[1]])
                elif not (_is_ours(node, self.translator) and self._lower(node)):
                    self._keep(node)
        ours = {*self.recorder.added, *self.replaced}
        for node in reversed(self.graph.nodes):
            if node in ours and not node.users:
                self.graph.erase_node(node)

    def _keep(self, node: Node) -> None:
        if not isinstance(node.meta.get("val"), list | tuple):
            self.values[node] = self.recorder.adopt(node)
        if self.affected.isdisjoint(node.all_input_nodes):
            return
        self.affected.add(node)
        # A real as_strided keeps its input, whose traced strides its kernel reads.
        if node.target in NEED_CONTIGUOUS and node.target not in _ON_STORAGE:
            source = self.values[node.all_input_nodes[0]]
            if not source.is_complex():
                node.update_arg(0, self.recorder.contiguous(source))

    def _lower(self, node: Node) -> bool:
        op: Any = node.target
        call: Any = torch.fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
        args, kwargs = call
        if op is aten.sym_size.int:
            node.args = self.recorder.real_node(args[0]), args[1] % args[0].ndim
            return False
        entry = _entry_of(node, self.translator)
        try:
            if op in _ON_STORAGE:
                _check_storage(node)
            run = self.recorder.run if entry is None else functools.partial(self.recorder.apply, entry)
            result = run(op, args, dict(kwargs))
        except RefusedError as refusal:
            self.translator.refusals[node] = refusal.at(op.name(), source_line(node))
            return False
        if entry is not None:
            self.translator.applied.append((node, entry))
        self._replace(node, result)
        return True

    def _replace(self, node: Node, result: Any) -> None:
        """The node stays, under its name, as a copy of the result. It goes at the end if nothing needs it."""
        before, recorder = node.meta["val"], self.recorder
        self.replaced.append(node)
        self.affected.add(node)
        if isinstance(result, list | tuple):
            self.values[node] = list(result)
            return
        if result is None:
            assert not node.users, f"{node.name} is not computed"
            return
        if not isinstance(result, Tensor):
            self.values[node] = result
            node.target, node.args, node.kwargs = operator.mul, (recorder.argument(result), 1), {}
            return
        self.values[node] = result = recorder.relabel(result, before)
        assert result.dtype == before.dtype, f"{node.target} gave {result.dtype}, not {before.dtype}"
        source = recorder.contiguous(recorder.pair(result) if result.is_complex() else result)
        node.target = aten.view_as_complex.default if result.is_complex() else aten.alias.default
        node.args, node.kwargs = (source,), {}


def _resolve_lazy_bits(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """A pair has no conjugate bit, so a weight that has one is stored with its values worked out."""

    def is_lazy(x: Any) -> bool:
        return isinstance(x, Tensor) and (x.is_conj() or x.is_neg())

    def resolved(x: Any) -> Any:
        if not is_lazy(x):
            return x
        plain = x.detach().resolve_conj().resolve_neg()
        return torch.nn.Parameter(plain, x.requires_grad) if isinstance(x, torch.nn.Parameter) else plain

    for node in program.graph.find_nodes(op="placeholder"):
        if is_lazy(value := node.meta.get("val")):
            node.meta["val"] = resolved(value)
    return with_weights(program, resolved)


def apply_decompositions(program: torch.export.ExportedProgram, translator: Translator) -> torch.export.ExportedProgram:
    move_singularity_checks(program, translator)
    modules = graph_modules(program)
    nodes = [node for module in modules for node in module.graph.nodes]
    is_complex = bool({"complex", "fft"} & set(translator.options.families)) and any(map(_is_complex, nodes))
    if not is_complex and not any(_is_ours(node, translator) for node in nodes):
        return program
    program = _resolve_lazy_bits(program)
    fake_mode = private.detect_fake_mode(_values(nodes))
    with fake_mode, fake_mode.shape_env.ignore_fresh_unbacked_symbols():
        for module in modules:
            _Lowering(module, translator).run()
            module.recompile()
    return program
