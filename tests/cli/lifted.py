"""Lifted kernels, called as torchlib's own tests call its functions."""

import contextlib
import functools
import itertools
import sys
import types
from dataclasses import dataclass
from unittest import mock

import onnx
import onnx_ir as ir
import onnxscript
import torch
from onnxscript.function_libs.torch_lib import ops, registration  # noqa: F401 (`ops` fills the real registry first)
from torch.onnx._internal.exporter import _building, _tensors
from torch.utils._pytree import tree_leaves, tree_map_only

from faithful_ops.cli import lift
from faithful_ops.cli.lifting import adapting, torchlib
from faithful_ops.frontend import translation
from faithful_ops.onnx.context import context
from faithful_ops.onnx.graph import HALF_TYPES, onnx_type, opmath
from faithful_ops.targets import TARGETS
from tests.ops.reference_forms import FORMS


@dataclass(frozen=True, eq=False)
class Spec:
    dtype: ir.DataType
    shape: ir.Shape


def specs_of(tree):
    return tree_map_only(ir.Value, lambda x: Spec(x.dtype, x.shape), tree)


def loaded(source):
    """The module's functions by op and complexness. They go into a registry of their own."""
    module, registry = types.ModuleType("lifted"), registration.Registry()
    with mock.patch.object(registration, "default_registry", registry):
        sys.modules[name := f"lifted_{id(module)}"] = module  # Annotations are looked up there.
        module.__name__ = name
        exec(source, vars(module))
    return module, registry


@functools.cache
def _present():
    return torchlib.present_functions(torchlib.INSTALLED)


@functools.cache
def lifted_source(entry):
    lifted = adapting.lift_entry(entry, None, _present())
    return lifted, lift.module_for(lifted)


@functools.cache
def lifted_function(entry, is_complex):
    """The function, and a list that fills with what torchlib's own function gives it."""
    (lifted, source), handed_back = lifted_source(entry), []
    module, registry = loaded(source)
    if lifted.present:
        present = getattr(module, name := f"_{lifted.present.node.name}_otherwise")
        setattr(module, name, lambda *args, **kwargs: handed_back.append(present(*args, **kwargs)) or handed_back[-1])
    if entry.op not in registry:
        assert entry.op.startswith("faithful_ops::")
        return getattr(module, entry.function.__name__), handed_back
    (function,) = registry[entry.op].complex if is_complex else registry[entry.op].overloads
    assert function.op_signature.params
    return function, handed_back


def graph_of(function, args, kwargs, results, handed_back=()):
    """A checked model of one call. Each `Spec` among the arguments is an input, and `results` has one for each output.

    A result whose spec is None is left out. There is no model if the call was handed on to torchlib's function.
    """
    opset, inputs = onnxscript.opset18, []

    def symbolic(spec):
        inputs.append(_tensors.SymbolicTensor(opset, f"input_{len(inputs)}", spec.shape, ir.TensorType(spec.dtype)))
        return inputs[-1]

    args, kwargs = tree_map_only(Spec, symbolic, (args, kwargs))
    with onnxscript.evaluator.default_as(recorder := _building.OpRecorder(opset, {})):
        returned = function(*args, **kwargs)
        if any(returned is other for other in handed_back):
            return None
        values = tree_leaves(returned)
        if values[0].producer() and values[0].producer().op_type == "SplitToSequence":
            values = [opset.SequenceAt(values[0], index) for index in range(len(results))]
        pairs = zip(values, results, strict=False)
        outputs = [(opset.Identity(value), spec) for value, spec in pairs if spec]
    for value, spec in outputs:
        value.dtype, value.shape = spec.dtype, spec.shape
    functions = [ir.serde.deserialize_function(x.to_function_proto()) for x in recorder.functions.values()]
    imports = {"": 18} | {x.domain: 1 for x in functions}
    graph = ir.Graph(inputs, [x for x, _ in outputs], nodes=recorder.nodes, opset_imports=imports, name="lifted")
    model = ir.to_proto(ir.Model(graph, ir_version=10, functions=functions))
    onnx.checker.check_model(model, full_check=True)
    return model


def spec_of(tensor, pair=True):
    sizes = [size if isinstance(size, int) else None for size in tensor.shape]
    return Spec(onnx_type(tensor.dtype), ir.Shape(sizes + [2] * (pair and tensor.is_complex())))


def _as_in_torchlib(kernel, args, kwargs):
    """The call's arguments and results as the lifted kernel would have them."""
    facts, is_half = context(), kernel.keeps_half(args, kwargs)
    (args, kwargs), results = specs_of((args, kwargs)), facts.traced_results()
    is_complex = any(map(_is_complex, tree_leaves(facts.traced)))
    # A kernel for both kinds of tensor is lifted for real ones.
    if as_real := is_complex and "real" in kernel.inputs and (kernel.op, "complex") not in FORMS:
        pairs = itertools.zip_longest(args, list(facts.traced.values())[: len(args)])
        args = [Spec(x.dtype, ir.Shape(x.shape[:-1])) if _is_complex(traced) else x for x, traced in pairs]
    specs = [spec_of(x, pair=not as_real) for x in results]
    if not is_half and not any(getattr(x, "dtype", None) in HALF_TYPES for x in tree_leaves(args)):
        specs = [Spec(opmath(x.dtype), x.shape) for x in specs]
    if kernel.promotes:
        args, kwargs = tree_map_only(Spec, lambda x: Spec(specs[0].dtype, x.shape), (args, kwargs))
    read = facts.results_read or range(len(specs))
    return is_complex and not as_real, args, kwargs, [x if index in read else None for index, x in enumerate(specs)]


def _is_complex(traced):
    return isinstance(traced, torch.Tensor) and traced.is_complex()


@contextlib.contextmanager
def noting_calls(name, target):
    """Gives a dict that fills with this kernel's calls in the block's exports for the target, one for each op."""
    run, calls = translation._run_kernel, {}

    def note(kernel, *args, **kwargs):
        if kernel.function.__name__ == name and kernel not in calls and context().target is TARGETS[target]:
            calls[kernel] = _as_in_torchlib(kernel, args, kwargs)
        return run(kernel, *args, **kwargs)

    with mock.patch.object(translation, "_run_kernel", note):
        yield calls


def check_lifted(kernel, is_complex, args, kwargs, results):
    """The lifted kernel gives a valid graph, whose results have the types and shapes that tracing found."""
    function, handed_back = lifted_function(kernel, is_complex or "real" not in kernel.inputs)
    graph_of(function, args, kwargs, results, handed_back)
