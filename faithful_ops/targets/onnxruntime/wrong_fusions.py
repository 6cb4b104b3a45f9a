"""Patterns that ONNX Runtime's optimiser would rewrite wrongly, and the forms that keep it from them."""

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.editing import IDENTITIES, Inserter, at_each, constant_of, constant_sides, is_exactly
from faithful_ops.onnx.graph import HALF_TYPES
from faithful_ops.onnx.patterns import made_by, rank, readers_of, sources, transposes_before
from faithful_ops.onnx.target import Fault
from faithful_ops.targets.workaround import Step, reproducer, workaround

_LONE = (ir.Shape([]), ir.Shape([1]))


def _source(value: ir.Value | None) -> ir.Node | None:
    return None if value is None else sources(value, ("Identity",))[-1].producer()


@workaround(">=1.23", Step.FUSIONS)
@reproducer("(float[3, 3] a, float[3] v) => (y) {t = Transpose(a) y = MatMul(t, v)}")
@at_each("MatMul")
def vectors_as_columns(node: ir.Node) -> None:
    """Turn MatMul(a, v) into Squeeze(MatMul(a, Unsqueeze(v))). Beside a vector, a fused Transpose of `a` is lost.

    The Transpose need not be the last node before it, since the runtime moves those down past elementwise ops.
    """
    matrix, vector = node.inputs
    if rank(vector) == 1 and rank(matrix) != 1 and _source(matrix) is not None:
        add = Inserter(node)
        add.replace(add("Squeeze", add("MatMul", matrix, add("Unsqueeze", vector, [1])), [-1]))


@workaround(">=1.23", Step.FUSIONS, flag=Fault.FUSES_RECIPROCAL)
@reproducer("(int64[1] a = {2}, int64[1] b = {8}) => (y) <int64 one = {1}> {r = Div(one, a) y = Mul(r, b)}")
@at_each("Div")
def negate_reciprocals(node: ir.Node) -> None:
    """Write `1 / x` as `-(-1 / x)` if a Mul reads it. The fused `y / x` is another number, above all for integers."""
    one = constant_of(node.inputs[0], most=1)
    is_one = one is not None and one.size and one.dtype.kind != "u" and one.item() == 1
    if one is not None and is_one and any(reader.op_type == "Mul" for reader in readers_of(node.outputs[0])):
        add = Inserter(node)
        add.replace(add("Neg", add("Div", add.constant(np.asarray(-one)), node.inputs[1])))


@workaround(">=1.23", Step.FUSIONS)
@reproducer("""(float x) => (y) <float[1] root = {1.4142135}, float one = {1}, float half = {0.5}>
    {h = Mul(x, half) d = Div(x, root) e = Erf(d) a = Add(e, one) g = Mul(h, a) y = Neg(g)}""")
@at_each("Add")
def unfuse_false_gelus(node: ir.Node) -> None:
    """Write the `1 + tanh(...)` or `1 + erf(...)` of a hand-written GELU as a Sum, if its fusion would go wrong."""
    for side in constant_sides(node):
        one, curve = constant_of(node.inputs[side], most=1), made_by(node.inputs[1 - side], "Tanh", "Erf")
        if one is None or curve is None or not one.size or abs(one.item() - 1) > 1e-4:
            continue
        products = (reader for reader in readers_of(node.outputs[0]) if reader.op_type == "Mul")
        halves = filter(None, (made_by(x, "Mul") for product in products for x in product.inputs))
        # The fusion deletes `0.5 * x` whoever else reads it, and takes a lone number to have an axis or to lack one.
        is_shared = any(len(half.outputs[0].uses()) > 1 for half in halves)
        if one.item() != 1 or is_shared or curve.outputs[0].shape in _LONE:
            node.op_type = "Sum"


@workaround(">=1.23", Step.FUSIONS)
@reproducer("""(float[3] x, int64 start = {-2}) => (y) <int64 end = {0}, int64 step = {1}>
    {places = Range(start, end, step) y = Gather(x, places)}""")
@at_each("Gather")
def unfuse_ranges(node: ir.Node) -> None:
    """Gather(x, Range(...)) becomes a Slice, whose bounds mean something else if one is negative. Put a Max between."""
    if (steps := made_by(node.inputs[1], "Range", past=("Identity", "Cast", "Reshape", "Expand"))) is None:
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


@workaround(">=1.23", Step.FUSIONS)
@reproducer("""(float[2, 3] x) => (y) <int64[2] ends = {1, 2}, int64[1] axes = {0}>
    {t = Transpose<perm = [1, 0]>(x) p = Pad(t, ends, "", axes) y = Transpose<perm = [1, 0]>(p)}""")
@at_each("Pad")
def pad_every_axis(node: ir.Node) -> None:
    """A Transpose that is moved past a Pad permutes its amounts as if it had some for every axis."""
    x, axes = node.inputs[0], constant_of(node.inputs[3], most=8) if len(node.inputs) > 3 else None
    if axes is None or not (count := rank(x)) or axes.size == count or not any(transposes_before(x)):
        return
    add, places = Inserter(node), np.full((2, count), -1)
    places[:, axes] = np.arange(2 * axes.size).reshape(2, -1)
    node.replace_input_with(1, add("Gather", add("Concat", node.inputs[1], [0], axis=0), places.ravel().tolist()))
    node.resize_inputs(3)


@workaround(">=1.23", Step.FUSIONS, upstream="https://github.com/microsoft/onnxruntime/issues/24737")
@reproducer("""(float[1, 1, 5] x, float[1, 1, 1] w) => (y) <int64[6] ends = {0, 0, 1, 0, 0, 1}>
    {p = Pad(w, ends) y = Conv<pads = [1, 1]>(x, p)}""")
@at_each("Pad")
def unfuse_pads(node: ir.Node) -> None:
    """Zeros around a convolution's weights or a pool's input would become its own padding. Naming axes stops that."""

    def is_misled(reader: ir.Node) -> bool:
        if reader.op_type == "Conv":  # It is the weights that are padded.
            return made_by(reader.inputs[0], "Pad") is not node
        return reader.op_type in ("MaxPool", "AveragePool") and not reader.attributes.get_int("count_include_pad", 0)

    has_axes = node.graph is not None and node.graph.opset_imports.get("", 18) >= 18
    is_merged = any(map(is_misled, readers_of(node.outputs[0])))
    if is_merged and has_axes and len(node.inputs) < 4 and (count := rank(node.inputs[0])):
        node.resize_inputs(4)
        node.replace_input_with(3, Inserter(node).constant(np.arange(count, dtype=np.int64)))


@workaround(">=1.23", Step.FUSIONS)
@reproducer("""(float[2, 4, 4, 3] x) => (y) <float[4] by = {1, 1, 2, 2}> {t = Transpose<perm = [0, 2, 3, 1]>(x)
    r = Resize<mode = "linear">(t, "", by) y = Transpose<perm = [0, 3, 1, 2]>(r)}""")
@at_each("Resize")
def stop_transposes_at_resizes(node: ir.Node) -> None:
    """Stop a Transpose with a Reshape, if moving it past the Resize would give that axes which it cannot scale."""
    x, mode = node.inputs[0], node.attributes.get_string("mode", "nearest")
    # A linear or an antialiased Resize can take an image whose channels come last.
    takes_pixels = node.attributes.get_int("antialias", 0) == 1 or mode == "linear"
    unfit = {(0, 2, 3, 1)} if takes_pixels else {(0, 2, 3, 1), (0, 3, 1, 2)}
    if mode != "nearest" and not unfit.isdisjoint(transposes_before(x)):
        add = Inserter(node)
        node.replace_input_with(0, add("Reshape", add("Flatten", x, axis=0), add("Shape", x), allowzero=1))


@workaround(">=1.23", Step.FUSIONS, but=("cuda",))
@reproducer("(float[1] x = {99.99}) => (y) {n = Abs(x) h = Cast<to = 10>(n) y = Cast<to = 2>(h)}")
@at_each("Cast")
def keep_rounding_casts(node: ir.Node) -> None:
    """The runtime cancels Casts against their neighbours, its own around a float16 op too.

    So put a Max between a Cast that rounds and a Cast to a short integer, or the first of them is dropped.
    """
    x, result = node.inputs[0], ir.DataType(node.attributes.get_int("to", 0))
    if x is None or (dtype := x.dtype) is None or not result.is_integer() or result.itemsize >= dtype.itemsize:
        return
    earlier = [value.dtype or ir.DataType.DOUBLE for value in sources(x)[1:]]
    if dtype.is_floating_point():
        rounds = any(source.itemsize > dtype.itemsize for source in earlier)
    else:
        rounds = any(source.is_floating_point() for source in earlier)
    if rounds:
        add = Inserter(node)
        wide = add("Cast", x, to=ir.DataType.FLOAT) if dtype in HALF_TYPES else x
        node.replace_input_with(0, add("Max", wide, wide))


@workaround(">=1.23", Step.FUSIONS, upstream="https://github.com/microsoft/onnxruntime/issues/11836")
@reproducer("(double[3] x) => (y) <double low = {-1}, double high = {1}> {r = Relu(x) y = Clip(r, low, high)}")
@at_each("Relu")
def relu_as_max(node: ir.Node) -> None:
    """Merging a float64 or integer Relu into the Clip after it stops the file from loading."""
    dtype = node.outputs[0].dtype
    is_merged = any(reader.op_type == "Clip" for reader in readers_of(node.outputs[0]))
    if is_merged and dtype is not None and (dtype == ir.DataType.DOUBLE or dtype.is_integer()):
        add = Inserter(node)
        add.replace(add("Max", node.inputs[0], add.constant(np.zeros((), dtype.numpy()))))


@workaround(">=1.23", Step.LATE)
@reproducer("""(float16[4, 2, 3] x) => (y) <float[4, 1] w = {1, 1, 1, 1}>
    {t = Transpose<perm = [1, 2, 0]>(x) c = Cast<to = 1>(t) y = MatMul(c, w)}""")
@at_each("MatMul")
def cast_before_transpose(node: ir.Node) -> None:
    """Loading MatMul(Cast(Transpose(x))) ends the process if the Transpose moves the batch axis. So cast first."""
    for index, value in enumerate(node.inputs):
        cast = made_by(value, "Cast", past=("Identity",))
        if cast is None or (move := made_by(cast.inputs[0], "Transpose", past=("Identity",))) is None:
            continue
        if len(perm := move.attributes.get_ints("perm", ())) > 2 and perm[0] != 0:
            add = Inserter(node)
            converted = add("Cast", move.inputs[0], to=cast.attributes.get_int("to"))
            node.replace_input_with(index, add("Transpose", converted, perm=perm))


# Folding can make more such constants, so it runs twice.
@workaround(">=1.23", Step.TRANSLATED | Step.LATE, flag=Fault.DROPS_NEAR_IDENTITIES)
@reproducer("(double[1] x = {0}) => (y) <double c = {1e-60}> {n = Neg(x) a = Add(n, c) y = Neg(a)}")
@at_each(*IDENTITIES)
def keep_near_identities(node: ir.Node) -> None:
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
                term = value if node.op_type == "Add" else negated
                # A term with axes would go into a Gemm before it, which does not always load.
                add.replace(add("Sum", x, add.constant(term.reshape(()) if (rank(x) or 0) >= term.ndim else term)))
            return


@workaround(">=1.23", Step.TRANSLATED)
@reproducer("""(float[99] x) => (y)
    {p = Sigmoid(x) a = Bernoulli(p) b = Bernoulli(p) d = Sub(a, b) s = Abs(d) y = ReduceMax(s)}""")
@at_each("Bernoulli")
def separate_draws(node: ir.Node) -> None:
    """Two Bernoulli draws from one tensor would be merged. Optimisers know not to merge draws of uniform numbers."""
    (chance,), add = node.inputs, Inserter(node)
    add.replace(add("CastLike", add("Less", add("RandomUniformLike", chance), chance), chance))


def _is_fused_away(result: ir.Value) -> bool:
    """Whether the node that gives it would be merged with a reader, though the graph returns it too."""
    readers, views = {node.op_type for node in result.consumers()}, ("Reshape", "Transpose")
    if "Add" in readers and made_by(result, "Conv", past=("BatchNormalization", "Add", "Mul")):
        return True
    if "Transpose" in readers and made_by(result, "Gemm", past=()):
        return True
    is_normalised = any(node.op_type == "BatchNormalization" for node in readers_of(result, past=views))
    return is_normalised and made_by(result, "MatMul", past=views) is not None


@workaround(">=1.23", Step.LATE)
@reproducer("(float[3, 3] a, float[3, 3] b) => (y, z) {t = Transpose(a) y = Gemm(t, b) z = Transpose(y)}")
def copy_shared_results(model: ir.Model) -> None:
    """The file would not load with a result fused away. So return it through an Identity, which fusions count."""
    graph = model.graph
    for index, result in enumerate(graph.outputs):
        if _is_fused_away(result):
            copy = ir.val(result.name, type=result.type, shape=result.shape, metadata_props=dict(result.metadata_props))
            graph.append(ir.node("Identity", [result], outputs=[copy]))
            graph.outputs[index], result.name = copy, f"{result.name}_inside"
