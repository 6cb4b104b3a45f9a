"""Average pooling where the divisor is not the size of the window, and max pooling that keeps a NaN and -inf."""

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from faithful_ops.onnx.context import context, target_has, target_suffers
from faithful_ops.onnx.control_flow import choose_all
from faithful_ops.onnx.graph import INT64, const, dtype_of, emit, op, opmath, rank_of, shape_of, typed
from faithful_ops.onnx.patterns import made_by
from faithful_ops.onnx.rare_cases import holds_small_integers, is_moderate, is_worth_a_branch
from faithful_ops.onnx.sizes import arange, ints, reshape
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import Term, as_term
from faithful_ops.ops.entries import arguments_kernel, is_floating
from faithful_ops.registry import Call, Condition, kernel, per_axis

_OVERHANG = "some runtimes count what `ceil_mode` adds as padding"
_FIXES, _BOUND = f"`divisor_override` is dropped; {_OVERHANG}", "that of the sum, and two roundings"


def _has_another_divisor(axes: int) -> Condition:
    def condition(call: Call) -> bool:
        if getattr(call, "divisor_override", None) is not None:
            return True
        options = (per_axis(x, axes) for x in (call.kernel_size, call.stride or call.kernel_size, call.padding))
        ends_evenly = all(
            s == 1 or (isinstance(n, int) and (n + 2 * p - k) % s == 0)
            for n, k, s, p in zip(shape_of(call.self)[-axes:], *options, strict=True)
        )
        counts_overhang = call.ceil_mode and call.count_include_pad and not ends_evenly
        return counts_overhang and target_suffers(Fault.CEIL_POOL_COUNTS_OVERHANG)

    return condition


def _average_pool(
    x: ir.Value,
    axes: int,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    divisor: int | None,
) -> ir.Value:
    window, strides, before = (per_axis(option, axes) for option in (kernel_size, stride or kernel_size, padding))
    # Zeros make every window whole. In ceil mode the last may overhang, but must start inside the input.
    after = [min(p + s - 1, k - 1) if ceil_mode else p for k, s, p in zip(window, strides, before, strict=True)]
    dtype, unbatched = dtype_of(x), rank_of(x) == axes + 1

    def padded_mean(y: ir.Value, left: list[int], right: list[int]) -> ir.Value:
        y = op.Pad(y, [0, 0, *left, 0, 0, *right]) if any(right) else y
        return op.AveragePool(y, kernel_shape=window, strides=strides, count_include_pad=1)

    x = op.Unsqueeze(x, [0]) if unbatched else x
    if divisor is not None:
        result = op.Mul(padded_mean(x, before, after), const(math.prod(window) / divisor, dtype))
    elif any(before):
        counted = op.Expand(const(1, dtype), ints(1, 1, op.Add(op.Shape(x, start=2), [2 * p for p in before])))
        overhang = [a - p for a, p in zip(after, before, strict=True)]
        result = op.Div(padded_mean(x, before, after), padded_mean(counted, [0] * axes, overhang))
    else:
        result = op.AveragePool(x, kernel_shape=window, strides=strides, ceil_mode=1, count_include_pad=0)
    return op.Squeeze(result, [0]) if unbatched else result


@arguments_kernel("avg_pool1d", fixes=_OVERHANG, bound=_BOUND, when=_has_another_divisor(1))
def aten_avg_pool1d(
    self: ir.Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> ir.Value:
    """avg_pool1d(Tensor self, int[1] kernel_size, int[1] stride=[], int[1] padding=0, ...) -> Tensor"""
    return _average_pool(self, 1, kernel_size, stride, padding, ceil_mode, None)


@arguments_kernel("avg_pool2d", fixes=_FIXES, bound=_BOUND, when=_has_another_divisor(2))
def aten_avg_pool2d(
    self: ir.Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> ir.Value:
    """avg_pool2d(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, ...) -> Tensor"""
    return _average_pool(self, 2, kernel_size, stride, padding, ceil_mode, divisor_override)


@arguments_kernel("avg_pool3d", fixes=_FIXES, bound=_BOUND, when=_has_another_divisor(3))
def aten_avg_pool3d(
    self: ir.Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> ir.Value:
    """avg_pool3d(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, ...) -> Tensor"""
    return _average_pool(self, 3, kernel_size, stride, padding, ceil_mode, divisor_override)


def _needs_only_values(dilation: Sequence[int]) -> bool:
    """Then an AveragePool, which has no dilation, can find the windows with a NaN."""
    return per_axis(dilation, 6) == [1] * 6 and 1 not in context().results_read


def _is_not_negative(x: ir.Value) -> bool:
    return made_by(x, "Abs", "Relu", "Sigmoid", past=("Cast", "Identity")) is not None


def _pools_in_half(call: Call) -> bool:
    first_opsets = (
        context().target.half_ops.get((op_type, dtype_of(call.self)), math.inf)
        for op_type in ("MaxPool", "AveragePool", "Add", "Div", "Max", "Min", "Mul", "Sub")
    )
    return _needs_only_values(call.dilation) and max(first_opsets) <= context().opset


@kernel(
    *(f"aten::max_pool{axes}d{suffix}" for axes in (1, 2, 3) for suffix in ("", "_with_indices")),
    family="math",
    fixes="a NaN is skipped, and a window of -inf gives the lowest finite number",
    bound="exact",
    when=lambda call: is_floating(call) and target_suffers(Fault.REDUCTIONS_SKIP_NAN) and context().stock is not None,
    takes_half=_pools_in_half,
)
def aten_max_pool(
    self: ir.Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> ir.Value | list[ir.Value]:
    """max_pool2d(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, ...) -> Tensor"""
    stock, name, dtype = context().stock, context().op.name(), dtype_of(self)
    assert stock is not None
    axes = int(name.removeprefix("aten::max_pool")[0])
    options = [per_axis(option, axes) for option in (kernel_size, stride or kernel_size, padding, dilation)]
    count = 2 if name.endswith("indices") else 1

    def plain(x: ir.Value = self) -> list[ir.Value]:
        result = stock(x, *options, ceil_mode)
        return list(result) if count == 2 else [result]

    def mended() -> list[ir.Value]:
        return _mended_max_pool(self, plain, options, ceil_mode)

    if holds_small_integers(self):
        results = plain()
    # Here the mending reads the input only once, and stays in a CNN's blocked layout.
    elif not is_worth_a_branch(self) or (_is_not_negative(self) and _needs_only_values(dilation)):
        results = mended()
    else:
        read = 2 if 1 in context().results_read else 1
        is_plain = is_moderate(Term.of(self, opmath(dtype))).value
        results = choose_all("pool", is_plain, lambda: plain()[:read], lambda: mended()[:read], [dtype, INT64][:read])
        results += plain()[read:] if read < count else []
    return results if count == 2 else results[0]


def _mended_max_pool(
    self: ir.Value,
    plain: Callable[[ir.Value], list[ir.Value]],
    options: list[list[int]],
    ceil_mode: bool,
) -> list[ir.Value]:
    """The values, and the indices if `plain` gives them too."""
    window, strides, before, gaps = options
    axes, dtype, (values, *indices) = len(window), dtype_of(self), plain(self)
    unbatched = rank_of(self) == axes + 1

    def pooled(op_type: str, x: ir.Value, **more: Sequence[int] | int) -> ir.Value:
        x = op.Unsqueeze(x, [0]) if unbatched else x
        y = emit(op_type, x, kernel_shape=window, strides=strides, pads=before * 2, ceil_mode=ceil_mode, **more)
        y = y[0] if op_type == "MaxPool" else y
        return op.Squeeze(y, [0]) if unbatched else y

    halved = None if _is_not_negative(self) else Term(self) * 0.5
    if _needs_only_values(gaps) and target_has("AveragePool", dtype):
        if halved is None:
            # Unlike IsNaN, these ops suit a CNN's blocked layout.
            values = op.Sub(values, op.Min(pooled("AveragePool", self, count_include_pad=1), const(0, dtype)))
        else:
            # The mean of these is NaN for a window with a NaN, 0 for one of only -inf, and else over 1.
            lifted = (halved + float(dtype.max)).apply("Max", 0).value
            values = op.Div(values, op.Min(pooled("AveragePool", lifted, count_include_pad=1), const(1, dtype)))
        return [values, *indices]
    if halved is not None:
        # A pool starts from the lowest finite number, and takes no item that is not above it. These all are.
        raised = typed(halved.apply("Max", -0.75 * float(dtype.max)).value, dtype, self.shape)
        again = plain(raised)
        halves = as_term(again[0], dtype)
        is_lowest = op.LessOrEqual(halves.value, const(-0.5 * float(dtype.max), dtype))
        values = as_term(values, dtype).unless(is_lowest, halves * 2).value
        indices = [op.Where(is_lowest, again[1], x) for x in indices]
    marks = op.Cast(op.IsNaN(self), to=dtype)
    if indices:
        # Eager gives the index of the window's last NaN. Marks count from 1, and are exact in a plane of 2^24 items.
        plane = op.Shape(self, start=-axes)
        places = op.Add(arange(op.ReduceProd(plane)), const(1))
        marks = op.Mul(marks, op.Cast(reshape(places, plane), to=dtype))
    last = pooled("MaxPool", marks, dilations=gaps)
    has_nan = op.Greater(last, const(0, dtype))
    values = op.Where(has_nan, const(math.nan, dtype), values)
    return [values, *(op.Where(has_nan, op.Sub(op.Cast(last, to=INT64), const(1)), x) for x in indices)]
