"""Dropout and sampling."""

import onnx_ir as ir

from faithful_ops.onnx.context import target_suffers
from faithful_ops.onnx.graph import BOOL, DOUBLE, FLOAT, const, dtype_of, narrow_to, op, opmath
from faithful_ops.onnx.sizes import ints
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import Term, as_term
from faithful_ops.ops.entries import arguments_kernel


def after_dropout(x: Term, p: float) -> tuple[Term, ir.Value]:
    """The result and the mask. No runtime deletes a Dropout whose mask is read, and it loads at every opset."""
    if p == 1:
        return x * 0, op.Expand(const(False, BOOL), op.Shape(x.value))
    kept = op.Dropout(x.value, const(p, FLOAT), const(True, BOOL))[1]
    return x * Term.of(kept, x.dtype) * (1 / (1 - p)), kept


@arguments_kernel(
    "native_dropout",
    fixes="the runtime deletes the Dropout node even if `train` is true",
    bound="eager's distribution, from the runtime's own generator",
    when=lambda call: call.train is not False and call.p != 0 and target_suffers(Fault.DROPS_DROPOUT),
)
def aten_native_dropout(input: ir.Value, p: float, train: bool | None = True) -> tuple[ir.Value, ir.Value]:
    """native_dropout(Tensor input, float p, bool? train) -> (Tensor, Tensor)"""
    result, kept = after_dropout(Term.of(input, opmath(dtype_of(input))), p)
    return narrow_to(result.value, dtype_of(input)), kept


@arguments_kernel(
    "multinomial",
    fixes="it always draws with replacement",
    bound="eager's distribution, from the runtime's own generator",
    when=lambda call: not call.replacement and call.num_samples != 1,
)
def aten_multinomial(self: ir.Value, num_samples: int, replacement: bool = False) -> ir.Value:
    """multinomial(Tensor self, SymInt num_samples, bool replacement=False, *, Generator? generator=None) -> Tensor"""
    # The order in which exponential clocks ring, at rates `self`, is that of drawing without replacement.
    rates = Term.of(self, DOUBLE)
    waits = -as_term(op.RandomUniformLike(rates.value), DOUBLE).apply("Max", 1e-300).apply("Log")
    return op.TopK((rates / waits).value, ints(num_samples))[1]
