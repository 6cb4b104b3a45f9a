"""Every row of tests/cases, on both providers and on ONNX's own reference implementation."""

import collections
import traceback
from pathlib import Path

import numpy
import onnx
import pytest
import torch

import faithful_ops
from tests.cases import CASES
from tests.harness import REFERENCE, check, export, exported, kernels_used
from tests.targets.table import CHECKS

# Cases that an older torch cannot trace, with or without us: the versions, and why.
CANNOT_TRACE = {
    "fft/stft-aligned": ("2.7.", "its traced stft pads the frames, not the signal"),
    "index/masks": ("2.8.", "it loses the size of a mask that broadcasts with an index"),
}
OLD_EVALUATOR_FAULTS = {"op_pad.py", "op_conv_transpose.py", "op_gather_elements.py"}


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case.name)
def case(request):
    """Module scope makes pytest run one case's tests together, so they share its export."""
    return request.param


@pytest.fixture(autouse=True)
def _known_failures(request):
    """Such a case must fail with the stock exporter too, or the fault is ours."""
    case = request.getfixturevalue("case") if "case" in request.fixturenames else None
    if case and case.name in CANNOT_TRACE and torch.__version__.startswith(CANNOT_TRACE[case.name][0]):
        with pytest.raises(torch.onnx.OnnxExporterError):
            export(case.fn, case.args, case.dynamic, stock=True)
        request.applymarker(
            pytest.mark.xfail(reason=CANNOT_TRACE[case.name][1], raises=torch.onnx.OnnxExporterError, strict=True)
        )


def test_parity(case, provider):
    check(case, provider)


@pytest.mark.parametrize("runtime", CHECKS)
def test_target(case, runtime):
    CHECKS[runtime](case)


def test_reference_implementation(case):
    model = exported(case)
    try:
        check(case, REFERENCE, model)
    except ValueError as error:
        files = {Path(frame.filename).name for frame in traceback.extract_tb(error.__traceback__)}
        if (onnx.__version__ < "1.24" or numpy.__version__ < "2") and files & OLD_EVALUATOR_FAULTS:
            pytest.xfail("the evaluator raises on a negative Pad, a grouped ConvTranspose or a wide GatherElements")
        raise


def test_uses_its_kernel(case):
    assert case.kernel in kernels_used(exported(case)) | {None}


def test_every_kernel_has_a_case():
    assert not {kernel.function.__name__ for kernel in faithful_ops.kernels()} - {case.kernel for case in CASES}


def test_a_functions_name_stands_for_one_function():
    names = collections.Counter(function.__name__ for function in {k.function for k in faithful_ops.kernels()})
    assert not [name for name, count in names.items() if count > 1]


def test_names_are_unique():
    assert len({case.name for case in CASES}) == len(CASES)
