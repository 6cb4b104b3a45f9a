"""Ties to even in a Cast to bfloat16, for a file that may meet a runtime which rounds them away from zero.

Sums of bfloat16 numbers are often ties. Arithmetic that settles them would make elementwise ops three times slower,
so it stands in an If that tries one tie first. That condition is a constant, so a runtime can remove the If when it
loads the file.
"""

import numpy as np
import onnx_ir as ir

from faithful_ops.passes.editing import Inserter, all_nodes, is_template
from faithful_ops.passes.terms import Term, infer_types

BFLOAT16, FLOAT = ir.DataType.BFLOAT16, ir.DataType.FLOAT
_TIE = 1 + 2.0**-8
_IS_SETTLED = "faithful_ops.ties_settled"


def _ties_go_away(add: Inserter) -> ir.Value:
    tie = add.constant(np.array(_TIE, np.float32))
    return add("Greater", add("Cast", add("Cast", tie, to=BFLOAT16), to=FLOAT), tie)


def _off_the_tie(x: ir.Value, add: Inserter) -> ir.Value:
    """x, moved halfway to the nearest number of 8 bits. All the way would round a subnormal twice."""
    # What is too large to be split stays as it is.
    bounded = Term(x, add).apply("Clip", -(2.0**110), 2.0**110)
    return (Term(x, add) - (bounded - bounded.leading(8)) * 0.5).value


def _settle(cast: ir.Node, x: ir.Value, name: str, tests: dict[object, ir.Value]) -> None:
    add = Inserter(cast, {_IS_SETTLED: True})
    if cast.graph not in tests:
        tests[cast.graph] = _ties_go_away(add)
    branches = (lambda add: _off_the_tie(x, add)), (lambda add: add("Identity", x))
    settled = add.choose(name, tests[cast.graph], *branches, FLOAT)
    settled.dtype, settled.shape = FLOAT, x.shape
    settled.meta[_IS_SETTLED] = True
    cast.replace_input_with(0, settled)


def _narrows(node: ir.Node) -> bool:
    is_cast = node.domain == "" and node.op_type == "Cast" and not is_template(node)
    return is_cast and node.attributes.get_int("to") == BFLOAT16 and _IS_SETTLED not in node.meta


def settle_ties(model: ir.Model) -> None:
    if casts := [node for node in all_nodes(model) if _narrows(node)]:
        infer_types(model)
    tests: dict[object, ir.Value] = {}
    for number, cast in enumerate(casts):
        if (x := cast.inputs[0]) is not None and x.dtype == FLOAT and _IS_SETTLED not in x.meta:
            _settle(cast, x, f"ties_{number}", tests)
