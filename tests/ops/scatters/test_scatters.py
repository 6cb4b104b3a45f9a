"""Accumulating scatters on several threads. CPU eager adds a row's updates in their order, so the bits must agree."""

import functools

import pytest
import torch
from torch import randn

import faithful_ops
from faithful_ops.diagnose.runtime import Runner
from faithful_ops.ops.scatters.races import BAND_ITEMS, SERIAL_ITEMS
from tests.harness import ANY, NO_SPINNING, Call, export, nodes, op_types

AT_ONCE = SERIAL_ITEMS // 64


def index_add(x, index, rows):
    return x.index_add(0, index, rows)


def scatter_add(x, index, rows):
    return x.scatter_add(0, index[:, None].expand_as(rows), rows)


def inputs(rows, updates, width, dtype=torch.float32):
    return randn(rows, width).to(dtype), torch.randint(rows, (updates,)), (9 * randn(updates, width)).to(dtype)


def threaded(model):
    return Runner(model, threads=4, config=NO_SPINNING)


@functools.cache
def any_size(dtype=torch.float32):
    return threaded(export(index_add, inputs(5, 7, 3, dtype), ({0: ANY, 1: ANY}, {0: ANY}, {0: ANY, 1: ANY})))


SIZES = {
    "no updates": (3, 0, 64),
    "no columns": (3, 5, 0),
    "the most for one scatter": (2, AT_ONCE, 64),
    "one more": (2, AT_ONCE + 1, 64),
    "many pieces": (1, 9 * AT_ONCE, 64),
    "a short last band": (3 * BAND_ITEMS // 64 + 1, 5 * AT_ONCE, 64),
    "rows longer than a band": (3, 4, BAND_ITEMS + 1),
    "short rows": (50, SERIAL_ITEMS, 3),
    "single items": (50, 2 * SERIAL_ITEMS, 1),
}


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_every_update_arrives_in_its_order(sizes):
    args = inputs(*sizes)
    for _ in range(3):
        assert torch.equal(any_size()(args)[0], index_add(*args))


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_other_types(dtype):
    for args in (inputs(2, 3 * AT_ONCE, 64, dtype), inputs(2, 0, 64, dtype)):
        assert torch.equal(any_size(dtype)(args)[0], index_add(*args))


def test_distinct_rows_and_bands_without_updates():
    x, _, rows = inputs(9 * AT_ONCE, 2 * AT_ONCE, 64)
    for index in (torch.randperm(len(x))[: len(rows)], torch.full((len(rows),), len(x) - 1)):
        assert torch.equal(any_size()((x, index, rows))[0], index_add(x, index, rows))


@pytest.mark.parametrize(("rows", "width"), [(1, 8), (8, 64), (16, 1000)])
def test_a_table_of_few_rows_is_summed_in_order(rows, width):
    model = export(index_add, inputs(rows, 7, width), (None, {0: ANY}, {0: ANY}))
    assert "ScatterElements" not in op_types(model)
    x, index, updates = inputs(rows, 5 * SERIAL_ITEMS // width, width)
    updates[3, 0] = torch.inf
    for run in (threaded(model), Runner(model, threads=1)):
        for some in (index, index * 0, index[:5]):
            args = x, some, updates[: len(some)]
            assert torch.equal(run(args)[0], index_add(*args))
        with pytest.raises(Exception, match="Out of range value in index"):
            run((x, index + 1, updates))


def test_a_large_scatter_fails_on_an_index_past_the_table():
    x, index, rows = inputs(4, 2 * AT_ONCE, 64)
    with pytest.raises(Exception, match="Out of range value in index"):
        any_size()((x, index + 1, rows))


def test_two_axes_that_count_from_the_end():
    def voxels(grid, i, j, features):
        return grid.index_put((i, j), features.round(), accumulate=True)

    count = 2 * AT_ONCE
    args = torch.zeros(3, 5, 8, 8), torch.randint(-3, 3, (count,)), torch.randint(-5, 5, (count,)), randn(count, 8, 8)
    assert torch.equal(threaded(export(voxels, args))(args)[0], voxels(*args))


@pytest.mark.parametrize("fn", [index_add, scatter_add])
def test_a_small_static_scatter_is_one_node(fn):
    assert op_types(export(fn, inputs(5, AT_ONCE, 64))) <= {"Unsqueeze", "Reshape", "Constant", "ScatterND"}


def test_scatter_add_takes_whole_rows_only_where_it_has_them():
    def others(x, index, rows):
        down, across = index[:, None].expand(-1, 4), index[None, :4].expand(6, -1)
        return x.scatter_add(0, down, rows[:, :4]), x.scatter_add(1, down, rows), x[:, :4].scatter_add(0, across, rows)

    args = inputs(6, 6, 8)
    model = export(others, args)
    assert "ScatterND" not in op_types(model)
    assert all(map(torch.equal, threaded(model)(args), others(*args)))

    model = export(scatter_add, inputs(5, 7, 64), ({0: ANY},) * 3)
    x, index, rows = inputs(40, 3 * AT_ONCE, 64)
    assert "ScatterND" in op_types(model)
    for some in (index, index[:1]):
        assert torch.equal(threaded(model)((x, some, rows))[0], scatter_add(x, some, rows))


def test_optimising_again_adds_nothing():
    args = inputs(50, 2 * AT_ONCE, 64)
    with faithful_ops.register():
        program = torch.onnx.export(Call(index_add), args, dynamo=True, verbose=False)
        before = len(list(nodes(program.model_proto.graph)))
        program.optimize()
    assert len(list(nodes(program.model_proto.graph))) <= before
    assert torch.equal(threaded(program.model_proto)(args)[0], index_add(*args))
