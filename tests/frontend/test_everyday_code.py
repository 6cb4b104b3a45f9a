"""The code between the ops, as people write it. Each file runs at sizes that its example did not have."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn, tensor
from torch.nn.utils.rnn import pad_sequence

import faithful_ops
from faithful_ops.frontend import numbers
from tests.frontend.runs import AUTO, assert_runs, assert_stops, conditions
from tests.harness import Call, export, op_types

sdpa = F.scaled_dot_product_attention
future = nn.Transformer.generate_square_subsequent_mask


class With(nn.Module):
    def __init__(self, layers, fn):
        super().__init__()
        self.layers, self.fn = layers.eval(), fn

    def forward(self, *args):
        return self.fn(self.layers, *args)


def holds(fn, *calls, tol=3e-6):
    """The first call is the example, and the axes in which the others differ are free. A shape stands for a tensor."""
    calls = [tuple(x if torch.is_tensor(x) else randn(x) for x in call) for call in calls]
    free = tuple(
        {k: AUTO for k in range(x.ndim) if any(call[i].shape[k] != x.shape[k] for call in calls)} or None
        for i, x in enumerate(calls[0])
    )
    model = export(fn, calls[0], free if any(free) else None)
    assert_runs(model, fn, *calls, tol=tol)
    return model


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)


def padding(length, *lengths):
    return torch.arange(length) >= tensor(lengths)[:, None]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_transformer_with_causal_and_padding_masks():
    def call(net, x, y, mask):
        memory = net.encoder(x, src_key_padding_mask=mask)
        return memory, net.decoder(y, memory, future(y.shape[1]), memory_key_padding_mask=mask)

    net = With(nn.Transformer(8, 2, 1, 1, 16, batch_first=True), call)
    model = holds(net, [(2, 5, 8), (2, 4, 8), padding(5, 5, 3)], [(3, 9, 8), (3, 1, 8), padding(9, 2, 9, 4)])
    assert not conditions(model, "faithful_ops.branches")


def test_a_batch_of_one_stays_free():
    holds(encoder().eval(), [(1, 5, 8)], [(4, 7, 8)])


def test_a_view_of_attention_under_a_learned_bias():
    def call(bias, x):
        q = x.transpose(1, 2)
        mask = bias(x[0, :, :1, :1] * x[0, :, 0, :1]).permute(2, 0, 1)[None]
        return sdpa(q, q, q, mask).transpose(1, 2).contiguous().view(2, -1, 32)

    holds(With(nn.Linear(1, 4), call), [(2, 5, 4, 8)], [(2, 7, 4, 8)])


def test_attention_over_a_length_from_data():
    calls = [(2, 2, 5, 4), tensor([1, 0, 1, 1, 0]) > 0], [(2, 2, 7, 4), torch.arange(7) == 3]
    holds(lambda x, kept: sdpa(x, x[:, :, kept], x[:, :, kept]), *calls)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_with_its_score_and_mask_functions():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < 3), None, None, 5, 5, device="cpu")

    def call(q, k, slopes):
        return flex_attention(q, k, k, lambda score, b, h, i, j: score + slopes[h] * (i - j), mask, enable_gqa=True)

    holds(call, [(2, 4, 5, 8), (2, 2, 5, 8), (4,)])


def test_a_slice_of_one_item_broadcasts_over_its_own_axis():
    holds(lambda x: x[..., 1:2] + x, [(2, 4)], [(3, 7)], [(3, 2)])


def test_sizes_as_numbers():
    def call(x):
        height, width = x.shape[2:]
        return (
            x[:, :, : int(height * 0.75)] / float(width) * math.sqrt(width) + math.log(height) + len(x),
            F.avg_pool2d(x, x.shape[2:]),
            F.max_pool2d(x, (height // 2, width // 2)),
            x.unfold(2, height // 2, height // 4),
        )

    holds(call, [(2, 2, 12, 12)], [(3, 2, 13, 17)], [(1, 2, 5, 4)])
    assert not {"int", "float", "len", "range"} & globals().keys() and math.sqrt.__module__ == "math"


def test_sizes_that_are_computed_in_tensors():
    def overlapping(x):
        count = torch.div(x.size(1), 4, rounding_mode="trunc")
        chunks = x.view(x.size(0), count, 4)
        padded = x.new_zeros((x.size(0), count * 2, 4))
        padded[:, 1:] = chunks.as_strided((x.size(0), 2 * chunks.size(1) - 1, 4), (chunks.stride(0), 2, 1))
        return padded[:, : count + 1]

    holds(overlapping, [(2, 12)], [(3, 20)], [(1, 4)])


def test_a_size_in_a_tensor_is_forgotten_once_that_is_written_to():
    def fn(x):
        count = tensor(x.size(0)) - 1
        count += (x > 9).sum() + 2
        return torch.zeros(count) + x.sum()

    holds(fn, [(3,)], [tensor([10.0, 0, 11, 0])])


def test_a_slice_whose_end_from_data_is_checked_later():
    def fn(lengths):
        n = lengths.sum().item()
        table = torch.arange(99.0)[: 2 * n - 1]
        torch._check(n >= 1)
        torch._check(n <= 20)
        return table * 2

    holds(fn, [tensor([1, 2, 3])], [tensor([4, 2, 3])])


def test_a_loop_over_the_experts_that_are_hit_fixes_only_their_number():
    def experts(x):
        chosen, y = x.argmax(1), torch.zeros_like(x)
        for expert in F.one_hot(chosen, 3).sum(0).nonzero():
            (rows,) = torch.where(chosen == expert[0])
            y.index_add_(0, rows, x[rows] * (expert[0] + 1))
        return y

    model = holds(experts, [torch.eye(3)[[0, 1, 1]]], [torch.eye(3)[[2, 0, 2, 2]]])
    assert_stops(model, (torch.eye(3),), "test_everyday_code.py")


def test_a_mask_may_select_more_items_than_the_input_has():
    def select(x, scores):
        chosen = x.masked_select(scores > -9)
        return chosen * (2 if chosen.shape[0] > 4 else 3)

    holds(select, [(4,), (5, 4)], [(4,), (1, 4)], [(4,), (9, 4)])
    plain, args = Call(lambda x, scores: x.masked_select(scores > -9)), (randn(4), randn(5, 4))
    assert_runs(faithful_ops.export(torch.export.export(plain, args), verbose=False).model_proto, plain, args)


@pytest.mark.parametrize("can_export", [True, False])
def test_a_long_detour_for_the_export_is_left_if_eager_s_route_exports(can_export):
    def solve(a):
        if not torch.compiler.is_exporting():
            inverse = torch.linalg.solve_triangular(a, torch.eye(40), upper=False, unitriangular=True)
            return inverse if can_export else tensor(inverse.numpy())
        a = -a.tril(-1)
        for i in range(1, 40):
            a[i, :i] += a[i, :i].clone() @ a[:i, :i].clone()
        return a + torch.eye(40)

    model = holds(solve, [randn(40, 40) / 40])
    assert (len(model.graph.node) < 150) == can_export


def test_a_size_in_a_root_does_not_hide_a_guard():
    model = export(lambda x, y: x[1:].shape[0] * y / math.sqrt(y.shape[0]), (randn(4), randn(9)), ({0: AUTO},) * 2)
    assert conditions(model) == ["args_0.shape[0] >= 1"]


def test_what_stands_in_for_a_type_passes_for_it():
    with numbers.kept_symbolic(names := {}):
        assert eval("isinstance(2, int), int('7'), type(2.5) == float, isinstance(range(3), range)", names) == (
            (True, 7, True, True)
        )


def test_a_group_for_each_sample():
    def call(x, filters):
        return F.conv2d(x.reshape(1, -1, 6, 6), filters.flatten(0, 1), groups=x.shape[0])

    holds(call, *([(n, 3, 6, 6), (n, 4, 3, 3, 3)] for n in (2, 5, 1)))


def test_pieces_that_data_cuts_are_padded():
    calls = [(9, 2), tensor([2, 4, 3])], [(12, 2), tensor([7, 0, 5])]
    holds(lambda x, lengths: pad_sequence(x.split(lengths.tolist()), padding_value=-1.0), *calls)


def test_windows_padded_to_a_multiple():
    def call(x):
        padded = F.pad(x, (0, (7 - x.shape[1] % 7) % 7))
        return padded.view(2, -1, 7).softmax(2).flatten(1)[:, : x.shape[1]]

    holds(call, [(2, 17)], [(2, 21)], [(2, 30)], [(2, 3)])


def test_a_loop_over_chunks_fixes_only_their_number():
    def call(x):
        return torch.cat([x[:, start : start + 8].softmax(1) for start in range(0, x.shape[1], 8)], 1)

    assert_stops(holds(call, [(2, 20)], [(2, 17)], [(2, 24)]), [randn(2, 25)], "(args_0.shape[1] + 7) // 8 == 3")


def smooth():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))


def test_forces_from_an_energy():
    def call(net, places, edges):
        with torch.enable_grad():
            places = places.detach().requires_grad_()
            messages = net(places[edges[0]] - places[edges[1]])
            energy = places.new_zeros(places.shape[0], 2).index_add(0, edges[0], messages).pow(2).sum()
            return energy.detach(), -torch.autograd.grad(energy, places)[0]

    holds(With(smooth(), call), [(5, 3), torch.randint(5, (2, 9))], [(8, 3), torch.randint(8, (2, 20))], tol=1e-5)


def test_functional_gradients():
    def call(net, x):
        jacobian = torch.autograd.functional.jacobian(lambda z: net(z).sum(0), x, vectorize=True)
        return torch.func.grad(lambda z: net(z).sum())(x), torch.func.jacrev(net)(x), jacobian

    holds(With(smooth(), call), [(4, 3)], [(7, 3)], tol=1e-5)


def test_einsum_under_autocast():
    def call(a, b):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.einsum("ij,kj->ik", a @ b.T, b.T)

    holds(call, [(3, 4), (5, 4)], [(6, 4), (5, 4)], tol=2**-7)


def test_the_data_attribute():
    def call(layer, x):
        y = x.data @ layer.weight.data
        y.data.mul_(2)
        y.data = y.data + 1
        return y

    holds(With(nn.Linear(3, 3), call), [(4, 3)], [(5, 3)])


def test_a_map_needs_no_loop():
    from torch._higher_order_ops.map import map as for_each

    model = holds(lambda x, y: for_each(lambda row, y: row.sin() @ y, x, y), [(4, 3), (3, 2)], [(9, 3), (3, 2)])
    assert not {"Loop", "Scan"} & op_types(model)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse_buffers_stay_sparse():
    held = nn.Module()
    held.coo = nn.Buffer(torch.eye(300).roll(1, 0).to_sparse())
    held.csr = nn.Buffer(torch.eye(300).roll(2, 0).to_sparse_csr())
    model = holds(With(held, lambda held, x: held.csr @ torch.sparse.mm(held.coo.t(), x)), [(300, 3)], [(300, 7)])
    assert model.ByteSize() < 300 * 300 and held.coo.is_sparse


def test_a_failed_trace_gives_one_short_message(capfd):
    def call(x):
        return {1.5: -x}.get(x.sum().item(), x)

    with pytest.raises(torch.onnx.OnnxExporterError) as failure:
        faithful_ops.export(Call(call), (randn(3),), verbose=False)
    _, place, way_out = str(failure.value).splitlines()
    assert "test_everyday_code.py:" in place and place.endswith("x.sum().item(), x)")
    assert "Keep it in a tensor" in way_out
    assert len("".join(capfd.readouterr()).splitlines()) < 10


@pytest.mark.parametrize("is_written", [False, True])
def test_a_branch_to_contiguous_counts_only_if_a_write_follows(is_written):
    def call(x):
        y = (x + 1).t()
        z = y.contiguous() if x.shape[0] >= 64 else y
        return (z.mul_(2) if is_written else z * 2) + y

    model = holds(call, [(3, 4)], [(70, 4)])
    assert bool(conditions(model, "faithful_ops.branches")) == is_written


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_layer_that_is_converted_inside_forward(dtype):
    layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    net = With(layers, lambda layers, x: layers.to(dtype)(x.to(dtype)))
    model = export(net, (randn(3, 4),), ({0: AUTO},))
    assert {type(x) for x in layers.parameters()} == {nn.Parameter} and layers[0].weight.dtype == torch.float32
    assert_runs(model, net, (randn(5, 4),), tol=3e-6)


def test_torch_masked_stretches_a_mask_that_had_the_full_shape():
    masks = [randn(shape) > 0 for shape in ((3, 5), (1, 4), (2, 1))]
    calls = zip(((3, 5), (6, 4), (2, 7)), masks, strict=True)
    assert "If" not in op_types(holds(lambda x, mask: torch.masked.sum(x, 1, mask=mask), *calls))


def test_statistics_that_are_converted_and_then_updated_are_refused():
    net = With(nn.BatchNorm1d(4), lambda norm, x: norm.double()(x.double()))
    net.layers.train()
    with pytest.raises(torch.onnx.OnnxExporterError, match="its shape or type changes"):
        export(net, (randn(3, 4),))
