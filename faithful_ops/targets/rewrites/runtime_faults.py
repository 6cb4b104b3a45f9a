"""Respelling nodes on which the target would give another result than eager."""

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.editing import Inserter, at_each, is_template, static_size
from faithful_ops.onnx.patterns import made_by
from faithful_ops.onnx.terms import Term

FLOAT = ir.DataType.FLOAT
_IS_CUT = "faithful_ops.is_cut"
"""Marks a pool in its `meta`, since the passes run again if the user optimises later."""


@at_each("Clip")
def infinite_clip_bounds(node: ir.Node) -> None:
    """Give a Clip an infinity for each bound that it lacks."""
    types = [x.dtype for x in (*node.inputs, *node.outputs) if x is not None and x.dtype is not None]
    if not types or not types[0].is_floating_point():
        return
    node.resize_inputs(3)
    for index, bound in ((1, -np.inf), (2, np.inf)):
        if node.inputs[index] is None:
            node.replace_input_with(index, Inserter(node).constant(np.array(bound, types[0].numpy())))


@at_each("Reciprocal")
def divide_for_reciprocals(node: ir.Node) -> None:
    """A square root is never subnormal, and the fusions of a norm look for its Reciprocal."""
    (x,), add = node.inputs, Inserter(node)
    if x is not None and made_by(x, "Sqrt", past=("Identity",)) is None and x.dtype not in (ir.DataType.DOUBLE, None):
        one = add.constant(np.array(1, x.dtype.numpy()))
        one.dtype = x.dtype
        add.replace(add("Div", one, x))


@at_each("RandomNormal", "RandomNormalLike")
def normal_from_uniform(node: ir.Node) -> None:
    """By the method of Box and Muller. A uniform draw can be 0, and is never 1."""
    add, given = Inserter(node), node.attributes
    kept = {name: given[name] for name in ("shape",) if name in given}
    uniform = node.op_type.replace("Normal", "Uniform")
    first, second = (Term(add(uniform, *node.inputs, **kept, dtype=FLOAT), add) for _ in range(2))
    first.value.dtype = second.value.dtype = FLOAT
    normal = ((first.like(1) - first).apply("Log") * -2).apply("Sqrt") * (second * (2 * np.pi)).apply("Cos")
    result = normal * given.get_float("scale", 1.0) + given.get_float("mean", 0.0)
    add.replace(result.to(node.outputs[0].dtype or FLOAT).value)


def build_empty_results(model: ir.Model) -> None:
    """A result of a fixed, empty shape is made from that shape."""
    graph = model.graph
    for index, result in enumerate(graph.outputs):
        is_made = made_by(result, "ConstantOfShape", past=()) is not None
        if static_size(result) == 0 and result.shape is not None and result.dtype is not None and not is_made:
            zero = ir.tensor(np.zeros(1, result.dtype.numpy()))
            graph.append(shape := ir.node("Constant", [], {"value_ints": list(result.shape.numpy())}))
            graph.append(made := ir.node("ConstantOfShape", shape.outputs, {"value": zero}))
            graph.outputs[index], name, result.name = made.outputs[0], result.name, f"{result.name}_constant"
            made.outputs[0].name, made.outputs[0].type, made.outputs[0].shape = name, result.type, result.shape


@at_each("Bernoulli")
def separate_draws(node: ir.Node) -> None:
    """Write a Bernoulli as a comparison with uniform numbers. Optimisers know not to merge two draws of those."""
    (chance,), add = node.inputs, Inserter(node)
    add.replace(add("CastLike", add("Less", add("RandomUniformLike", chance), chance), chance))


@at_each("AveragePool", "MaxPool")
def drop_empty_windows(node: ir.Node) -> None:
    """Cut a pool's results down to the windows that start before the end of the input."""
    if is_template(node) or _IS_CUT in node.meta or not node.attributes.get_int("ceil_mode", 0):
        return
    window = np.array(node.attributes.get_ints("kernel_shape"))
    steps, gaps = (np.array(node.attributes.get_ints(name, [1] * len(window))) for name in ("strides", "dilations"))
    before, after = np.reshape(node.attributes.get_ints("pads", [0] * 2 * len(window)), (2, -1))
    if (after + steps <= (window - 1) * gaps + 1).all():
        return
    add, x = Inserter(node, {_IS_CUT: True}), node.inputs[0]
    ends = add("Div", add("Add", add("Shape", x, start=2), (before + steps - 1).tolist()), steps.tolist())
    pool = add(node.op_type, x, **{name: attribute.value for name, attribute in node.attributes.items()}).producer()
    assert pool is not None
    pool.resize_outputs(len(node.outputs))
    for old, new in zip(node.outputs, pool.outputs, strict=True):
        new.name = f"{old.name}_uncut"  # An optional output with no name counts as left out.
    results = [add("Slice", y, [0] * len(window), ends, range(2, 2 + len(window))) for y in pool.outputs]
    add.replace(*results)
