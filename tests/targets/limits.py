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
    fails_beyond: str = ""
    """What the error says for the row's own inputs. With no `inputs`, the row is expected to give any error."""

    @property
    def what_is_tested(self):
        if not self.inputs:
            return "It is refused, or fails with an error."
        inside = f"It holds for {self.inputs.__doc__[0].lower()}{self.inputs.__doc__[1:]}"
        return f"{inside} Larger ones fail the run." if self.fails_beyond else inside


def moderate(x):
    """Magnitudes from 2^-20 to 2^20, zeros, infinities and NaN."""
    if not x.is_floating_point():
        return x
    return torch.where(x.isfinite() & (x != 0), x.float().abs().clamp(2.0**-20, 2.0**20).to(x.dtype) * x.sign(), x)


def small(x):
    """Integers under 6."""
    return x.fmod(6) + (x.fmod(6) == 0) * x.sign() if x.dtype == torch.int64 else x


_ON_WEBGPU, _OPENVINO, _OPENCV = ("webgpu", "default-webgpu"), ("openvino",), ("opencv",)

LIMITS = (
    Limit(
        (*_ON_WEBGPU, *_OPENVINO, *_OPENCV),
        "opmath/*bfloat16 cpu/scalars*bfloat16 cpu/alpha*bfloat16 trunc*bfloat16 remainders*bfloat16 "
        "special/frexp-float32",
        "At the ends of float32's range, subnormals are flushed, and reciprocals and split factors overflow.",
        moderate,
    ),
    Limit(
        (*_ON_WEBGPU, *_OPENCV),
        "math/aten_sign math/aten_logit math/heaviside divisions/by-zero",
        "A subnormal counts as zero.",
        moderate,
    ),
    Limit(_OPENCV, "math/powers-of-2 half/torch.bfloat16/from-float64", "A subnormal counts as zero.", moderate),
    Limit(
        _OPENVINO,
        "divisions/int64 clamp/mixed-bounds integers/sum* integers/trace missing/einsum-int64* "
        "device/int64-* edges/isclose index/runs pow/integers",
        "An int64 has 32 bits, and integers are added up in float32.",
        small,
        fails_beyond="must stay under 2",
    ),
    Limit(
        _OPENVINO,
        "missing/cumprod-integers integers/prod* edges/wrapping-powers",
        "The results need more than 32 bits.",
    ),
    Limit(
        ("webgpu", *_OPENVINO, *_OPENCV),
        "interpolate/bytes",
        "Eager finds the weights of a uint8 resize in float64, so the image must have a fixed size.",
    ),
    Limit(_ON_WEBGPU, "edges/pool-indices", "Its MaxPool has no indices."),
    Limit(_OPENVINO, "sizes/*-follows-the-filter", "A convolution's weights must have a fixed shape."),
    Limit(_OPENVINO, "attention/ranks", "Its compiler fails on attention with 3 or 5 axes."),
    Limit(
        _OPENVINO, "linalg/cholesky-inverse", "Its compiler runs out of registers for this chain of elementwise ops."
    ),
    Limit(
        (*_OPENVINO, *_OPENCV),
        "linalg/solve-any-size linalg/qr-panels linalg/cholesky-panels math/logdet",
        "Its Loop cannot carry a shrinking matrix, so a matrix of dynamic size is refused at export.",
    ),
    Limit(_OPENVINO, "rewrite/dynamic-split", "It has no split into chunks of dynamic size."),
    Limit(
        _OPENCV,
        "bag/results-aten* missing/mode missing/unique-consecutive-slices missing/bincount missing/histogram "
        "missing/scatter missing/index-reduce missing/segment-reduce missing/pdist rewrite/any-number-of-duplicates "
        "sizes/one-count-for-all sizes/scatter-of-a-part",
        "Its threads could lose a scatter's updates, so the export refuses.",
    ),
    Limit(_OPENCV, "missing/ctc missing/igamma", "It gets their Loops wrong, so the export refuses."),
    Limit(
        _OPENCV,
        "histc */nonzero-static device/scatters bag/results-nonfinite bag/results-sum missing/histogram?edges "
        "missing/histogram_of_even_bins missing/histogramdd complex/gather",
        "Its scatters and GatherElements refuse these shapes.",
    ),
    Limit(
        _OPENCV,
        "reduce/nothing reduce/var reduce/any reduce/any-dynamic reduce/all reduce/mse complex/prod axes/empty-sum "
        "bag/sum-any-shape bag/mean-any-shape bag/grid-mean-padding-0 linalg/svd linalg/pinv missing/group-norm "
        "missing/instance-norm sizes/no-rows sizes/kept-axis missing/cummax missing/cumprod-integers "
        "missing/polynomials complex/diagonal-scatter missing/write-diagonal",
        "One of its own assertions fails, mostly on an empty tensor or in a Loop.",
    ),
    Limit(
        _OPENCV,
        "index/atleast_?d options/multinomial complex/random clamp/mixed-bounds edges/shifts missing/isin "
        "missing/searchsorted missing/bucketize missing/cdist missing/einsum-int64*",
        "It lacks an op or a type that these need.",
    ),
)


def of(name, target):
    matches = (limit for limit in LIMITS if any(fnmatch.fnmatch(name, pattern) for pattern in limit.rows.split()))
    return next((limit for limit in matches if target in limit.targets), None)
