"""`check`: everything that would block an export, in one pass."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ShapeInferencePass

from faithful_ops.diagnose import calls, places, runtime
from faithful_ops.diagnose import observing as inspection
from faithful_ops.diagnose.calls import Call, Model
from faithful_ops.diagnose.check import placement
from faithful_ops.diagnose.observing import Observation
from faithful_ops.diagnose.progress import progress, quietly
from faithful_ops.diagnose.report.records import Finding, Kind, Place
from faithful_ops.diagnose.report.reports import CheckReport
from faithful_ops.frontend import isolation, private
from faithful_ops.frontend.isolation import interruptible
from faithful_ops.frontend.nodes import tensors_in
from faithful_ops.frontend.options import Families, Options
from faithful_ops.frontend.state import state_of
from faithful_ops.onnx.context import RefusedError
from faithful_ops.onnx.guards import BRANCHES, GUARDS, guards_of, short_line
from faithful_ops.onnx.state import state_in
from faithful_ops.targets.cuda import kernel_table
from faithful_ops.targets.cuda.many_axes import has_too_many_axes

_FOR_A_GUARD = "The run fails at an input that breaks it. If the file must take one, write that line for it too."
_FOR_A_BRANCH = "The file chooses the side when it runs, with an If."


def _one(kind: Kind, op: str, message: str, advice: str, *where: Place) -> Finding:
    return Finding(kind, op, message, advice, 1, tuple(place for place in where if place != Place()))


def _grouped(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    groups: dict[tuple[Kind, str, str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.kind, finding.op, finding.message, finding.advice), []).append(finding)
    return tuple(
        Finding(*key, len(group), tuple(dict.fromkeys(place for finding in group for place in finding.places)))
        for key, group in groups.items()
    )


def _untraceable(error: BaseException, model: Model, options: Options) -> Finding:
    if "DataDependent" in type(error).__name__ or "data-dependent" in str(error):
        message = "torch.export cannot trace Python code that needs a tensor's values"
        advice = "Keep the value in a tensor, and use torch._check to state what is known of a size."
        if "guards" not in options:
            advice = f'Turn the "guards" family on, which exports both sides of a branch. Or else: {advice.lower()}'
    else:
        message = f"torch.export cannot trace the model: {places.summary(error)}"
        advice = "Make sure that the model runs on these inputs, and that it does tensor work with torch alone."
        if "dynamic_shapes" in str(error):
            advice = "Give dynamic_shapes the structure of the inputs, with None for those that are static."
    return _one("trace", "", message, advice, *places.of_error(error, model))


def _untranslated(seen: Observation, options: Options) -> Iterator[Finding]:
    for node, error in seen.untranslated:
        op = places.op_name(node.target)
        if op == "with_effects":  # wraps an op that only raises or prints
            op, error = places.op_name(node.args[1]), None
        advice = "Write it with other ops, or give it a function in custom_translation_table."
        if isinstance(error, RefusedError):
            message, advice = error.cause, f"{error.way_out[0].upper()}{error.way_out[1:]}."
        elif error is not None:
            message = f"its translation fails: {places.summary(places.root_cause(error))}"
        elif any(tensor.is_complex() for tensor in tensors_in((node.args, node.kwargs))):
            message = "no translation for complex inputs"
            advice = "Compute it on .real and .imag." if "complex" in options else 'Turn the "complex" family on.'
        else:
            message = "no translation to ONNX"
        yield _one("translation", op, message, advice, places.of_node(node))


def _conditions(seen: Observation, kind: Kind, key: str, advice: str) -> list[Finding]:
    if seen.program is None or seen.traced is None:
        return []
    sources = places.source_files(seen.traced)
    return [
        _one(kind, ", ".join(guard.axes), guard.condition, advice, places.of_short_line(guard.line, sources))
        for guard in guards_of(seen.program.model, key)
    ]


def _state(seen: Observation, options: Options) -> list[str]:
    if "state" not in options:
        names = ", ".join(state_of([seen.decomposed]) if seen.decomposed else ())
        note = f'The file freezes {names}, which the model writes and a later call reads. Turn the "state" family on.'
    else:
        names = ", ".join(state.buffer for state in state_in(seen.program.model.metadata_props)) if seen.program else ""
        note = (
            f"The file has the state {names}: its last inputs, whose next values are its last outputs. "
            "faithful_ops.initial_state gives the first values."
        )
    return [note] * bool(names)


def _sizes(
    seen: Observation, model: Model, call: Call, dynamic_shapes: Any, guarded: set[str | None]
) -> tuple[list[Finding], list[str]]:
    """The dynamic sizes that tracing fixed, and notes on those that the model's code limited with no guard."""
    program = seen.decomposed or seen.traced
    if program is None or seen.trace_error or not dynamic_shapes or not isinstance(model, torch.nn.Module):
        return [], []
    asked = inspection.dynamic_axes(model, call.args, call.kwargs, dynamic_shapes)
    keys, findings, notes = sorted(seen.bounds), [], []

    def place_of(bound: float) -> Place | None:
        # Symbols are made in the order of the inputs. The last one with a bound also stands for its equals.
        same = [key for key in keys if key[0] == bound]
        if len(same) > 1:
            keys.remove(same[0])
        return places.of_stack(seen.bounds[same[0]], model) if same else None

    for (name, tensor), ranges in zip(call.leaves(model).items(), inspection.input_ranges(program), strict=False):
        for axis in asked.get(id(tensor), ()):
            (least, most), what = ranges[axis], f"{name} axis {axis}"
            if least == most:
                place = place_of(most)
                advice = "Avoid int(), len(), Python loops and constants of that size there, or leave the axis static."
                if most < 2 and place is None:
                    advice = "Use an example of size 2 or more: tracing takes 0 and 1 for constants."
                message = f"tracing fixed this dynamic size at {most:.0f}"
                findings.append(_one("fixed_size", what, message, advice, place or Place()))
                continue
            for word, bound in (("least", least), ("most", most)):
                if bound > 2 and (place := place_of(bound)) is not None and short_line(place.source) not in guarded:
                    where = f" ({place})" * bool(str(place))
                    notes.append(f"The trace holds only where {what} is at {word} {bound:.0f}{where}.")
    return findings, notes


def _without_kernel(program: "torch.onnx.ONNXProgram", provider: str, complete: bool) -> Iterator[Finding]:
    model, failure = program.model, None
    if complete:
        with tempfile.TemporaryDirectory() as folder:
            program.save(path := Path(folder, "model.onnx"), external_data=True)
            try:
                runtime.Runner(path, threads=1)
            except Exception as error:
                failure = places.summary(error).replace(str(path), "the file")
    loads = complete and failure is None
    if loads and provider == runtime.CPU:
        return
    with contextlib.suppress(Exception):  # the exporter has recorded most types already
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
    loader, data, reported = placement.Loader(model), placement.on_data(model), set()
    for node in placement.standard_nodes(model):
        op, place = places.of_onnx_node(node.metadata_props)
        op, what = op or node.op_type, placement.signature(node)
        on_cpu = loads or loader.loads(node)
        failure = failure if on_cpu else None
        if provider == runtime.CUDA and has_too_many_axes(node):
            message = f"CUDA's {node.op_type} takes at most 8 axes, and fails or gives wrong values with more"
            yield _one(
                "kernel", op, message, "Merge axes with reshape. A complex tensor has one more in the file.", place
            )
            continue
        if provider == runtime.CUDA and placement.runs_on_cuda(node, model.opset_imports[""], on_cpu):
            continue
        # One call may hold several such nodes.
        key = what, node.metadata_props.get("namespace") or node
        if key in reported:
            continue
        if not on_cpu:
            reported.add(key)
            lacking = "the CPU provider has no" if provider == runtime.CPU else "neither provider has a"
            advice = "Cast to another type, such as float32, around this op."
            yield _one("kernel", op, f"{lacking} kernel for {what}, so the file will not load", advice, place)
        elif provider == runtime.CUDA and node in data:
            reported.add(key)
            advice = "It costs a copy each way. If that matters, use another type or other ops, or static sizes."
            yield _one("cpu_fallback", op, f"CUDA has no kernel for {what}, so it will run on the CPU", advice, place)
    if failure:
        advice = "faithful_ops.verify names the op."
        yield _one("export", "", f"ONNX Runtime does not load the file: {failure}", advice, Place())


def _other_target(model: ir.Model, target: str) -> list[str]:
    """What it costs to run this file on CUDA, if it was made for another target."""
    if target == "cuda" or not model.metadata_props.get("faithful_ops.families"):
        return []
    nodes = list(ir.traversal.RecursiveGraphIterator(model.graph))
    halves = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    counts = {
        "branches, each of which waits for the device": sum(node.op_type == "If" for node in nodes),
        "loops, each pass of which waits for the device": sum(node.op_type == "Loop" for node in nodes),
        "casts to half precision, each a launch": sum(
            node.op_type == "Cast" and node.outputs[0].dtype in halves for node in placement.on_data(model)
        ),
    }
    costs = "; ".join(f"{what}: {count}" for what, count in counts.items() if count)
    if not costs:
        return [f'The file is made for target="{target}". It has no branch, loop or cast that costs CUDA anything.']
    return [f'The file is made for target="{target}". Export with target="cuda" to be spared what it has of {costs}.']


def _lenient(dim: Any) -> Any:
    return dim if dim is None or dim is torch.export.Dim.STATIC or isinstance(dim, int) else torch.export.Dim.AUTO


def _observed(
    model: Model, call: Call, options: Options, dynamic_shapes: Any, export_options: dict[str, Any]
) -> tuple[Observation, BaseException | None]:
    """The export that gets furthest, and why the one that was asked for does not trace."""

    def attempt(model: Model, shapes: Any) -> Observation:
        with isolation.standing_in(model, isolation.sharing_parameters):
            return inspection.observe(
                model, call.args, call.kwargs, options, forgiving=True, dynamic_shapes=shapes, **export_options
            )

    seen = attempt(model, dynamic_shapes)
    error = seen.trace_error
    if error is not None and dynamic_shapes:
        seen = attempt(model, private.tree_map(_lenient, dynamic_shapes))
    if seen.traced is None:
        with contextlib.suppress(Exception), isolation.standing_in(model, isolation.cloned):
            example = call.cloned()
            seen = attempt(inspection.draft(model, example.args, example.kwargs), None)
            seen.trace_error = error
    return seen, error


@interruptible()
def check(
    model: Model,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    provider: str = "cpu",
    only: Families = None,
    skip: Families = None,
    reference: str = "opmath",
    target: str = "cpu",
    **export_options: Any,
) -> CheckReport:
    """List everything that would block an export, and the ops that faithful_ops replaces. Nothing is run.

    Args:
        model: A module, or an ExportedProgram, whose own example inputs are the default.
        args: The example's positional arguments.
        kwargs: The example's keyword arguments.
        dynamic_shapes: As for `torch.onnx.export`.
        provider: "cpu" or "cuda". Checking for "cuda" needs no GPU.
        only: As for `register`. `only=[]` is the stock exporter.
        skip: As for `register`.
        reference: As for `register`.
        target: As for `register`.
        export_options: Passed to `torch.onnx.export`, such as `opset_version` or `custom_translation_table`.
    """
    options, name = Options.parse(only, skip, reference, target), runtime.provider_name(provider)
    if name not in (runtime.CPU, runtime.CUDA):
        raise ValueError(f'Unknown provider {provider!r}. check knows "cpu" and "cuda".')
    call = calls.example_call(model, args, kwargs)
    dynamic_shapes = calls.plain_shapes(dynamic_shapes, model, call)
    call = call.cloned()
    with progress() as show, quietly():
        show("Exporting")
        seen, trace_error = _observed(model, call, options, dynamic_shapes, export_options)
        guards = _conditions(seen, "guard", GUARDS, _FOR_A_GUARD)
        branches = _conditions(seen, "branch", BRANCHES, _FOR_A_BRANCH)
        lines = {short_line(place.source) for finding in (*guards, *branches) for place in finding.places}
        problems, notes = _sizes(seen, model, call, dynamic_shapes, lines)
        notes += _state(seen, options)
        if seen.trace_error or (trace_error and not problems):
            problems.append(_untraceable(seen.trace_error or trace_error or Exception(), model, options))
        if seen.trace_error:
            found = "follows the example's own path through the model" if seen.traced else "can be checked once it does"
            notes.append(f"The model does not trace. The rest {found}.")
        problems += _untranslated(seen, options)
        if seen.error is not None and seen.traced is not None:
            cause = places.root_cause(seen.error)
            advice = "Write the line with other ops. torch.onnx.export(..., report=True) gives the whole error."
            problems.append(
                _one(
                    "export", "", f"the exporter fails: {places.summary(cause)}", advice, *places.of_error(cause, model)
                )
            )
        if seen.program is not None:
            show("Looking for kernels")
            problems += _without_kernel(seen.program, name, complete=not seen.untranslated)
            notes += _other_target(seen.program.model, target) if name == runtime.CUDA else []
    if name == runtime.CUDA:
        notes.insert(0, f"CUDA's kernels are those of onnxruntime-gpu {kernel_table.VERSION}.")
    replaced = (
        _one("replaced", kernel.op, kernel.fixes, f'skip=["{kernel.family}"] leaves it stock.', places.of_node(node))
        for node, kernel in seen.applied
        if node is not None
    )
    findings = _grouped(problems), _grouped(replaced), _grouped(guards), _grouped(branches)
    return CheckReport(type(model).__name__, not problems, tuple(notes), name, *findings)
