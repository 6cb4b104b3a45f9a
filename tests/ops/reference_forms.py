"""Exporting with the reference forms in the place of the tuned kernels."""

import contextlib
import dataclasses
import functools
from unittest import mock

import onnx
import onnx_ir as ir
import torch
from torch.utils._pytree import tree_leaves

import faithful_ops
from faithful_ops import pipeline
from faithful_ops.diagnose.runtime import Runner
from faithful_ops.frontend import translation
from faithful_ops.onnx.context import context
from faithful_ops.onnx.graph import HALF_TYPES, cast, const, eager_type
from faithful_ops.ops.elementwise.promotion import is_scalar
from faithful_ops.ops.reference_forms import REFERENCE_FORMS
from tests.harness import assert_matches, reference_runner, right_value

FORMS = {(name, "complex" if x.is_complex else "real"): x.function for x in REFERENCE_FORMS for name in x.ops}
del FORMS["_operator::sub", "real"]  # Its kernel is for Python's floats.


def _promoting(function):
    """A reference form counts on the exporter's type promotion. This is that, but it leaves a half's scalar alone."""

    @functools.wraps(function)
    def promoted(self, other, *args, **kwargs):
        dtype = eager_type()

        def converted(x):
            return cast(x.meta.get("exact", x), dtype) if isinstance(x, ir.Value) else const(x, dtype)

        keeps = dtype in HALF_TYPES and is_scalar(other)
        return function(converted(self), other if keeps else converted(other), *args, **kwargs)

    return promoted


@contextlib.contextmanager
def noting_lowered(target="cpu"):
    """Gives a list that fills with the lowered programs of the block's exports for this target."""
    found, lower = [], pipeline.lower

    def note(program, options, *rest):
        lowered = lower(program, options, *rest)
        found.extend([lowered] * (options.target == target))
        return lowered

    with mock.patch.object(pipeline, "lower", note):
        yield found


def with_reference_forms(lowered):
    """The checked file. Starting from a lowered program saves tracing the model again."""
    used, run = set(), translation._run_kernel

    def in_its_place(kernel, *args, **kwargs):
        kind = "complex" if any(map(context().is_complex, context().traced)) else "real"
        if form := FORMS.get((kernel.op, kind)):
            used.add(form)
            kernel = dataclasses.replace(kernel, function=_promoting(form) if kernel.promotes else form)
        return run(kernel, *args, **kwargs)

    settings = {"custom_translation_table": faithful_ops.translation_table(), "optimize": False, "verbose": False}
    with mock.patch.object(translation, "_run_kernel", in_its_place):
        model = faithful_ops.finish(torch.onnx.export(lowered, dynamo=True, **settings)).model_proto
    onnx.checker.check_model(model, full_check=True)
    assert used
    return model


def check_reference_form(case, lowered):
    model = with_reference_forms(lowered)
    # A form has no target. ONNX Runtime lacks Add in bfloat16, and its float64 DFT is good to 13 digits only.
    types = {x.dtype.to_real() for x in tree_leaves(case.args) if isinstance(x, torch.Tensor)}
    run = reference_runner(model) if types & {torch.bfloat16, torch.float64} else Runner(model, threads=1)
    for args in (case.args, *case.more):
        assert_matches(run(tree_leaves(args)), right_value(case, args), case.tol)


def has_reference_form(case):
    """The forms of add and sub follow the default reference, and not the roundings of CPU eager."""
    return case.kernel in {form.__name__ for form in FORMS.values()} and not case.name.startswith("cpu/")
