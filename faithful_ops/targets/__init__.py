"""The targets. Each runtime's folder says what it lacks, and has one record for each thing that it gets wrong."""

import dataclasses
from collections.abc import Hashable

from faithful_ops.onnx.target import TARGETS, Target
from faithful_ops.targets import cuda, onnxruntime, opencv, openvino, webgpu
from faithful_ops.targets.workaround import EVERY_TARGET

RUNTIMES = (onnxruntime, cuda, webgpu, openvino, opencv)
"""Within one step, their rewrites run in this order."""


def _with_faults(target: Target) -> Target:
    """Any file may be run on ONNX Runtime's CPU provider, so that one's faults count for every target."""
    faults: set[Hashable] = set()
    borrowed: set[Hashable] = set()
    for runtime in RUNTIMES:
        is_own = runtime is onnxruntime or runtime.TARGET is target
        for record in runtime.WORKAROUNDS:
            if target.name not in record.but and (is_own or record.also in (target.name, EVERY_TARGET)):
                keys = (record, record.remedy, record.flag)
                (faults if is_own or record.also == EVERY_TARGET else borrowed).update(filter(None, keys))
    return dataclasses.replace(target, faults=faults | borrowed, borrowed_faults=borrowed)


TARGETS.update({runtime.TARGET.name: _with_faults(runtime.TARGET) for runtime in RUNTIMES})
DEFAULT = TARGETS["cpu"]

__all__ = ["DEFAULT", "RUNTIMES", "TARGETS"]
