"""Respelling nodes on which the target would give another result than eager."""

import numpy as np
import onnx_ir as ir

from faithful_ops.passes.editing import Inserter, at_each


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
