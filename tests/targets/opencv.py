"""OpenCV's `dnn` module, in a process of its own, since it can crash."""

import functools
import importlib.metadata
import importlib.util
import sys

import onnx_ir as ir

from faithful_ops.onnx.graph import TORCH_TYPES
from tests.harness import absent
from tests.targets.remote import Remote


@functools.cache
def _remote():
    return Remote([sys.executable], "opencv")


@functools.cache
def version():
    if importlib.util.find_spec("cv2") is None:
        absent("opencv", "OpenCV is not installed")
    return next(x.version for x in importlib.metadata.distributions() if x.name.startswith("opencv"))


def runner(model):
    """It returns the half types as float32, and no tensor without axes, so those are put right."""
    version()
    run, types = _remote().runner(model), [value.type.tensor_type for value in model.graph.output]

    def as_declared(y, kind):
        return (y if kind.shape.dim or y.numel() != 1 else y.reshape(())).to(TORCH_TYPES[ir.DataType(kind.elem_type)])

    return lambda inputs: [as_declared(y, kind) for y, kind in zip(run(inputs), types, strict=True)]
