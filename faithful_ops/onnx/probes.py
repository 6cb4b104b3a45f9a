"""Probes: a few nodes by which a file finds out, on each run, whether its runtime has a fault, such as TF32 products.

One file must be right on every provider, and the way around a fault is slow on a CPU. So the file holds both ways,
and the probe chooses. It starts from an item of the data, or the CPU would work it out while the file is loaded. The
item's value does not matter.
"""

import math
from typing import Any

import onnx_ir as ir

from faithful_ops.onnx.graph import BOOL, FLOAT, INT64, const, emit, node_of, typed
from faithful_ops.onnx.marks import NEVER_EMPTY
from faithful_ops.onnx.terms import Term

PROBE = "faithful_ops.probe"
"""A key in the metadata of each node of a probe."""


_WIDTH = 128
"""A runtime may leave a node to the CPU unless it reads a constant of over 100 items, and so miss the device."""


def _add_marked(op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
    value = emit(op_type, *inputs, **attributes)
    value = value if isinstance(value, ir.Value) else value[0]
    node_of(value).metadata_props[PROBE] = "1"
    node_of(value).meta[NEVER_EMPTY] = True
    return value


def _an_item(x: ir.Value) -> Term:
    def indices(*items: int) -> ir.Value:
        return const(items, INT64, _add_marked)

    data = Term(x, _add_marked)
    if x.dtype == FLOAT and x.shape and x.shape.is_static() and all(x.shape):
        return data.along("GatherND", indices(*[0] * len(x.shape)))
    first = data.along("Reshape", indices(-1)).along("Slice", indices(0), indices(1))
    first = first if x.dtype == FLOAT else first.apply("Cast", to=FLOAT)
    # x may be empty.
    return first.apply("Concat", first.like([0]), axis=0).along("GatherND", indices(0))


def clip_loses_nan(x: ir.Value) -> ir.Value:
    """Whether this runtime's Clip gives a bound in place of a NaN."""
    item = _an_item(x)
    return ((item - item.like([math.nan] * _WIDTH)).apply("Clip", 0, 1).apply("ReduceSum", keepdims=0) < math.inf).value


def variances_cancel(op_type: str, x: ir.Value) -> ir.Value:
    """True unless this runtime's norm of this type is right far from zero."""
    item = _an_item(x)
    far = item * 0 + Term(const([[[2**16 + 1, 2**16 - 1] * (_WIDTH // 2)]], FLOAT, _add_marked))
    length = 1 if op_type == "InstanceNormalization" else _WIDTH
    normed = far.apply(op_type, far.like([1] * length), far.like([0] * length))
    return (~(abs(normed.apply("ReduceL1", keepdims=0) - _WIDTH) < 0.01)).value


def probe(x: ir.Value) -> ir.Value:
    """A scalar that is true unless the runtime acts as a CPU does. x is any tensor that is not a constant.

    A GPU may do so small a product exactly, and still round large ones. Its Sign gives it away: that of a NaN is 0.
    The NaN passes through no op that a quantiser calibrates.
    """
    item = _an_item(x)
    ones = (item - item.like([math.nan] * _WIDTH)).apply("Sign").apply("IsNaN").to(FLOAT)
    total = ones.apply("MatMul", ones.like([1 + 2.0**-12] * _WIDTH))
    return typed((total < _WIDTH * (1 + 2.0**-13)).value, BOOL, [])
