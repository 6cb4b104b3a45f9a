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
from types import SimpleNamespace
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from faithful_ops.frontend import private
from faithful_ops.frontend.lowering.assertions import ASSERTIONS, rule_of
from faithful_ops.frontend.lowering.programs import Findings
from faithful_ops.frontend.lowering.recorder import ORIGIN
from faithful_ops.frontend.nodes import SIZE_NAMES, source_line, with_weights
from faithful_ops.frontend.paths.emitting import SOURCE, STAND_IN, WRITE
from faithful_ops.frontend.precision import with_lasting_constants
from faithful_ops.frontend.translation import Translator, users_own, written_opset
from faithful_ops.onnx import branches
from faithful_ops.onnx.context import using
from faithful_ops.onnx.editing import all_nodes
from faithful_ops.onnx.guards import Reason, needs

_PLACE = re.compile(r"lowered_call\]\(args = \([^,]*#(\d+)")


class _Place(str):
    """A node's op and number. It is text, because torch writes a graph's arguments into Python code."""

    run: "Translating"
    node: Node
    traced: Any


def lowered_call(place: _Place, /, *args: Any, **kwargs: Any) -> Any:
    """The exporter runs the graph once on fake tensors."""
    return place.traced


def translate_call(place: _Place, /, *args: Any, **kwargs: Any) -> Any:
    run, node = place.run, place.node
    source = node.meta.get(SOURCE, node)
    write = node.meta.get(WRITE)
    if node.target in ASSERTIONS:
        write = functools.partial(branches.check, rule=rule_of(source))
    try:
        translate = write or run.translator.translation_of(source)
        with using(run.translator.context):
            results = (with_lasting_constants(translate) if run.is_optimized else translate)(*args, **kwargs)
            if isinstance(results, ir.Value) and results.producer() is None:
                results = branches.copy(results)  # The exporter renames a result, and this is an input or a weight.
            if STAND_IN in node.meta:
                branches.require_valid_types()
        return results
    except Exception as error:
        if STAND_IN not in node.meta:
            return run.findings.observer.untranslated(source, error, (args, kwargs))
        with using(run.translator.context):
            return node.meta[STAND_IN](needs(f"not to reach {node.target}, which it lacks", Reason(source_line(node))))


def as_pair(x: Any) -> Any:
    is_complex = isinstance(x, torch.Tensor) and x.is_complex()
    return torch.view_as_real(x.detach().resolve_conj()) if is_complex else x


class _Described(torch.Tensor):
    """The exporter reads a traced tensor's type and shape, and names a size that is no int by its `node`."""

    shape: Any = ()


def _in_the_file(value: Any, names: Mapping[int, str], mode: Any) -> Any:
    """A complex tensor is a pair there, and some sizes have new names. The exporter takes fakes of one mode only."""
    if not isinstance(value, torch.Tensor):
        return value
    sizes = [str(n) if isinstance(n, torch.SymInt) else n for n in value.shape]
    named = [names.get(axis, n) for axis, n in enumerate(sizes)] + [2] * value.is_complex()
    if named == sizes and getattr(value, "fake_mode", mode) is mode:
        return value
    described = torch.empty(0, dtype=value.dtype.to_real(), device="meta").as_subclass(_Described)
    described.shape = [n if isinstance(n, int) else SimpleNamespace(node=n) for n in named]
    return described


@dataclass
class Translating:
    """One pass of a lowered program through the exporter."""

    findings: Findings
    translator: Translator
    is_optimized: bool
    """Whether the stock optimiser runs on the result."""
    places: list[_Place] = field(default_factory=list)

    def with_calls(self, module: GraphModule) -> GraphModule:
        graph, held = torch.fx.Graph(), {}
        copies: dict[Node, Node] = {}
        mode = private.detect_fake_mode([node.meta.get("val") for node in self.findings.example.graph.nodes])
        with mode:
            witness = torch.empty(0)  # The exporter looks for the mode among the values.
        graph.output(graph.graph_copy(module.graph, copies)).meta["val"] = witness
        for node, copy in copies.items():
            copy.name = node.name
            if node.op == "get_attr":
                item = operator.attrgetter(str(node.target))(module)
                held[str(node.target)] = self.with_calls(item) if isinstance(item, GraphModule) else item
            elif "val" in node.meta:
                is_many, names = isinstance(value := node.meta["val"], list | tuple), node.meta.get(SIZE_NAMES, {})
                items = [_in_the_file(x, names.get(k, {}), mode) for k, x in enumerate(value if is_many else [value])]
                copy.meta["val"] = items if is_many else items[0]
            # The exporter deals with these two without the table.
            is_direct = node.target is operator.getitem or getattr(node.target, "namespace", None) == "onnx"
            if node.op == "call_function" and not is_direct:
                self.places.append(place := _Place(f"{getattr(node.target, '__name__', '')}#{len(self.places)}"))
                place.run, place.node, place.traced = self, node, node.meta.get("val")
                copy.target, copy.args = lowered_call, (place, *copy.args)
        return GraphModule(held, graph)

    def describe(self, model: ir.Model) -> None:
        """Make each ONNX node name the op that it came from."""

        @functools.cache
        def metadata(number: int) -> Mapping[str, str]:
            node, blank = self.places[number].node, ir.node("Identity", [])
            private.set_node_metadata(node.meta.get(SOURCE, node), blank)
            return blank.metadata_props | ({ORIGIN: node.meta[ORIGIN]} if ORIGIN in node.meta else {})

        for node in all_nodes(model):
            if found := _PLACE.search(node.metadata_props.get("pkg.torch.onnx.fx_node", "")):
                node.metadata_props.update(metadata(int(found[1])))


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
        run, whole = Translating(self.findings, translator, bool(given["optimize"])), self.findings.whole
        result = private.copy_of(with_weights(whole, as_pair), graph_module=run.with_calls(whole.graph_module))
        # The exporter's `verify=True` runs the module.
        result.translating, result.module = run, program.module
        return result
