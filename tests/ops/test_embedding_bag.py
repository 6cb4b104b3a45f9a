import functools

import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.quantization import quantize_dynamic
from torch import randn, tensor

import faithful_ops
from faithful_ops.diagnose.runtime import Runner
from tests.cases.embedding_bag import ALL_DYNAMIC, MODES, RAGGED, bags, grid, ragged
from tests.harness import ANY, NO_SPINNING, U, assert_matches, export, nodes, op_types, usual_nodes
from tests.targets.cuda_model import cuda_model

aten = torch.ops.aten


@functools.cache
def any_bags_file(mode, padding, target="cpu"):
    return export(ragged(mode=mode, padding_idx=padding), bags(RAGGED), ALL_DYNAMIC, target=target)


@functools.cache
def any_bags(mode, padding, provider, threads=4, target="cpu"):
    return Runner(any_bags_file(mode, padding, target), provider, threads=threads, config=NO_SPINNING)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("padding", [None, 0])
@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=60)
@given(
    lengths=st.lists(st.integers(0, 6) | st.integers(0, 700) | st.just(40_000), max_size=30),
    seed=st.integers(0, 999),
    poison=st.lists(st.tuples(st.integers(0, 49), st.sampled_from([torch.nan, torch.inf, -torch.inf])), max_size=2),
)
def test_ragged_bags_keep_the_stated_bound(mode, padding, target, provider, lengths, seed, poison):
    torch.manual_seed(seed)
    w, i, o = bags(lengths or [0])
    w *= 10.0 ** torch.randint(-6, 6, (50, 1))
    for row, value in poison:
        w[row, row % 8] = value
    fn = ragged(mode=mode, padding_idx=padding)
    (got,) = any_bags(mode, padding, provider, target=target)([w, i, o])
    eager, true = fn(w, i, o), fn(w.double(), i, o)
    finite = eager.isfinite()
    assert_matches([got[~finite]], eager[~finite])
    length = tensor(lengths or [0])[:, None]
    bound = 0 if mode == "max" else (length.clamp(max=256) + length / 256 + 1) * U[torch.float32]
    assert ((got - true).abs() <= bound * fn(w.nan_to_num().abs().double(), i, o))[finite].all()


@functools.cache
def any_sums(padding, weighted, provider):
    """With a padding_idx, torch fixes the table's width at 8. Without one it is free."""
    args = bags(RAGGED)
    args += (randn(len(args[1])),) * weighted
    dynamic = {1: ANY} if padding is None else None, *[{0: ANY}] * (len(args) - 1)
    file = export(ragged(mode="sum", padding_idx=padding), args, dynamic)
    return Runner(file, provider, threads=4, config=NO_SPINNING)


@pytest.mark.parametrize("padding", [None, 0])
@pytest.mark.parametrize("weighted", [False, True])
@settings(max_examples=40)
@given(
    count=st.sampled_from([64, 65, 511, 512, 513, 2999, 4096]) | st.integers(64, 6000),
    longest=st.sampled_from([0, 1, 4, 40, 256, 257]),
    has_outlier=st.booleans(),
    dim=st.sampled_from([1, 8, 64]),
)
def test_many_bags_have_exact_sums_of_integers(padding, weighted, provider, count, longest, has_outlier, dim):
    torch.manual_seed(count)
    lengths = torch.randint(longest + 1, (count,))
    lengths[count // 2] = 250 if has_outlier else longest
    assert_exact_sums(lengths, dim, padding, weighted, provider)


@pytest.mark.parametrize("padding", [None, 0])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_few_long_bags_have_exact_sums_of_integers(padding, weighted, provider):
    singles = [[n] for n in (256, 257, 319, 320, 321, 8191, 8192, 8193)]
    for lengths in (*singles, [0, 257], [320, 0, 1], [4096, 4095], [4097, 1], [257] * 31):
        for dim in (1, 8, 64):
            assert_exact_sums(tensor(lengths), dim, padding, weighted, provider)


def assert_exact_sums(lengths, dim, padding, weighted, provider):
    table, indices = (
        torch.randint(-9, 9, (50, dim if padding is None else 8)).float(),
        torch.randint(1, 50, (int(lengths.sum()),)),
    )
    # A slot of padding must not read any row of the table, and an infinity must stay in its own bag.
    table[0], table[1], indices[indices == 1] = torch.nan, torch.inf, 2 if padding is None else 0
    indices[-1:] = 1
    args = [table, indices, lengths.cumsum(0) - lengths, *[torch.randint(1, 9, indices.shape).float()] * weighted]
    run = any_sums(padding, weighted, provider)
    assert_matches(run(args), ragged(mode="sum", padding_idx=padding)(*args))


@pytest.mark.parametrize(
    "lengths",
    [[9000, 1, 300] + [17] * 3000, [40, 9, 33], [200], [5000], [700, 900, 5], [9, 5] * 999, [250] * 600],
    ids=lambda lengths: f"{len(lengths)}x{max(lengths)}",
)
def test_results_do_not_depend_on_the_run_or_the_threads(lengths):
    args = bags(lengths)
    first, *others = (any_bags("sum", None, "CPUExecutionProvider", threads)(args) for threads in (1, 4, 4, 8))
    for other in others:
        assert_matches(other, first)


@pytest.mark.parametrize("padding", [None, 0])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("indices", "offsets", "message"),
    [
        ([1, -1], [0], "must not be negative"),
        ([1, -50], [0, 1], "must not be negative"),
        ([1, 50], [0], "out of data bounds"),
        ([1, 2], [1], "offsets must start at 0"),
        ([1, 2], [-1], "offsets must start at 0"),
        ([1, 2, 3], [0, 2, 1], "never fall"),
        ([1, 2, 3], [2, 1], "offsets must start at 0"),
        ([1, 2], [-(2**63), 2**63 - 1], "offsets must start at 0"),
        ([1, 2], [0, 3], "within indices"),
        ([1, 2], [0, 2**40], "within indices"),
    ],
)
def test_bad_data_fails_the_run(mode, padding, indices, offsets, message):
    with pytest.raises(Exception, match=message):
        any_bags(mode, padding, "CPUExecutionProvider")([randn(50, 8), tensor(indices), tensor(offsets)])


@pytest.mark.parametrize("index", [-1, 50])
def test_a_bad_index_in_equal_bags_fails_the_run(index):
    layer = torch.nn.EmbeddingBag(50, 8)
    run = Runner(export(layer, (torch.zeros(2, 3, dtype=torch.int64),)))
    with pytest.raises(Exception, match=r"negative|out of data bounds"):
        run([torch.full((2, 3), index)])


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda w, i, o: aten._embedding_bag(w, i, o, False, 5)[0], "mode"),
        (lambda w, i, o: ragged(mode="sum")(w, i, o, i.double()), "per_sample_weights"),
        (lambda w, i, o: ragged(mode="mean")(w, i, o, i.float()), "per_sample_weights"),
        (lambda w, i, o: ragged(padding_idx=50)(w, i, o), "padding_idx"),
        (lambda w, i, o: ragged()(w, i.float(), o), "indices"),
        (lambda w, i, o: aten._embedding_bag(w, i, o[None])[0], "offsets"),
    ],
)
def test_what_eager_rejects_the_export_rejects(fn, message):
    args = bags(RAGGED)
    # An unknown mode crashes the process in torch 2.7 and 2.8.
    if message != "mode" or torch.__version__ >= "2.9":
        with pytest.raises((RuntimeError, ValueError, NotImplementedError)):
            fn(*args)
    with pytest.raises(torch.onnx.OnnxExporterError, match=message):
        export(fn, args)


@pytest.mark.parametrize("optimize", [True, False])
def test_unused_results_cost_nothing(optimize):
    model = export(ragged(mode="max"), bags(RAGGED), optimize=optimize)
    # The other results need a search for each maximum's place, and a running count of the bags.
    used = [node.op_type for node in usual_nodes(model.graph)]
    assert not {"ArgMax", "CumSum"} & set(used) and used.count("Loop") == 1


writes_a_parameter = pytest.mark.xfail(
    not hasattr(torch.export.graph_signature.OutputKind, "PARAMETER_MUTATION"),
    reason="this torch.export cannot trace a write to a parameter",
    raises=torch.onnx.OnnxExporterError,
    strict=True,
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("max_norm", [None, pytest.param(1.0, marks=writes_a_parameter)])
def test_the_table_is_stored_once_and_only_gathered_from(tmp_path, dtype, max_norm):
    layer = torch.nn.EmbeddingBag(20_000, 16, max_norm=max_norm, padding_idx=0, dtype=dtype).eval()
    _, *args = bags(RAGGED)
    path = tmp_path / "bag.onnx"
    faithful_ops.export(
        layer, tuple(args), path, dynamic_shapes=({0: ANY}, {0: ANY}), external_data=True, verbose=False
    )
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < layer.weight.nbytes + 200_000
    graph = onnx.load(path, load_external_data=False).graph
    assert {node.op_type for node in nodes(graph) if "weight" in node.input} == {"Gather"}
    got = Runner(path)(args)
    with torch.no_grad():
        assert_matches(got, layer(*args), 4 * U[dtype])


class Layers(torch.nn.Module):
    """One table for each form of bag."""

    def __init__(self):
        super().__init__()
        options = {"mode": "sum"}, {"mode": "mean", "padding_idx": 0}, {"mode": "max"}
        self.layers = torch.nn.ModuleList(torch.nn.EmbeddingBag(2000, 64, **x) for x in options)

    def forward(self, i, o, s):
        weighted, padded, largest = self.layers
        return weighted(i, o, s), padded(i.view(-1, 3)), largest(i, o)


@pytest.mark.parametrize("dynamic", [None, ({0: torch.export.Dim.AUTO},) * 3], ids=["static", "dynamic"])
def test_dynamic_quantisation_shrinks_the_tables(tmp_path, dynamic):
    model, args = Layers(), (*bags([300, 0, 5, 1], 2000)[1:], randn(306))
    onnx.save(export(model, args, dynamic), wide := tmp_path / "float32.onnx")
    quantize_dynamic(wide, narrow := tmp_path / "int8.onnx")
    stored = [sum(len(t.raw_data) for t in onnx.load(path).graph.initializer) for path in (wide, narrow)]
    assert stored[1] < 0.26 * stored[0]
    # 255 steps span about 9 standard deviations, so an item is off by 0.01 of one, in the root mean square.
    assert_matches(Runner(narrow)(args), model(*args), 0.02)


@pytest.mark.parametrize("lengths", [[20], [3, 12, 0, 7], [30] * 100, [30] * 700], ids=len)
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_the_default_file_sums_without_a_product_that_tf32_would_round(mode, lengths):
    args = bags(lengths)
    assert_matches(cuda_model(any_bags_file(mode, None))(args), ragged(mode=mode)(*args), 1e-6)


@pytest.mark.parametrize("mode", MODES)
def test_a_file_for_cuda_never_waits_for_the_device(mode):
    def fn(w, i, o):
        forms = [f(mode=mode, padding_idx=padding) for f in (ragged, grid) for padding in (None, 3)]
        return [f(w, i, o) for f in forms[:2]] + [f(w, i.view(-1, 3)) for f in forms[2:]]

    args = bags([300, 0, 5, 1])
    model = export(fn, args, target="cuda")
    assert not op_types(model) & {"Loop", "If", "NonZero", "Compress", "TopK", "MatMul", "Shape"}
    assert_matches(cuda_model(model)(args), fn(*args), 1e-6)


def test_equal_bags_for_cuda_pass_over_their_rows_once():
    model = export(grid(mode="sum"), (randn(50, 8), torch.randint(50, (6, 3))), target="cuda")
    (rows,) = (node.output[0] for node in model.graph.node if node.op_type == "Gather")
    assert [node.op_type for node in model.graph.node if rows in node.input] == ["ReduceSum"]


@pytest.mark.parametrize(("options", "row"), [({"target": "cuda"}, -1), ({"target": "cuda", "reference": "cpu"}, 0)])
def test_max_indices_of_an_empty_bag_follow_the_reference(options, row):
    def fn(w, i, o):
        return aten._embedding_bag(w, i, o, False, 2)[3]

    want = fn(*(args := bags(RAGGED)))
    want[tensor(RAGGED) == 0] = row
    assert_matches(Runner(export(fn, args, **options))(args), want)
