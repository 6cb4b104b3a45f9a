"""An export, stage by stage: capture, lower, torch's own translation, and finish."""

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from faithful_ops import finishing
from faithful_ops.frontend import isolation, private
from faithful_ops.frontend.capture import as_an_export, capture, tracing
from faithful_ops.frontend.failures import stage
from faithful_ops.frontend.guards.watching import Watch
from faithful_ops.frontend.lowered import Findings, Lowered, lowered_call, translate_call
from faithful_ops.frontend.lowering.preparing import prepare
from faithful_ops.frontend.observer import Observer
from faithful_ops.frontend.options import Options
from faithful_ops.frontend.request import Request
from faithful_ops.frontend.target_limits import Traced
from faithful_ops.frontend.translation import Table, Translator, standalone_table, users_own, written_opset


@as_an_export
def export(request: Request, options: Options, observer: Observer | None = None) -> "torch.onnx.ONNXProgram":
    settings, observer = request.settings, observer or Observer()
    watch = Watch(settings["dynamic_shapes"], settings["dynamic_axes"], request.model)
    with isolation.alone():
        with tracing(options, watch.notes):
            with stage("trace the model", request):
                program = capture(request, options, observer.attempted)
            with stage("decompose the model", request):
                lowered = lower(
                    program, options, settings["opset_version"], settings["custom_translation_table"], watch, observer
                )
        result: Any = torch.onnx.export(
            lowered,
            dynamo=True,
            optimize=False,
            opset_version=finishing.direct_opset(settings["opset_version"]),
            custom_translation_table=translation_table(options),
            **request.for_the_exporter,
        )
        with stage("finish the ONNX graph", request):
            finishing.finish(result, settings["optimize"], request.name_ports)
        request.deliver(result)
    return result


def lower(
    program: ExportedProgram, options: Options, opset: int | None, table: Table | None, watch: Watch, observer: Observer
) -> Lowered:
    """Decompose, make complex ops real, promote types, and choose the guards."""
    program = program.plain() if isinstance(program, Lowered) else program
    translator = Translator(options, written_opset(finishing.direct_opset(opset)), users_own(table))
    traced = Traced(program, options.context.target)
    observer.captured(program, translator)
    lowered = private.copy_of(prepare(program, translator, observer.decomposed), Lowered)
    if "guards" in options:
        watch.settle(lowered, options.context.target)
    lowered.findings = Findings(translator, traced, watch, opset, observer)
    return lowered


def translation_table(options: Options) -> dict[Callable[..., Any], Callable[..., Any]]:
    """One entry translates every node of a lowered program. The others are for a program that was not lowered."""
    return {lowered_call: translate_call, **standalone_table(options)}
