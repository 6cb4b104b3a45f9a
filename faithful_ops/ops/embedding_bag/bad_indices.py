"""A GPU's Gather gives some row for an index outside the table. The bags that hold one become NaN there."""

import onnx_ir as ir

from faithful_ops.onnx.context import target_suffers
from faithful_ops.onnx.control_flow import replaced_if
from faithful_ops.onnx.graph import op
from faithful_ops.onnx.target import Fault
from faithful_ops.ops.embedding_bag.bags import Request, reduced
from faithful_ops.ops.embedding_bag.scattered import Scattered
from faithful_ops.ops.embedding_bag.tiles import Gathered


def has_bad_index(request: Request, gathered: Gathered) -> ir.Value | None:
    """A scalar, or None if the target's Gather fails the run."""
    if not target_suffers(Fault.GATHER_NEVER_FAILS):
        return None
    return op.GreaterOrEqual(reduced(op.ReduceMax, gathered.ids, 0), request.table.height)


def spoiled_if(is_bad: ir.Value | None, request: Request, results: ir.Value) -> ir.Value:
    if is_bad is None:
        return results
    dtype = request.table.compute_type
    return replaced_if("bag_spoiled", is_bad, [results], lambda: [Scattered(request).spoiled(results)], dtype)[0]
