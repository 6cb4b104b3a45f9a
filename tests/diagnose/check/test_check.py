import json
import runpy
from pathlib import Path

import pytest
import torch
from onnxscript import opset18 as op
from torch import nn

import faithful_ops
from tests.diagnose import models
from tests.diagnose.models import Apply, line_of

Dim = torch.export.Dim


def lines(finding):
    return [place.source.rpartition("/")[2] for place in finding.places]


def test_every_blocker_is_listed_in_one_call():
    report = faithful_ops.check(**models.blocked())
    assert not report.ok
    assert [(p.kind, p.op, p.count, lines(p)) for p in report.problems] == [
        ("fixed_size", "x axis 0", 1, [line_of("fixed")]),
        ("translation", "faithful_ops_tests::mystery", 2, [line_of("mystery")] * 2),
        ("translation", "faithful_ops_tests::riddle", 1, [line_of("riddle")]),
        ("kernel", "aten::tril", 1, [line_of("no kernel")]),
    ]
    assert [place.module for place in report.problems[1].places] == ["layers.0", "layers.1"]
    assert all(problem.advice for problem in report.problems)


def test_a_clean_model_lists_what_is_replaced_and_why():
    model, args = models.stft()
    report = faithful_ops.check(model, args)
    assert report.ok
    (stft,) = (finding for finding in report.replacements if finding.op == "aten::stft")
    assert lines(stft) == [line_of("stft")]
    assert stft.message == next(kernel.fixes for kernel in faithful_ops.kernels() if kernel.op == "aten::stft")
    assert not faithful_ops.check(model, args, only=[]).replacements


def test_the_users_own_translation_counts():
    table = {torch.ops.faithful_ops_tests.mystery.default: lambda x: op.Add(x, op.Constant(value_float=1.0))}
    assert faithful_ops.check(models.Inner().eval(), torch.ones(2), custom_translation_table=table).ok


def test_every_uncovered_complex_op_is_listed():
    model = Apply(lambda z: torch.linalg.eigvals(z).exp() + torch.linalg.ldl_factor_ex(z)[0])
    report = faithful_ops.check(model, torch.randn(3, 3).cfloat())
    assert [problem.op for problem in report.problems] == ["aten::linalg_eig", "aten::linalg_ldl_factor_ex"]
    assert all(problem.kind == "translation" and problem.advice for problem in report.problems)
    assert "aten::exp" in [finding.op for finding in report.replacements]


@pytest.mark.parametrize("dim", [Dim.AUTO, Dim.DYNAMIC, Dim("n"), "n"], ids=["auto", "dynamic", "named", "string"])
def test_a_fixed_size_is_found_however_it_was_asked_for(dim):
    model = nn.Sequential(nn.ReLU(), nn.Linear(16, 3)).eval()
    (problem,) = faithful_ops.check(model, torch.randn(4, 16), dynamic_shapes={"input": {0: Dim.AUTO, 1: dim}}).problems
    assert (problem.kind, problem.op, problem.places[0].module) == ("fixed_size", "input axis 1", "1")


def test_a_branch_on_a_size_is_listed_or_else_noted():
    model = Apply(lambda x: x * 2 if x.shape[0] < 8 else x)  # branch on a size
    report = faithful_ops.check(model, torch.randn(4), dynamic_shapes=({0: Dim.AUTO},))
    (branch,) = report.branches
    assert (branch.kind, branch.op, branch.message) == ("branch", "x.shape[0]", "x.shape[0] < 8")
    assert lines(branch) == [line_of("branch on a size")]
    assert (report.ok, report.guards, report.notes) == (True, (), ())
    assert str(report).count(line_of("branch on a size")) == 1
    (note,) = faithful_ops.check(model, torch.randn(4), dynamic_shapes=({0: Dim.AUTO},), skip="guards").notes
    assert "x axis 0 is at most 7" in note
    assert line_of("branch on a size") in note


def test_a_branch_whose_sides_are_alike_is_not_mentioned():
    model = Apply(lambda x: x * 2 if x.shape[0] < 8 else x.mul(2))
    report = faithful_ops.check(model, torch.randn(4), dynamic_shapes=({0: Dim.AUTO},))
    assert (report.ok, report.guards, report.branches, report.notes) == (True, (), (), ())


class Conditions(nn.Module):
    def forward(self, x):
        if x.shape[0] > 8:  # too long
            raise ValueError("too long")
        if x.isnan().any():  # bad data
            raise ValueError("bad data")
        return x * 2 if x.sum() > 0 else x.exp()  # on data


def test_guards_and_branches_are_in_each_form_of_the_report():
    report = faithful_ops.check(Conditions().eval(), torch.randn(4), dynamic_shapes=({0: Dim.AUTO},))
    assert (report.ok, report.notes) == (True, ())
    assert [(guard.op, *lines(guard)) for guard in report.guards] == [
        ("x.shape[0]", line_of("too long")),
        ("", line_of("bad data")),
    ]
    (branch,) = json.loads(report.to_json())["branches"]
    assert (branch["op"], branch["places"][0]["source"]) == ("", str(Path(__file__).with_name(line_of("on data"))))
    for text in (str(report), report.to_html()):
        assert all(words in text for words in ("Guards", "Branches", line_of("bad data"), line_of("on data")))


def test_a_branch_on_data_needs_the_guards_family():
    report = faithful_ops.check(Conditions().eval(), torch.randn(4), skip=["guards"])
    assert [(problem.kind, *lines(problem)) for problem in report.problems] == [("trace", line_of("bad data"))]
    assert 'Turn the "guards" family on' in report.problems[0].advice


def test_state_is_noted_whether_it_is_carried_or_frozen():
    (note,) = faithful_ops.check(*models.echo()).notes
    assert note.startswith("The file has the state tail, level:")
    (note,) = faithful_ops.check(*models.echo(), skip=["state"]).notes
    assert note.startswith("The file freezes tail, level,")


def test_a_dynamic_gru_raises_no_false_alarm_however_often_it_is_checked():
    model, x = nn.GRU(3, 4, batch_first=True).eval(), torch.randn(2, 5, 3)
    for _ in range(2):
        report = faithful_ops.check(model, x, dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))
        assert (report.problems, report.guards, report.notes) == ((), (), ())


LIBRARY = """import torch

def raises(x):
    return torch.mv(x, x)

def fails_after_the_trace(x):
    return x[..., : torch.ceil(torch.as_tensor(x.shape[-1] / 2)).long()]
"""


@pytest.mark.parametrize(("name", "line"), [("raises", 4), ("fails_after_the_trace", 7)])
def test_a_failure_inside_a_library_has_the_users_line_and_the_librarys(name, line, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (path := tmp_path / "site-packages" / "sounds.py").write_text(LIBRARY)
    function = runpy.run_path(str(path))[name]

    class Caller(nn.Module):
        def forward(self, x):
            return function(x) + 1  # calls the library

    report = faithful_ops.check(Caller().eval(), torch.randn(2, 16), dynamic_shapes=({1: Dim.AUTO},), only=[])
    (problem,) = (problem for problem in report.problems if problem.kind == "trace")
    assert lines(problem) == [line_of("calls the library"), f"sounds.py:{line}"]


def test_a_model_that_does_not_trace_gets_a_short_report(capfd):
    class Keyed(nn.Module):
        def forward(self, x):
            return models.mystery(models.untraceable(x))

    report = faithful_ops.check(Keyed().eval(), torch.ones(3))
    assert [problem.kind for problem in report.problems] == ["trace", "translation"]
    assert line_of("a key from data") in lines(report.problems[0])
    assert len(str(report).splitlines()) < 20
    assert capfd.readouterr() == ("", "")


def test_cuda_lists_what_will_run_on_the_cpu():
    model, args = models.stft()
    stock = faithful_ops.check(model, args, provider="cuda", only=[])
    assert {(problem.kind, *lines(problem)) for problem in stock.problems} == {("cpu_fallback", line_of("stft"))}
    ours = faithful_ops.check(model, args, provider="cuda", dynamic_shapes=({0: Dim.AUTO},))
    assert ours.ok
    assert "onnxruntime-gpu 1." in ours.notes[0]


def test_cuda_notes_a_file_for_another_target_and_its_cost():
    model, x = Apply(lambda x: torch.fft.rfft(x).abs()), torch.randn(2, 400)
    (note,) = faithful_ops.check(model, x, provider="cuda").notes[1:]
    assert all(words in note for words in ('made for target="cpu"', 'target="cuda"', "loops, each pass"))
    assert not faithful_ops.check(model, x, provider="cuda", target="cuda").notes[1:]


def test_cuda_takes_at_most_eight_axes():
    model, z = Apply(lambda z: z.transpose(0, 2)[..., 1:]), torch.randn([2] * 9)
    report = faithful_ops.check(model, z, provider="cuda", only=[])
    assert [problem.message.split()[1] for problem in report.problems] == ["Transpose", "Slice"]
    assert all("at most 8 axes" in problem.message for problem in report.problems)
    assert faithful_ops.check(model, z, provider="cuda", target="cuda").ok


def test_nodes_inside_a_branch_are_checked():
    model = Apply(lambda x: torch.cond(x.sum() > 0, torch.sinh, torch.cos, (x,)))
    (problem,) = faithful_ops.check(model, torch.ones(3), provider="cuda", only=[]).problems
    assert "Sinh(float)" in problem.message


def test_wrong_arguments_raise():
    with pytest.raises(ValueError, match="Unknown provider 'tpu'"):
        faithful_ops.check(nn.ReLU(), torch.ones(1), provider="tpu")
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        faithful_ops.check(torch.relu, torch.ones(1))
