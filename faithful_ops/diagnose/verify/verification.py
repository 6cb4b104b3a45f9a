"""`verify`: how close an exported file is to PyTorch, and where it departs."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch

from faithful_ops.diagnose import calls, eager, places, runtime
from faithful_ops.diagnose.calls import Call, Model
from faithful_ops.diagnose.progress import Show, progress, quietly
from faithful_ops.diagnose.report.records import Run
from faithful_ops.diagnose.report.reports import VerifyReport
from faithful_ops.diagnose.verify import running
from faithful_ops.diagnose.verify.locate import CannotLocateError, Locator
from faithful_ops.diagnose.verify.measure import SUSPICIOUS
from faithful_ops.diagnose.verify.oracle import Oracle, Tolerance
from faithful_ops.diagnose.verify.replay import Replay
from faithful_ops.diagnose.verify.running import File
from faithful_ops.exporter.inspection import Observation, observe
from faithful_ops.exporter.options import Families, Options

_STOCK = Options((), "opmath")


def _saved(program: Any, path: Path) -> Path:
    if isinstance(program, str | os.PathLike):
        return Path(program)
    if isinstance(program, onnx.ModelProto):
        onnx.save(program, path)
    else:
        program.save(path, external_data=True)
    return path


def _export(model: Model, call: Call, options: Options, **export_options: Any) -> Observation:
    call = call.cloned()
    with eager.standing_in(model, eager.for_tracing), quietly():
        return observe(model, call.args, call.kwargs, options, **export_options)


def _failure(error: Exception) -> str:
    return places.summary(places.root_cause(error))


def _noted(report: VerifyReport, note: str) -> VerifyReport:
    return replace(report, notes=(*report.notes, note))


def _with_fault(
    report: VerifyReport,
    file: File,
    oracles: Mapping[str, Oracle],
    trace: Callable[[], Observation],
    always: bool,
    show: Show,
) -> VerifyReport:
    """Run the ops one by one if a run failed, or if its noise could hide a fault."""

    def in_doubt(run: Run) -> bool:
        return any(oracles[run.input].in_doubt(output) for output in run.outputs)

    runs = [run for run in report.runs if file.fits(oracles[run.input]) and not oracles[run.input].is_random]
    # A fault that shows without the runtime's optimisations is the simpler one to find.
    run = min(runs, key=lambda run: (run.ok, run.ok and not in_doubt(run), run.optimized), default=None)
    if run is None or (run.ok and not in_doubt(run) and not always):
        return report
    oracle = oracles[run.input]

    def holds(outputs: list[torch.Tensor]) -> bool:
        judged = file.judged(oracle, outputs)
        return all(output.ok and not (run.ok and (output.excess or 0) > SUSPICIOUS) for output in judged)

    try:
        show("Tracing the model")
        seen = trace()
        if seen.decomposed is None or seen.graph is None:
            raise CannotLocateError("the model does not trace")
        replay = Replay(seen.decomposed, seen.graph, oracle.opmath)
        with torch.random.fork_rng(()):
            locator = Locator(onnx.load(file.path, format="protobuf"), replay, oracle.call.cloned(), run, holds)
            fault, steps = locator.locate(show)
    except Exception as error:  # the verdict on the outputs stands
        reason = str(error) if isinstance(error, CannotLocateError) else _failure(error)
        return _noted(report, f"{'The ops cannot be run one by one' if run.ok else 'No op can be named'}: {reason}.")
    report = replace(report, steps=tuple(steps))
    if not run.ok:
        note = "No op alone has more than PyTorch's own noise: small errors add up, or flip a comparison or a rounding."
        return replace(report, fault=fault) if fault else _noted(report, note)
    if fault is None or not in_doubt(run):
        return report
    problem = f"near the noise, but moved by a fault in {fault.op}"
    outputs = tuple(replace(o, ok=False, problem=problem) if oracle.in_doubt(o) else o for o in run.outputs)
    runs = [replace(run, outputs=outputs, ok=False) if other is run else other for other in report.runs]
    return replace(report, ok=False, fault=fault, runs=tuple(runs))


def verify(
    model: Model,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    program: "torch.onnx.ONNXProgram | onnx.ModelProto | str | os.PathLike[str] | None" = None,
    dynamic_shapes: Any = None,
    more_inputs: Iterable[Any] = (),
    providers: str | Sequence[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    compare_stock: bool = False,
    timing: bool = False,
    every_op: bool = False,
    only: Families = None,
    skip: Families = None,
    reference: str = "opmath",
    **export_options: Any,
) -> VerifyReport:
    """Export the model, run the file, and judge it against eager and a float64 run.

    Args:
        model: A module, or an ExportedProgram, whose own example inputs are the default.
        args: The example's positional arguments.
        kwargs: The example's keyword arguments.
        program: An export to judge in place of a new one: an ONNXProgram, or the path of a file.
        dynamic_shapes: As for `torch.onnx.export`.
        more_inputs: Further inputs. Each is a tuple of arguments, a dict of keyword arguments, or a pair of both.
        providers: "cpu" (the default), "cuda", or ONNX Runtime's full names. A missing one raises.
        rtol: With `atol`, a tolerance against eager in place of the default verdict. The one left out is 0.
        atol: See `rtol`.
        compare_stock: Also judge the stock exporter's file. It has no part in the verdict.
        timing: Time eager, the stock file and this one on the example.
        every_op: Run the ops one by one even if the outputs raise no doubt, to fill `steps` and the plot.
        only: As for `register`. `only=[]` is the stock exporter.
        skip: As for `register`.
        reference: As for `register`.
        export_options: Passed to `torch.onnx.export`, such as `opset_version`.
    """
    options, module = Options.parse(only, skip, reference), calls.as_module(model)
    names = [providers] if isinstance(providers, str) else providers or ["cpu"]
    providers = list(dict.fromkeys(map(runtime.provider_name, names)))
    for provider in providers:
        runtime.require(provider)
    tolerance = None if rtol is None and atol is None else Tolerance(rtol or 0.0, atol or 0.0)
    if tolerance and not (tolerance.rtol >= 0 and tolerance.atol >= 0):
        raise ValueError("rtol and atol must be zero or more.")
    example = calls.example_call(model, args, kwargs)
    dynamic_shapes = calls.plain_shapes(dynamic_shapes, model, example)
    inputs = {"example": example}
    for i, given in enumerate(more_inputs):
        inputs[f"more_inputs[{i}]"] = calls.further_call(module, given, example, f"more_inputs[{i}]")
    title = type(model).__name__

    with progress() as show, tempfile.TemporaryDirectory() as folder:
        seen = None
        if program is None:
            show("Exporting")
            seen = _export(model, example, options, dynamic_shapes=dynamic_shapes, **export_options)
            if seen.error is not None:
                advice = "faithful_ops.check lists everything that blocks the export."
                return VerifyReport(title, False, (advice,), error=_failure(seen.error))
            path, seen.program = _saved(seen.program, Path(folder, "model.onnx")), None
        else:
            path = _saved(program, Path(folder, "model.onnx"))
        file = File(path, module, example)

        def shapes() -> Any:
            if dynamic_shapes is not None or program is None or not isinstance(model, torch.nn.Module):
                return dynamic_shapes
            return calls.dynamic_shapes_of(file.signature, module, example.cloned())

        def trace() -> Observation:
            return seen or _export(
                model, example, file.options, translate=False, dynamic_shapes=shapes(), **export_options
            )

        show("Running PyTorch")
        opmath = "arithmetic" in file.options and file.options.reference == "opmath"
        oracles = {label: Oracle(module, call, opmath, tolerance) for label, call in inputs.items()}
        notes = list(dict.fromkeys(note for oracle in oracles.values() for note in oracle.notes))
        if len(inputs) == 1 and calls.has_dynamic_axis(file.signature):
            notes.append("The file has dynamic axes, but ran at one size only. Pass other sizes in more_inputs.")
        show("Running the file")
        runs, stock, timings = file.all_runs(oracles, providers), [], []
        timed = {} if any(run.error for run in runs if run.input == "example") else {"this file": file}
        if compare_stock or timing:
            show("Exporting with the stock exporter")
            other = _export(model, example, _STOCK, dynamic_shapes=shapes(), **export_options)
            if other.error is not None:
                notes.append(f"The stock exporter fails: {_failure(other.error)}")
            else:
                stock_file = File(_saved(other.program, Path(folder, "stock.onnx")), module, example)
                stock = stock_file.all_runs(oracles, providers)
                if not any(run.error for run in stock if run.input == "example"):
                    timed = {"stock": stock_file, **timed}
        if timing:
            show("Timing")
            timings = running.timings(timed, module, example, providers)
        ok = all(run.ok for run in runs)
        stock = stock if compare_stock else []
        report = VerifyReport(title, ok, tuple(notes), tuple(runs), stock=tuple(stock), timings=tuple(timings))
        return _with_fault(report, file, oracles, trace, every_op, show)
