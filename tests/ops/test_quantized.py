"""What the rows of tests/cases/quantized.py do not show: bounds, fusions, storage and refusals."""

import functools

import numpy as np
import onnx
import pytest
import torch
import torch.ao.quantization as quantization
from torch import nn, randn, tensor

from benchmarks.quantized import kernels_run
from faithful_ops.diagnose.runtime import Runner
from tests.cases.quantized import CASES, packed, requests
from tests.harness import ANY, U, assert_matches, export, exported, runners

pytestmark = pytest.mark.filterwarnings("ignore")  # torch.ao is deprecated.
ROWS = {case.name.removeprefix("quantized/"): case for case in CASES}


def stored_bytes(file):
    return sum(onnx.numpy_helper.to_array(x).nbytes for x in file.graph.initializer)


def calibrated(*layers, x, trained=False):
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).train(trained)
    model.qconfig = quantization.get_default_qat_qconfig() if trained else quantization.get_default_qconfig()
    model = (quantization.prepare_qat if trained else quantization.prepare)(model)
    model(x)
    return model.eval()


@functools.cache
def two_bit_bags():
    table = packed.embedding_bag_2bit_prepack(randn(20_000, 32) * 10.0 ** torch.randint(-3, 3, (20_000, 1)))

    def bags(i, o, w):
        return packed.embedding_bag_2bit_rowwise_offsets(table, i, o, per_sample_weights=w)

    file = export(bags, requests([3, 0, 5]), ({0: ANY},) * 3)
    return table, file, Runner(file)


@pytest.mark.parametrize("lengths", [[0], [1], [300, 0, 2], [7] * 700, [70_000, 1]], ids=lambda x: f"{len(x)}x{x[0]}")
def test_a_packed_table_keeps_the_stated_bound(lengths):
    (table, _, run), (i, o, w) = two_bit_bags(), requests(lengths, 20_000)
    scale, offset = torch.from_numpy(np.ascontiguousarray(table.numpy()[:, -4:]).view("f2")).double().split(1, 1)
    items = ((table[:, :-4, None].int() >> tensor([0, 2, 4, 6])) & 3).flatten(1) * scale
    assert_matches([packed.embedding_bag_2bit_unpack(table)], (items + offset).float(), 1e-7)
    summed = functools.partial(nn.functional.embedding_bag, i, offsets=o, mode="sum")
    true = summed(items + offset, per_sample_weights=w.double())
    magnitude = summed(items + offset.abs(), per_sample_weights=w.abs().double())
    length = tensor(lengths)[:, None]
    bound = (length.clamp(max=256) + length / 256 + 3) * U[torch.float32]
    assert ((run([i, o, w])[0] - true).abs() <= bound * magnitude).all()


def test_a_packed_table_stays_packed():
    table, file, _ = two_bit_bags()
    assert stored_bytes(file) < 1.02 * table.nbytes


@pytest.mark.parametrize(("index", "offset", "message"), [(-1, 0, "negative"), (20_000, 0, "end"), (0, 1, "offsets")])
def test_bad_data_for_a_packed_table_fails_the_run(index, offset, message):
    with pytest.raises(Exception, match=message):
        two_bit_bags()[2]([tensor([3, index]), tensor([offset]), randn(2)])


@pytest.mark.parametrize(
    ("row", "kernels"),
    [
        ("static", {"QLinearConv", "QGemm"}),
        ("dynamic-linear", {"MatMulIntegerToFloat"}),
        ("dynamic-lstm", {"MatMulIntegerToFloat"}),
    ],
)
def test_the_runtime_runs_the_products_on_integers(row, kernels):
    ran = kernels_run(exported(ROWS[row])).keys()
    assert kernels <= ran and not ran & {"Conv", "FusedConv", "Gemm", "MatMul", "FusedMatMul"}


@pytest.mark.parametrize("trained", [False, True], ids=["converted", "fake"])
def test_a_layer_has_bytes_for_weights_and_is_within_one_step(trained):
    x = randn(64, 16, 6, 6)
    model = calibrated(nn.Conv2d(16, 32, 3), x=x, trained=trained)
    model = model.apply(quantization.disable_observer) if trained else quantization.convert(model)
    step = float((model[1].activation_post_process if trained else model[1]).scale)
    file = export(model, (x,))
    assert stored_bytes(file) < 1.15 * 16 * 32 * 9 and kernels_run(file)["QLinearConv"] == 1
    for run in runners(file):
        steps = ((run([x])[0] - model(x)) / step).round().abs()
        assert steps.max() <= 1 and steps.mean() < 1 / 16


@pytest.mark.parametrize(("trained", "way_out"), [(False, "quantization.convert"), (True, "disable_observer")])
def test_an_observer_that_is_on_is_refused(trained, way_out):
    model = calibrated(nn.Linear(4, 4), x=(x := randn(3, 4)), trained=trained)
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"still on.*{way_out}"):
        export(model, (x,))


def test_an_op_that_eager_lacks_for_quantised_tensors_is_refused():
    with pytest.raises(torch.onnx.OnnxExporterError, match="DeQuantStub"):
        export(lambda x: torch.quantize_per_tensor(x, 0.1, 3, torch.quint8).exp(), (randn(3),))
