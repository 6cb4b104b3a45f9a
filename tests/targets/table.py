"""A row of tests/cases, exported for a target and judged on that target's runtime."""

import dataclasses
import functools
import os
import random
import re
import warnings
from pathlib import Path
from unittest import mock

import onnx
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from faithful_ops.diagnose import runtime
from faithful_ops.onnx.graph import DOUBLE
from faithful_ops.targets import TARGETS
from tests.harness import (
    CUDA,
    NO_SPINNING,
    absent,
    as_outputs,
    assert_matches,
    assert_stays_on_cuda,
    export,
    exported,
    in_dtype,
    nodes,
    right_value,
)
from tests.placement import Placer
from tests.targets import arm, limits, opencv
from tests.targets.cuda_model import cuda_model, has_models_products
from tests.targets.drafts import from_draft, keeping_draft

OWN_FUNCTIONS = 1e-5
"""WebGPU's and OpenVINO's Exp, Sin, Erf and Div are their own. A shader's exp(x) may be off by 3 + 2|x| ULP."""
_ONE_THREAD = {"threads": 1, "config": NO_SPINNING}
_TINY = torch.finfo(torch.float32).tiny


@functools.lru_cache(maxsize=4)
def exported_for(case, target):
    if (model := from_draft(case, target)) is None:
        with keeping_draft(case, target), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The model has float64")
            model = export(case.fn, case.args, case.dynamic, **case.options | {"target": target})
    onnx.checker.check_model(model, full_check=True)
    return model


@functools.cache
def _why_absent(target):
    try:
        runtime.require(runtime.provider_name(target))
    except Exception as error:
        return f"no {target} to run on: {error}"
    return None


def need(target):
    if reason := _why_absent(target):
        absent(target, reason)


def has_float64(case):
    weights = list(case.fn.parameters()) if isinstance(case.fn, torch.nn.Module) else []
    tensors = [*tree_leaves(case.args), *weights, *as_outputs(right_value(case, case.args))]
    return any(isinstance(x, torch.Tensor) and x.dtype.to_real() == torch.float64 for x in tensors)


@functools.lru_cache(maxsize=1)
def without_float64(case):
    """A row that takes both float32 and float64 inputs is run with all of them in float32. None for a float64 row."""
    if not has_float64(case):
        return case
    is_mixed = any(getattr(x, "dtype", None) == torch.float32 for x in tree_leaves(case.args)) and not case.more
    twin = in_dtype(case, torch.float32) if is_mixed else None
    return None if twin is None or has_float64(twin) else twin


def float64_in(model):
    constants = [tensor.name for tensor in model.graph.initializer if tensor.data_type == DOUBLE]
    attributes = ((node.name, attribute) for node in nodes(model.graph) for attribute in node.attribute)
    return constants + [name for name, x in attributes if DOUBLE in (x.t.data_type, x.name == "to" and x.i)]


def _flushed(x):
    """Neither runtime keeps the sign of a zero, and WebGPU takes a subnormal float32 for zero."""
    return torch.where(x.float().abs() < _TINY, 0, x) if x.is_floating_point() else x


def assert_close_to_eager(got, want, tol):
    """Half types and integers keep the row's own bound, since their last bit is far above a float32's."""
    want = as_outputs(want)
    assert len(got) == len(want)
    for x, right in zip(got, want, strict=True):
        own = max(tol, OWN_FUNCTIONS) if right.dtype == torch.float32 else tol
        assert_matches([_flushed(x)], _flushed(right), own)


def _with_subnormals_flushed(case, args):
    assert torch.set_flush_denormal(True)
    try:
        return right_value(case, args)
    finally:
        torch.set_flush_denormal(False)


def _within_its_limit(case, runtime_name, load):
    """A row gives eager's values, unless it has a limit. Then it must do what the limit says, and must need it."""
    limit = limits.of(case.name, runtime_name)

    def holds(run, inputs=lambda x: x, judge=right_value):
        for args in (case.args, *case.more):
            args = tree_map_only(torch.Tensor, inputs, args)
            assert_close_to_eager(run(tree_leaves(args)), judge(case, args), case.tol)

    if limit is None:
        return holds(load())
    run = load() if limit.flushed or limit.inputs else None
    if limit.flushed:
        holds(run, judge=_with_subnormals_flushed)
    elif limit.inputs:
        holds(run, limit.inputs)
    try:
        holds(run or load())
    except Exception as error:
        if isinstance(error, AssertionError) == bool(limit.error) or not re.search(limit.error, str(error)):
            raise
    else:
        is_sure = not limit.of_avx2 or torch.backends.cpu.get_cpu_capability() == "AVX2"
        assert not is_sure, "the row holds, so its limit can go"


def check_executed(case, target):
    if random.Random(f"{case.name} {target}").random() >= float(os.environ.get("FAITHFUL_OPS_TARGET_SHARE", 1)):
        pytest.skip("it is not in the seeded share of the rows that FAITHFUL_OPS_TARGET_SHARE asks for")
    if target != "opencv":
        need(target)
    if (case := without_float64(case)) is None:
        pytest.skip(f"{target} has no float64")

    def load():
        model = exported_for(case, target)
        assert not float64_in(model)
        return opencv.runner(model) if target == "opencv" else runtime.Runner(model, target, **_ONE_THREAD)

    _within_its_limit(case, target, load)


def for_cuda_but_cpu_eager(case):
    """The file for CUDA without CUDA eager's own rules, so that CPU eager can judge it."""
    with mock.patch.dict(TARGETS, modelled=dataclasses.replace(TARGETS["cuda"], eager_on_gpu=False)):
        return exported_for(case, "modelled")


def default_file(case):
    return exported_for(case, "cpu") if "target" in case.options else exported(case)


def _holds(run, case):
    for args in (case.args, *case.more):
        assert_matches(run(tree_leaves(args)), right_value(case, args), case.tol)


def check_in_model(case):
    _holds(cuda_model(for_cuda_but_cpu_eager(case), spare_models_products=True), case)


def check_default_in_model(case):
    _holds(cuda_model(default_file(case), spare_models_products=True), case)


def check_default_on_webgpu(case):
    """What WebGPU lacks, float64 too, runs on the CPU provider."""
    need("webgpu")
    model = default_file(case)
    _within_its_limit(case, "default-webgpu", lambda: runtime.Runner(model, "webgpu", **_ONE_THREAD))


def check_on_arm(case):
    if not arm.is_chosen(case):
        pytest.skip("it is not in the seeded slice; `python -m tests.commands.arm` runs every row")
    _holds(arm.runner(default_file(case)), case)


def check_on_cuda(case):
    """The file for CUDA, on the provider with its default settings. The model's own products may then use TF32."""
    need("cuda")
    model = exported_for(case, "cuda") if torch.cuda.is_available() else for_cuda_but_cpu_eager(case)
    if torch.cuda.is_available() and case.name.startswith("opmath/pow"):
        case = dataclasses.replace(case, expect=None)  # CUDA eager rounds a cube twice, where the row expects once.
    assert_stays_on_cuda(model, case.name)
    for optimize in (True, False):
        run = runtime.Runner(model, CUDA, optimize=optimize, default_settings=not has_models_products(model))
        for args in (case.args, *case.more):
            assert_matches(run(tree_leaves(args)), right_value(case, args, CUDA), case.tol)


def check_default_on_cuda(case):
    """The default file follows CPU eager, on the provider's default settings too."""
    need("cuda")
    model = default_file(case)
    _holds(runtime.Runner(model, CUDA, default_settings=not has_models_products(model)), case)


@functools.cache
def _placer():
    wheel = os.environ.get("FAITHFUL_OPS_GPU_WHEEL")
    return Placer(Path(wheel)) if wheel else None


def check_placement(case):
    """The default file and the file for CUDA, loaded by the real provider against do-nothing libraries."""
    if (placer := _placer()) is None:
        pytest.skip("FAITHFUL_OPS_GPU_WHEEL does not name a folder with onnxruntime-gpu")
    for target, model in (("cpu", exported(case)), ("cuda", exported_for(case, "cuda"))):
        assert not (problem := placer.problem(case.name, model)), f"for target {target}: {problem}"


CHECKS = {
    "cuda": check_on_cuda,
    "default-cuda": check_default_on_cuda,
    "cuda-model": check_in_model,
    "default-cuda-model": check_default_in_model,
    "cuda-placement": check_placement,
    "webgpu": functools.partial(check_executed, target="webgpu"),
    "opencv": functools.partial(check_executed, target="opencv"),
    "default-webgpu": check_default_on_webgpu,
    "default-arm": check_on_arm,
    "openvino": functools.partial(check_executed, target="openvino"),
}
