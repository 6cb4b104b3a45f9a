"""What kernels, decompositions and passes all ask of sizes and numbers, and the marks that they leave for each other.

Nothing here makes tracing assume anything about a dynamic size.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch


def is_symbolic(*numbers: Any) -> bool:
    """Whether any of these is known only at run time. A size that tracing has fixed is not."""
    return any(isinstance(x, torch.SymInt | torch.SymFloat) and not x.node.expr.is_number for x in numbers)


def is_dynamic(*tensors: Any) -> bool:
    return any(isinstance(x, torch.Tensor) and is_symbolic(*x.shape) for x in tensors)


def in_example(size: Any) -> int | None:
    """None for a size that depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def fits_type(number: float, dtype: ir.DataType) -> bool:
    """Whether this floating type holds the number exactly."""
    with np.errstate(over="ignore"):
        return float(np.array(number).astype(dtype.numpy())) == number


NEVER_EMPTY = "faithful_ops.never_empty"
"""A key in a reduction's `meta`: its kernel knows that the axis has an item, though no shape says so."""
PRODUCT_MARK = "faithful_ops.product"
"""The key in a node's metadata that marks a product as ours, or a Cast as that of its factor to float64."""
CHECK_MARK = "faithful_ops.check"
"""The key in the metadata of a node that is there to fail on bad input, so that no optimiser may replace it."""
LARGEST_INT32, LARGEST_WHOLE_FLOAT32 = 2.0**31, 2.0**24
NARROW_INTEGERS_RULE = "for this target, an integer must stay under 2^31, and a sum of integers under 2^24"
