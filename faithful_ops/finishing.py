"""The last stage of an export: the passes, the optimiser, the guards and the metadata."""

import functools
from collections.abc import Callable

import onnx_ir as ir
import torch
from onnxscript.version_converter import convert_version

from faithful_ops._version import __version__
from faithful_ops.frontend.lowered import Translating, as_pair
from faithful_ops.frontend.lowering.programs import Findings
from faithful_ops.frontend.options import Options
from faithful_ops.frontend.paths.path import Decision
from faithful_ops.frontend.translation import TORCHLIB_OPSET
from faithful_ops.onnx.context import using
from faithful_ops.onnx.guards import BRANCHES, GUARDS, Guard, add_guards, described, record, short_line
from faithful_ops.onnx.state import write_state
from faithful_ops.passes import Stage, run_passes

_LAST_DIRECT_OPSET = 25


def direct_opset(asked: int | None) -> int | None:
    """The nearest opset that the exporter reaches without ONNX's own converter, which drops the kernels' marks."""
    return asked and min(max(asked, TORCHLIB_OPSET), _LAST_DIRECT_OPSET)


def _optimize(options: Options, result: "torch.onnx.ONNXProgram") -> None:
    if "optimizer" not in options:
        torch.onnx.ONNXProgram.optimize(result)
    for stage in (Stage.OPTIMIZE, Stage.FINAL):
        run_passes(result.model, stage, options.families, options.context)


def _translating(result: "torch.onnx.ONNXProgram") -> Translating:
    run = getattr(result.exported_program, "translating", None)
    if run is None:
        raise ValueError("finish takes the export of a program from faithful_ops.lower, and takes it once.")
    if run.is_optimized:
        raise ValueError("The stock optimiser has run, and can change results. Export with optimize=False.")
    if (opset := result.model.opset_imports.get("", TORCHLIB_OPSET)) != direct_opset(opset):
        raise ValueError(f"Give opset_version={opset} to faithful_ops.lower alone, and finish converts the graph.")
    return run


def _stored(first: torch.Tensor) -> ir.TensorProtocol:
    return ir.tensor(as_pair(first).cpu().contiguous())


def _write_conditions(model: ir.Model, findings: Findings) -> None:
    joined, axes = findings.joined, findings.axes

    def describe(decision: Decision, on_data: str) -> Guard:
        if decision.on_data:
            return Guard((), on_data, short_line(decision.line))
        return described(decision.held, axes, model.graph, decision.line)

    checked = (describe(x, f"its condition on data is {x.answer}") for x in joined.checked)
    record(model, GUARDS, [*add_guards(model, joined.guards, axes), *checked])
    record(model, BRANCHES, (describe(x, "a condition on data") for x in joined.branches))


def finish(
    result: "torch.onnx.ONNXProgram",
    optimize: bool,
    name_ports: Callable[["torch.onnx.ONNXProgram"], None] = lambda _: None,
) -> None:
    run = _translating(result)
    options, findings = run.translator.options, run.findings
    result.exported_program = findings.example
    run.describe(result.model)
    if options.families:
        run_passes(result.model, Stage.TRANSLATED, options.families, options.context)
        findings.traced.hand_over(result.model)
    if findings.opset and findings.opset != direct_opset(findings.opset):
        convert_version(result.model, findings.opset, fallback=True)
    result.model.metadata_props.update(
        {
            "faithful_ops.version": __version__,
            "faithful_ops.families": ",".join(options.families),
            "faithful_ops.reference": options.reference,
            "faithful_ops.target": options.target,
            "faithful_ops.overridden": ",".join(sorted({entry.op for _, entry in run.translator.applied})),
        }
    )
    # The program stays ours after the export is over.
    result.optimize = functools.partial(_optimize, options, result)  # type: ignore[method-assign]
    if optimize:
        result.optimize()
    else:
        run_passes(result.model, Stage.FINAL, options.families, options.context)
    # A guard's message names the inputs.
    name_ports(result)
    write_state(result.model, {name: _stored(first) for name, first in findings.state.items()})
    with using(options.context):
        _write_conditions(result.model, findings)
