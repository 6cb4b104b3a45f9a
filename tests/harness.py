"""Export a function, run the file, and compare it with eager."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np
import onnx
import onnx.reference
import pytest
import torch
from onnx.reference.ops.op_gemm import Gemm_7
from torch.utils._pytree import tree_leaves, tree_map_only

import faithful_ops
from faithful_ops import finishing
from faithful_ops.diagnose.runtime import CPU, CUDA, Runner
from faithful_ops.onnx.probes import PROBE
from tests.placement import behind_a_layer, misplaced
from tests.targets.drafts import keeping_draft
from tests.versions import old_evaluator_may_fail
from tools.cuda_assignments import nodes_on_cpu

ANY = torch.export.Dim.DYNAMIC
REFERENCE = "onnx.reference"
USED = "tests.functions"
NO_SPINNING = {"session.intra_op.allow_spinning": "0"}  # the tests use more threads than CI has cores
# Unit roundoff: one rounding moves a value by at most this share of itself.
U = {torch.float64: 2.0**-53, torch.float32: 2.0**-24, torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}


@dataclass(eq=False)
class Case:
    """One row of the table in tests/cases."""

    name: str
    kernel: str | None
    """The name of the catalogue's function that the export must use, if any."""
    fn: Callable
    args: tuple
    tol: float = 0.0
    """The relative L2 error allowed. Zero asks for equal bits, with any NaN equal to any other."""
    expect: Callable | None = None
    """The right value, where that is not eager `fn`."""
    dynamic: tuple | None = None
    more: list[tuple] = field(default_factory=list)
    """Further inputs for the same file."""
    options: dict = field(default_factory=dict)
    forbid: tuple[str, ...] = ()
    """ONNX op types that the graph must not hold."""


class Call(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn
        self.training = False

    def forward(self, *args):
        return self.fn(*args)


def absent(name, reason):
    """Skip the test, unless the environment says that this runtime must be there."""
    (pytest.fail if name in os.environ.get("FAITHFUL_OPS_REQUIRE", "").split(",") else pytest.skip)(reason)


def _converted(dtype, tree):
    def convert(t):
        return t.to(dtype.to_complex()) if t.is_complex() else t.to(dtype) if t.is_floating_point() else t

    return tree_map_only(torch.Tensor, convert, tree)


def computed_in(dtype, fn):
    """The oracle that runs `fn` in a wider type, and rounds once to the type of its first floating input."""

    def oracle(*args):
        first = next(t for t in tree_leaves(args) if t.is_floating_point() or t.is_complex())
        wide = copy.deepcopy(fn).to(first.device, dtype) if isinstance(fn, torch.nn.Module) else fn
        return _converted(first.dtype.to_real(), wide(*_converted(dtype, args)))

    return oracle


def in_dtype(case, dtype):
    """The case with its floating inputs and parameters converted, or None if eager does not take them."""
    fn = copy.deepcopy(case.fn).to(dtype) if isinstance(case.fn, torch.nn.Module) else case.fn
    try:
        # bfloat16 has no complex twin, and float16's is experimental.
        if dtype.itemsize == 2 and any(t.is_complex() for t in tree_leaves(case.args)):
            return None
        args = _converted(dtype, case.args)
        with torch.no_grad():
            fn(*tree_map_only(torch.Tensor, torch.clone, args))
    except (RuntimeError, TypeError, AssertionError, AttributeError):  # The last is an op of an absent library.
        return None
    return replace(case, fn=fn, args=args)


def accurate(name, kernel, fn, *args, tol=1e-6, **rest):
    """A case that is judged against float64."""
    return Case(name, kernel, fn, args, tol, computed_in(torch.float64, fn), **rest)


def exact(name, kernel, fn, *args, **rest):
    """A case that must give eager's bits."""
    return Case(name, kernel, fn, args, **rest)


def rounded_once(name, kernel, fn, *args, **rest):
    """A half-precision case that must give the bits of float32 eager, rounded once."""
    return Case(name, kernel, fn, args, expect=computed_in(torch.float32, fn), **rest)


def export(fn, args, dynamic=None, stock=False, optimize=True, opset=None, **options):
    with contextlib.nullcontext() if stock else faithful_ops.register(**options):
        return torch.onnx.export(
            Call(fn),
            tuple(tree_map_only(torch.Tensor, torch.clone, args)),
            dynamic_shapes=dynamic and (dynamic,),
            dynamo=True,
            verbose=False,
            optimize=optimize,
            opset_version=opset,
        ).model_proto


@contextlib.contextmanager
def _noting_entries():
    """Gives a list that fills with the catalogue's entries that the export in the block applies."""
    entries, finish = [], finishing.finish

    def note(result, *args):
        entries.extend(entry for _, entry in result.exported_program.translating.translator.applied)
        finish(result, *args)

    with mock.patch.object(finishing, "finish", note):
        yield entries


@functools.lru_cache(maxsize=4)
def exported(case):
    with _noting_entries() as entries, keeping_draft(case, case.options.get("target", "cpu")):
        model = export(case.fn, case.args, case.dynamic, **case.options)
    model.metadata_props.add(key=USED, value=",".join(sorted({entry.function.__name__ for entry in entries})))
    onnx.checker.check_model(model, full_check=True)
    return model


def nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes(attribute.g)


def usual_nodes(graph):
    """Those that the CPU provider can reach on good input: all but the probes, and what they or bad data lead to."""
    for node in graph.node:
        bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        bodies = [body for body in bodies if not body.name.startswith(("redone", "rounds_then", "bag_spoiled"))]
        if PROBE not in metadata(node) and (bodies or node.op_type != "Loop"):
            yield node
            yield from (inner for body in bodies for inner in usual_nodes(body))


def op_types(model):
    return {node.op_type for node in nodes(model.graph)}


def metadata(model):
    return {entry.key: entry.value for entry in model.metadata_props}


def kernels_used(model):
    """The catalogue's functions that ran for a model from `exported`. Its ops do not tell: one can have several."""
    return set(metadata(model)[USED].split(","))


def as_outputs(result):
    """Eager's result, in the form that the file gives: flat, with complex tensors as pairs."""
    tensors = [torch.as_tensor(t).detach().cpu().resolve_conj().resolve_neg() for t in tree_leaves(result)]
    return [torch.view_as_real(t) if t.is_complex() else t for t in tensors]


class Gemm(Gemm_7):
    """NumPy rounds a float16 product before it adds the bias. Runtimes add in float32."""

    op_domain = ""

    def _run(self, *inputs, **attributes):
        wide = (x.astype("f4") if x is not None and x.dtype == "f2" else x for x in inputs)
        return (super()._run(*wide, **attributes)[0].astype(inputs[0].dtype),)


def reference_runner(model, own_ops=(Gemm,)):
    evaluator = onnx.reference.ReferenceEvaluator(model, new_ops=list(own_ops))
    bfloat16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)

    def to_array(t):
        return t.float().numpy().astype(bfloat16) if t.dtype == torch.bfloat16 else t.numpy()

    def to_tensor(a):
        return torch.tensor(a.astype("f4")).bfloat16() if a.dtype == bfloat16 else torch.tensor(a.copy())

    def run(inputs):
        for port, x in zip(model.graph.input, as_outputs(inputs), strict=True):
            sizes = zip(port.type.tensor_type.shape.dim, x.shape, strict=False)
            if any(size.HasField("dim_value") and size.dim_value != given for size, given in sizes):
                raise ValueError(f"{port.name} has another size than the file declares")  # as a runtime does
        with np.errstate(all="ignore"), old_evaluator_may_fail():
            feeds = dict(zip(evaluator.input_names, map(to_array, as_outputs(inputs)), strict=True))
            return [to_tensor(a) for a in evaluator.run(None, feeds)]

    return run


def assert_stays_on_cuda(model, name):
    model = behind_a_layer(model)
    on_cpu = nodes_on_cpu(model.SerializeToString())
    assert not isinstance(on_cpu, str), on_cpu
    assert not misplaced(name, model, on_cpu)


def runners(model, provider=CPU, name=""):
    """The model, loaded with ONNX Runtime's optimisations on and off."""
    if provider == REFERENCE:
        return [reference_runner(model)]
    if provider == CUDA:
        assert_stays_on_cuda(model, name)
    return [Runner(model, provider, optimize=optimize, threads=4, config=NO_SPINNING) for optimize in (True, False)]


def relative_error(got, want):
    """Relative L2 error over the finite values, or infinity if the others are not the same."""
    got, want = torch.as_tensor(got).double(), want.double()
    finite = want.isfinite()
    if not torch.allclose(got[~finite], want[~finite], equal_nan=True) or not got[finite].isfinite().all():
        return float("inf")
    scale = want[finite].abs().max().item() if want[finite].any() else 1.0
    return ((got[finite] - want[finite]) / scale).norm().item() / ((want[finite] / scale).norm().item() or 1.0)


def differing(got, want):
    """Where two tensors' bits differ, with any NaN equal to any other."""
    if not want.is_floating_point():
        return got != want
    return ~(((got == want) & (got.signbit() == want.signbit())) | (got.isnan() & want.isnan()))


def assert_matches(got, want, tol=0.0):
    want = as_outputs(want)
    assert [(t.dtype, t.shape) for t in got] == [(t.dtype, t.shape) for t in want]
    for index, (g, w) in enumerate(zip(got, want, strict=True)):
        if tol and w.is_floating_point():
            assert (error := relative_error(g, w)) <= tol, f"output {index}: error {error:.1e}, allowed {tol:.1e}"
        else:
            bad = differing(g, w)
            assert not bad.any(), f"output {index}: {bad.sum()} differ, first {g[bad][:4]} for {w[bad][:4]}"


def eager_on(device, case, args):
    oracle = case.expect or case.fn
    oracle = copy.deepcopy(oracle).to(device) if isinstance(oracle, torch.nn.Module) else oracle
    with torch.no_grad(), torch.device(device):
        return oracle(*tree_map_only(torch.Tensor, lambda t: t.to(device, copy=True), args))


def right_value(case, args, provider=CPU):
    """On CUDA the oracle is CUDA eager, if torch has the op there and the case is not about the CPU's own rules."""
    if provider == CUDA and torch.cuda.is_available() and case.options.get("reference") != "cpu":
        try:
            return eager_on("cuda", case, args)
        except RuntimeError as error:
            # As for integer products and uint8 images.
            if "not implemented for" not in str(error):
                raise
    return eager_on("cpu", case, args)


def check(case, provider=CPU, model=None):
    model = model or exported(case)
    for run in runners(model, provider, case.name):
        for args in (case.args, *case.more):
            assert_matches(run(tree_leaves(args)), right_value(case, args, provider), case.tol)
    assert not (found := op_types(model) & set(case.forbid)), f"the graph holds {sorted(found)}"
