"""Constant factors that would give another result as a part of the neighbouring node."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.editing import Inserter, at_each, constant_of, constant_sides
from faithful_ops.onnx.patterns import made_by, rank, readers_of
from faithful_ops.targets.workaround import Step, reproducer, workaround


@dataclass(frozen=True)
class _Scaling:
    """A Mul or a Div by a constant."""

    node: ir.Node
    side: int
    constant: np.ndarray

    @classmethod
    def of(cls, node: ir.Node, most: int = 1) -> "_Scaling | None":
        for side in constant_sides(node) if node.op_type in ("Mul", "Div") else ():
            constant = constant_of(node.inputs[side], most)
            if constant is not None and constant.size and constant.dtype in (np.float32, np.float64):
                return cls(node, side, constant)
        return None

    @property
    def scaled(self) -> ir.Value | None:
        return self.node.inputs[1 - self.side]

    @property
    def exponent(self) -> float:
        """The factor's logarithm to base 2."""
        size = abs(self.constant.item())
        return (math.log2(size) if size else -math.inf) * (1 if self.node.op_type == "Mul" else -1)

    def keep_apart(self) -> None:
        """Write `x * c` as `-(-x * c)`, which no fusion looks into."""
        add = Inserter(self.node)
        add.replace(add("Neg", add(self.node.op_type, add("Neg", self.scaled), self.node.inputs[self.side])))


def _before(value: ir.Value | None) -> Iterator[_Scaling]:
    while (node := made_by(value, "Mul", "Div")) and (scaling := _Scaling.of(node)):
        yield scaling
        value = scaling.scaled


def _after(value: ir.Value) -> Iterator[_Scaling]:
    for scaling in filter(None, map(_Scaling.of, readers_of(value))):
        yield scaling
        yield from _after(scaling.node.outputs[0])


@workaround(">=1.23", Step.FUSIONS)
@reproducer("(float[1, 1] x = {1e25}) => (y) <float c = {1e-25}> {s = Mul(x, c) y = MatMul(s, x)}")
@at_each("MatMul")
def unfuse_scales(node: ir.Node) -> None:
    """The runtime takes Transposes and factors into a MatMul one after another, and applies their product last."""
    found = {x.node: x for x in (*_before(node.inputs[0]), *_before(node.inputs[1]), *_after(node.outputs[0]))}
    # Factors so far from 1 are there to keep the product in range. And the fused op holds its scale as a float32.
    exponents = [x.exponent for x in found.values()]
    is_extreme = not all(abs(exponent) <= 24 for exponent in (*exponents, sum(exponents)))
    if is_extreme or any(x.constant.astype(np.float32) != x.constant for x in found.values()):
        for scaling in found.values():
            scaling.keep_apart()


@workaround(">=1.23", Step.FUSIONS)
@reproducer("""(float[1, 1, 1, 1] x = {1e-30}) => (y) <float[1, 1, 1, 1] w = {100}, float c = {1e38}>
    {v = Conv(x, w) y = Mul(v, c)}""")
@at_each("Mul", "Div")
def unfuse_factors(node: ir.Node) -> None:
    """An extreme factor would go into a convolution's weights, and a scalar's sigmoid would lose its factor's axes."""
    if (scaling := _Scaling.of(node, most=2**16)) is None or scaling.scaled is None:
        return
    # Within these bounds, a weight of any usual size stays a normal number.
    sizes = np.abs(scaling.constant[scaling.constant != 0])
    is_extreme = made_by(scaling.scaled, "Conv") and not ((sizes >= 2.0**-64) & (sizes <= 2.0**64)).all()
    gives_axes = scaling.constant.ndim and rank(scaling.scaled) == 0
    if is_extreme or (gives_axes and any(reader.op_type == "Sigmoid" for reader in readers_of(node.outputs[0]))):
        scaling.keep_apart()
