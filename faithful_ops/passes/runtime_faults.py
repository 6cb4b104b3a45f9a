"""Respelling nodes on which the target would give another result than eager."""

import numpy as np
import onnx_ir as ir

from faithful_ops.passes.editing import Inserter, at_each


@at_each("ScatterND")
def serial_scatters(node: ir.Node) -> None:
    """Turn a reducing ScatterND into a ScatterElements, whose updates to one row cannot race."""
    if node.attributes.get_string("reduction", "none") == "none":
        return
    (data, indices, updates), add = node.inputs, Inserter(node)
    shape, depth = add("Shape", data), add("Shape", indices, start=-1)
    indexed, rest = add("Slice", shape, [0], depth), add("Slice", shape, depth, add("Shape", shape))
    rows, width = (add("ReduceProd", add("Concat", sizes, [1], axis=0)) for sizes in (indexed, rest))
    # GatherND numbers the rows, and wraps and checks the indices as ScatterND would.
    numbers = add("Reshape", add("Range", 0, add("Squeeze", rows), 1), indexed, allowzero=1)
    targets = add("Reshape", add("GatherND", numbers, indices), [-1, 1])
    grid = add("Concat", add("Shape", targets, end=1), width, axis=0)
    flat = add(
        "ScatterElements",
        add("Reshape", data, add("Concat", rows, width, axis=0), allowzero=1),
        add("Expand", targets, grid),
        add("Reshape", updates, grid, allowzero=1),
        reduction=node.attributes.get_string("reduction"),
    )
    add.replace(add("Reshape", flat, shape, allowzero=1))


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


@at_each("Bernoulli")
def separate_draws(node: ir.Node) -> None:
    """Write a Bernoulli as a comparison with uniform numbers. Optimisers know not to merge two draws of those."""
    (chance,), add = node.inputs, Inserter(node)
    add.replace(add("CastLike", add("Less", add("RandomUniformLike", chance), chance), chance))
