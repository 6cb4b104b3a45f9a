"""Small constants, of up to 16 items, stand in the branch that reads them."""

import math

import torch

from tests.harness import ANY, assert_matches, export, nodes, runners


def test_a_branch_reads_no_small_constant_from_the_main_graph():
    def fn(table, ids, offsets):
        return torch.nn.functional.embedding_bag(ids, table, offsets)

    args = torch.randn(50, 4), torch.randint(50, (9,)), torch.tensor([0, 2, 2, 7])
    model = export(fn, args, (None, {0: ANY}, {0: ANY}))
    branches = [attribute.g for node in model.graph.node for attribute in node.attribute if attribute.HasField("g")]
    read = {name for branch in branches for node in nodes(branch) for name in node.input}
    assert read
    assert not read & {constant.name for constant in model.graph.initializer if math.prod(constant.dims) <= 16}
    for run in runners(model):
        assert_matches(run(list(args)), fn(*args), 1e-6)
