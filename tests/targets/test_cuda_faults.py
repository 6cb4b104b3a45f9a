"""The CUDA provider's faults, which every target avoids. They are modelled, or read from the graph's form."""

import onnx.reference
import onnx_ir as ir
import pytest
import torch
from onnx.reference.op_run import OpRun

from faithful_ops.onnx.reductions import REDUCTIONS
from faithful_ops.targets.cuda.many_axes import has_too_many_axes
from tests.cases import CASES
from tests.cases.ordering import TIES
from tests.harness import ANY, assert_matches, export, exported, reference_runner
from tests.placement import data_nodes
from tests.targets.cuda_model import faulty_top_k

ROWS = {case.name: case for case in CASES}


class TopK(OpRun):
    """With every fault at every length."""

    op_domain = ""

    def _run(self, x, k, axis=-1, largest=1, sorted=1):
        return faulty_top_k(x, k, axis, largest)


def with_faulty_top_k(model, x):
    return reference_runner(model, [TopK])([x])


def orderings(x):
    values, inverse, counts = torch.unique(x.nan_to_num(9, torch.inf, -torch.inf), True, True, True)
    stable = *x.sort(stable=True), *x.sort(stable=True, descending=True), x.isnan().long().argsort(stable=True)
    return *stable, x.sort()[0].abs(), x.topk(len(TIES) - 1)[0].abs(), values.abs(), inverse, counts


@pytest.mark.parametrize("target", ["cpu", "webgpu", "openvino"])
def test_sorts_survive_an_unstable_top_k_that_needs_finite_items(target):
    assert_matches(with_faulty_top_k(export(orderings, (TIES,), target=target), TIES), orderings(TIES))


def test_a_stable_sort_too_long_for_32_bits_is_refused():
    with pytest.raises(torch.onnx.OnnxExporterError, match="stable sort for this target takes at most 46340"):
        export(lambda x: x.sort(stable=True), (torch.ones(46341),), target="openvino")


@pytest.mark.parametrize("name", ["axes/nine", "axes/nine-dynamic", "axes/eight-complex"])
def test_no_node_works_on_more_than_eight_axes(name):
    model = ir.from_proto(onnx.shape_inference.infer_shapes(exported(ROWS[name])))
    assert not [node.op_type for node in model.graph if has_too_many_axes(node)]
    assert all(len(node.attributes.get_ints("perm", ())) <= 8 for node in model.graph)


def test_the_stock_export_works_on_nine_axes():
    case = ROWS["axes/nine"]
    model = ir.from_proto(export(case.fn, case.args, stock=True))
    assert {"Slice", "Transpose", "Mul", "Pad"} <= {node.op_type for node in model.graph if has_too_many_axes(node)}


def test_only_an_axis_that_may_be_empty_is_kept_and_squeezed():
    model = export(lambda x: (x.sum(0), x.mean(), x.sum(1)), (torch.ones(3, 4),), ({0: ANY},))
    reductions = [node for node in data_nodes(model.graph, {model.graph.input[0].name}) if node.op_type in REDUCTIONS]
    assert [onnx.helper.get_node_attr_value(node, "keepdims") for node in reductions] == [1, 1, 0]
