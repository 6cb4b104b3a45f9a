"""Building a Fourier transform again, now that the graph around it is known.

    z = stft(x); re, im = split(z); y = re * re + im * im    ->    y = stft(x, finish=re * re + im * im)

The pointwise ops then run on each block while it is in the cache, and the parts are never interleaved.
A transform's kernel leaves in `meta["transform"]` how to build it, what from, and whether the result is complex.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from faithful_ops.onnx.context import context, using
from faithful_ops.onnx.editing import POINTWISE, Inserter, all_nodes, bodies_of, constant_of, is_random
from faithful_ops.onnx.graph import const, emit, node_of, op
from faithful_ops.onnx.patterns import uncast

_MOST_RESULTS = 2
"""Each result is moved out of the blocks on its own, so more would cost more than the spectrum itself."""


@dataclasses.dataclass(frozen=True)
class _Form:
    """How a value that comes from the spectrum is laid out."""

    last_axis: int | None
    """The size of what is left of the pair's axis, or None if it is gone."""
    slices: tuple[ir.Node, ...] = ()
    """The Slices of other axes that it went through. They are put off until after the transform."""


def _number(value: ir.Value | None, through: Collection[str] = ("Cast", "Identity", "Reshape")) -> Any:
    """The array of a constant with one item, which may have passed through these ops, or else None."""
    return constant_of(uncast(value, through), most=1)


def _axis(node: ir.Node) -> int | None:
    if node.op_type == "Split":
        return node.attributes.get_int("axis", 0)
    position = {"Slice": 3, "Squeeze": 1, "ReduceSum": 1}.get(node.op_type, len(node.inputs))
    axis = _number(node.inputs[position]) if position < len(node.inputs) else None
    return None if axis is None else int(axis.item())


def _form_after(node: ir.Node, forms: dict[ir.Value, _Form], rank: int, pointwise: Collection[str]) -> _Form | None:
    """The form of a node's results, if the transform can take the node in. `rank` counts the pair's axis."""
    inside = {forms[x] for x in node.inputs if x in forms}
    if len(inside) != 1 or node.domain:
        return None
    (form,), others = inside, [x for x in node.inputs if x is not None and x not in forms]
    if node.op_type in pointwise:
        numbers = [_number(x, ("Cast", "Identity")) for x in others]
        # A block's spare columns must not become integers, since dividing by one of those can fail.
        stays_real = node.op_type != "Cast" or ir.DataType(node.attributes.get_int("to", 0)).is_floating_point()
        return form if stays_real and all(x is not None and not x.ndim for x in numbers) else None
    axis = _axis(node)
    if axis is None or node.inputs[0] not in forms:
        return None
    if axis not in (-1, rank - 1):
        is_slice = node.op_type == "Slice" and form.last_axis == 2 and axis >= 0
        return _Form(2, (*form.slices, node)) if is_slice else None
    if (node.op_type, form.last_axis, len(node.outputs), len(node.inputs)) == ("Split", 2, 2, 1):
        return _Form(1, form.slices)
    is_sum = (node.op_type, form.last_axis) == ("ReduceSum", 2)
    if is_sum or (node.op_type, form.last_axis) == ("Squeeze", 1):
        return _Form(1 if is_sum and node.attributes.get_int("keepdims") != 0 else None, form.slices)
    return None


def _reach(z: ir.Value, pointwise: Collection[str]) -> tuple[list[ir.Node], dict[ir.Value, _Form]] | None:
    """The nodes that the transform takes in, in order, and the values that the rest of the graph reads from them."""
    forms, nodes, waiting = {z: _Form(2)}, dict[ir.Node, None](), [z]
    rank = len(z.shape or ())
    for value in waiting:
        for node in value.consumers():
            # A node with two inputs from the spectrum is refused until both have been reached.
            if node not in nodes and node.graph is z.graph and (form := _form_after(node, forms, rank, pointwise)):
                nodes[node] = None
                forms.update(dict.fromkeys(node.outputs, form))
                waiting += node.outputs
    read = {x: form for x, form in forms.items() if x.is_graph_output() or any(n not in nodes for n in x.consumers())}
    like_a_part = (
        form.last_axis is None and x.dtype == z.dtype and x.shape is not None and len(x.shape) == rank - 1
        for x, form in read.items()
    )
    return (list(nodes), read) if 0 < len(read) <= _MOST_RESULTS and all(like_a_part) else None


def _replay(z: ir.Value, nodes: Sequence[ir.Node], read: Sequence[ir.Value], *parts: ir.Value) -> list[ir.Value]:
    """What `nodes` compute, made again from the parts of z. A value with the pair's axis is a list of two."""
    made: dict[Any, list[ir.Value]] = {z: list(parts)}
    for node in nodes:
        first = next(made[x] for x in node.inputs if x in made)
        if node.op_type == "Split":
            made.update({result: [part] for result, part in zip(node.outputs, first, strict=True)})
        elif node.op_type in ("Identity", "Slice", "Squeeze"):
            made[node.outputs[0]] = first
        elif node.op_type == "ReduceSum":
            made[node.outputs[0]] = [op.Add(*first)]
        elif node.op_type == "Pow" and node.inputs[0] in made and _number(node.inputs[1]) == 2:
            made[node.outputs[0]] = [op.Mul(x, x) for x in first]
        else:
            attributes = {name: attribute.value for name, attribute in node.attributes.items()}
            calls = ([made[x][part] if x in made else x for x in node.inputs] for part in range(len(first)))
            made[node.outputs[0]] = [emit(node.op_type, *inputs, **attributes) for inputs in calls]
    results: list[ir.Value] = []
    for (x,) in (made[value] for value in read):
        results.append(op.Identity(x) if x in results else x)  # A subgraph cannot give one value twice.
    return results


def _put_in_place(results: Sequence[ir.Value], read: dict[ir.Value, _Form]) -> None:
    """Each value that is read stays, as a copy of the new result, since a later transform may be built from it."""
    for (value, form), result in zip(read.items(), results, strict=True):
        copy = node_of(value)
        for piece in form.slices:
            result = Inserter(copy)("Slice", result, *piece.inputs[1:])
        copy.op_type = "Identity"
        copy.attributes.clear()
        copy.resize_inputs(1)
        copy.replace_input_with(0, result)


def _update_dfts(model: ir.Model) -> None:
    """The exporter has converted the graph by now. Of a transform's ops only DFT has changed: its axis is an input."""
    for node in all_nodes(model) if model.opset_imports[""] >= 20 else ():
        if node.op_type == "DFT" and "axis" in node.attributes:
            node.resize_inputs(3)
            node.replace_input_with(2, const(node.attributes.pop("axis").as_int(), add=Inserter(node)))


def fuse_pointwise_ops(model: ir.Model) -> None:
    """Let each transform take in the pointwise ops after it. One of constants gets no blocks, so that it is folded."""
    nodes, facts = list(all_nodes(model)), context()
    if not any("transform" in value.meta for node in nodes for value in node.outputs):
        return
    constants, changed = {x for x in model.graph.initializers.values() if not x.is_graph_input()}, dict[Any, None]()
    graphs = {node.graph for node in nodes}
    no_blocks = dataclasses.replace(facts.target, missing={**facts.target.missing, "Scan": tuple(ir.DataType)})
    for node in nodes:
        z = node.outputs[0] if node.outputs else None
        if z is None or "transform" not in z.meta:
            if not bodies_of(node) and not is_random(node) and all(x is None or x in constants for x in node.inputs):
                constants.update(node.outputs)
            continue
        build, sources, is_complex = z.meta.pop("transform")
        if not graphs.issuperset(x.graph for x in sources):
            continue  # It is in an inlined copy of a `torch.cond` branch, and `build` knows only the original.
        if is_constant := constants.issuperset(sources):
            constants.add(z)
        reach = is_complex and z.shape is not None and (_reach(z, POINTWISE) or _reach(z, {"Identity"}))
        if reach or is_constant:
            taken, read = reach or ([], {z: _Form(2)})
            with (
                using(dataclasses.replace(facts, target=no_blocks) if is_constant else facts),
                Inserter(node).as_current(),
            ):
                results = build(functools.partial(_replay, z, taken, list(read)) if reach else None)
            _put_in_place(results, read)
            changed[node.graph] = None
    _update_dfts(model)
    for graph in changed:
        graph.sort()  # A constant that a pointwise op takes may have stood after the transform.
    RemoveUnusedNodesPass()(model)
