"""Shaping the nodes around QuantizeLinear and DequantizeLinear for a runtime's integer kernels.

A runtime runs an op on integers if each operand comes from a DequantizeLinear, and the result goes straight to a
QuantizeLinear. This pass gives that form to each op for which the result stays within one step of eager's. It hides
the form from every other product, since a runtime would round its float operands to 8 bits, or fail.
"""

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.editing import Inserter, all_nodes
from faithful_ops.onnx.graph import FLOAT, INT32, const, node_of, typed
from faithful_ops.onnx.patterns import made_by, sources
from faithful_ops.ops.quantized.grids import INT8, UINT8
from faithful_ops.ops.quantized.storing import fixed_items, new_weight

SEVEN_BITS = "faithful_ops.seven_bits"
"""A key in the metadata of a DequantizeLinear: its integers are at most 128."""

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_RESHAPES = ("Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_MOVES = (*_RESHAPES, "DepthToSpace", "Expand", "Flatten", "Gather", "MaxPool", "Slice", "Split", "Tile")
_ON_INTEGERS = ("Add", "Concat", "LeakyRelu", "Mul", "Sigmoid")
_FINEST_BIAS = 1 / 16
"""An integer kernel rounds the bias to the product of its operands' scales. That may be so much of an output's step."""


def _node(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    return made_by(value, *op_types, past=("Identity",))


def _only_reader(value: ir.Value) -> ir.Node | None:
    return value.consumers()[0] if len(value.uses()) == 1 and not value.is_graph_output() else None


def _number(value: ir.Value | None) -> float | None:
    return items.item() if (items := fixed_items(value)) is not None and items.size == 1 else None


def _stored_type(node: ir.Node) -> ir.DataType | None:
    return node.inputs[2].dtype if len(node.inputs) > 2 and node.inputs[2] is not None else None


def _is_per_tensor(node: ir.Node) -> bool:
    """As `grids.dequantize` writes it."""
    scale = node.inputs[1]
    return scale is not None and (scale.shape == ir.Shape([]) or _number(scale) is not None)


def _activation(value: ir.Value | None) -> ir.Node | None:
    """The DequantizeLinear that gives the value, if an integer kernel can take its input."""
    node = _node(value, _DQ)
    return node if node and _stored_type(node) == UINT8 and _is_per_tensor(node) else None


def _widenings(quantize: ir.Node) -> tuple[ir.Node | None, list[ir.Node]]:
    """The Clip of the integers if there is one, and then their readers, if each is a DequantizeLinear."""
    clip = reader if (reader := _only_reader(quantize.outputs[0])) and reader.op_type == "Clip" else None
    integers = (clip or quantize).outputs[0]
    are_all = not integers.is_graph_output() and all(node.op_type == _DQ for node in integers.consumers())
    return clip, list(integers.consumers()) if are_all else []


def _unsigned(node: ir.Node, index: int) -> None:
    add, signed = Inserter(node), node.inputs[index]
    if (items := fixed_items(signed)) is not None:
        value = const(items.astype(int) + 128, UINT8, add)
    else:
        value = add("Cast", add("Add", add("Cast", signed, to=INT32), const(128, INT32, add)), to=UINT8)
    node.replace_input_with(index, value)


def _round_again(product: ir.Node) -> None:
    """After quantisation-aware training a pool, a ReLU or a reshape has no rounding of its own, since it needs none."""
    x = product.inputs[0]
    source = made_by(x, _DQ, past=(*_MOVES, "Relu"))
    if source and not _node(x, _DQ) and _activation(source.outputs[0]) and _Weights.of(product):
        add, grid = Inserter(product), source.inputs[1:]
        product.replace_input_with(0, again := add(_DQ, typed(add(_Q, x, *grid), UINT8), *grid))
        if _largest_integer(source) <= 128:
            node_of(again).metadata_props[SEVEN_BITS] = "1"


def _make_unsigned(quantize: ir.Node) -> None:
    """Integer kernels take their activations as uint8."""
    clip, readers = _widenings(quantize)
    if _stored_type(quantize) == INT8 and readers:
        for node, index in [*((x, 2) for x in (quantize, *readers)), *((clip, k) for k in (1, 2) if clip)]:
            _unsigned(node, index)
        quantize.outputs[0].dtype = (clip or quantize).outputs[0].dtype = UINT8


class _Weights:
    """The constant integers that a product reads as its second operand."""

    def __init__(self, product: ir.Node, source: ir.Node, steps: list[ir.Node], items: list[np.ndarray]) -> None:
        self.product, self.source = product, source
        self.integers, self.scale, self.zero_point = items
        self.axis = source.attributes.get_int("axis", 1) % max(self.integers.ndim, 1)
        for step in steps:
            if step.op_type == "Transpose":
                order = list(step.attributes.get_ints("perm") or range(self.integers.ndim)[::-1])
                self.integers, self.axis = self.integers.transpose(order), order.index(self.axis)
            elif step.op_type == "Squeeze":
                self.integers = self.integers.squeeze(2)

    @classmethod
    def of(cls, product: ir.Node) -> "_Weights | None":
        steps: list[ir.Node] = []
        value = product.inputs[1]
        while (step := _node(value, "Transpose", "Squeeze")) and not steps:
            if step.op_type == "Squeeze" and (len(step.inputs) < 2 or _number(step.inputs[1]) != 2):
                return None
            steps, value = [step], step.inputs[0]
        source = _node(value, _DQ)
        items = [x for x in map(fixed_items, source.inputs if source else ()) if x is not None]
        return cls(product, source, steps, items) if source and len(items) == 3 else None

    @property
    def suit_a_kernel(self) -> bool:
        """It takes one zero point, and one scale for each channel of the result."""
        is_flipped = self.product.op_type == "Conv" or bool(self.product.attributes.get_int("transB"))
        by_output = self.scale.size == 1 or self.axis == (0 if is_flipped else 1)
        is_matrix = self.product.op_type == "Conv" or self.integers.ndim == 2
        return by_output and is_matrix and self.integers.itemsize == 1 and len(np.unique(self.zero_point)) == 1

    def write(self, model: ir.Model, largest_input: float, written: dict[object, ir.Value]) -> None:
        """With AVX2, two products of a uint8 and an int8 are added in 16 bits, which can saturate. Two uint8 cannot."""
        centred = self.integers.astype(np.int16) - (128 if self.integers.dtype == np.uint8 else 0)
        zero_point = self.zero_point.astype(np.int16) - (128 if self.integers.dtype == np.uint8 else 0)
        is_safe = not zero_point.any() and 2 * largest_input * int(np.abs(centred).max(initial=0)) <= 2**15
        dtype, shift = (INT8, 0) if is_safe else (UINT8, 128)
        add, (stored, scale, _) = Inserter(self.product), self.source.inputs
        assert stored is not None
        is_as_stored = stored.dtype == dtype and self.source.outputs[0] is self.product.inputs[1]
        if is_as_stored:
            return
        if (key := (stored, dtype, self.integers.strides, self.integers.shape)) not in written:
            written[key] = new_weight(model, (centred + shift).astype(dtype.numpy()), stored)
        widened = add(_DQ, written[key], scale, const(zero_point + shift, dtype, add), axis=self.axis)
        widened.dtype, widened.shape = FLOAT, ir.Shape(self.integers.shape)
        self.product.replace_input_with(1, widened)


def _largest_integer(widening: ir.Node) -> float:
    if SEVEN_BITS in widening.metadata_props:
        return 128
    clip = _node(widening.inputs[0], "Clip")
    return (_number(clip.inputs[2]) if clip and len(clip.inputs) > 2 else None) or 255


def _takes_integers(product: ir.Node, step: float | None) -> bool:
    """`step` is that of the grid which the result is rounded to, if it is."""
    source, weights = _activation(product.inputs[0]), _Weights.of(product)
    if source is None or product.op_type == "ConvTranspose":
        return False
    if product.op_type == "MatMul":
        return weights.suit_a_kernel if weights else _activation(product.inputs[1]) is not None
    is_plain = all(product.attributes.get_float(name, 1.0) == 1 for name in ("alpha", "beta"))
    if not (is_plain and step and weights and weights.suit_a_kernel and (scale := _number(source.inputs[1]))):
        return False
    if len(product.inputs) < 3 or product.inputs[2] is None:
        return True
    bias, unit = fixed_items(product.inputs[2]), scale * weights.scale.astype(float)
    is_vector = bias is not None and bias.ndim == 1
    return bool(is_vector and (np.abs(bias) < unit * 2**30).all() and (unit <= step * _FINEST_BIAS).all())  # type: ignore[arg-type]


def _is_fused(node: ir.Node, step: float) -> bool:
    """Whether a QuantizeLinear of this step may follow the node directly."""
    if node.op_type in _PRODUCTS:
        return _only_reader(node.outputs[0]) is not None and _takes_integers(node, step)
    if node.op_type in _ON_INTEGERS:
        return all(map(_activation, node.inputs))
    # What is on the grid already is far from any tie.
    source = made_by(node.outputs[0], _DQ, past=_MOVES)
    return source is not None and _number(source.inputs[1]) == step


def _join(quantize: ir.Node, fused: set[ir.Node]) -> None:
    """Turn Q(clamp(op(...)) * (1 / s), 1) into clamp(Q(op(...), s)), if the op has an integer kernel."""
    clip, readers = _widenings(quantize)
    scale, zero_point = _number(quantize.inputs[1]), _number(quantize.inputs[2])
    if not readers or scale is None or zero_point is None or _stored_type(quantize) != UINT8:
        return
    x = quantize.inputs[0]
    if scale == 1 and (product := _node(x, "Mul")) and (inverse := _number(product.inputs[1])):
        before = made_by(product.inputs[0], _DQ, past=_MOVES)
        steps = (_number(node.inputs[1]) for node in (*readers, before) if node)
        if (scale := next((step for step in steps if step and abs(step * inverse - 1) < 2**-22), None)) is None:
            return
        x = product.inputs[0]
    low, high = (_number(end) for end in clip.inputs[1:]) if clip else (0, 255)
    ends: list[float | None] = [-np.inf, np.inf]
    if bounded := _node(x, "Relu", "Clip"):
        x, ends = bounded.inputs[0], [0, np.inf] if bounded.op_type == "Relu" else [*map(_number, bounded.inputs[1:])]
    node = None if x is None else made_by(x, *_PRODUCTS, *_ON_INTEGERS, *_MOVES, _DQ, past=("Identity",))
    if node is None or len(ends) != 2 or None in (*ends, low, high) or not _is_fused(node, scale):
        return
    fused.add(node)
    if x is quantize.inputs[0] and _number(quantize.inputs[1]) == scale:
        return
    add = Inserter(clip or quantize)
    if node.op_type == _DQ and _stored_type(node) == UINT8 and _number(node.inputs[2]) == zero_point:
        integers = node.inputs[0]
    else:
        integers = add(_Q, x, const(scale, FLOAT, add), quantize.inputs[2])
    assert integers is not None
    integers.dtype = UINT8
    ends = list(np.clip(np.rint(np.array(ends, "f4") * (1 / np.float32(scale))) + zero_point, low, high))
    if ends != [0, 255]:
        integers = add("Clip", integers, *(const(end, UINT8, add) for end in ends))
        integers.dtype = UINT8
    add.anchor.outputs[0].replace_all_uses_with(integers)


def _spell_out(node: ir.Node) -> None:
    """The same values by plain arithmetic. For weights, a runtime does it once, as it loads the file."""
    add, (integers, scale, zero_point) = Inserter(node), node.inputs
    assert integers is not None
    operands = [scale, add("Cast", zero_point, to=FLOAT)]
    if not _is_per_tensor(node):
        assert integers.shape is not None
        trailing = len(integers.shape) - 1 - node.attributes.get_int("axis", 1) % len(integers.shape)
        operands = [add("Reshape", x, [-1] + [1] * trailing) for x in operands]
    add.replace(add("Mul", add("Sub", add("Cast", integers, to=FLOAT), operands[1]), operands[0]))


def _hide(product: ir.Node) -> None:
    for operand in product.inputs:
        if (source := made_by(operand, _DQ, past=(*_MOVES, "Relu", "Clip"))) and _stored_type(source) in (INT8, UINT8):
            # Its other readers keep theirs.
            for reader, index in list(source.outputs[0].uses()):
                if reader is product or (reader.op_type in (*_MOVES, "Relu", "Clip") and _leads_to(reader, operand)):
                    (copy,) = Inserter(source).again(source.inputs[0])
                    copy.dtype, copy.shape = FLOAT, source.outputs[0].shape
                    reader.replace_input_with(index, copy)
                    _spell_out(node_of(copy))


def _leads_to(node: ir.Node, value: ir.Value | None) -> bool:
    return any(x.producer() is node for x in sources(value, (*_MOVES, "Relu", "Clip")))


def _keep_bias_apart(product: ir.Node) -> None:
    """A MatMul on integers can give floats, but a runtime would first merge it with an Add into a float Gemm."""
    if (reader := _only_reader(product.outputs[0])) and reader.op_type == "Add":
        (bias,) = (x for x in reader.inputs if x is not product.outputs[0])
        if fixed_items(bias) is not None:
            add = Inserter(reader)
            add.replace(add("Sub", product.outputs[0], add("Neg", bias)))


def _as_matmul(gemm: ir.Node) -> ir.Node:
    """A Gemm has an integer kernel only if its result is rounded at once."""
    is_plain = {x.name: x.value for x in gemm.attributes.values()}.items() <= _PLAIN_GEMM
    if not is_plain or not _activation(gemm.inputs[0]) or not _node(gemm.inputs[1], _DQ):
        return gemm
    add, (x, weight, *bias) = Inserter(gemm), gemm.inputs
    result = add("MatMul", x, add("Transpose", weight, perm=[1, 0]) if gemm.attributes.get_int("transB") else weight)
    add.replace(add("Add", result, *bias) if any(bias) else result)
    return node_of(result)


_PLAIN_GEMM = {("alpha", 1.0), ("beta", 1.0), ("transA", 0), ("transB", 0), ("transB", 1)}


def _roundings(model: ir.Model) -> list[ir.Node]:
    return [node for node in all_nodes(model) if node.op_type == _Q and _stored_type(node)]


def fit_integer_kernels(model: ir.Model) -> None:
    nodes = list(all_nodes(model))
    if not any(node.op_type == _DQ for node in nodes):
        return
    products = [node for node in nodes if node.op_type in _PRODUCTS]
    fused: set[ir.Node] = set()
    written: dict[object, ir.Value] = {}
    for node in _roundings(model):
        _make_unsigned(node)
    for node in products:
        _round_again(node)
    for node in _roundings(model):
        _join(node, fused)
    for node in products:
        if node not in fused and node.op_type == "Gemm":
            node = _as_matmul(node)
        if node not in fused and not _takes_integers(node, None):
            _hide(node)
        elif (weights := _Weights.of(node)) and (source := _activation(node.inputs[0])):
            weights.write(model, _largest_integer(source), written)
            if node.op_type == "MatMul":
                _keep_bias_apart(node)
