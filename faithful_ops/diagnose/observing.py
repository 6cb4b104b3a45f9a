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
from onnxscript import evaluator
from torch.export.graph_signature import InputKind

from faithful_ops import pipeline
from faithful_ops.frontend import isolation, private
from faithful_ops.frontend.observer import Observer
from faithful_ops.frontend.options import Options
from faithful_ops.frontend.patching import patched
from faithful_ops.frontend.request import Request
from faithful_ops.frontend.translation import NoTranslationError, Translator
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


class _Watcher(Observer):
    def __init__(self, forgiving: bool, translate: bool) -> None:
        self.seen, self.forgiving, self.translates = Observation(), forgiving, translate

    def attempted(self, result: Any) -> None:
        if result.exported_program is None:
            self.seen.trace_error = self.seen.trace_error or result.exception
        elif not any(word in result.strategy for word in ("Jit", "Draft")):
            self.seen.trace_error = None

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

    def captured(self, program: torch.export.ExportedProgram, translator: Translator) -> None:
        self.seen.traced, self.seen.applied = program, translator.applied

    def decomposed(self, program: torch.export.ExportedProgram) -> None:
        self.seen.decomposed, self.seen.graph = program, copy.deepcopy(program.graph)
        if not self.translates:
            raise _Enough

    def untranslated(self, node: torch.fx.Node, error: Exception, arguments: Any) -> Any:
        """A node of no known op stands in, so that the ops after it are still translated."""
        if not self.forgiving:
            raise error
        self.seen.untranslated.append((node, None if isinstance(error, NoTranslationError) else error))
        recorder: Any = evaluator.default()
        is_many = isinstance(value := node.meta.get("val"), tuple | list)
        outputs = [private.SymbolicTensor(recorder.opset) for _ in (value if is_many else [value])]  # type: ignore[union-attr]
        inputs = [x for x in private.tree_leaves(arguments) if isinstance(x, ir.Value)]
        recorder.nodes.append(ir.Node(STAND_IN_DOMAIN, node.name, inputs, outputs=outputs))
        return outputs if is_many else outputs[0]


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
    watcher = _Watcher(forgiving, translate)
    # The exporter takes a dict in last place for the keyword arguments, unless it is given some.
    args = (*args, {}) if args and isinstance(args[-1], dict) and not kwargs else args
    request = Request(model, args, kwargs=kwargs, **{"verbose": False, **export_options})
    hooks = {"narrow_range": watcher.narrow, "forget_stacks": lambda *_: None}
    with isolation.alone(), patched(hooks if forgiving else {}):
        try:
            watcher.seen.program = pipeline.export(request, options, watcher)
        except _Enough:
            pass
        except torch.onnx.OnnxExporterError as error:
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
    program = private.draft_export(model, args, kwargs)
    # Its assertions only repeat the example's values.
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        program.graph.erase_node(node)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()
    return program
