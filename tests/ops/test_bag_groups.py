"""Bags that stand side by side, and requests with more indices than the table has rows."""

import functools

import onnx
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn, tensor

from faithful_ops.diagnose.runtime import Runner
from tests.harness import ANY, NO_SPINNING, assert_matches, export, nodes
from tests.targets.cuda_model import cuda_model

ROWS = 50, 60, 30_000, 70


class Tables(nn.ModuleList):
    """The items are small integers, so every order of adding gives the same sums."""

    def __init__(self, heights):
        tables = (torch.randint(-9, 9, (rows, 16)).float() for rows in heights)
        super().__init__(nn.EmbeddingBag.from_pretrained(table, mode="sum") for table in tables)

    def forward(self, *args):
        return [bag(i, o) for bag, i, o in zip(self, args[::2], args[1::2], strict=True)]


def request(*lengths_by_table):
    lengths = [tensor(own, dtype=torch.int64) for own in lengths_by_table]
    return [x for own in lengths for x in (torch.randint(50, (int(own.sum()),)), own.cumsum(0) - own)]


@functools.cache
def exported(heights):
    model = Tables(heights)
    file = export(model, request(*[[3, 0, 2]] * len(heights)), ({0: ANY},) * 2 * len(heights))
    return model, file, Runner(file, threads=4, config=NO_SPINNING)


@pytest.mark.parametrize(
    "lengths",
    [[[7]] * 4, [[0]] * 4, [[2], [], [0, 5], []], [[9, 1] * 3000] * 4, [[3], [200_000, 1], [20_000], [2] * 999]],
    ids=["one-sample", "no-indices", "no-bags", "more-than-rows", "skewed"],
)
def test_each_table_gets_its_own_sums(lengths):
    (model, _, run), args = exported(ROWS), request(*lengths)
    assert_matches(run(args), model(*args))


@pytest.mark.parametrize("table", [0, 3])
@pytest.mark.parametrize(
    ("indices", "offsets", "message"),
    [
        ([1, -1], [0], "must not be negative"),
        ([1, 70], [0], "past the end"),
        ([1, 2], [1], "offsets must start at 0"),
        ([1, 2, 3], [0, 2, 1], "never fall"),
        ([1, 2], [0, 3], "within indices"),
    ],
)
def test_bad_data_does_not_reach_into_the_next_table(table, indices, offsets, message):
    args, (_, file, run) = request(*[[2, 3]] * 4), exported(ROWS)
    args[2 * table : 2 * table + 2] = tensor(indices), tensor(offsets)
    with pytest.raises(Exception, match=message):
        run(args)
    with pytest.raises(ValueError, match="reshape"):
        cuda_model(file)(args)


def test_four_tables_have_fewer_nodes_than_one_and_a_half():
    one, four = (len(list(nodes(exported(heights)[1].graph))) for heights in (ROWS[:1], ROWS))
    assert four < 1.5 * one


def test_dynamic_quantisation_shrinks_tables_that_share_a_kernel(tmp_path):
    (model, file, _), args = exported(ROWS), request(*[[3, 40]] * 4)
    onnx.save(file, wide := tmp_path / "float32.onnx")
    quantize_dynamic(wide, narrow := tmp_path / "int8.onnx")
    assert sum(len(t.raw_data) for t in onnx.load(narrow).graph.initializer) < 0.26 * sum(ROWS) * 16 * 4
    assert_matches(Runner(narrow)(args), model(*args), 0.02)  # A step is 17 / 255.


@pytest.mark.parametrize("heights", [ROWS[:1], ROWS], ids=len)
def test_a_large_request_fetches_no_more_rows_than_a_table_has(heights):
    model, file, _ = exported(heights)
    probed, tables = onnx.ModelProto.FromString(file.SerializeToString()), {x.name for x in file.graph.initializer}
    fetches = [node for node in file.graph.node if node.op_type == "Gather" and node.input[0].endswith("weight")]
    assert [node.input[0] in tables for node in fetches] == [True] * len(heights)
    probed.graph.output.extend(onnx.helper.make_tensor_value_info(node.output[0], 1, None) for node in fetches)
    results = Runner(probed)(args := request(*[[100] * 1000] * len(heights)))
    assert_matches(results[: len(heights)], model(*args))
    assert all(len(rows) <= height + 1 for rows, height in zip(results[len(heights) :], heights, strict=True))


def test_one_or_two_bags_of_any_length():
    model, _, run = exported(ROWS[:1])
    for lengths in ([0, 0], [0, 7], [8, 0], [9, 16], [5, 300], [257], [1792], [1793], [1, 1791], [1, 1792], []):
        assert_matches(run(args := request(lengths)), model(*args))


@pytest.mark.parametrize("offsets", [[1, 2], [2, 1], [-1, 2], [0, -1], [0, 8]], ids=str)
def test_bad_offsets_of_two_bags_stop_the_model_of_cuda(offsets):
    with pytest.raises(ValueError, match="reshape"):
        cuda_model(exported(ROWS[:1])[1])([torch.arange(7), tensor(offsets)])
