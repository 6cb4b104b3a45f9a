"""What the catalogue accepts, and how entries are chosen."""

import collections
import inspect

import pytest
import torch
from onnxscript import opset18

import faithful_ops
from faithful_ops import passes as table
from faithful_ops.ops.elementwise import signs
from faithful_ops.registry import decomposition, kernel, traced_as
from tests.harness import Call, assert_matches, export, metadata, nodes, runners

GOOD = {"family": "math", "fixes": "something", "bound": "exact"}


def identity(self):
    return self


@pytest.mark.parametrize("enter", [kernel, decomposition])
@pytest.mark.parametrize(
    ("op", "traits", "error", "message"),
    [
        ("aten.sin", {}, ValueError, "not spelt as"),
        ("aten::sin.default", {}, ValueError, "not spelt as"),
        ("aten::sin", {"family": "maths"}, ValueError, "'maths' is none of embedding_bag"),
        ("aten::sin", {"inputs": ("reals",)}, ValueError, "inputs is"),
        ("aten::sin", {"inputs": "real"}, ValueError, "inputs is"),
        ("aten::sin", {"bound": ""}, ValueError, "its bound"),
        ("aten::sin", {"when": True}, ValueError, "`when` must be a function"),
        ("aten::sin", {"take_half": True}, TypeError, "take_half"),
    ],
)
def test_a_wrong_entry_is_an_error(enter, op, traits, error, message):
    before = faithful_ops.kernels()
    with pytest.raises(error, match=message):
        enter(op, **GOOD | traits)(identity)
    assert faithful_ops.kernels() == before


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="in other versions an op may really be absent")
@pytest.mark.parametrize("op", ["aten::sine", "aten::add.Tensors", "atn::sin", "math::flor"])
def test_a_misspelt_op_is_an_error(op):
    with pytest.raises(ValueError, match="torch has no such op"):
        kernel(op, **GOOD)(identity)


def test_a_second_entry_in_one_family_is_an_error():
    with pytest.raises(ValueError, match="has an entry for it already"):
        kernel("aten::log1p", **GOOD)(identity)


def test_a_second_traced_form_in_one_family_is_an_error():
    with pytest.raises(ValueError, match="has an entry for it already"):
        traced_as(torch.pdist, family="missing")(identity)


def test_no_function_declines_by_running():
    assert not [k.op for k in faithful_ops.kernels() if "NotImplemented" in inspect.getsource(k.function)]


def test_a_half_precision_kernel_runs_once(monkeypatch):
    calls, evaluate = [], signs.evaluate
    monkeypatch.setattr(signs, "evaluate", lambda *args: calls.append(args[1].dtype.name) or evaluate(*args))
    export(torch.frac, (torch.randn(3).half(),))
    assert calls == ["FLOAT"]


@pytest.mark.parametrize("optimize", [True, False])
def test_each_row_of_the_passes_runs_once(monkeypatch, optimize):
    ran = []
    rows = [
        table.Pass(lambda _, row=row: ran.append(row), row.stage, row.families, row.reason, row.fault, row.unless)
        for row in table.PASSES
    ]
    wanted = [row for row in table.PASSES if not row.unless and (optimize or row.stage is not table.Stage.OPTIMIZE)]
    wanted = [row for row in wanted if row.fault is None or row.fault in faithful_ops.targets.DEFAULT.faults]
    monkeypatch.setattr(table, "PASSES", rows)
    export(torch.neg, (torch.randn(3),), optimize=optimize)
    assert ran == wanted


def test_masked_attention_is_mended_by_the_attention_kernels_family(provider):
    q, mask = torch.randn(1, 1, 2, 4), torch.tensor([[True, True], [False, False]])

    def attend(q, mask):
        return torch.nn.functional.scaled_dot_product_attention(q, q, q, mask)

    for run in runners(export(attend, (q, mask), skip=["math"]), provider):
        assert_matches(run([q, mask]), attend(q, mask), 1e-6)


@pytest.mark.parametrize("optimize", [True, False])
def test_real_ops_export_the_same_beside_a_complex_tensor(optimize):
    def real(x, w, n):
        spread = torch.conv_transpose1d(x.double(), w, stride=2)
        return x.cumsum(-1).view(-1), x.mT.reshape(-1), spread, x.repeat_interleave(n, 0, output_size=3)

    def with_complex(x, w, n, z):
        return *real(x, w, n), z.conj()

    def kinds(fn, args):
        return collections.Counter(node.op_type for node in nodes(export(fn, args, optimize=optimize).graph))

    args = torch.randn(2, 3, 4), torch.randn(3, 2, 2).double(), torch.tensor([1, 2])
    z = torch.randn(5, dtype=torch.complex64)
    assert kinds(with_complex, (*args, z)) == kinds(real, args) + kinds(lambda z: z.conj(), (z,))


def test_a_decomposition_follows_its_family_and_yields_to_the_users_table():

    fn, args = Call(lambda x: x.cumsum(0)), (torch.randn(4),)
    assert "aten::cumsum" in metadata(export(fn, args, only="math"))["faithful_ops.overridden"]
    assert "aten::cumsum" not in metadata(export(fn, args, skip="math"))["faithful_ops.overridden"]
    table = {torch.ops.aten.cumsum.default: lambda self, dim, dtype=None: opset18.Neg(self)}
    program = faithful_ops.export(fn, args, custom_translation_table=table, verbose=False)
    assert [node.op_type for node in program.model.graph] == ["Neg"]
