"""Where OpenVINO rounds to other integers than ONNX says."""

from faithful_ops.onnx.editing import constant_of
from faithful_ops.onnx.graph import FLOAT
from faithful_ops.onnx.terms import Term
from faithful_ops.targets.replacing import as_it_stands, formula
from faithful_ops.targets.workaround import Step, reproducer, workaround


@workaround(">=2026.5", Step.FORMULAS)
@reproducer("""<ir_version: 9, opset_import: ["": 19]>
    g (float[2] x = {0.5, 1.5}) => (y) <float one = {1}, uint8 zero = {1}>
    {q = QuantizeLinear(x, one, zero) y = DequantizeLinear(q, one, zero)}""")
@formula("QuantizeLinear", FLOAT)
def round_before_shifting(x: Term, scale: Term, *zero_point: Term, **attributes: int) -> Term | None:
    """It adds the zero point before it rounds, so with an odd one a tie goes the other way."""
    return (
        as_it_stands(x.apply("Round"), scale, *zero_point, **attributes) if constant_of(scale.value, 1) == 1 else None
    )
