"""The rows that cannot hold as they stand on some target, and why. docs/generated/target-results.md lists them."""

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
    error: str = ""
    """A pattern for the error that the row's own inputs must give."""
    inputs: Callable | None = None
    """Brings an input inside the limit. The row must then hold, and with its own inputs it must not."""
    flushed: bool = False
    """The row must hold as it is, against eager with subnormals taken for zero."""
    of_avx2: bool = False
    """What OpenVINO compiles depends on the processor, so on another kind the row may hold."""

    @property
    def what_is_tested(self):
        if self.flushed:
            return "It holds against eager with `set_flush_denormal(True)`."
        if not self.inputs:
            return "It is refused, or fails, with an error that says so."
        inside = f"It holds for {self.inputs.__doc__[0].lower()}{self.inputs.__doc__[1:]}"
        return f"{inside} Larger ones fail the run." if self.error else inside


def moderate(x):
    """Magnitudes from 2^-20 to 2^20, zeros, infinities and NaN."""
    if not x.is_floating_point():
        return x
    return torch.where(x.isfinite() & (x != 0), x.float().abs().clamp(2.0**-20, 2.0**20).to(x.dtype) * x.sign(), x)


def small(x):
    """Integers under 6."""
    return x.fmod(6) + (x.fmod(6) == 0) * x.sign() if x.dtype == torch.int64 else x


_ON_WEBGPU, _OPENVINO, _OPENCV = ("webgpu", "default-webgpu"), ("openvino",), ("opencv",)

_FLUSHES = "A subnormal counts as zero."
_RANGE = "At the ends of float32's range, subnormals are flushed, and reciprocals and split factors overflow."
_32_BITS = r"must stay under 2\^31"

LIMITS = (
    Limit(
        (*_ON_WEBGPU, *_OPENCV),
        "opmath/mul*bfloat16 opmath/div*bfloat16 opmath/aliases*bfloat16 opmath/floor*bfloat16 opmath/addcdiv*bfloat16 "
        "opmath/pow*bfloat16 opmath/roots*bfloat16 trunc*bfloat16 cpu/scalars*bfloat16 divisions/by-zero "
        "math/aten_sign",
        _FLUSHES,
        flushed=True,
    ),
    Limit(("default-webgpu", *_OPENCV), "opmath/two-tensors*bfloat16", _FLUSHES, flushed=True),
    Limit((*_ON_WEBGPU, *_OPENCV), "math/aten_logit", _FLUSHES, flushed=True),
    Limit(_OPENCV, "math/heaviside", _FLUSHES, flushed=True),
    Limit(
        (*_ON_WEBGPU, *_OPENCV),
        "opmath/alpha*bfloat16 opmath/lerp*bfloat16 remainders*bfloat16 special/frexp-float32",
        _RANGE,
        inputs=moderate,
    ),
    Limit(("webgpu", *_OPENCV), "cpu/alpha*bfloat16 opmath/two-tensors*bfloat16", _RANGE, inputs=moderate),
    Limit(
        _OPENVINO,
        "opmath/div*bfloat16 opmath/floor*bfloat16 opmath/two-tensors*bfloat16 opmath/lerp*bfloat16 "
        "opmath/addcdiv*bfloat16 cpu/scalars*bfloat16 cpu/alpha*bfloat16 trunc*bfloat16 remainders*bfloat16 "
        "special/frexp-float32",
        _RANGE,
        inputs=moderate,
        of_avx2=True,
    ),
    Limit(
        _OPENVINO,
        "divisions/int64 clamp/mixed-bounds integers/sum* integers/trace missing/einsum-int64* "
        "device/int64-* edges/isclose index/runs pow/integers",
        "An int64 has 32 bits, and integers are added up in float32.",
        _32_BITS,
        small,
    ),
    Limit(
        _OPENVINO,
        "missing/cumprod-integers integers/prod* edges/wrapping-powers",
        "The results need more than 32 bits.",
        _32_BITS,
    ),
    Limit(
        ("webgpu", *_OPENVINO, *_OPENCV),
        "interpolate/bytes",
        "Eager finds the weights of a uint8 resize in float64, so the image must have a fixed size.",
        "the weights that resize a uint8 image need float64",
    ),
    Limit(
        _OPENVINO,
        "complex/squeeze missing/covariance sizes/pieces sizes/pieces-of-bytes",
        "They need a guard, and on one thread it may not stop a run, so the export refuses.",
        "this target may not stop such a run",
    ),
    Limit(
        _OPENVINO,
        "models/loop",
        "A Scan needs a guard against a length of 0, so the loop is unrolled, and its length is fixed.",
        "Can't set the input tensor",
    ),
    Limit(_ON_WEBGPU, "edges/pool-indices", "Its MaxPool has no indices.", "The Indices output is not supported"),
    Limit(
        _OPENVINO,
        "sizes/*-follows-the-filter",
        "A convolution's weights must have a fixed shape.",
        "not implemented for op: opset1::Convolution",
    ),
    Limit(
        _OPENVINO,
        "attention/ranks",
        "Its compiler fails on attention with 3 or 5 axes.",
        "to have the same loop IDs",
        of_avx2=True,
    ),
    Limit(
        _OPENVINO,
        "linalg/cholesky-inverse",
        "Its compiler runs out of registers for this chain of elementwise ops.",
        "not enough registers",
        of_avx2=True,
    ),
    Limit(
        (*_OPENVINO, *_OPENCV),
        "linalg/solve-any-size linalg/qr-panels linalg/cholesky-panels math/logdet",
        "Its Loop cannot carry a shrinking matrix, so a matrix of dynamic size is refused at export.",
        "a matrix must have a fixed size",
    ),
    Limit(
        _OPENCV,
        "bag/results-aten* missing/mode missing/unique-consecutive-slices missing/bincount missing/histogram "
        "missing/scatter missing/index-reduce missing/segment-reduce missing/pdist rewrite/any-number-of-duplicates "
        "sizes/one-count-for-all sizes/scatter-of-a-part quick/row-extremes models/sparse",
        "Its threads could lose a scatter's updates, so the export refuses.",
        "can lose updates in a reducing scatter",
    ),
    Limit(
        _OPENCV,
        "missing/ctc missing/igamma models/keypoints",
        "It gets their Loops wrong, so the export refuses.",
        "this target gets its Loop wrong",
    ),
    Limit(
        _OPENCV,
        "histc */nonzero-static device/scatters bag/results-nonfinite bag/results-sum missing/histogram?edges "
        "missing/histogram_of_even_bins missing/histogramdd complex/gather",
        "Its scatters and GatherElements refuse these shapes.",
        r"greater than \(or equal to\) indices|GatherElements: shape mismatched",
    ),
    Limit(
        _OPENCV,
        "reduce/nothing reduce/var reduce/any reduce/any-dynamic reduce/all reduce/mse complex/prod axes/empty-sum "
        "bag/sum-any-shape bag/mean-any-shape bag/grid-mean-padding-0 linalg/svd linalg/pinv missing/group-norm "
        "missing/instance-norm sizes/no-rows sizes/kept-axis missing/cummax missing/cumprod-integers "
        "missing/polynomials complex/diagonal-scatter missing/write-diagonal gradients/largest",
        "One of its own assertions fails, mostly on an empty tensor or in a Loop.",
        r"Assertion failed|indices are outside of range|the number of elements does not match",
    ),
    Limit(
        _OPENCV,
        "index/atleast_?d options/multinomial complex/random clamp/mixed-bounds edges/shifts missing/isin "
        "missing/searchsorted missing/bucketize missing/cdist missing/einsum-int64*",
        "It lacks an op or a type that these need.",
        "cannot be loaded by the DNN engine|blob is not a numpy array|CV_64SC1",
    ),
)


def of(name, target):
    matches = (limit for limit in LIMITS if any(fnmatch.fnmatch(name, pattern) for pattern in limit.rows.split()))
    return next((limit for limit in matches if target in limit.targets), None)
