"""No check, verify or export changes what the next one does, whether it fails or is interrupted."""

import contextlib
import functools
import signal
import sys
import time

import pytest
import torch
from torch import nn

import faithful_ops
from faithful_ops.frontend.isolation import interruptible
from faithful_ops.registration import registered
from tests.diagnose import models
from tests.versions import OLD_TORCH

SHAPES = ({0: torch.export.Dim.AUTO},)


class Net(nn.Module):
    def __init__(self, trouble=None):
        super().__init__()
        self.weight, self.trouble = nn.Parameter(torch.arange(8.0)), trouble
        self.eval()

    def forward(self, x):
        x = x * self.weight
        return (self.trouble(x) if self.trouble else x).absolute() + 1e-8


def export(model, **options):
    return faithful_ops.export(model, (torch.ones(3, 8),), dynamic_shapes=SHAPES, verbose=False, **options)


def check(model):
    return faithful_ops.check(model, torch.ones(3, 8), dynamic_shapes=SHAPES)


def verify(model):
    return faithful_ops.verify(model, torch.ones(3, 8), dynamic_shapes=SHAPES)


def state():
    ops = torch.ops.aten
    return (
        [dict(op.py_kernels) for op in (ops.linear.default, ops.absolute.default, ops.type_as.default)],
        (nn.Module.__call__, nn.Module.__getattr__, torch.get_default_dtype(), torch.is_grad_enabled()),
        (torch.compiler.is_compiling(), torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        (sys.stderr, signal.getsignal(signal.SIGINT), registered()),
    )


@pytest.fixture(autouse=True)
def _nothing_changes():
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    file, before = export(Net()).model_proto, state()
    yield
    assert state() == before
    assert export(Net()).model_proto == file
    signal.signal(signal.SIGINT, handler)


@contextlib.contextmanager
def at_call(name, count, action):
    """Do `action` when a function of this name is called for the `count`-th time."""
    calls = iter(range(1, 10**9))

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_name == name and next(calls) == count:
            sys.setprofile(None)
            action()

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)


def time_out():
    raise SystemExit("too slow")


def test_failures():
    with pytest.raises(torch.onnx.OnnxExporterError, match="mystery"):
        export(Net(models.mystery))
    assert check(Net(models.untraceable)).problems[0].kind == "trace"
    assert "data-dependent" in verify(Net(models.untraceable)).error


def test_ctrl_c_inside_the_model_and_while_torch_changes_its_state(unmodified_torch):
    for job in (check, verify, export):
        with pytest.raises(KeyboardInterrupt):
            job(Net(ctrl_c))
    # These are halfway through overriding the composite ops, and through restoring nn.Module.
    for name, count in (("py_impl", 500), ("revert", 1)):
        with pytest.raises(KeyboardInterrupt), at_call(name, count, ctrl_c):
            export(Net())


def test_another_exception_while_torch_changes_its_state(unmodified_torch):
    with pytest.raises(SystemExit, match="too slow"), at_call("py_impl", 500, time_out), faithful_ops.register():
        torch.onnx.export(Net(), (torch.ones(3, 8),), dynamo=True, verbose=False)


def test_ctrl_c_waits_for_a_block_to_be_left_and_is_never_swallowed():
    done = []

    @contextlib.contextmanager
    def block():
        yield
        ctrl_c()
        done.append("restored")

    with pytest.raises(KeyboardInterrupt), interruptible():
        with block():
            pass
        for _ in range(1000):
            time.sleep(0.01)
        done.append("went on")
    assert done == ["restored"]
    with pytest.raises(KeyboardInterrupt), interruptible(), contextlib.suppress(BaseException):
        ctrl_c()


@pytest.mark.parametrize("fails", [False, True])
def test_an_export_leaves_no_traced_tensor_in_the_model(fails):
    class Caching(nn.Module):
        def __init__(self):
            super().__init__()
            self.ramp, self.by_size = None, {}

        def forward(self, x):
            self.ramp = torch.arange(8.0) if self.ramp is None else self.ramp
            x = x * self.ramp + self.by_size.setdefault(8, torch.ones(8))
            return models.untraceable(x) if fails else x

    model = Caching().eval()
    # torch 2.7 and 2.8 cannot trace a model that fills a dict.
    cause = "arity mismatch" if OLD_TORCH else "data-dependent" if fails else None
    with pytest.raises(torch.onnx.OnnxExporterError, match=cause) if cause else contextlib.nullcontext():
        export(model)
    assert (model.ramp, model.by_size) == (None, {})


def test_a_cache_in_the_model_does_not_get_the_traces_tensors():
    window = functools.cache(lambda: torch.hann_window(8))
    verify(Net(lambda x: x * window())).raise_on_failure()
    assert type(window()) is torch.Tensor
