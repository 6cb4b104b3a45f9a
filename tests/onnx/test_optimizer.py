"""What the safe optimiser may conclude about shapes."""

import onnx_ir as ir

from faithful_ops.onnx.optimizer import optimize


def test_a_size_that_one_side_fixes_stays_free_outside_it():
    model = ir.from_onnx_text(
        """<ir_version: 9, opset_import: ["": 18]> g (float[n] x, bool on) => (float[m] y) <float[n] a> {
        a = Neg(x)
        y = If<then_branch = t () => (float[1] b) {b = Identity(a)}, else_branch = e () => (c) {c = Abs(a)}>(on)}"""
    )
    optimize(model)
    assert model.graph[0].outputs[0].shape == ir.Shape(["n"])
