"""A written buffer whose old value can reach a result is an input and an output of the file."""

import copy
import subprocess
import sys

import onnx
import pytest
import torch
from torch import nn, ones, randn, tensor, zeros

import faithful_ops
from faithful_ops.diagnose.runtime import Runner
from tests.harness import assert_matches, metadata
from tests.versions import OLD_TORCH


class Net(nn.Module):
    def __init__(self, step, persistent=True, **buffers):
        super().__init__()
        self.step = step
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent)
        self.eval()

    def forward(self, x):
        return self.step(self, x)


def in_place(net, x):
    return net.total.add_(x) * 2


def assigned(net, x):
    net.total = net.total + x
    return net.total * 2


def through_a_view(net, x):
    y = net.total.sum(0) + x
    net.total[1:, ::2].mul_(0.5).add_(x[::2])
    return y


def the_buffer_itself(net, x):
    return net.total.add_(x)


def the_old_value(net, x):
    old = net.total.clone()
    net.total.copy_(x)
    return old


def counted(net, x):
    net.calls += 1
    return x * net.calls


def only_counted(net, x):
    net.calls += 1
    return x * 2


def delayed(net, x):
    y = net.older + x
    net.older.copy_(net.newer)
    net.newer.copy_(x)
    return y


def swapped(net, x):
    net.older, net.newer = net.newer, net.older
    return net.older + x


def given_the_input(net, x):
    old, net.total = net.total, x
    return old


def assigned_on_one_side(net, x):
    if x.sum() > 0:
        net.total = net.total + x
    return net.total + x


def overwritten(net, x):
    net.total.copy_(x * 2)
    return net.total + 1


def partly_overwritten(net, x):
    y = net.total.sum() + x
    net.total[:2] = x[:2]
    return y


def on_one_side(net, x):
    if x.sum() > 0:
        net.total.add_(x)
    return net.total + x


def initialised_once(net, x):
    if not net.initialised:
        net.shift.copy_(-x)
        net.initialised.fill_(True)
    return x + net.shift


def ring(net, x):
    net.rows.index_copy_(0, net.at, x[None])
    net.at.copy_((net.at + 1) % 3)
    return net.rows.sum(0)


def with_tail(net, x):
    y = torch.cat([net.tail, x])
    net.tail.copy_(y[-2:])
    return y[2:] + y[:-2]


def exported(net, x, **options):
    return faithful_ops.export(net, (x,), verbose=False, **options)


def ports(program):
    graph = program.model.graph
    return [value.name for value in graph.inputs], [value.name for value in graph.outputs]


def as_tensor(array):
    return tensor(array.astype("f4")).bfloat16() if array.dtype.name == "bfloat16" else tensor(array)


def assert_streams(program, net, chunks, state, tol=1e-6):
    """Each step's result and state are those of a copy of the model."""
    first, net = faithful_ops.initial_state(program), copy.deepcopy(net)
    assert list(first) == state
    assert [names[1:] for names in ports(program)] == [state, [f"{name}.next" for name in state]]
    onnx.checker.check_model(program.model_proto, full_check=True)
    run, values = Runner(program.model_proto, threads=1), list(map(as_tensor, first.values()))
    for chunk in chunks:
        got, *values = run([chunk, *values])
        with torch.no_grad():
            assert_matches([got, *values], [net(chunk), *map(net.get_buffer, state)], tol)


CASES = {
    "in place": (Net(in_place, total=ones(4)), ["total"]),
    "assigned": (Net(assigned, total=ones(4)), ["total"]),
    "through a view": (Net(through_a_view, total=ones(3, 4)), ["total"]),
    "the buffer is the result": (Net(the_buffer_itself, total=ones(4)), ["total"]),
    "the old value is the result": (Net(the_old_value, total=ones(4)), ["total"]),
    "not persistent": (Net(in_place, persistent=False, total=ones(4)), ["total"]),
    "nested": (nn.Sequential(Net(in_place, total=ones(4)), Net(assigned, total=zeros(4))), ["0.total", "1.total"]),
    "integer": (Net(counted, calls=tensor(2)), ["calls"]),
    "complex": (Net(in_place, total=ones(4) * (1 + 2j)), ["total"]),
    "a counter that reaches no result": (Net(only_counted, calls=tensor(0)), []),
    "through other state": (Net(delayed, newer=ones(4), older=zeros(4)), ["newer", "older"]),
    "named as an inner value": (Net(lambda net, x: net.tanh.add_(x.tanh()) * 2, tanh=ones(4)), ["tanh"]),
    "overwritten before it is read": (Net(overwritten, total=ones(4)), []),
    "partly overwritten": (Net(partly_overwritten, total=ones(4)), ["total"]),
    "swapped": (Net(swapped, newer=ones(4), older=zeros(4)), ["newer", "older"]),
    "given the input": (Net(given_the_input, total=ones(4)), ["total"]),
    "given the input, nested": (nn.Sequential(Net(given_the_input, total=ones(4))), ["0.total"]),
    "assigned on one side, nested": (nn.Sequential(Net(assigned_on_one_side, total=ones(4))), ["0.total"]),
    "a ring": (Net(ring, rows=zeros(3, 4), at=tensor([0])), ["rows", "at"]),
    "a flag": (Net(initialised_once, shift=zeros(4), initialised=tensor(False)), ["shift", "initialised"]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_file_carries_what_eager_carries(name):
    (net, state), chunks = CASES[name], randn(5, 4)
    before = copy.deepcopy(dict(net.eval().named_buffers()))
    program = exported(net, chunks[0])
    torch.testing.assert_close(dict(net.named_buffers()), before, rtol=0, atol=0)
    assert_streams(program, net, chunks, state)
    assert ("faithful_ops.state" in {entry.key for entry in program.model_proto.metadata_props}) == bool(state)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_state_is_rounded_in_each_step(dtype):
    net, chunks = Net(in_place, total=randn(4, dtype=dtype)), randn(5, 4)
    assert_streams(exported(net, chunks[0]), net, chunks, ["total"], tol=0)


@pytest.mark.parametrize("sign", [1, -1], ids=["the example writes", "the example does not"])
def test_a_write_on_one_side_of_a_branch(sign):
    net, chunks = Net(on_one_side, total=ones(4)), torch.rand(5, 4) * tensor([[1], [-1], [1], [-1], [-1]])
    assert_streams(exported(net, sign * ones(4)), net, chunks, ["total"])


def test_a_flag_that_is_set_already_is_no_state():
    net = Net(initialised_once, shift=ones(4), initialised=tensor(True))
    assert_streams(exported(net, randn(4)), net, randn(3, 4), [])


def reading_the_statistics(net, x):
    return net.norm(x) + net.norm.running_mean * net.norm.running_var


@pytest.mark.filterwarnings("ignore:The model is in training mode")
def test_batch_norm_in_training_has_state_only_if_the_statistics_are_read():
    norm, chunks = nn.BatchNorm1d(4), randn(3, 8, 4)
    assert_streams(exported(norm, chunks[0]), norm, chunks, [])
    net = Net(reading_the_statistics)
    net.norm = norm
    assert_streams(exported(net, chunks[0]), net, chunks, ["norm.running_mean", "norm.running_var"])


def test_names_go_to_the_models_own_inputs_outputs_and_axes():
    net, names = Net(with_tail, tail=ones(2)), {"input_names": ["audio"], "output_names": ["sums"]}
    for shapes in ({"dynamic_shapes": ({0: "time"},)}, {"dynamic_axes": {"audio": {0: "time"}}}):
        program = exported(net, randn(4), **names, **shapes)
        assert ports(program) == (["audio", "tail"], ["sums", "tail.next"])
        audio, tail = (value.shape for value in program.model.graph.inputs)
        is_named = "dynamic_shapes" in shapes or not OLD_TORCH  # Old torch drops the names in `dynamic_axes`.
        assert (audio[0] == "time", audio.is_static(), tail) == (is_named, False, (2,))
        assert_streams(program, net, [randn(n) for n in (4, 1, 9)], ["tail"])


def test_a_buffer_whose_name_is_taken_gets_another():
    program = exported(Net(in_place, total=ones(4)), ones(4), input_names=["total"], output_names=["y"])
    assert ports(program) == (["total", "total_state"], ["y", "total_state.next"])
    first = tensor(faithful_ops.initial_state(program)["total_state"])
    assert_matches(Runner(program.model_proto)([2 * ones(4), first]), [6 * ones(4), 3 * ones(4)])


def test_a_buffer_may_have_the_name_of_an_input():
    program = exported(Net(lambda net, x: net.x.add_(x) * 2, x=ones(4)), ones(4))
    assert ports(program)[0] == ["x", "x_state"]
    assert_matches(Runner(program.model_proto)([2 * ones(4), ones(4)]), [6 * ones(4), 3 * ones(4)])


def test_without_the_family_the_buffer_is_frozen():
    net, x = Net(in_place, total=ones(4)), randn(4)
    program = exported(net, x, skip=["state"])
    assert [len(names) for names in ports(program)] == [1, 1]
    assert faithful_ops.initial_state(program) == {}
    assert "state" not in metadata(program.model_proto)["faithful_ops.families"].split(",")
    run = Runner(program.model_proto)
    assert_matches(run([x]) + run([x]), [(x + 1) * 2] * 2)


def test_the_plugin_route():
    net, chunks = Net(with_tail, tail=ones(2)), randn(3, 4)
    lowered = faithful_ops.lower(torch.export.export(net, (chunks[0],)))
    table = faithful_ops.translation_table()
    result = torch.onnx.export(lowered, custom_translation_table=table, dynamo=True, optimize=False, verbose=False)
    assert_streams(faithful_ops.finish(result), net, chunks, ["tail"])


def test_initial_state_takes_a_path_or_a_proto_and_needs_no_runtime(tmp_path):
    program = exported(Net(with_tail, tail=tensor([3.0, 4.0])), randn(4), f=(path := tmp_path / "m.onnx"))
    for model in (program, program.model_proto, path, str(path)):
        first = faithful_ops.initial_state(model)["tail"]
        assert (first.tolist(), first.dtype) == ([3, 4], "float32")
        first += 1  # The next caller gets its own.
    with pytest.raises(TypeError, match="a path, a ModelProto or an ONNXProgram"):
        faithful_ops.initial_state(nn.ReLU())
    code = "import sys; sys.modules['onnxruntime'] = None\n"
    code += "import faithful_ops; print(*faithful_ops.initial_state(sys.argv[1]))"
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True).split() == ["tail"]


def test_a_buffer_that_grows_is_refused_unless_it_is_only_made_anew():
    def growing(net, x):
        net.total = torch.cat([net.total, x])
        return net.total.sum()

    def made_anew(net, x):
        net.total = torch.arange(2.0 * x.shape[0])
        return x + net.total[:4]

    with pytest.raises(ValueError, match="the buffer total: it carries state"):
        exported(nn.Sequential(Net(growing, total=ones(4))), ones(4))
    assert len(ports(exported(nn.Sequential(Net(made_anew, total=ones(4))), ones(4)))[0]) == 1


def test_a_copy_that_casts_and_broadcasts_gives_the_buffers_own_type_and_shape():
    def step(net, x):
        y = x + net.total
        net.total.copy_(x.sum().half())
        return y, net.total.flatten() * 2

    program = exported(Net(step, total=ones(4)), ones(4))
    assert_matches(Runner(program.model_proto)([ones(4), ones(4)]), [2 * ones(4), 8 * ones(4), 4 * ones(4)])
