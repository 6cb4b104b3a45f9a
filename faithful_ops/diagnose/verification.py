"""`verify`: how close an exported file is to PyTorch, and where it departs."""

import dataclasses
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch

from faithful_ops.diagnose import calls, eager, places, runtime
from faithful_ops.diagnose.calls import Call, MismatchError, Model
from faithful_ops.diagnose.files import read_onnx
from faithful_ops.diagnose.locate import CannotLocateError, Locator
from faithful_ops.diagnose.oracle import Oracle, Tolerance
from faithful_ops.diagnose.progress import Show, progress, quietly
from faithful_ops.diagnose.replay import Replay, ReplayError
from faithful_ops.diagnose.reports import Run, Timing, VerifyReport
from faithful_ops.exporter.inspection import Observation, observe
from faithful_ops.exporter.options import Families, Options

_STOCK = Options((), "opmath")


class _File:
    """A saved model, and how the example's inputs map to its own."""

    def __init__(self, path: Path, module: torch.nn.Module, example: Call) -> None:
        self.path, self.module, self.example = path, module, example
        model = read_onnx(path)
        self.signature = onnx.GraphProto(input=calls.file_inputs(model.graph), output=model.graph.output)
        made = {entry.key.removeprefix("faithful_ops."): entry.value for entry in model.metadata_props}
        families = tuple(filter(None, made.get("families", "").split(",")))
        self.options = Options(families, made.get("reference", "opmath"))

    def feeds(self, call: Call) -> list[torch.Tensor]:
        order = calls.input_order(self.signature, self.example.leaves(self.module))
        return calls.feeds(self.signature, order, call.leaves(self.module))

    def judged(self, oracle: Oracle, outputs: Sequence[torch.Tensor]) -> Iterator[Any]:
        return map(oracle.judge, calls.output_order(self.signature, oracle.results), outputs)

    def runs(self, oracles: Mapping[str, Oracle], provider: str, optimized: bool) -> Iterator[Run]:
        runner = None
        for label, oracle in oracles.items():
            try:
                runner = runner or runtime.Runner(self.path, provider, optimize=optimized)
                calls.output_order(self.signature, oracle.results)
                results = runner(self.feeds(oracle.call))
            except Exception as error:
                message = str(error) if isinstance(error, MismatchError) else places.summary(error)
                yield Run(label, provider, optimized, (), message, False)
            else:
                outputs = tuple(self.judged(oracle, results))
                yield Run(label, provider, optimized, outputs, None, all(output.ok for output in outputs))

    def all_runs(self, oracles: Mapping[str, Oracle], providers: Sequence[str]) -> list[Run]:
        return [run for provider in providers for on in (True, False) for run in self.runs(oracles, provider, on)]


def _saved(program: Any, path: Path) -> Path:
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


def _median_time(action: Callable[[], Any]) -> float:
    """In milliseconds, after one warm-up, over at least 3 calls and up to 50 in a second."""
    action()
    times: list[float] = []
    while len(times) < 3 or (sum(times) < 1 and len(times) < 50):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def _timings(files: Mapping[str, _File], module: torch.nn.Module, call: Call, providers: Sequence[str]) -> list[Timing]:
    def forward() -> None:
        module(*call.args, **call.kwargs)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    call = call.cloned()
    with eager.standing_in(module, eager.cloned), torch.no_grad():
        timings = [Timing("eager", _median_time(forward))]
    for provider in providers:
        for name, file in files.items():
            runner, feeds = runtime.Runner(file.path, provider, threads=torch.get_num_threads()), file.feeds(call)
            label = f"{name} on {provider.removesuffix('ExecutionProvider')}"
            timings.append(Timing(label, _median_time(lambda: runner(feeds))))  # noqa: B023
    return timings


def _with_fault(
    report: VerifyReport, file: _File, oracles: Mapping[str, Oracle], trace: Callable[[], Observation], show: Show
) -> VerifyReport:
    """Run the ops one by one if a run failed, or if its noise could hide a fault."""

    def in_doubt(run: Run) -> bool:
        return any(oracles[run.input].in_doubt(output) for output in run.outputs)

    # A fault that shows without the runtime's optimisations is the simpler one to find.
    runs = sorted(report.runs, key=lambda run: (run.ok, run.optimized))
    run = next((run for run in runs if not run.ok or in_doubt(run)), None)
    if run is None or oracles[run.input].is_random:
        return report
    oracle = oracles[run.input]

    def holds(outputs: list[torch.Tensor]) -> bool:
        return all(output.ok for output in file.judged(oracle, outputs))

    try:
        file.feeds(oracle.call)
        calls.output_order(file.signature, oracle.results)
        show("Tracing the model")
        seen = trace()
        if seen.decomposed is None or seen.graph is None:
            raise CannotLocateError("the model does not trace")
        replay = Replay(seen.decomposed, seen.graph, oracle.opmath)
        with torch.random.fork_rng(()):
            fault, steps = Locator(onnx.load(file.path), replay, oracle.call.cloned(), run, holds).locate(show)
    except MismatchError:
        return report
    except (CannotLocateError, ReplayError, RuntimeError) as error:
        reason = str(error) if isinstance(error, CannotLocateError) else _failure(error)
        outcome = "The noise could hide a fault, but the ops cannot run alone" if run.ok else "No op can be named"
        return dataclasses.replace(report, notes=(*report.notes, f"{outcome}: {reason}."))
    report = dataclasses.replace(report, fault=fault, steps=tuple(steps))
    if fault is None and not run.ok:
        note = (
            "No single op has more than PyTorch's own noise: small errors add up, or flip a comparison or a rounding."
        )
        return dataclasses.replace(report, notes=(*report.notes, note))
    if fault is None or not run.ok:
        return report
    blamed = {"ok": False, "problem": f"within the noise, but moved by a fault in {fault.op}"}
    outputs = tuple(dataclasses.replace(o, **blamed) if oracle.in_doubt(o) else o for o in run.outputs)  # type: ignore[arg-type]
    failed = dataclasses.replace(run, outputs=outputs, ok=False)
    return dataclasses.replace(report, ok=False, runs=tuple(failed if other is run else other for other in report.runs))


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
            path = (
                Path(program) if isinstance(program, str | os.PathLike) else _saved(program, Path(folder, "model.onnx"))
            )
        file = _File(path, module, example)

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
                stock_file = _File(_saved(other.program, Path(folder, "stock.onnx")), module, example)
                stock = stock_file.all_runs(oracles, providers)
                if not any(run.error for run in stock if run.input == "example"):
                    timed = {"stock": stock_file, **timed}
        if timing:
            show("Timing")
            timings = _timings(timed, module, example, providers)
        ok = all(run.ok for run in runs)
        stock = stock if compare_stock else []
        report = VerifyReport(title, ok, tuple(notes), tuple(runs), stock=tuple(stock), timings=tuple(timings))
        return _with_fault(report, file, oracles, trace, show)
