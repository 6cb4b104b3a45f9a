"""Exports of an `ExportedProgram`, as other tools hand one over."""

import copy
import io

import pytest
import torch
from torch import rand

import faithful_ops
from faithful_ops.diagnose.runtime import Runner
from tests.frontend.runs import AUTO, assert_runs, assert_stops
from tests.harness import Call, assert_matches, export, nodes
from tests.versions import OLD_TORCH


def traced(fn, example, *dims):
    return torch.export.export(Call(fn), example, dynamic_shapes=(tuple({0: dim} for dim in dims),), strict=False)


def handed_over(program):
    return faithful_ops.export(program, verbose=False).model_proto


def stored(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


def scaled(x):
    y = x * torch.as_tensor(x.shape[0]) + torch.linspace(0, 1, x.shape[0])
    y = y - y.mean() if x.shape[0] > 4 else y
    return y.flip(0) if x.max() > 1 else y


CALLS = [(rand(n) + shift,) for n in (6, 1, 3, 9) for shift in (0, 2)]


def test_after_register_the_program_gives_the_modules_file(unmodified_torch):
    faithful_ops.register()
    program = traced(scaled, CALLS[0], AUTO)
    model, direct = handed_over(program), export(scaled, CALLS[0], ({0: AUTO},))
    assert [node.op_type for node in nodes(model.graph)] == [node.op_type for node in nodes(direct.graph)]
    assert_runs(model, scaled, *CALLS, tol=1e-5)
    staged = torch.onnx.export(
        faithful_ops.lower(program),
        dynamo=True,
        optimize=False,
        custom_translation_table=faithful_ops.translation_table(),
    )
    assert_runs(faithful_ops.finish(staged).model_proto, scaled, *CALLS, tol=1e-5)


def test_that_program_stands_alone():
    with faithful_ops.register():
        program = traced(scaled, CALLS[0], AUTO)
    assert_matches([program.module()(*CALLS[6])], scaled(*CALLS[6]), 1e-6)
    with pytest.raises(RuntimeError, match=r"test_programs\.py"):
        program.module()(*CALLS[1])
    if not OLD_TORCH:  # Its programs check no guards.
        with pytest.raises(AssertionError, match="Guard failed"):
            program.module()(*CALLS[4])


def edited(program):
    program.graph.find_nodes(op="call_function", target=torch.ops.aten.mean.default)[0].name = "renamed"
    program.graph_module.recompile()
    return program


@pytest.mark.parametrize("change", [edited, copy.deepcopy, lambda program: program.run_decompositions({})])
def test_a_program_made_from_it_refuses_the_other_paths(change):
    with faithful_ops.register():
        model = handed_over(change(traced(scaled, CALLS[0], AUTO)))
    assert_runs(model, scaled, CALLS[0], CALLS[6], tol=1e-5)
    for args in (CALLS[1], CALLS[4]):
        assert_stops(model, args, "This file needs")


def test_it_takes_a_batch_of_one_as_torchs_own_does():
    def fn(x):
        return x.mT.reshape(-1)

    with faithful_ops.register():
        program = traced(fn, (rand(3, 4),), AUTO)
    assert_matches([program.module()(x := rand(1, 4))], fn(x))
    assert_runs(handed_over(program.run_decompositions({})), fn, (x,))


def picky(x, y):
    return (x * 2 if x.shape[0] > 4 else x) + (y if x.shape[0] % 2 == 0 else -y)


@pytest.mark.parametrize("kept", [lambda program: program, stored], ids=["in memory", "stored"])
def test_a_program_made_without_us_refuses_what_its_module_refuses(kept):
    program = kept(traced(picky, (rand(6), rand(6)), AUTO, AUTO))
    run = Runner(handed_over(program))
    for args in ([rand(m), rand(n)] for m, n in ((8, 8), (4, 4), (7, 7), (8, 1), (1, 1))):
        try:
            want = program.module()(*args)
        except (AssertionError, RuntimeError):
            with pytest.raises(Exception, match="This file needs"):
                run(args)
        else:
            if not OLD_TORCH or len(args[0]) % 2 == 0:  # We check a guard there that its module does not.
                assert_matches(run(args), want)


def test_its_declared_range_is_checked():
    model = handed_over(traced(torch.exp, (rand(6),), torch.export.Dim("n", min=5, max=9)))
    assert_runs(model, torch.exp, (rand(5),), (rand(9),))
    for n in (4, 10):
        assert_stops(model, (rand(n),), "This file needs")
