"""Respelling patterns that the target's own optimiser would rewrite wrongly."""

import numpy as np
import onnx_ir as ir

from faithful_ops.passes.editing import IDENTITIES, Inserter, at_each, constant_of, constant_sides, is_exactly
from faithful_ops.passes.fused_norms import readers_of


@at_each(*IDENTITIES)
def shield_constants(node: ir.Node) -> None:
    """If c rounds to 0 or 1 in float32, write `x + c` as Sum(x, c) and `x * c` as `-(x * -c)`, which are kept."""
    identity = IDENTITIES[node.op_type]
    for side in constant_sides(node):
        value = constant_of(node.inputs[side], most=1)
        if value is None or value.dtype not in (np.float32, np.float64) or not value.size or abs(value.item()) > 2:
            continue
        if value.astype(np.float32).item() == identity and not is_exactly(value, identity):
            x, add, negated = node.inputs[1 - side], Inserter(node), np.asarray(-value)
            if identity:
                add.replace(add("Neg", add(node.op_type, x, add.constant(negated))))
            else:
                add.replace(add("Sum", x, add.constant(value if node.op_type == "Add" else negated)))
            return


def _source(value: ir.Value | None) -> ir.Node | None:
    node = None if value is None else value.producer()
    return _source(node.inputs[0]) if node is not None and node.op_type == "Identity" else node


@at_each("MatMul")
def cast_before_transpose(node: ir.Node) -> None:
    """Turn MatMul(Cast(Transpose(x))) into MatMul(Transpose(Cast(x))), if the Transpose moves the batch axis."""
    for index, value in enumerate(node.inputs):
        cast = _source(value)
        move = _source(cast.inputs[0]) if cast is not None and cast.op_type == "Cast" else None
        if cast is None or move is None or move.op_type != "Transpose":
            continue
        if len(perm := move.attributes.get_ints("perm", ())) > 2 and perm[0] != 0:
            add = Inserter(node)
            node.replace_input_with(
                index, add("Transpose", add("Cast", move.inputs[0], to=cast.attributes.get_int("to")), perm=perm)
            )


def _rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


@at_each("MatMul")
def vectors_as_columns(node: ir.Node) -> None:
    """Turn MatMul(a, v) into Squeeze(MatMul(a, Unsqueeze(v))). Beside a vector, a fused Transpose of `a` is lost.

    The Transpose need not be the last node before it, since the runtime moves those down past elementwise ops.
    """
    matrix, vector = node.inputs
    if _rank(vector) == 1 and _rank(matrix) != 1 and _source(matrix) is not None:
        add = Inserter(node)
        add.replace(add("Squeeze", add("MatMul", matrix, add("Unsqueeze", vector, [1])), [-1]))


@at_each("Div")
def shield_reciprocals(node: ir.Node) -> None:
    """Write `1 / x` as `-(-1 / x)` if a Mul reads it. The fused `y / x` is another number, above all for integers."""
    one = constant_of(node.inputs[0], most=1)
    is_one = one is not None and one.size and one.dtype.kind != "u" and one.item() == 1
    if one is not None and is_one and any(reader.op_type == "Mul" for reader in readers_of(node.outputs[0])):
        add = Inserter(node)
        add.replace(add("Neg", add("Div", add.constant(np.asarray(-one)), node.inputs[1])))


def _is_unfit_to_fold(node: ir.Node, side: int) -> bool:
    """Whether a constant factor would give another result as a part of the neighbouring node."""
    other, source = node.inputs[1 - side], _source(node.inputs[1 - side])
    readers = {reader.op_type for reader in readers_of(node.outputs[0])}
    after_convolution = source is not None and source.op_type == "Conv"
    factor = constant_of(node.inputs[side], most=2**16 if after_convolution else 1)
    if factor is None or factor.dtype not in (np.float32, np.float64) or not factor.size:
        return False
    if after_convolution:
        return not np.isfinite(factor).all()
    if "Sigmoid" in readers and factor.ndim and _rank(other) == 0:
        return True
    # A factor so far from 1 is there to keep the product in range, and the fused op applies it too late for that.
    is_extreme = not 2.0**-24 <= abs(factor.item()) <= 2.0**24
    is_rounded = float(np.float32(factor.item())) != factor.item()
    return (is_extreme or is_rounded) and ("MatMul" in readers or (source is not None and source.op_type == "MatMul"))


@at_each("Mul", "Div")
def shield_factors(node: ir.Node) -> None:
    """Write `x * c` as `-(-x * c)`, so that c does not go into a product's scale or a convolution's weights."""
    for side in constant_sides(node):
        if _is_unfit_to_fold(node, side) and not all(x.op_type == "Neg" for x in node.outputs[0].consumers() or [node]):
            add = Inserter(node)
            add.replace(add("Neg", add(node.op_type, add("Neg", node.inputs[1 - side]), node.inputs[side])))
            return


@at_each("Gather")
def shield_ranges(node: ir.Node) -> None:
    """Gather(x, Range(...)) becomes a Slice, whose bounds mean something else if one is negative. Put a Max between."""
    steps = node.inputs[1].producer() if node.inputs[1] is not None else None
    while steps is not None and steps.op_type in ("Identity", "Cast", "Reshape", "Expand") and steps.inputs[0]:
        steps = steps.inputs[0].producer()
    if steps is None or steps.op_type != "Range":
        return
    start, _, step = (constant_of(x, most=1) for x in steps.inputs)
    if start is None or step is None or start < 0 or step < 0 or not _is_a_size(steps.inputs[1]):
        node.replace_input_with(1, Inserter(node)("Max", node.inputs[1], node.inputs[1]))


def _is_a_size(value: ir.Value | None) -> bool:
    """Whether it is sure not to be negative."""
    if (number := constant_of(value, most=1)) is not None:
        return bool(number >= 0)
    source = _source(value)
    if source is not None and source.op_type in ("Squeeze", "Reshape", "Gather"):
        return _is_a_size(source.inputs[0])
    return source is not None and source.op_type == "Shape"


@at_each("Relu")
def relu_as_max(node: ir.Node) -> None:
    """Merging a float64 or integer Relu into the Clip after it stops the file from loading."""
    dtype = node.outputs[0].dtype
    is_merged = any(reader.op_type == "Clip" for reader in readers_of(node.outputs[0]))
    if is_merged and dtype is not None and (dtype == ir.DataType.DOUBLE or dtype.is_integer()):
        add = Inserter(node)
        add.replace(add("Max", node.inputs[0], add.constant(np.zeros((), dtype.numpy()))))


@at_each("Pad")
def shield_pads(node: ir.Node) -> None:
    """Name the axes of a Pad before a pool, which stops their fusion. A pool's own padding is not zeros."""
    pools = (x for x in readers_of(node.outputs[0]) if x.op_type in ("MaxPool", "AveragePool"))
    has_axes = node.graph is not None and node.graph.opset_imports.get("", 18) >= 18
    is_merged = any(not pool.attributes.get_int("count_include_pad", 0) for pool in pools)
    if is_merged and has_axes and len(node.inputs) < 4 and (rank := _rank(node.inputs[0])):
        node.resize_inputs(4)
        node.replace_input_with(3, Inserter(node).constant(np.arange(rank, dtype=np.int64)))
