"""Each record's reproducer, on its runtime. `onnx.reference` is the judge, and an error counts as a result.

If `test_the_fault_is_still_there` fails on a new version, the fault is gone: close the record's range of versions, or
delete the record once no supported version has the fault.
"""

import functools
import importlib.metadata
import re
import sys
import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from onnx.reference import ops
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.onnx_model import OnnxModel
from packaging.specifiers import SpecifierSet

from faithful_ops.diagnose.runtime import CUDA, Runner
from faithful_ops.onnx.context import Context, using
from faithful_ops.onnx.graph import TORCH_TYPES
from faithful_ops.onnx.names import name_values
from faithful_ops.onnx.target import Fault
from faithful_ops.passes import PASSES
from faithful_ops.targets import RUNTIMES, TARGETS
from faithful_ops.targets.cuda import kernel_table
from faithful_ops.targets.workaround import Step
from tests.harness import reference_runner, relative_error
from tests.targets import arm, opencv
from tests.targets.cuda_model import cuda_model
from tests.targets.remote import Remote
from tests.targets.table import need

HEADER = '<ir_version: 9, opset_import: ["": 18]> g'
TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-12}
RECORDS = {runtime.TARGET.name: runtime.WORKAROUNDS for runtime in RUNTIMES}
PACKAGES = {"webgpu": "onnxruntime-ep-webgpu", "openvino": "openvino"}


def parsed(record):
    """The reproducer as a model, and its inputs."""
    text = record.reproducer
    proto = onnx.parser.parse_model(text if text.startswith("<") else HEADER + text)
    model, inputs = ir.from_proto(proto), []
    for seed, x in enumerate(model.graph.inputs):
        if x.const_value is None:
            inputs.append(torch.randn(x.shape.numpy(), generator=torch.manual_seed(seed)).to(TORCH_TYPES[x.dtype]))
        else:
            inputs.append(torch.tensor(model.graph.initializers.pop(x.name).const_value.numpy()))
            x.const_value = None
    for node in model.graph:
        node.metadata_props["namespace"] = node.name or ""
    for x in model.graph.initializers.values():
        x.metadata_props["pkg.torch.onnx.original_node_name"] = x.name
    return onnx.shape_inference.infer_shapes(ir.to_proto(model), strict_mode=True), inputs


def right_result(model, inputs):
    given = [torch.tensor(onnx.numpy_helper.to_array(x)) for x in model.graph.initializer if x.name == "right"]
    return given or outcome(reference_runner, model, inputs)


def rewritten(record, runtime, model):
    """By the record's rewrite. A formula may use the ops of those after it, so they run too."""
    model, records = ir.from_proto(model), RECORDS[runtime]
    later = [x for x in records[records.index(record) + 1 :] if x.step == record.step == Step.FORMULAS]
    with using(Context(target=TARGETS[record.also if runtime in record.but else runtime])):
        for x in (record, *later):
            x.remedy(model)
    name_values(model)
    return ir.to_proto(model)


@functools.cache
def _remote(runtime):
    return Remote([sys.executable], runtime)


def on_cpu(model):
    """In a process of its own, since some reproducers crash it."""
    return _remote("onnxruntime").runner(model)


def in_float16(model, is_saved=False):
    converted = OnnxModel(onnx.load_from_string(model.SerializeToString()))
    converted.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True, node_block_list=["spared"])
    converted.prune_graph()
    if is_saved:  # The converter then sorts the nodes.
        converted.topological_sort()
        onnx.checker.check_model(converted.model)
    return on_cpu(converted.model)


def quantized(model):
    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(onnx.load_from_string(model.SerializeToString()), path := Path(folder, "model.onnx"))
        return on_cpu(onnx.load(path))


class Slice(ops.load_op("", "Slice", 18)):
    """Modelled: past 8 axes, the result is not written."""

    op_domain = ""

    def _run(self, x, *bounds):
        (y,) = super()._run(x, *bounds)
        return (y * (x.ndim <= 8),)


class ReduceSum(ops.load_op("", "ReduceSum", 18)):
    """Modelled: reduction/reduction_ops.cc drops no empty axis."""

    op_domain = ""

    def _run(self, x, axes, **attributes):
        if not attributes["keepdims"] and not all(x.shape[axis] for axis in axes):
            raise ValueError("an empty axis must be kept")
        return super()._run(x, axes, **attributes)


LOADERS = {
    "cpu": on_cpu,
    "arm64": arm.runner,
    "float16": in_float16,
    "saved-float16": functools.partial(in_float16, is_saved=True),
    "quantizer": quantized,
    "cuda": lambda model: Runner(model, CUDA, default_settings=True),
    "cuda-model": lambda model: cuda_model(model, own_ops=(Slice, ReduceSum)),
    "webgpu": lambda model: Runner(model, "webgpu"),
    "openvino": lambda model: Runner(model, "openvino", threads=1),
    "avx2": lambda model: Runner(model, "openvino", threads=1),
    "one-thread": lambda model: _remote("one_openvino_thread").runner(model),
    "opencv": opencv.runner,
}


def installed_version(runtime, place):
    if place == "cuda-model":
        return kernel_table.VERSION
    if place == "arm64":
        return arm.version()
    if runtime == "opencv":
        return opencv.version()
    need(runtime)
    return importlib.metadata.version(PACKAGES[runtime]) if runtime in PACKAGES else onnxruntime.__version__


def outcome(load, model, inputs):
    try:
        return load(model)(inputs)
    except Exception as error:
        return error


def agree(got, want):
    if isinstance(got, Exception) or isinstance(want, Exception):
        return isinstance(got, Exception) and isinstance(want, Exception)
    return all(
        x.shape == y.shape and (relative_error(x, y) <= TOLERANCE[y.dtype] if y.dtype in TOLERANCE else x.equal(y))
        for x, y in zip(got, want, strict=True)
    )


def trials(only_rewrites=False):
    for runtime, records in RECORDS.items():
        for record in records:
            is_flag = isinstance(record.remedy, Fault)
            if record.reproducer and not (is_flag and only_rewrites):
                name = record.remedy.name.lower() if is_flag else record.remedy.__name__
                for place in [record.on] if record.on else ["cuda", "cuda-model"] if runtime == "cuda" else [runtime]:
                    yield pytest.param(record, runtime, place, id=f"{place}-{name}")


@pytest.mark.parametrize(("record", "runtime", "place"), list(trials()))
def test_the_fault_is_still_there(record, runtime, place):
    version, (model, inputs) = installed_version(runtime, place), parsed(record)
    if place == "avx2" and torch.backends.cpu.get_cpu_capability() != "AVX2":
        pytest.skip("this processor has other registers")
    got, want = outcome(LOADERS[place], model, inputs), right_result(model, inputs)
    assert agree(got, want) == (version not in SpecifierSet(record.versions)), f"{version} gives {got} for {want}"


@pytest.mark.parametrize(("record", "runtime", "place"), list(trials(only_rewrites=True)))
def test_the_rewrite_avoids_it(record, runtime, place):
    installed_version(runtime, place)
    model, inputs = parsed(record)
    want, model = right_result(model, inputs), rewritten(record, runtime, model)
    # Where there is no way around, the run must stop at a node whose name is a sentence that says why.
    if stop := next((node for node in model.graph.node if " " in node.name), None):
        with pytest.raises(RuntimeError, match=f"{re.escape(stop.name)}|{stop.op_type}"):
            LOADERS[place](model)(inputs)
    else:
        assert agree(got := LOADERS[place](model)(inputs), want), f"{got} for {want}"


def test_every_rewrite_runs_and_says_why():
    rewrites = [x for records in RECORDS.values() for x in records if not isinstance(x.remedy, Fault)]
    assert {row.fault for row in PASSES} >= set(rewrites)
    assert not [x.remedy.__name__ for x in rewrites if not x.remedy.__doc__]


def test_every_flag_has_a_record():
    assert not [flag for flag in Fault if not any(flag in target.faults for target in TARGETS.values())]
