"""The recipes of docs/after-export.md, each followed by `verify`, and `sensitive_nodes`."""

import copy
import functools
import json

import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_dynamic, quantize_static
from onnxruntime.transformers.onnx_model import OnnxModel
from torch import nn

import faithful_ops
from faithful_ops import sensitive_nodes
from faithful_ops.cli.main import main
from faithful_ops.diagnose.runtime import Runner
from tests.diagnose import models
from tests.diagnose.models import Apply
from tests.harness import assert_matches

UNSIGNED = QuantType.QUInt8
"""Products with signed weights saturate on x86 processors that lack VNNI."""
SAMPLES = torch.sin(0.2 * torch.arange(2000)) + 1e-3 * torch.randn(2, 2000, generator=torch.Generator().manual_seed(0))


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(400))
        self.register_buffer("filters", torch.rand(201, 40).triu(-170).tril(3) ** 8)
        self.head = nn.Sequential(nn.Linear(40, 128), nn.ReLU(), nn.Linear(128, 8))

    def forward(self, x):
        power = torch.stft(x, 400, 160, window=self.window, return_complex=True).abs() ** 2
        mel = (power.mT @ self.filters).clamp(min=1e-10).log10()
        return mel, self.head(mel)


@functools.cache
def exported():
    torch.manual_seed(0)
    model = Keywords().eval()
    return model, faithful_ops.export(model, (SAMPLES,), verbose=False)


@pytest.fixture
def path(tmp_path):
    exported()[1].save(tmp_path / "model.onnx", external_data=True)
    return tmp_path / "model.onnx"


def verified(program, **tolerance):
    return faithful_ops.verify(exported()[0], SAMPLES, program=program, **tolerance)


def mel_error(report):
    return max(run.outputs[0].errors.max_abs for run in report.runs if run.outputs)


def own_error():
    """An exclusion that works leaves the log-mel as near to eager as the exported file's is."""
    return mel_error(verified(exported()[1], atol=1))


def ops_of(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_the_names_are_the_same_however_the_model_is_given_and_leave_out_its_layers(path, capsys):
    names, program = sensitive_nodes(path), exported()[1]
    assert names == sensitive_nodes(str(path)) == sensitive_nodes(program) == sensitive_nodes(program.model_proto)
    rest = [node for node in program.model.graph if node.name not in names]
    assert [node.op_type for node in rest] == ["MatMul", "Add", "Relu", "MatMul", "Add"]
    assert main(["sensitive-nodes", str(path)]) == 0
    assert capsys.readouterr().out.splitlines() == names
    assert main(["sensitive-nodes", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == names


@pytest.mark.parametrize(
    "options", [{"optimize": False}, {"only": []}, {"target": "cuda", "dynamic_shapes": ({1: torch.export.Dim.AUTO},)}]
)
def test_any_options_of_the_export(options):
    program = faithful_ops.export(exported()[0], (SAMPLES,), verbose=False, **options)
    names = sensitive_nodes(program)
    rest = [node.op_type for node in program.model.graph if node.name not in names]
    assert [op for op in rest if op not in ("Transpose", "Div", "Constant")] == [
        "MatMul",
        "Add",
        "Relu",
        "MatMul",
        "Add",
    ]


def test_a_file_that_does_not_say_where_its_nodes_came_from_is_refused():
    file = exported()[1].model_proto
    for node in file.graph.node:
        del node.metadata_props[:]
    with pytest.raises(ValueError, match="do not say which ops they came from"):
        sensitive_nodes(file)
    with pytest.raises(TypeError, match="a path, a ModelProto or an ONNXProgram"):
        sensitive_nodes(nn.ReLU())


def test_dynamic_quantisation(path):
    quantize_dynamic(path, small := path.with_name("int8.onnx"))
    careless = verified(small)
    assert mel_error(careless) > 1
    assert "sensitive_nodes" in careless.advice
    quantize_dynamic(path, small, nodes_to_exclude=sensitive_nodes(path), weight_type=UNSIGNED)
    assert ops_of(small).count("MatMulInteger") == 2
    (report := verified(small, atol=0.1)).raise_on_failure()
    assert mel_error(report) <= own_error()


def test_static_quantisation(path):
    class Batches(CalibrationDataReader):
        batches = iter([{"x": SAMPLES.numpy()}])

        def get_next(self):
            return next(self.batches, None)

    options = {"nodes_to_exclude": sensitive_nodes(path), "activation_type": UNSIGNED, "weight_type": UNSIGNED}
    quantize_static(path, small := path.with_name("int8.onnx"), Batches(), **options)
    assert "QuantizeLinear" in ops_of(small)
    (report := verified(small, atol=0.1)).raise_on_failure()
    # The head's input is rounded to 8 bits, and that input is the log-mel.
    mel = exported()[0](SAMPLES)[0]
    assert mel_error(report) <= (mel.max() - mel.min()) / 255


def in_float16(file, keep):
    converted = OnnxModel(copy.deepcopy(file))
    converted.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True, node_block_list=keep)
    return converted.model


def test_float16_conversion():
    file = exported()[1].model_proto
    assert verified(in_float16(file, []), atol=0.05).runs[1].outputs[0].errors.max_abs > 0.05
    half = in_float16(file, sensitive_nodes(file))
    assert {x.data_type for x in half.graph.initializer if x.name.startswith("head")} == {onnx.TensorProto.FLOAT16}
    (report := verified(half, atol=0.05)).raise_on_failure()
    assert mel_error(report) <= own_error() + 2.0**-9  # half a float16 step below 8


@pytest.mark.parametrize(("rows", "is_dynamic"), [(2, False), (600, False), (600, True)])
def test_a_spared_transform_between_layers_survives_float16_conversion(rows, is_dynamic):
    class Net(nn.Linear):
        def forward(self, x):
            return torch.fft.rfft(super().forward(x)).abs().square().log1p()

    net, x = Net(8, 256).eval(), 100 * torch.randn(rows, 8)  # The power is past float16's range.
    free = ({0: torch.export.Dim.DYNAMIC},) if is_dynamic else None
    file = faithful_ops.export(net, (x,), dynamic_shapes=free).model_proto
    assert_matches(Runner(in_float16(file, sensitive_nodes(file)))([x]), net(x), 2.0**-10)


def test_ordinary_layers_take_every_step_with_nothing_excluded(tmp_path):
    class Net(nn.Sequential):
        def forward(self, tokens):
            return super().forward(tokens).clamp(-1, 1).log_softmax(-1)

    net, tokens = Net(nn.Embedding(50, 64), nn.LayerNorm(64), nn.Linear(64, 64)).eval(), torch.randint(50, (300,))
    file = faithful_ops.export(net, (tokens,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)).model_proto
    onnx.save(file, wide := tmp_path / "wide.onnx")
    quantize_dynamic(wide, dynamic := tmp_path / "dynamic.onnx")
    feeds = iter([{"tokens": tokens.numpy()}])
    reader = type("Reader", (CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})()
    quantize_static(wide, static := tmp_path / "static.onnx", reader)
    # The results are near -4, and 255 steps span each layer's range.
    for program in (dynamic, static, in_float16(file, [])):
        assert_matches(Runner(program)([tokens]), net(tokens), 0.05)


def test_formulas_and_linalg_survive_float16_conversion():
    def function(x):
        return torch.expm1(x * 1e-3) * 1e3, torch.complex(x, 2 * x).abs(), torch.linalg.inv(x + 4 * torch.eye(3))

    model, x = Apply(function), torch.randn(5, 3, 3)
    file = faithful_ops.export(model, (x,), verbose=False).model_proto
    faithful_ops.verify(
        model, x, program=in_float16(file, sensitive_nodes(file)), rtol=5e-3, atol=2e-3
    ).raise_on_failure()


def test_a_bags_table_is_not_sensitive_and_shrinks(tmp_path):
    model, args = nn.EmbeddingBag(2000, 16, mode="sum").eval(), (torch.randint(2000, (12,)), torch.tensor([0, 3, 3, 8]))
    faithful_ops.export(model, args, path := tmp_path / "bag.onnx", external_data=False, verbose=False)
    quantize_dynamic(path, small := tmp_path / "int8.onnx", nodes_to_exclude=sensitive_nodes(path))
    assert sum(len(x.raw_data) for x in onnx.load(small).graph.initializer) < 0.3 * model.weight.nbytes
    # At most 5 rows to a bag, each within half a step of the table's range.
    atol = 5 * (model.weight.max() - model.weight.min()).item() / 255
    faithful_ops.verify(model, args, program=small, atol=atol).raise_on_failure()


def test_onnxslim(path):
    onnxslim = pytest.importorskip("onnxslim")
    verified(onnxslim.slim(onnx.load(path))).raise_on_failure()


def test_saving_the_runtimes_optimised_model(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(saved := path.with_name("optimised.onnx"))
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    verified(saved).raise_on_failure()


def test_a_program_of_ours_is_optimised_safely_whenever_it_is_asked():
    model, args = models.epsilon()
    with faithful_ops.register():
        program = torch.onnx.export(model, args, dynamo=True, optimize=False, verbose=False)
    before = len(program.model.graph)
    for _ in range(2):
        program.optimize()
        faithful_ops.verify(model, args, program=program).raise_on_failure()
    assert len(program.model.graph) < before
    with faithful_ops.register(skip="optimizer"):
        program.optimize()
    faithful_ops.verify(model, args, program=program).raise_on_failure()
