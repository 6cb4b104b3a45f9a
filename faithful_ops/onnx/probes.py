"""The probe: a few nodes by which a file finds out, on each run, whether its runtime may round products to TF32.

One file must be right on every provider, and the way around that fault is slow on a CPU. So the file holds both ways,
and the probe chooses. It starts from an item of the data, or the CPU would work it out while the file is loaded. The
item's value does not matter.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

PROBE = "faithful_ops.probe"
"""A key in the metadata of each node of a probe."""

Add: TypeAlias = Callable[..., ir.Value]
"""Makes a node: `add(op_type, *inputs, **attributes)`."""

_WIDTH = 128
"""A runtime may leave a node to the CPU unless it reads a constant of over 100 items, and so miss the device."""


def _numbers(add: Add, items: Any, dtype: type = np.float32) -> ir.Value:
    return add("Constant", value=ir.tensor(np.asarray(items, dtype)))


def _an_item(add: Add, x: ir.Value) -> ir.Value:
    def indices(*items: int) -> ir.Value:
        return _numbers(add, items, np.int64)

    is_float = x.dtype == ir.DataType.FLOAT
    if is_float and x.shape and x.shape.is_static() and all(x.shape):
        return add("GatherND", x, indices(*[0] * len(x.shape)))
    first = add("Slice", add("Reshape", x, indices(-1)), indices(0), indices(1))
    first = first if is_float else add("Cast", first, to=ir.DataType.FLOAT)
    # x may be empty.
    return add("GatherND", add("Concat", first, _numbers(add, [0]), axis=0), indices(0))


def probe(x: ir.Value, unmarked: Add) -> ir.Value:
    """A scalar that is true unless the runtime acts as a CPU does. x is any tensor that is not a constant.

    A GPU may do so small a product exactly, and still round large ones. Its Sign gives it away: that of a NaN is 0.
    The NaN passes through no op that a quantiser calibrates.
    """

    def add(op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        value = unmarked(op_type, *inputs, **attributes)
        value.producer().metadata_props[PROBE] = "1"  # type: ignore[union-attr]
        return value

    nans = add("Sub", _an_item(add, x), _numbers(add, np.full(_WIDTH, np.nan)))
    ones = add("Cast", add("IsNaN", add("Sign", nans)), to=ir.DataType.FLOAT)
    total = add("MatMul", ones, _numbers(add, np.full(_WIDTH, 1 + 2.0**-12)))
    result = add("Less", total, _numbers(add, _WIDTH * (1 + 2.0**-13)))
    result.dtype, result.shape = ir.DataType.BOOL, ir.Shape([])
    return result
