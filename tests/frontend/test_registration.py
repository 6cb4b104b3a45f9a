import threading
import types
import warnings

import onnx
import onnxruntime
import pytest
import torch
from onnxscript import opset18
from torch.onnx._internal.exporter import _dispatching

import faithful_ops
from faithful_ops import registration
from faithful_ops.diagnose.runtime import CPU, Runner
from faithful_ops.frontend import private
from tests.cases.embedding_bag import RAGGED, bags, ragged
from tests.harness import ANY, REFERENCE, Call, assert_matches, export, metadata, op_types, runners

X = torch.linspace(-3, 3, 999).half()
SCALED = Call(lambda x: x * 0.1)


def plain_export(model=SCALED, args=(X,), **kwargs):
    return torch.onnx.export(model, args, dynamo=True, verbose=False, **kwargs).model_proto


def families_in_force():
    return metadata(plain_export()).get("faithful_ops.families")


def patched_attributes():
    return [getattr(private, name) for name in private.PATCHED.keys() - private.PATCHED_IF_IMPORTED.keys()]


def test_register_twice_then_unregister_restores_the_stock_exporter():
    attributes, stock = patched_attributes(), plain_export()
    faithful_ops.register()
    faithful_ops.register()
    assert_matches(Runner(plain_export())([X]), X * 0.1)
    faithful_ops.unregister()
    faithful_ops.unregister()
    assert patched_attributes() == attributes
    assert plain_export() == stock


def test_blocks_bring_back_the_state_before_them():
    faithful_ops.register(only=["fft"])
    with faithful_ops.register(only=["math", "arithmetic"]):
        with pytest.raises(KeyError), faithful_ops.register(only="rounding"):
            assert families_in_force() == "rounding"
            raise KeyError
        assert families_in_force() == "arithmetic,math"
        with faithful_ops.register():
            faithful_ops.unregister()
            assert families_in_force() is None
        assert families_in_force() == "arithmetic,math"
    assert families_in_force() == "fft"


@pytest.mark.parametrize(
    ("options", "listed"),
    [
        ({"only": ["ftt"]}, "embedding_bag, fft"),
        ({"skip": "all"}, "rounding"),
        ({"reference": "cuda"}, "opmath, cpu"),
        ({"target": "gpu"}, "cpu, cuda"),
    ],
)
def test_a_wrong_option_lists_the_right_ones(options, listed):
    for call in (
        faithful_ops.register,
        faithful_ops.translation_table,
        lambda **o: faithful_ops.export(SCALED, (X,), **o),
    ):
        with pytest.raises(ValueError, match=listed):
            call(**options)
    assert registration.registered() is None


def test_a_private_name_that_has_moved_fails_at_once(monkeypatch):
    attributes = patched_attributes()
    with monkeypatch.context() as patch:
        patch.delattr(_dispatching, "dispatch")
        with pytest.raises(RuntimeError, match=r"dispatch has moved.*tested versions of torch are 2\.7"):
            faithful_ops.register()
    assert patched_attributes() == attributes
    assert registration.registered() is None


def test_metadata_names_the_version_the_options_and_the_ops():
    found = metadata(export(lambda x: x.sin() * 0.1, (X,), skip=["fft", "math"], reference="cpu"))
    assert found["faithful_ops.version"] == faithful_ops.__version__
    assert found["faithful_ops.families"] == (
        "embedding_bag,complex,arithmetic,rounding,optimizer,arguments,guards,linalg,missing,state,quantized"
    )
    assert found["faithful_ops.reference"] == "cpu"
    assert found["faithful_ops.target"] == "cpu"
    assert found["faithful_ops.overridden"] == "aten::mul.Tensor"


def test_the_users_table_wins_and_gets_promoted_operands():
    def subtract(self, other):
        assert self.dtype == other.dtype == onnx.TensorProto.FLOAT16
        return opset18.Sub(self, other)

    faithful_ops.register()
    model = plain_export(custom_translation_table={torch.ops.aten.mul.Tensor: subtract})
    assert op_types(model) - {"Cast"} == {"Sub"}
    assert "aten::mul.Tensor" not in metadata(model)["faithful_ops.overridden"]


def test_a_users_onnx_op_keeps_its_half_inputs():
    def custom(x):
        return torch.onnx.ops.symbolic("Neg", [x], dtype=x.dtype, shape=x.shape, version=18)

    if torch.__version__ >= "2.8":
        assert op_types(export(custom, (X,))) == {"Neg"}
    else:
        assert not hasattr(torch.onnx, "ops")


def test_export_is_for_one_call(tmp_path):
    program = faithful_ops.export(SCALED, (X,), tmp_path / "model.onnx", input_names=["x"], verbose=False)
    assert program.model.graph.inputs[0].name == "x"
    assert_matches(Runner(tmp_path / "model.onnx")([X]), X * 0.1)
    assert families_in_force() is None


def test_a_failed_export_leaves_nothing_on():
    attributes = patched_attributes()
    with pytest.raises(torch.onnx.OnnxExporterError, match="division by zero"):
        faithful_ops.export(Call(lambda x: 1 / 0), (X,), verbose=False)
    assert patched_attributes() == attributes


def test_dynamo_export_has_the_old_shape():
    options = types.SimpleNamespace(dynamic_shapes=True)
    program = faithful_ops.dynamo_export(lambda x, model: x * 0.1 + model, X, model=X + 1, export_options=options)
    assert_matches(Runner(program.model_proto)([X[:5], X[5:10]]), X[:5] * 0.1 + X[5:10])
    program = faithful_ops.dynamo_export(lambda batch: batch["x"] * 0.1, {"x": X})
    assert_matches(Runner(program.model_proto)([X]), X * 0.1)


def test_torchs_own_dynamo_export_is_reached_and_never_put_back():
    had_it = hasattr(torch.onnx, "dynamo_export")
    faithful_ops.register()
    assert hasattr(torch.onnx, "dynamo_export") == had_it == (torch.__version__ < "2.9")
    if had_it:
        fn = Call(lambda x: torch.fft.irfft(torch.fft.rfft(x.float())))
        assert "aten::_fft_c2r" in metadata(torch.onnx.dynamo_export(fn, X).model_proto)["faithful_ops.overridden"]
        assert_matches(Runner(torch.onnx.dynamo_export(SCALED, X).model_proto)([X]), X * 0.1)


def test_translation_table_works_without_registering(provider):
    def fn(x, w, i, o):
        results = x * 0.1, 10.3 - x, torch.add(x, x, alpha=0.3), 1.0 - i, torch.fft.rfft(w), w.half(), torch.arange(5)
        return *results, ragged(mode="mean")(w, i, o)

    args = X, *bags(RAGGED)
    model = plain_export(Call(fn), args, custom_translation_table=faithful_ops.translation_table())
    got = Runner(model, provider)(args)
    assert not op_types(model) & {"DFT", "SequenceInsert"}
    assert_matches(got[:3], [t.half() for t in fn(X.float(), *args[1:])[:3]])
    assert_matches(got[3:], fn(*args)[3:], 1e-6)


def test_catalogue_entries_are_complete():
    entries = faithful_ops.kernels()
    assert len({(k.op, k.family, k.inputs, k.on_tensors) for k in entries}) == len(entries)
    assert all("::" in k.op and k.family and callable(k.function) and k.fixes and k.bound for k in entries)


def test_threads_keep_their_own_options():
    found = {}

    def work(family):
        for _ in range(2):
            program = faithful_ops.export(SCALED, (X,), only=[family], verbose=False)
            found.setdefault(family, set()).add(program.model.metadata_props["faithful_ops.families"])

    threads = [threading.Thread(target=work, args=(family,)) for family in ("fft", "arithmetic", "rounding")]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {family: {family} for family in ("fft", "arithmetic", "rounding")}
    assert families_in_force() is None


def test_a_legacy_export_warns_once(tmp_path):
    registration.warn_legacy_once.cache_clear()
    faithful_ops.register()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.onnx.export(torch.nn.ReLU(), (torch.ones(2),), tmp_path / "legacy.onnx", dynamo=False)
    assert ["not in use" in str(warning.message) for warning in caught].count(True) == 1


def everything(x, w, i, o):
    spectrum = torch.fft.rfft(w.flatten(), 1000)
    any_length = torch.fft.irfft(torch.fft.rfft(x.float()), x.shape[0])
    return ragged(mode="mean", padding_idx=1)(w, i, o), ragged(mode="max")(w, i, o), spectrum, any_length, x * 0.1


def test_two_exports_give_the_same_bytes():
    args = X, *bags(RAGGED)
    first, second = (export(everything, args, ({0: ANY}, None, None, None)).SerializeToString() for _ in range(2))
    assert first == second


def test_a_branch_and_a_symbolic_float_leave_nothing_of_the_process_in_the_file():
    def fn(x):
        return torch.cond(x.sum() > 0, lambda y: y + 1, lambda y: y - 1, (x,)) * (x.shape[0] - 0.5)

    first, second = (export(fn, (X,), ({0: ANY},)).SerializeToString() for _ in range(2))
    assert first == second
    assert b" at 0x" not in first


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("opset", range(17, 26))
def test_opsets(opset, optimize):
    """Where the exporter cannot convert to the opset asked for, it says so and keeps its own."""
    args = X, *bags(RAGGED)
    model = export(everything, args, ({0: ANY}, None, None, None), optimize=optimize, opset=opset)
    onnx.checker.check_model(model, full_check=True)
    (standard,) = (entry.version for entry in model.opset_import if entry.domain == "")
    assert standard == opset or (opset, standard) == (17, 18)
    assert {node.domain for node in model.graph.node} <= {"", *(function.domain for function in model.functions)}
    # ONNX Runtime 1.23 ends at opset 23.
    run, *_ = runners(model, REFERENCE if opset > 23 and onnxruntime.__version__ < "1.25" else CPU)
    assert_matches(run(args), everything(*args), 1e-6)


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize(
    "fn",
    [
        lambda w, i, o: ragged(mode="mean", padding_idx=1)(w, i, o),
        lambda w, i, o: torch.fft.irfft(torch.fft.rfft(w.flatten())),
        lambda w, i, o: torch.fft.fft(w.flatten()[:263]),
        lambda w, i, o: torch.stft(w.flatten(), 16, 5, return_complex=True),
        lambda w, i, o: torch.add(w.half(), w.half().flip(0), alpha=0.25),
    ],
    ids=["bag", "rfft", "bluestein", "stft", "alpha"],
)
def test_a_low_opset_gives_a_right_file(fn, opset):
    args = bags(RAGGED)
    model = export(fn, args, opset=opset)
    onnx.checker.check_model(model, full_check=True)
    assert_matches(Runner(model)(args), fn(*args), 1e-6)
