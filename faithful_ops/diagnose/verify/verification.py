"""`verify`: how close an exported file is to PyTorch, and where it departs."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch

from faithful_ops.diagnose import calls, files, places, runtime
from faithful_ops.diagnose.calls import Call, Model
from faithful_ops.diagnose.observing import Observation, observe
from faithful_ops.diagnose.progress import progress, quietly
from faithful_ops.diagnose.report.reports import VerifyReport
from faithful_ops.diagnose.saved.folder import SCRIPT, require_free
from faithful_ops.diagnose.verify import running
from faithful_ops.diagnose.verify.explaining import Explainer
from faithful_ops.diagnose.verify.oracle import Oracle, Tolerance
from faithful_ops.diagnose.verify.running import File, Judged
from faithful_ops.diagnose.verify.saving import save_runs
from faithful_ops.diagnose.verify.sizes import OtherSizes
from faithful_ops.diagnose.verify.stream import STEPS, Stream, written_by
from faithful_ops.frontend import isolation
from faithful_ops.frontend.isolation import interruptible
from faithful_ops.frontend.options import Families, Options

_STOCK = Options((), "opmath")


def _saved(program: Any, path: Path) -> Path:
    if isinstance(program, str | os.PathLike):
        return Path(program)
    if isinstance(program, onnx.ModelProto):
        onnx.save(program, path)
    else:
        program.save(path, external_data=True)
    return path


def _files_of(program: Any) -> list[Path]:
    if not isinstance(program, str | os.PathLike):
        return []
    path = Path(program)
    return [path, *files.weight_files(files.read_onnx(path), path)]


def _export(model: Model, call: Call, options: Options, **export_options: Any) -> Observation:
    call = call.cloned()
    with isolation.standing_in(model, isolation.sharing_parameters), quietly():
        return observe(model, call.args, call.kwargs, options, **export_options)


def _failure(error: Exception) -> str:
    return places.summary(places.root_cause(error))


def _with_steps(inputs: Mapping[str, Call], streams: Mapping[str, Stream]) -> dict[str, Call]:
    steps = {}
    for label, call in inputs.items():
        steps[label] = call
        steps.update(streams[label].later_steps(label) if label in streams else ())
    return steps


def _notes_on_state(file: File, streams: Mapping[str, Stream], moved: Sequence[str]) -> Iterator[str]:
    if file.state:
        yield f"The file has the state {', '.join(file.state)}. Each step was fed the state that the last one gave."
    if moved:
        yield (
            f"The file's first state is not the model's in {', '.join(moved)}, as happens if the model has run since "
            "the export. Both started from the model's."
        )
    for label, stream in streams.items():
        if len(stream.calls) < STEPS:
            yield f"Eager raises in step {len(stream.calls) + 1} of {label}, so the steps end before it."


def _at_other_sizes(
    report: VerifyReport, file: File, sizes: OtherSizes, like: Oracle, providers: Sequence[str], is_stream: bool
) -> tuple[VerifyReport, list[Judged]]:
    oracles: dict[str, Oracle] = {}

    def take(label: str, call: Call) -> None:
        # After the example, the state is no longer the first, which is often all zeros.
        call = replace(call, state=like.call.state, earlier=(like.call,) if is_stream else ())
        oracles[label] = Oracle(like.module, call, like.opmath, like.tolerance)

    with quietly():
        sizes.offer(take)
    judged = file.all_runs(oracles, providers)
    stopped = tuple(each.run for each in judged if each.run.error)
    # The values are made up, and may be worse conditioned than any that the model will meet.
    noisy = dict.fromkeys(each.run.input for each in judged if each.run.is_open)
    judged = [each for each in judged if not each.run.error and not each.run.is_open]
    notes = [] if oracles else ["The file has dynamic axes, but eager took no other size. Pass some in more_inputs."]
    notes += [f"Too noisy to judge, and left out: {'; '.join(noisy)}."] * bool(noisy)
    notes += [
        f"{name} was kept from {least:.0f} to {most:.0f}, as the file records. Pass dynamic_shapes for another range."
        for name, (least, most) in sizes.limits.items()
    ]
    runs = (*report.runs, *(each.run for each in judged))
    ok = all(run.ok for run in runs)
    return replace(report, ok=ok, runs=runs, stopped=stopped, notes=(*report.notes, *notes)), judged


def _with_default_settings(
    report: VerifyReport, file: File, oracles: Mapping[str, Oracle], providers: Sequence[str]
) -> VerifyReport:
    """The verdict needs float32 in full, and users get what the provider does when it is told nothing."""
    for provider in filter(runtime.FULL_PRECISION.__contains__, providers):
        runs = [judged.run for judged in file.runs(oracles, provider, True, default_settings=True)]
        settings = ", ".join(f"{key}={value}" for key, value in runtime.FULL_PRECISION[provider].items())
        note = f"The verdict is for {provider} with {settings}. With its default settings the outputs are further off."
        notes = [note] * (report.ok and not all(run.ok for run in runs))
        report = replace(report, default_settings=(*report.default_settings, *runs), notes=(*report.notes, *notes))
    return report


@interruptible()
def verify(
    model: Model,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    program: "torch.onnx.ONNXProgram | onnx.ModelProto | str | os.PathLike[str] | None" = None,
    dynamic_shapes: Any = None,
    more_inputs: Iterable[Any] = (),
    other_sizes: bool = True,
    providers: str | Sequence[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    compare_stock: bool = False,
    timing: bool = False,
    every_op: bool = False,
    save: "str | os.PathLike[str] | None" = None,
    only: Families = None,
    skip: Families = None,
    reference: str = "opmath",
    target: str = "cpu",
    **export_options: Any,
) -> VerifyReport:
    """Export the model, run the file, and judge it against eager and a float64 run.

    A model that writes its buffers runs several steps, in which the file and eager each carry their own state.

    Args:
        model: A module, or an ExportedProgram, whose own example inputs are the default.
        args: The example's positional arguments.
        kwargs: The example's keyword arguments.
        program: An export to judge in place of a new one: an ONNXProgram, or the path of a file.
        dynamic_shapes: As for `torch.onnx.export`.
        more_inputs: Further inputs. Each is a tuple of arguments, a dict of keyword arguments, or a pair of both.
        other_sizes: With dynamic axes, also try larger, odd and smaller sizes and 1, built from the example.
        providers: "cpu" (the default), "cuda", "webgpu", "openvino", or ONNX Runtime's names. A missing one raises.
        rtol: With `atol`, a tolerance against eager in place of the default verdict. The one left out is 0.
        atol: See `rtol`.
        compare_stock: Also judge the stock exporter's file. It has no part in the verdict.
        timing: Time eager, the stock file and this one on the example.
        every_op: Run the ops one by one even if the outputs raise no doubt, to fill `steps` and the plot.
        save: A new folder for the file, the runs and a `replay.py`, which judges them on a machine without torch.
        only: As for `register`. `only=[]` is the stock exporter.
        skip: As for `register`.
        reference: As for `register`.
        target: As for `register`. A given `program` has its own.
        export_options: Passed to `torch.onnx.export`, such as `opset_version`.
    """
    options, module = Options.parse(only, skip, reference, target), calls.as_module(model)
    names = [providers] if isinstance(providers, str) else providers or ["cpu"]
    providers = list(dict.fromkeys(map(runtime.provider_name, names)))
    for provider in providers:
        runtime.require(provider)
    tolerance = None if rtol is None and atol is None else Tolerance(rtol or 0.0, atol or 0.0)
    if tolerance and not (tolerance.rtol >= 0 and tolerance.atol >= 0):
        raise ValueError("rtol and atol must be zero or more.")
    if save is not None:
        require_free(Path(save), _files_of(program))
    example = calls.example_call(model, args, kwargs)
    dynamic_shapes = calls.plain_shapes(dynamic_shapes, model, example)
    inputs = {"example": example}
    for i, given in enumerate(more_inputs):
        inputs[f"more_inputs[{i}]"] = calls.further_call(module, given, example, f"more_inputs[{i}]")
    title = type(model).__name__

    with progress() as show, tempfile.TemporaryDirectory() as folder:
        # This comes first, since a cache that the model fills on its first call must get real tensors, not the trace's.
        seen, written = None, written_by(module, example)
        if program is None:
            show("Exporting")
            seen = _export(model, example, options, dynamic_shapes=dynamic_shapes, **export_options)
            if seen.error is not None:
                advice = "faithful_ops.check lists everything that blocks the export."
                unsaved = () if save is None else ("Nothing was saved, since there is no file.",)
                return VerifyReport(title, False, unsaved, error=_failure(seen.error), advice=advice)
            path, seen.program = _saved(seen.program, Path(folder, "model.onnx")), None
        else:
            path = _saved(program, Path(folder, "model.onnx"))
        file = File(path, module, example)
        moved = [] if program is None else file.start_as_the_model()
        inputs = {label: replace(call, state=file.example.state) for label, call in inputs.items()}

        def shapes() -> Any:
            if dynamic_shapes is not None or program is None or not isinstance(model, torch.nn.Module):
                return dynamic_shapes
            return calls.dynamic_shapes_of(file.signature, module, example.cloned())

        def trace() -> Observation:
            # The opset decides which ops stay whole, and so the names of the values.
            opset = {"opset_version": export_options.get("opset_version") or file.opset}
            return seen or _export(
                model, example, file.options, translate=False, dynamic_shapes=shapes(), **export_options | opset
            )

        show("Running PyTorch")
        opmath = "arithmetic" in file.options and file.options.reference == "opmath"
        streams = {label: Stream(module, call, written) for label, call in inputs.items() if written or file.state}
        steps = _with_steps(inputs, streams)
        oracles = {label: Oracle(module, call, opmath, tolerance) for label, call in steps.items()}
        notes = tuple(dict.fromkeys(note for oracle in oracles.values() for note in oracle.notes))
        notes += tuple(_notes_on_state(file, streams, moved))
        show("Running the file")
        judged = file.all_runs(oracles, providers)
        runs = tuple(each.run for each in judged)
        report = VerifyReport(title, all(run.ok for run in runs), notes, runs, target=file.options.target)
        report = Explainer(file, judged, trace, show).with_frozen(report, list(streams.values()))
        if program is not None and not report.frozen:
            report = Explainer(file, judged, trace, show).with_weights(report)
        if report.ok and other_sizes and calls.has_dynamic_axis(file.signature):
            show("Trying other sizes")
            sizes = OtherSizes(file.signature, model, module, example, dynamic_shapes)
            is_stream = "example, step 2" in oracles
            report, more = _at_other_sizes(report, file, sizes, oracles["example"], providers, is_stream)
            judged += more
        report = _with_default_settings(report, file, oracles, providers)

        timed = {} if any(run.error for run in runs if run.input == "example") else {"this file": file}
        if compare_stock or timing:
            show("Exporting with the stock exporter")
            other = _export(model, example, _STOCK, dynamic_shapes=shapes(), **export_options)
            if other.error is not None:
                report = replace(report, notes=(*report.notes, f"The stock exporter fails: {_failure(other.error)}"))
            else:
                stock_file = File(_saved(other.program, Path(folder, "stock.onnx")), module, example)
                every = oracles | {each.run.input: each.oracle for each in judged if not each.oracle.vectors}
                stock = tuple(each.run for each in stock_file.all_runs(every, providers))
                report = replace(report, stock=stock if compare_stock else ())
                if not any(run.error for run in stock if run.input == "example"):
                    timed = {"stock": stock_file, **timed}
        if timing:
            show("Timing")
            report = replace(report, timings=tuple(running.timings(timed, module, file.example, providers)))
        if not (report.weights or report.frozen):
            report = Explainer(file, judged, trace, show).with_cause(report, every_op)
        if save is None:
            return report
        show("Saving")
        count = save_runs(Path(save), file, report, judged, oracles)
        note = f"Saved the file and {count} run{'s' * (count != 1)}. To judge them elsewhere, run {Path(save, SCRIPT)}."
        return replace(report, notes=(*report.notes, note))
