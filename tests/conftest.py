import functools
import logging

import hypothesis
import onnx
import pytest
import torch

import faithful_ops
from faithful_ops.diagnose.runtime import CPU, CUDA, Runner
from tests.versions import expected_failure
from tools.quick_exports import ORIGINALS, make_exports_quick

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
logging.getLogger("torch.onnx").setLevel(logging.ERROR)
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False
make_exports_quick()


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="fail, rather than skip, without the CUDA provider")


@functools.cache
def why_no_cuda():
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
    )
    try:
        (y,) = Runner(model, CUDA)([torch.ones(1)])
    except Exception as error:
        return f"no GPU to run on: {error}"
    return None if y.item() == -1 else "the CUDA provider loads, but does not compute"


def pytest_configure(config):
    if config.getoption("--require-cuda") and why_no_cuda():
        raise pytest.UsageError(why_no_cuda())


def pytest_collection_modifyitems(items):
    for item in items:
        if mark := expected_failure(item.name):
            item.add_marker(mark)


@pytest.fixture(params=[CPU, CUDA], ids=["cpu", "cuda"])
def provider(request):
    if request.param == CUDA and why_no_cuda():
        pytest.skip(why_no_cuda())
    return request.param


@pytest.fixture
def unmodified_torch(monkeypatch):
    """torch as users have it, without the shortcuts that keep the suite quick."""
    for owner, name, original in ORIGINALS:
        monkeypatch.setattr(owner, name, original)


@pytest.fixture(scope="module", autouse=True)
def _seeded_module():
    """A module's own fixtures are made before any test is seeded."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _seeded_and_stock():
    torch.manual_seed(0)
    yield
    faithful_ops.unregister()
