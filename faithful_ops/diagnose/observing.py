"""Watching an export from the inside, for `check` and `verify`."""

import copy
import sys
import traceback
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch.export.graph_signature import InputKind

from faithful_ops import api, hooks
from faithful_ops.frontend import private, state
from faithful_ops.frontend.options import Options
from faithful_ops.frontend.patching import Patch, patched
from faithful_ops.registry import Entry

STAND_IN_DOMAIN = "faithful_ops.untranslated"


@dataclass
class Observation:
    """What one export got done. Each stage fills in its part."""

    traced: torch.export.ExportedProgram | None = None
    decomposed: torch.export.ExportedProgram | None = None
    graph: torch.fx.Graph | None = None
    """The decomposed graph before type promotion, which is itself a source of faults."""
    program: "torch.onnx.ONNXProgram | None" = None
    error: Exception | None = None
    trace_error: BaseException | None = None
    """Why torch.export failed, even if the exporter went on with a trace of the example's values alone."""
    untranslated: list[tuple[torch.fx.Node, BaseException | None]] = field(default_factory=list)
    """The nodes that have no translation, and those whose translation raised, with the error."""
    applied: list[tuple[torch.fx.Node | None, Entry]] = field(default_factory=list)
    """As in `Translator.applied`."""
    bounds: dict[tuple[int, int], list[tuple[FrameType, int]]] = field(default_factory=dict)
    """The stack at which a dynamic size got a new least or greatest value, by that value and the symbol's rank."""


class _Enough(BaseException):
    """Ends an export early. The exporter catches every Exception."""


def _stand_in(node: torch.fx.Node, values: dict[str, Any], graph: ir.Graph, opset: Any) -> None:
    """A node with the traced types, so that the ops after an untranslated one are still translated."""
    value: Any = node.meta.get("val")
    results = value if isinstance(value, tuple | list) else [value]
    outputs = [private.SymbolicTensor(opset, name=f"{node.name}__{i}") for i in range(len(results))]
    for output, result in zip(outputs, results, strict=True):
        private.set_shape_type(output, result, complex_to_float=True)
    inputs = private.tree_leaves([values.get(source.name) for source in node.all_input_nodes])
    graph.append(ir.Node(STAND_IN_DOMAIN, node.name, inputs, outputs=outputs))
    values[node.name] = outputs if results is value else outputs[0]


class _Watcher:
    def __init__(self, translate: bool) -> None:
        self.seen, self.translates = Observation(), translate

    def capture(self, original: Any, strategy: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(strategy, *args, **kwargs)
        if result.exported_program is None:
            self.seen.trace_error = self.seen.trace_error or result.exception
        elif not any(word in result.strategy for word in ("Jit", "Draft")):
            self.seen.trace_error = None
        return result

    def narrow(self, original: Any, sizes: Any, symbol: Any, *args: Any, **kwargs: Any) -> None:
        before = sizes.var_to_range.get(symbol)
        original(sizes, symbol, *args, **kwargs)
        if before is None or symbol not in sizes.var_to_sources or kwargs.get("is_constraint"):
            return
        after = sizes.var_to_range[symbol]
        for bound in (
            {after.lower, after.upper} - ({before.lower} if after.lower != after.upper else set()) - {before.upper}
        ):
            stack = list(traceback.walk_stack(sys._getframe()))
            inside = next(i for i, (frame, _) in enumerate(stack) if frame.f_code is observe.__code__)
            self.seen.bounds.setdefault((int(bound), list(sizes.var_to_sources).index(symbol)), stack[:inside][::-1])

    def decompose(self, original: Any, exported_program: Any, registry: Any) -> Any:
        self.seen.traced, self.seen.applied = exported_program, registry.faithful_ops.applied
        self.seen.decomposed = program = original(exported_program, registry)
        self.seen.graph = copy.deepcopy(program.graph)
        if not self.translates:
            raise _Enough
        return program

    def translate(self, original: Any, model: Any, node: torch.fx.Node, values: Any, **context: Any) -> None:
        translator = context["registry"].faithful_ops
        try:
            original(model, node, values, **context)
        except Exception as error:
            cause = None if isinstance(error, private.DispatchError) else error.__cause__ or error
            self.seen.untranslated.append((node, translator.refusals.get(node, cause)))
            _stand_in(node, values, context["graph_like"], context["opset"])


def _require_opset(program: "torch.onnx.ONNXProgram", asked: int) -> None:
    """Where ONNX's converter fails, the exporter only logs it, and keeps the opset that it has."""
    if (made := program.model.opset_imports[""]) != asked:
        raise ValueError(
            f"ONNX's converter cannot bring this model to opset {asked}. Ask for opset {made}, or for none."
        )


def observe(
    model: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: Options,
    *,
    forgiving: bool = False,
    translate: bool = True,
    **export_options: Any,
) -> Observation:
    """Run the real export. With `forgiving`, it goes on past an op that it cannot translate."""
    opset, newest = export_options.get("opset_version"), onnx.defs.onnx_opset_version()
    if opset is not None and not 1 <= opset <= newest:
        raise ValueError(f"There is no opset {opset}. The newest that onnx {onnx.__version__} has is {newest}.")
    watcher = _Watcher(translate)
    patches = [
        Patch("run_capture_strategy", watcher.capture),
        Patch("decompose_with_registry", watcher.decompose, ("exported_program", "registry")),
    ]
    if forgiving:
        patches += [
            Patch("narrow_range", watcher.narrow, ("symbol",)),
            Patch("translate_node", watcher.translate, ("model", "node", "graph_like", "registry", "opset")),
            # `check` finds the line of a failed assertion on sizes in its stack.
            Patch("forget_stacks", lambda *_: None),
        ]
    with state.for_this_call(options, hooks.PATCHES), patched(patches, this_thread=True):
        try:
            watcher.seen.program = api.export(
                model,
                # The exporter takes a dict in last place for the keyword arguments, unless it is given some.
                (*args, {}) if args and isinstance(args[-1], dict) and not kwargs else args,
                only=options.families,
                reference=options.reference,
                target=options.target,
                kwargs=kwargs,
                **{"verbose": False, **export_options},
            )
        except _Enough:
            pass
        except torch.onnx.OnnxExporterError as error:
            watcher.seen.error = error
        except Exception as error:
            if watcher.seen.traced is None:  # a wrong option, not a fault of the model
                raise
            watcher.seen.error = error
    asked, program = export_options.get("opset_version"), watcher.seen.program
    if asked is not None and program is not None and not watcher.seen.untranslated:
        _require_opset(program, asked)
    return watcher.seen


def dynamic_axes(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any) -> dict[int, dict[int, Any]]:
    """The axes that `shapes` asks to be dynamic, each with its `Dim`, by the id of the input tensor."""
    axes: dict[int, dict[int, Any]] = {}

    def note(_: Any, tensor: Any, spec: Any) -> None:
        if isinstance(tensor, torch.Tensor) and spec:
            pairs = spec.items() if isinstance(spec, dict) else enumerate(spec)
            static = (None, torch.export.Dim.STATIC)
            axes[id(tensor)] = {i % tensor.ndim: d for i, d in pairs if d not in static and not isinstance(d, int)}

    named = private.combine_args(model, args, kwargs)
    inputs = named if isinstance(shapes, dict) else type(shapes)(named.values())
    private.map_over_shapes(note, inputs, shapes, tree_name="inputs")
    return axes


def input_ranges(program: torch.export.ExportedProgram) -> list[list[tuple[float, float]]]:
    """The least and greatest size that the trace allows, for each axis of each flat argument."""

    def allowed(size: Any) -> tuple[float, float]:
        if isinstance(size, int):
            return size, size
        bounds = size.node.shape_env.bound_sympy(size.node.expr)
        return float(bounds.lower), float(bounds.upper)

    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    values = (node.meta.get("val") for node, spec in pairs if spec.kind == InputKind.USER_INPUT)
    return [[allowed(size) for size in getattr(value, "shape", ())] for value in values]


def draft(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.export.ExportedProgram:
    """A trace that takes the example's own path wherever the model branches on data."""
    return private.draft_export(model, args, kwargs)
