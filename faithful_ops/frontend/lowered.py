"""A lowered program, and how it passes through torch's exporter with nothing of torch patched.

The exporter begins by asking a program to decompose itself. A lowered one answers with a copy of its graph in which
each node calls one function, `lowered_call`, with the node's place as the first argument. The exporter neither
decomposes nor promotes such a node, and looks the function up in the translation table. That entry finds the real node
by its place, and so a kernel gets all that tracing knew.
"""

import functools
import operator
import re
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from faithful_ops.frontend import private
from faithful_ops.frontend.guards.watching import Watch
from faithful_ops.frontend.lowering.recorder import ORIGIN
from faithful_ops.frontend.nodes import with_weights
from faithful_ops.frontend.observer import Observer
from faithful_ops.frontend.precision import with_lasting_constants
from faithful_ops.frontend.target_limits import Traced
from faithful_ops.frontend.translation import Translator, users_own, written_opset
from faithful_ops.onnx.editing import all_nodes

_PLACE = re.compile(r"lowered_call\]\(args = \([^,]*#(\d+)")


@dataclass
class Findings:
    """What `lower` knows of a program, for the stages after it."""

    translator: Translator
    traced: Traced
    watch: Watch
    opset: int | None
    observer: Observer


class _Place(str):
    """A node's op and number. It is text, because torch writes a graph's arguments into Python code."""

    run: "Translating"
    node: Node
    traced: Any
    results: Any = ()


def lowered_call(place: _Place, /, *args: Any, **kwargs: Any) -> Any:
    """The exporter runs the graph once on fake tensors."""
    return place.traced


def translate_call(place: _Place, /, *args: Any, **kwargs: Any) -> Any:
    run = place.run
    run.findings.watch.rename_sizes((args, kwargs), (place.node.args, place.node.kwargs))
    try:
        translate = run.translator.translation_of(place.node)
        place.results = (with_lasting_constants(translate) if run.is_optimized else translate)(*args, **kwargs)
    except Exception as error:
        place.results = run.findings.observer.untranslated(place.node, error, (args, kwargs))
    return place.results


def _as_pair(x: Any) -> Any:
    is_complex = isinstance(x, torch.Tensor) and x.is_complex()
    return torch.view_as_real(x.detach().resolve_conj()) if is_complex else x


def _traced_as_pairs(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_traced_as_pairs(item) for item in value]
    is_complex = isinstance(value, torch.Tensor) and value.is_complex()
    return value.new_empty((*value.shape, 2), dtype=value.dtype.to_real()) if is_complex else value


@dataclass
class Translating:
    """One pass of a lowered program through the exporter."""

    program: ExportedProgram
    findings: Findings
    translator: Translator
    is_optimized: bool
    """Whether the stock optimiser runs on the result."""
    places: list[_Place] = field(default_factory=list)

    def with_calls(self, module: GraphModule) -> GraphModule:
        graph, held = torch.fx.Graph(), {}
        copies: dict[Node, Node] = {}
        graph.output(graph.graph_copy(module.graph, copies))
        for node, copy in copies.items():
            copy.name = node.name
            if node.op == "get_attr":
                item = operator.attrgetter(str(node.target))(module)
                held[str(node.target)] = self.with_calls(item) if isinstance(item, GraphModule) else item
            elif "val" in node.meta:
                copy.meta["val"] = _traced_as_pairs(node.meta["val"])
            # The exporter deals with these two without the table.
            is_direct = node.target is operator.getitem or getattr(node.target, "namespace", None) == "onnx"
            if node.op == "call_function" and not is_direct:
                self.places.append(place := _Place(f"{getattr(node.target, '__name__', '')}#{len(self.places)}"))
                place.run, place.node, place.traced = self, node, copy.meta.get("val")
                copy.target, copy.args = lowered_call, (place, *copy.args)
        return GraphModule(held, graph)

    def describe(self, model: ir.Model) -> None:
        """Make each ONNX node name the op that it came from, and give sizes the names that the guards found."""

        @functools.cache
        def metadata(number: int) -> Mapping[str, str]:
            node, blank = self.places[number].node, ir.node("Identity", [])
            private.set_node_metadata(node, blank)
            return blank.metadata_props | ({ORIGIN: node.meta[ORIGIN]} if ORIGIN in node.meta else {})

        for node in all_nodes(model):
            if found := _PLACE.search(node.metadata_props.get("pkg.torch.onnx.fx_node", "")):
                node.metadata_props.update(metadata(int(found[1])))
        given = {node.name: node for node in self.program.graph.find_nodes(op="placeholder")}
        for values, source in (
            *((x.results, x.node) for x in self.places),
            *((x, given.get(x.name)) for x in model.graph.inputs),
        ):
            self.findings.watch.rename_sizes(values, source)


def _exporters_arguments() -> Mapping[str, Any] | None:
    """Those of the call of `torch.onnx.export` that is running. It tells a program neither its opset nor its table."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals.get("__name__") == "torch.onnx")
    return next((frame.f_locals for frame in frames if frame.f_code.co_name == "export"), None)


class Lowered(ExportedProgram):
    """What `lower` gives. To all but the exporter it is an ordinary program."""

    findings: Findings

    def plain(self) -> ExportedProgram:
        program = private.copy_of(self)
        del program.findings
        return program

    def run_decompositions(self, *args: Any, **kwargs: Any) -> ExportedProgram:
        program, translator = self.plain(), self.findings.translator
        if (given := _exporters_arguments()) is None:
            return program.run_decompositions(*args, **kwargs)
        table = dict(given["custom_translation_table"] or {})
        if table.pop(lowered_call, None) is None:
            raise ValueError("A lowered program needs custom_translation_table=faithful_ops.translation_table().")
        opset = written_opset(given["opset_version"])
        opset = min(opset, translator.opset) if self.findings.opset else opset
        users = {**translator.users, **users_own(table)}
        if (opset, users) != (translator.opset, translator.users):
            lowering, translator = translator, Translator(translator.options, opset, users)
            translator.applied, translator.refusals = list(lowering.applied), lowering.refusals
        run = Translating(program, self.findings, translator, bool(given["optimize"]))
        result = private.copy_of(with_weights(program, _as_pair), graph_module=run.with_calls(self.graph_module))
        # The exporter's `verify=True` runs the module.
        result.translating, result.module = run, program.module
        return result
