"""The rows that cannot hold as they stand on some target, each with its reason. docs/targets.md lists them."""

import fnmatch
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Limit:
    targets: tuple[str, ...]
    rows: str
    """Patterns of names, with spaces between them."""
    reason: str
    inputs: Callable | None = None
    """Brings an input inside the limit. The row must then hold."""
    tol: float = 0.0
    """The bound that holds in place of the row's own. With neither, the row is expected to raise."""
    raises: type[Exception] = AssertionError

    @property
    def what_is_tested(self):
        if self.inputs:
            return f"It holds for {self.inputs.__doc__[0].lower()}{self.inputs.__doc__[1:]}"
        if self.tol:
            return f"It holds to {self.tol:.0e}."
        if self.targets == _MODEL:
            return "It is placed."
        return "It is still wrong." if self.raises is AssertionError else "It fails with an error."


def moderate(x):
    """Magnitudes from 2^-20 to 2^20, zeros, infinities and NaN."""
    if not x.is_floating_point():
        return x
    return torch.where(x.isfinite() & (x != 0), x.float().abs().clamp(2.0**-20, 2.0**20).to(x.dtype) * x.sign(), x)


def small(x):
    """Integers under 6."""
    return x.fmod(6) + (x.fmod(6) == 0) * x.sign() if x.dtype == torch.int64 else x


OWN_FLOAT64 = ()
"""Rows that use float64 inside only."""

_WEBGPU, _OPENVINO, _BOTH, _MODEL = ("webgpu",), ("openvino",), ("webgpu", "openvino"), ("cuda-model",)

LIMITS = (
    Limit(
        _OPENVINO, "sizes/*-follows-the-filter", "A convolution's weights must have a fixed shape.", raises=RuntimeError
    ),
    Limit(
        _BOTH,
        "opmath/*bfloat16 cpu/scalars*bfloat16 cpu/alpha*bfloat16 trunc*bfloat16 remainders*bfloat16 "
        "special/frexp-float32",
        "At the ends of float32's range, subnormals are flushed, and reciprocals and split factors overflow.",
        moderate,
    ),
    Limit(
        _WEBGPU,
        "math/aten_sign math/aten_logit math/heaviside divisions/by-zero",
        "A subnormal counts as zero.",
        moderate,
    ),
    Limit(
        _OPENVINO,
        "divisions/int64 clamp/mixed-bounds integers/sum* integers/trace missing/einsum-int64*",
        "An int64 has 32 bits, and integers are added up in float32.",
        small,
    ),
    Limit(
        _BOTH,
        "interpolate/bytes",
        "Eager finds the weights of a uint8 resize in float64. In float32, one result in 1,000 can be off by one.",
    ),
    Limit(
        _BOTH, "complex/accumulated-phase", "Eager adds up a float32 `cumsum` in float64. In float32 a phase drifts."
    ),
    Limit(
        _OPENVINO,
        "complex/convolutions",
        "It gets a sum of grouped convolutions wrong if they share their inputs with others, with real tensors too.",
    ),
    Limit(_OPENVINO, "pow/integers integers/prod* missing/cumprod-integers", "The results need more than 32 bits."),
    Limit(
        _OPENVINO,
        "batch_norm/native missing/empty complex/gather",
        "An output that is an empty constant comes back with no axis.",
    ),
    Limit(_OPENVINO, "complex/random", "Its RandomNormalLike does not give standard normal values."),
    Limit(_OPENVINO, "attention/ranks", "Its compiler fails on attention with 3 or 5 axes.", raises=RuntimeError),
    Limit(
        _OPENVINO,
        "linalg/cholesky-inverse",
        "Its compiler runs out of registers for this chain of elementwise ops.",
        raises=RuntimeError,
    ),
    Limit(
        _OPENVINO,
        "linalg/solve-any-size linalg/qr-panels linalg/cholesky-panels math/logdet",
        "Its Loop cannot carry a shrinking matrix, so a matrix of dynamic size is refused at export.",
        raises=torch.onnx.OnnxExporterError,
    ),
    Limit(_OPENVINO, "rewrite/dynamic-split", "It has no split into chunks of dynamic size.", raises=RuntimeError),
)


def of(name, target):
    matches = (limit for limit in LIMITS if any(fnmatch.fnmatch(name, pattern) for pattern in limit.rows.split()))
    return next((limit for limit in matches if target in limit.targets), None)
