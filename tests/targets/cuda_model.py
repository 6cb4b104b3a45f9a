"""A model of the CUDA provider with its default settings, on `onnx.reference`. It is not a CUDA result.

A half-precision node computes in float32 and rounds once, unless `DEPARTURES` has a rule for its op. Each rule is read
from the provider's source, in the file that its docstring names under `onnxruntime/core/providers/cuda/`.
"""

import re

import numpy as np
import onnx
import torch
from onnx.reference import ops
from onnx.reference.op_run import OpRun

from faithful_ops.frontend.lowering.recorder import ORIGIN
from faithful_ops.onnx.marks import PRODUCT_MARK
from tests.harness import nodes, reference_runner

BFLOAT16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
HALVES = (np.float16, BFLOAT16)
# NumPy would round inside these, where a CUDA kernel keeps float32.
_OF_SEVERAL_STEPS = (
    "AveragePool", "InstanceNormalization", "LayerNormalization", "LogSoftmax", "ReduceL1", "ReduceL2",
    "ReduceMean", "ReduceSum", "Sigmoid", "Softmax", "Softplus",
)  # fmt: skip
DEPARTURES = {}
"""For an op, `rule(plain, *inputs, **attributes)`. `plain` gives the first result as ONNX defines it."""


def departs(*op_types):
    return lambda rule: DEPARTURES.update(dict.fromkeys(op_types, rule)) or rule


def in_tf32(x):
    """float32 with 11 significant bits, rounded to nearest."""
    if x.dtype != np.float32:
        return x
    bits = (np.ascontiguousarray(x).view(np.uint32) + np.uint32(1 << 12)) >> 13 << 13
    return np.where(np.isfinite(x), bits.view(np.float32).reshape(x.shape), x)


_PRODUCT_OPS = re.compile(r"mm|matmul|mv|dot|linear\b|conv|einsum|attention|lstm|gru|rnn|matrix_power|recurr")


def is_models_product(node):
    """Whether the model itself asked for this product. TF32 in those is the user's choice."""
    notes = {entry.key: entry.value for entry in node.metadata_props}
    called = notes.get(ORIGIN) or notes.get("namespace", "").rpartition(": ")[2]
    return node.op_type in PRODUCTS and PRODUCT_MARK not in notes and bool(_PRODUCT_OPS.search(called))


def has_models_products(model):
    return any(map(is_models_product, nodes(model.graph)))


class Gelu(OpRun):
    """tensor/gelu_impl.cu: in bfloat16, the normal distribution is rounded before the product."""

    op_domain = ""

    def _run(self, x, approximate="none"):
        wide = torch.tensor(x if x.dtype == np.float64 else x.astype(np.float32))
        if x.dtype == BFLOAT16 and approximate == "none":
            return (x * torch.special.ndtr(wide).numpy().astype(x.dtype),)
        return (torch.nn.functional.gelu(wide, approximate=approximate).numpy().astype(x.dtype),)


@departs("Gemm")
def _rounds_its_factors(plain, a, b, c=None, *, alpha, beta, **attributes):
    """math/gemm.cc"""
    alpha, beta = (float(np.array(x).astype(a.dtype)) for x in (alpha, beta))
    return plain(a, b, c, alpha=alpha, beta=beta, **attributes)


@departs("Conv", "ConvTranspose")
def _adds_its_bias_after_rounding(plain, x, weight, bias=None, **attributes):
    """nn/conv.cc"""
    y = plain(x, weight, **attributes)
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


@departs("ReduceMean")
def _rounds_the_sum_and_the_count(plain, x, *axes, **attributes):
    """reduction/reduction_ops.cc"""
    if x.dtype not in HALVES:
        return plain(x, *axes, **attributes)
    mean = plain(x.astype("f8"), *axes, **attributes)
    count = np.array(x.size / max(mean.size, 1))
    return np.asarray(mean * count).astype(x.dtype) / count.astype(x.dtype)


@departs("ReduceMax", "ReduceMin", "ReduceSum")
def _takes_integers_through_float64(plain, x, *axes, **attributes):
    """reduction/reduction_ops.cc: the way back saturates."""
    if x.dtype.kind != "i" or not x.size:
        return plain(x, *axes, **attributes)
    wide, limits = plain(x.astype("f8"), *axes, **attributes), np.iinfo(x.dtype)
    return np.where(wide >= limits.max, x.dtype.type(limits.max), np.maximum(wide, limits.min).astype(x.dtype))


@departs("ArgMax", "ArgMin")
def _skips_a_later_nan(plain, x, *, axis, **attributes):
    """reduction/reduction_functions.cu"""
    first = np.take(x, [0], axis)
    return plain(np.where((x != x) | (first != first), first, x) if x.size else x, axis=axis, **attributes)


@departs("InstanceNormalization")
def _keeps_half_statistics(plain, x, scale, bias, *, epsilon):
    """nn/instance_norm_impl.cu: for a batch."""
    if x.dtype != np.float16 or len(x) == 1:
        return plain(x, scale, bias, epsilon=epsilon)
    axes = tuple(range(2, x.ndim))
    mean, variance = (moment(x.astype("f8"), axes, keepdims=True).astype("f2") for moment in (np.mean, np.var))
    scale, bias = (y.reshape(-1, *[1] * len(axes)) for y in (scale, bias))
    return scale * (x - mean) / np.sqrt(variance + np.float16(epsilon)) + bias


@departs("Softmax")
def _takes_narrow_exponentials(plain, x, *, axis):
    """math/softmax_warpwise_impl.cuh. The half form needs 8,192 rows too, which the model does not ask."""
    is_narrowed = x.shape[axis] <= 512 if x.dtype == np.float64 else x.dtype in HALVES and 1024 < x.shape[axis] <= 2048
    if not is_narrowed or not x.size:
        return plain(x, axis=axis)
    powers = np.exp((x - x.max(axis, keepdims=True)).astype("f4"))
    return (powers / powers.sum(axis, "f8", keepdims=True)).astype(x.dtype)


@departs("LogSoftmax")
def _adds_the_peak_first(plain, x, *, axis):
    """math/softmax_warpwise_impl.cuh"""
    if x.dtype == np.float64 or x.shape[axis] > 1024 or not x.size:
        return plain(x, axis=axis)
    wide = x.astype("f4")
    peak = wide.max(axis, keepdims=True)
    return (wide - (peak + np.log(np.exp(wide - peak).sum(axis, keepdims=True)))).astype(x.dtype)


@departs("Clip")
def _has_finite_bounds(plain, x, low=None, high=None):
    """math/clip.cc"""
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    return plain(x, *(np.array(end, x.dtype) if y is None else y for y, end in ((low, limits.min), (high, limits.max))))


@departs("Reshape")
def _takes_only_minus_one(plain, x, shape, **attributes):
    """As ONNX says. NumPy takes any negative size for the unknown one."""
    if (shape < -1).any():
        raise ValueError("a size cannot be less than -1")
    return plain(x, shape, **attributes)


@departs("Sign")
def _gives_zero_for_nan(plain, x):
    """cu_inc/common.cuh"""
    return np.where(x != x, np.zeros_like(x), plain(x))


@departs("Gather")
def _gives_zeros_out_of_range(plain, x, indices, *, axis):
    """tensor/gather_impl.cu"""
    length = x.shape[axis]
    if (inside := (indices >= -length) & (indices < length)).all():
        return plain(x, indices, axis=axis)
    ends = [(0, k == axis % x.ndim) for k in range(x.ndim)]
    return plain(np.pad(x, np.array(ends, int)), np.where(inside, indices % max(length, 1), length), axis=axis)


@departs("ScatterElements")
def _hangs_on_nan(plain, x, indices, updates, *, axis, reduction):
    """atomic/common.cuh. A product can make its own NaN, and a max or a min drops one among its updates."""
    if reduction not in ("max", "min", "mul") or x.dtype.kind != "f":
        return plain(x, indices, updates, axis=axis, reduction=reduction)
    result = x.copy()
    for place, index in np.ndenumerate(indices):
        cell = (*place[: axis % x.ndim], index, *place[axis % x.ndim + 1 :])
        if np.isnan(result[cell]):
            raise TimeoutError("an atomic update of a NaN never ends")
        result[cell] = {"max": np.fmax, "min": np.fmin, "mul": np.multiply}[reduction](result[cell], updates[place])
    return result


def faulty_top_k(x, k, axis, largest):
    """Pads with the end of the finite range, takes a NaN for 0, and puts equal items in reverse."""
    x = np.moveaxis(x, axis, -1)
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    x = np.concatenate([x, np.full_like(x, limits.min if largest else limits.max)], -1)
    keys = np.where(x != x, 0, -x if largest and x.dtype.kind == "f" else ~x if largest else x)
    order = (x.shape[-1] - 1 - np.argsort(keys[..., ::-1], kind="stable"))[..., : k.item()]
    return tuple(np.moveaxis(y, -1, axis) for y in (np.take_along_axis(x, order, -1), order))


class TopK(ops.load_op("", "TopK", 18)):
    """math/topk_impl.cuh. The model keeps the order of equal items on a short axis, unless the padding can win."""

    op_domain = ""

    def _run(self, x, k, axis=-1, largest=1, sorted=1):
        is_plain = x.dtype.kind != "f" or (np.abs(x) < np.finfo(x.dtype).max).all()
        if x.dtype == BFLOAT16 or (is_plain and not 256 < x.shape[axis] <= 4096):
            return super()._run(x, k, axis=axis, largest=largest, sorted=sorted)
        return faulty_top_k(x, k, axis, largest)


def _as_on_cuda(name, opset, spare_models_products):
    base = ops.load_op("", name, opset)

    def run(self, *inputs, **attributes):
        others, given = [], bool(attributes)
        attributes = attributes or ({"axis": self.axis} if name.endswith("Softmax") else {})

        def plain(*inputs, **attributes):
            dtype = inputs[0].dtype
            if is_half := dtype in HALVES and name in (*PRODUCTS, *_OF_SEVERAL_STEPS):
                inputs = (x.astype(np.float32) if x is not None and x.dtype == dtype else x for x in inputs)
            # Some of these ops take no attributes here, and read their own.
            result, *others[:] = base._run(self, *inputs, **(attributes if given else {}))
            return np.asarray(result).astype(dtype) if is_half else np.asarray(result)

        if name in PRODUCTS and not (spare_models_products and is_models_product(self.onnx_node)):
            inputs = (*map(in_tf32, inputs[:2]), *inputs[2:])
        rule = DEPARTURES.get(name, lambda plain, *inputs, **attributes: plain(*inputs, **attributes))
        return (np.asarray(rule(plain, *inputs, **attributes)), *others)

    return type(name, (base,), {"op_domain": "", "op_schema": onnx.defs.get_schema(name, opset), "_run": run})


def cuda_model(model, spare_models_products=False, own_ops=()):
    """A function from the model's inputs to its outputs, as torch tensors."""
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    names = [name for name in {*PRODUCTS, *_OF_SEVERAL_STEPS, *DEPARTURES} if onnx.defs.has(name, opset)]
    departing = [Gelu, TopK, *(_as_on_cuda(name, opset, spare_models_products) for name in names)]
    return reference_runner(model, list({op.__name__: op for op in (*departing, *own_ops)}.values()))
