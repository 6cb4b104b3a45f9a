"""An export, stage by stage: capture, lower, torch's own translation, and finish."""

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from faithful_ops import finishing
from faithful_ops.frontend import isolation, private
from faithful_ops.frontend.capture import as_an_export, capture, tracing
from faithful_ops.frontend.failures import stage
from faithful_ops.frontend.guards.programs import make_self_contained
from faithful_ops.frontend.lowered import Lowered, lowered_call, translate_call
from faithful_ops.frontend.lowering.programs import lower_paths
from faithful_ops.frontend.observer import Observer
from faithful_ops.frontend.options import Options
from faithful_ops.frontend.request import Request
from faithful_ops.frontend.surroundings import Surroundings
from faithful_ops.frontend.translation import Table, Translator, standalone_table, users_own, written_opset


@as_an_export
def export(request: Request, options: Options, observer: Observer | None = None) -> "torch.onnx.ONNXProgram":
    observer, surroundings = observer or Observer(), Surroundings(options)
    while True:
        try:
            return _export(request, options, observer, surroundings)
        except torch.onnx.OnnxExporterError:
            if not surroundings.ask_for_less():
                raise


def _export(
    request: Request, options: Options, observer: Observer, surroundings: Surroundings
) -> "torch.onnx.ONNXProgram":
    settings = request.settings
    with isolation.alone():
        with tracing(options) as notes:
            with stage("trace the model", request):
                program = capture(request, options, notes, surroundings, observer.attempted)
            with stage("decompose the model", request):
                lowered = lower(
                    program, options, settings["opset_version"], settings["custom_translation_table"], observer
                )
        result: Any = torch.onnx.export(
            lowered,
            dynamo=True,
            optimize=False,
            opset_version=finishing.direct_opset(settings["opset_version"]),
            custom_translation_table=translation_table(options),
            **request.for_the_exporter,
        )
        with stage("finish the ONNX graph", request, runs_the_model=False):
            finishing.finish(result, settings["optimize"], request.name_ports)
        request.deliver(result)
    return result


def trace(options: Options, model: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    """Capture alone, in place of `torch.export.export`. The program can be run and saved as one from torch can."""
    if not isinstance(args, tuple):
        raise TypeError(f"Expecting `args` to be a tuple of example positional inputs, got {type(args)}")
    request = Request.of_trace(model, args, kwargs, dynamic_shapes)
    with isolation.alone(), tracing(options) as notes:
        program = capture(request, options, notes, Surroundings(options))
    if paths := getattr(program, "paths", None):
        make_self_contained(program, paths.conditions_of_first())
        paths.code = program.graph_module.code
    return program


def lower(
    program: ExportedProgram, options: Options, opset: int | None, table: Table | None, observer: Observer
) -> Lowered:
    """Decompose, make complex ops real, promote types, choose the guards, and join the paths."""
    program = program.plain() if isinstance(program, Lowered) else program
    translator = Translator(options, written_opset(finishing.direct_opset(opset)), users_own(table))
    observer.captured(program, translator)
    findings = lower_paths(program, translator, opset, observer)
    lowered = private.copy_of(findings.example, Lowered)
    lowered.findings = findings
    return lowered


def translation_table(options: Options) -> dict[Callable[..., Any], Callable[..., Any]]:
    """One entry translates every node of a lowered program. The others are for a program that was not lowered."""
    return {lowered_call: translate_call, **standalone_table(options)}
