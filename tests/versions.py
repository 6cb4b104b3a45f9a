"""What some supported versions of torch, onnx and ONNX Runtime cannot do. See docs/troubleshooting.md."""

import contextlib
import fnmatch
import traceback
from dataclasses import dataclass
from pathlib import Path

import numpy
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.capi import onnxruntime_pybind11_state as errors

# Rows of tests/cases that an older torch cannot trace, with or without us: the versions, and why.
CANNOT_TRACE = {
    "fft/stft-aligned": ("2.7.", "its traced stft pads the frames, not the signal"),
    "index/masks": ("2.8.", "it loses the size of a mask that broadcasts with an index"),
    "short/transposed-fill": (("2.7.", "2.8."), "its decomposition of index_fill writes in place"),
}

_TORCH_2_7 = torch.__version__.startswith("2.7.")
_TORCH_2_8 = torch.__version__.startswith("2.8.")
OLD_TORCH = _TORCH_2_7 or _TORCH_2_8
HAS_OLD_CHOLESKY = hasattr(torch.ops.aten, "cholesky")
OLD_RUNTIME = onnxruntime.__version__ < "1.24"
# Rows whose op this torch does not give us: 2.7 traces `sym_max` as a branch, and newer ones have dropped `cholesky`.
WITHOUT_THEIR_OP = {"sizes/max"} if _TORCH_2_7 else set() if HAS_OLD_CHOLESKY else {"linalg/cholesky-panels"}
# The last two are how onnx.reference stops. A wrong number is an AssertionError, and is never expected.
_STOPS = (errors.Fail, errors.InvalidArgument, errors.RuntimeException, errors.NotImplemented, ValueError, IndexError)


@dataclass(frozen=True)
class Shortfall:
    applies: bool
    tests: str
    """Patterns of test names, with spaces between them. A bracket in a name is matched by `?`."""
    reason: str
    raises: type[Exception] | tuple[type[Exception], ...] = _STOPS


SHORTFALLS = (
    Shortfall(
        _TORCH_2_7,
        "*sizes/affine-grid* *sizes/spaced* *sizes/pieces* *sizes/slopes* *sizes/max[]-]* *missing/write-diagonal* "
        "*missing/median-of-all* *missing/instance-norm* *tall_matrices_takes_any?norm* test_the_default_rank_tol*",
        "torch 2.7 assumes more of a size, so the file stops at some that it takes with later versions",
    ),
    Shortfall(
        _TORCH_2_8,
        "*sizes/pieces* *sizes/cut-by-a-tensor* *missing/instance-norm*",
        "torch 2.8 assumes more of a size, so the file stops at some that it takes with later versions",
    ),
    Shortfall(
        OLD_TORCH,
        "*sizes/padding-follows-the-filter*",
        'with `padding="same"`, old torch assumes that the filter stays odd, so the file stops at an even one',
    ),
    Shortfall(_TORCH_2_7, "test_tensordot_takes_axes_of_one_*", "torch 2.7 fixes an axis that is 1 in the example"),
    Shortfall(
        OLD_TORCH,
        "test_a_convolution_stops_if_the_data_*",
        "old torch branches on these channels",
        torch.onnx.OnnxExporterError,
    ),
    Shortfall(OLD_RUNTIME, "test_parity?missing/instance-norm-*", "the runtime normalises no axis of length 1"),
    Shortfall(OLD_RUNTIME, "test_parity?short/widened-*", "the runtime has no int32 Trilu"),
    Shortfall(
        _TORCH_2_7,
        "test_the_recipe_for_loops *sizes/cut-by-a-tensor*",
        "torch 2.7 cannot export this model",
        torch.onnx.OnnxExporterError,
    ),
    Shortfall(
        OLD_TORCH,
        "test_a_run_that_was_right_stays_right",
        "old torch refuses this model's sizes",
        torch.onnx.OnnxExporterError,
    ),
    Shortfall(
        OLD_TORCH,
        "test_the_model_sees_no_real_tensor_*",
        "torch 2.7 and 2.8 cannot trace a model that fills a dict",
        torch.onnx.OnnxExporterError,
    ),
    Shortfall(
        _TORCH_2_7, "test_after_register_the_program_*", "torch 2.7 assumes that `linspace` has two steps or more"
    ),
    Shortfall(OLD_TORCH, "*models/loop*", "old torch cannot trace `scan`, so the loop fixes the length"),
    Shortfall(
        OLD_TORCH,
        "test_sizes_as_numbers test_a_map_needs_no_loop test_sizes_that_are_computed_in_tensors",
        "old torch fixes these sizes",
    ),
    Shortfall(_TORCH_2_7, "test_a_batch_of_one_stays_free", "torch 2.7 fixes an axis that is 1 in the example"),
    Shortfall(
        OLD_TORCH,
        "test_a_slice_whose_end_from_data_*",
        "old torch must know the sign of a slice's end",
        torch.onnx.OnnxExporterError,
    ),
    Shortfall(_TORCH_2_8, "test_packed_sequences", "torch 2.8 cannot trace them", torch.onnx.OnnxExporterError),
    Shortfall(
        not torch.__version__.startswith("2.13."),
        "test_a_failure_inside_a_library_*fails_after_the_trace*",
        "only torch 2.13 traces the test's model and then fails on it",
        ValueError,
    ),
)


def expected_failure(name):
    for shortfall in SHORTFALLS:
        if shortfall.applies and any(fnmatch.fnmatch(name, pattern) for pattern in shortfall.tests.split()):
            return pytest.mark.xfail(reason=shortfall.reason, raises=shortfall.raises)
    return None


@contextlib.contextmanager
def old_evaluator_may_fail():
    try:
        yield
    except ValueError as error:
        files = {Path(frame.filename).name for frame in traceback.extract_tb(error.__traceback__)}
        is_old = onnx.__version__ < "1.24" or numpy.__version__ < "2"
        if is_old and files & {"op_pad.py", "op_conv_transpose.py", "op_gather_elements.py"}:
            pytest.xfail("the evaluator raises on a negative Pad, a grouped ConvTranspose or a wide GatherElements")
        raise


def float64_transposes_load():
    """Where they do not, `verify` must fail and name the kernel that the runtime lacks."""
    return (
        pytest.raises(AssertionError, match=r"kernel for com\.microsoft\.FusedMatMul")
        if OLD_RUNTIME
        else contextlib.nullcontext()
    )
