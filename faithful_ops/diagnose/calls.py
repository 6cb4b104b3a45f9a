"""A model's arguments and results, and how they line up with a file's inputs and outputs."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx
import torch

from faithful_ops.frontend import private

Model: TypeAlias = torch.nn.Module | torch.export.ExportedProgram


class MismatchError(ValueError):
    """The file's inputs or outputs are not the model's."""


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    state: tuple[str, ...] = ()
    """The buffers whose new values count among the results."""
    earlier: tuple["Call", ...] = ()
    """The calls that come first, and leave the state that this one starts from."""

    def cloned(self) -> "Call":
        args, kwargs = private.tree_map_only(torch.Tensor, lambda t: t.detach().clone(), (self.args, self.kwargs))
        return Call(args, kwargs, self.state, self.earlier)

    def leaves(self, module: torch.nn.Module) -> dict[str, Any]:
        """The flat arguments in the exporter's order, under names such as `batch['mask']`."""
        positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        names = [p.name for p in inspect.signature(module.forward).parameters.values() if p.kind in positional]
        names += [f"args[{i}]" for i in range(len(self.args))]
        return {
            name + private.keystr(path): leaf
            for name, value in (*zip(names, self.args, strict=False), *self.kwargs.items())
            for path, leaf in private.tree_flatten_with_path(value)[0]
        }


@dataclass(frozen=True)
class WithState:
    """The model's result, and its buffers after the call."""

    result: Any
    buffers: dict[str, torch.Tensor]


def as_module(model: Model) -> torch.nn.Module:
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module or an ExportedProgram, not {type(model).__name__}.")
    return model


def example_call(model: Model, args: Any, kwargs: Mapping[str, Any] | None) -> Call:
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    if isinstance(model, torch.export.ExportedProgram):
        if not args and not kwargs and model.example_inputs:
            args, kwargs = model.example_inputs
        return Call(tuple(args), dict(kwargs or {}))
    parameters = list(inspect.signature(as_module(model).forward).parameters.values())
    # As in torch.onnx.export, a last dict holds the keyword arguments, but only if its keys can be that.
    if not kwargs and args and isinstance(args[-1], Mapping):
        rest = parameters[len(args) - 1 :]
        if set(args[-1]) <= {p.name for p in rest} or (rest and rest[0].kind is rest[0].VAR_KEYWORD):
            return Call(args[:-1], dict(args[-1]))
    return Call(args, dict(kwargs or {}))


def plain_shapes(shapes: Any, model: Model, call: Call) -> Any:
    """A ShapesCollection knows the tensors by identity, so it is read before they are copied."""
    return shapes.dynamic_shapes(model, call.args, call.kwargs) if hasattr(shapes, "dynamic_shapes") else shapes


def _readings(given: Any, example: Call) -> Iterator[Call]:
    args = tuple(given) if isinstance(given, tuple | list) else (given,)
    yield Call(args, {})
    if args and isinstance(args[-1], Mapping):
        if len(args) == 2 and isinstance(args[0], tuple | list):
            yield Call(tuple(args[0]), {**example.kwargs, **args[1]})
        yield Call(args[:-1], {**example.kwargs, **args[-1]})
    yield Call(args, example.kwargs)


def further_call(module: torch.nn.Module, given: Any, example: Call, label: str) -> Call:
    """Read one item of `more_inputs` in the way that gives it the example's structure."""
    wanted = example.leaves(module).keys()
    for call in _readings(given, example):
        if (leaves := call.leaves(module)).keys() == wanted:
            layout = private.tree_structure((example.args, example.kwargs))
            return Call(*private.tree_unflatten([leaves[name] for name in wanted], layout))
    raise ValueError(
        f"{label} does not have the example's inputs ({', '.join(wanted)}). "
        "Give a tuple of arguments, a dict of keyword arguments, or a pair (args, kwargs)."
    )


def as_real(value: Any) -> torch.Tensor:
    """A tensor or number as a file holds it: on the CPU, with complex values as pairs."""
    tensor = torch.as_tensor(value).detach().cpu().resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _identifier(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")


def _dims(spec: onnx.ValueInfoProto) -> list[int | None]:
    return [dim.dim_value if dim.HasField("dim_value") else None for dim in spec.type.tensor_type.shape.dim]


def _in_order(specs: Sequence[onnx.ValueInfoProto], leaves: dict[str, Any], what: str) -> list[str]:
    """Every tensor is in the file. A number is there only if it was traced as a symbol."""
    tensors = [name for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)]
    names: list[str] = []
    spare = len(specs) - len(tensors)
    for name, leaf in leaves.items():
        if name in tensors:
            names.append(name)
        elif isinstance(leaf, int | float) and spare > 0 and not _dims(specs[len(names)]):
            names.append(name)
            spare -= 1
    if spare:
        raise MismatchError(f"The file has {len(specs)} {what}, and the model has {len(tensors)}.")
    return names


def file_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in graph.initializer}
    return [spec for spec in graph.input if spec.name not in weights]


def input_order(graph: onnx.GraphProto, leaves: dict[str, Any]) -> list[str]:
    """The leaf that feeds each input of the file: by name if the names are the exporter's, else by position."""
    specs, by_name = file_inputs(graph), {_identifier(name): name for name in leaves}
    if len(by_name) == len(leaves) and all(_identifier(spec.name) in by_name for spec in specs):
        return [by_name[_identifier(spec.name)] for spec in specs]
    return _in_order(specs, leaves, "inputs")


def feeds(graph: onnx.GraphProto, order: Sequence[str], leaves: dict[str, Any]) -> list[torch.Tensor]:
    tensors = [as_real(leaves[name]) for name in order]
    for name, spec, tensor in zip(order, file_inputs(graph), tensors, strict=True):
        for axis, (fixed, size) in enumerate(zip(_dims(spec), tensor.shape, strict=False)):
            if fixed not in (None, size):
                raise MismatchError(
                    f"The file fixes axis {axis} of {name} at {fixed}, and this input has {size}. Mark the axis in "
                    "dynamic_shapes. If it is marked, faithful_ops.check names the line that fixed it."
                )
    return tensors


def state_name(buffer: str) -> str:
    return f"state[{buffer!r}]"


def flat_results(result: Any) -> dict[str, Any]:
    if isinstance(result, WithState):
        return flat_results(result.result) | {state_name(name): value for name, value in result.buffers.items()}
    return {f"output{private.keystr(path)}": leaf for path, leaf in private.tree_flatten_with_path(result)[0]}


def output_order(graph: onnx.GraphProto, results: dict[str, Any]) -> list[str]:
    """Of the model's own outputs. `graph` has no others."""
    own = {name: value for name, value in results.items() if name.startswith("output")}
    return _in_order(list(graph.output), own, "outputs")


def dynamic_shapes_of(graph: onnx.GraphProto, module: torch.nn.Module, call: Call) -> Any:
    """The `dynamic_shapes` that a file was exported with, as far as its inputs tell."""
    leaves, shapes, found = call.leaves(module), torch.export.ShapesCollection(), False
    for name, spec in zip(input_order(graph, leaves), file_inputs(graph), strict=True):
        if axes := {axis: torch.export.Dim.AUTO for axis, size in enumerate(_dims(spec)) if size is None}:
            shapes[leaves[name]], found = axes, True
    return shapes.dynamic_shapes(module, call.args, call.kwargs) if found else None


def has_dynamic_axis(graph: onnx.GraphProto) -> bool:
    return any(None in _dims(spec) for spec in file_inputs(graph))
