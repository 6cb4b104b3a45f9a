import torch
import torch.nn.functional as F
from torch import randn, tensor

from tests.harness import ANY, Case, U, accurate, exact, rounded_once

aten = torch.ops.aten
MODES = ("sum", "mean", "max")
SEQUENCES = ("SequenceAt", "SequenceInsert", "ConcatFromSequence")  # the marks of a loop over bags
RAGGED = [3, 0, 5, 1, 0]
FUNCTIONAL, ATEN = "aten_embedding_bag_padding_idx", "aten_embedding_bag"
CPU_EAGER = {"reference": "cpu"}  # On a GPU, an empty bag's max_indices are -1.
ALL_DYNAMIC = (None, {0: ANY}, {0: ANY})


def bags(lengths, rows=50, dtype=torch.float32, index=torch.int64, last=False):
    ends = tensor([0, *lengths]).cumsum(0)
    indices = torch.randint(rows, (sum(lengths),), dtype=index)
    return randn(rows, 8).to(dtype), indices, (ends if last else ends[:-1]).to(index)


def ragged(**options):
    return lambda w, i, o, s=None: F.embedding_bag(i, w, o, per_sample_weights=s, **options)


def grid(**options):
    return lambda w, i, s=None: F.embedding_bag(i, w, per_sample_weights=s, **options)


def bag(name, fn, *args, kernel=FUNCTIONAL, forbid=SEQUENCES, **rest):
    return accurate(f"bag/{name}", kernel, fn, *args, forbid=forbid, **rest)


def poisoned():
    """Rows 0 and 49, which unused slots point at, are not finite. Nor is row 7."""
    w = randn(50, 8)
    w[0], w[7], w[49, :4], w[49, 4:] = torch.nan, torch.inf, -torch.inf, torch.nan
    return w, tensor([0, 1, 2, 7, 3, 5, 0, 4, 49, 6, 6, 49, 49]), tensor([0, 3, 4, 4, 6, 8, 10, 12])


def all_results(spelling, mode, last, padding):
    return lambda w, i, o: spelling(w, i, o, False, mode, False, None, last, padding)


def sum_results(w, i, o):
    """On the CPU, sum mode leaves offset2bag and bag_size unfilled. Mean mode has the true ones."""
    return aten._embedding_bag(w, i, o)[0], *aten._embedding_bag(w, i, o, False, 1)[1:3]


def twice(layer):
    return lambda w, i, o: layer(w, i, o) + layer(w, i.flip(0), o)


def on_a_copy(fn):
    """max_norm writes to the table."""
    return lambda w, *rest: fn(w.clone(), *rest)


class SeveralLayers(torch.nn.Module):
    """The tables are small, so the optimiser settles their Ifs and merges the branches into one graph."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.EmbeddingBag(50, 8, padding_idx=k) for k in range(2))

    def forward(self, i, o):
        return [y for layer in self.layers for y in (layer(i, o), layer(i.view(3, 3)))]


class SideBySide(torch.nn.Module):
    """Tables of two widths, with every option that the bags of one kernel may differ in."""

    def __init__(self):
        super().__init__()
        bag = torch.nn.EmbeddingBag
        self.plain, self.weighted = bag(50, 8, mode="sum"), bag(10**5, 8, mode="sum", padding_idx=7)
        self.mean, self.last = bag(60, 12, padding_idx=-57), bag(70, 8, mode="sum", include_last_offset=True)

    def forward(self, i, o, j, p):
        first = self.plain(i, o).neg()  # A reader before the group's last bag.
        ends = torch.cat([p, p.new_full((1,), j.shape[0])]).int()
        return first, self.weighted(j, p, j.float() - 9), self.mean(i, o), self.last(j.int(), ends)


def two_requests(first, second):
    return *bags(first)[1:], *bags(second)[1:]


def in_a_branch(w, i, o):
    return torch.cond(w.sum() > 0, lambda w: ragged(mode="sum")(w, i, o), lambda w: ragged(mode="max")(w, i, o), (w,))


CASES = [
    Case("bag/several-layers", FUNCTIONAL, SeveralLayers(), bags(RAGGED)[1:], 1e-6),
    # Here the optimiser inlines an If, whose names then meet those in the Loop before it.
    Case("bag/several-layers-float64", FUNCTIONAL, SeveralLayers().double(), bags(RAGGED)[1:], 1e-14),
    Case(
        "bag/side-by-side",
        "bags_side_by_side",
        SideBySide(),
        two_requests(RAGGED, [2, 9]),
        1e-6,
        dynamic=({0: ANY},) * 4,
        more=[two_requests([1], [20]), two_requests([0, 0], [4] * 70)],
    ),
    bag("in-a-branch", in_a_branch, (w := bags(RAGGED))[0], *w[1:], more=[(-w[0], *w[1:])]),
    *(
        bag(
            f"{mode}-any-shape",
            ragged(mode=mode, padding_idx=padding),
            *bags(RAGGED),
            dynamic=ALL_DYNAMIC,
            more=[bags([30_000]), bags([20]), bags([0, 0]), bags([]), bags([9000, 1, 300, 2, 0] + [3] * 3000)],
        )
        for mode, padding in zip(MODES, (None, 3, -1), strict=True)
    ),
    *(
        bag(f"{mode}-nonfinite-rows-padding-{padding}", ragged(mode=mode, padding_idx=padding), *poisoned())
        for mode in MODES
        for padding in (None, 0)
    ),
    bag(
        "weights-padding-last-offset",
        ragged(mode="sum", padding_idx=2, include_last_offset=True),
        *bags(RAGGED, 5, last=True),
        randn(9),
    ),
    bag(
        "weights-any-shape",
        ragged(mode="sum"),
        *bags(RAGGED),
        randn(9),
        dynamic=(*ALL_DYNAMIC, {0: ANY}),
        more=[(*bags(x), randn(sum(x))) for x in ([100], [300, 2], [9001, 0, 13, 7] + [21] * 70)],
    ),
    bag("static-in-runs", ragged(mode="sum", include_last_offset=True), *bags([5000, 0, 4003], last=True)),
    bag("only-padding", ragged(mode="max", padding_idx=0), *bags([2, 3], 1)),
    bag("no-indices", ragged(mode="mean"), *bags([0, 0])),
    bag("no-rows", ragged(mode="sum"), randn(0, 8), *bags([0, 0])[1:]),
    bag(
        "small-after-large",
        lambda w, i, o: ragged(mode="sum")(w, i, o)[1],
        tensor([[1e30], [1e-30]]),
        tensor([0, 0, 1, 1]),
        tensor([0, 2]),
    ),
    bag("int32", ragged(mode="mean", sparse=True, scale_grad_by_freq=True), *bags(RAGGED, index=torch.int32)),
    bag("float64", ragged(mode="sum"), *bags(RAGGED, dtype=torch.float64), tol=6 * U[torch.float64]),
    bag(
        "dynamic-table",
        ragged(mode="sum"),
        *bags(RAGGED),
        dynamic=({0: ANY, 1: ANY}, None, None),
        more=[(randn(70, 3), *bags(RAGGED)[1:])],
    ),
    # Sums of three halves are exact in float32, so the one rounding decides every bit.
    *(
        rounded_once(f"bag/{mode}-{dtype}", FUNCTIONAL, ragged(mode=mode), *bags([3] * 40, dtype=dtype))
        for mode in MODES
        for dtype in (torch.float16, torch.bfloat16)
    ),
    bag("float16-long", ragged(mode="sum"), *bags([900] * 8, dtype=torch.float16), tol=U[torch.float16] / 4),
    *(
        bag(
            f"grid-{mode}-padding-{padding}",
            grid(mode=mode, padding_idx=padding),
            poisoned()[0],
            torch.randint(9, (30, 3)),
            dynamic=(None, {0: ANY, 1: ANY}),
            more=[(randn(50, 8), torch.randint(9, (2, 70)))],
        )
        for mode in MODES
        for padding in (None, 0)
    ),
    *(
        bag(
            f"grid-weights-padding-{padding}",
            grid(mode="sum", padding_idx=padding),
            randn(4, 8),
            torch.randint(4, (6, 3), dtype=torch.int32),
            randn(6, 3),
            forbid=("Loop",),
        )
        for padding in (None, 1)
    ),
    bag(
        "grid-dynamic-batch",
        grid(mode="mean"),
        randn(4, 8),
        torch.randint(4, (6, 3)),
        dynamic=(None, {0: ANY}),
        more=[(randn(4, 8), torch.randint(4, (1, 3)))],
    ),
    bag(
        "offsets-that-only-look-equal",
        lambda w, i: F.embedding_bag(i.flatten(), w, torch.arange(0, 12, 3)),
        randn(4, 8),
        torch.randint(4, (6, 3)),
    ),
    *(
        bag(
            f"max-norm-{p}",
            on_a_copy(twice(ragged(mode="sum", max_norm=2.5, norm_type=p))),
            *bags(RAGGED),
            kernel="aten_embedding_renorm",
            forbid=("ScatterND",),
        )
        for p in (2.0, 1.5, float("inf"))
    ),
    bag(
        "max-norm-embedding",
        on_a_copy(lambda w, i: F.embedding(i, w, max_norm=1.0)),
        *bags(RAGGED, 5)[:2],
        kernel="aten_embedding_renorm",
    ),
    *(
        exact(
            f"bag/results-{spelling}-{last}-{padding}",
            ATEN,
            all_results(spelling, 2, last, padding),
            *bags(RAGGED, 6, last=last, index=index),
            dynamic=ALL_DYNAMIC,
            more=[bags([0, 2, 7], 6, last=last, index=index)],
            options=CPU_EAGER,
        )
        for spelling, last, padding, index in (
            (aten._embedding_bag, False, -1, torch.int32),
            (aten._embedding_bag_forward_only, True, 2, torch.int64),
            (aten.embedding_bag.padding_idx, True, -1, torch.int64),
        )
    ),
    exact(
        "bag/results-nonfinite",
        ATEN,
        all_results(aten._embedding_bag, 2, False, -1),
        *poisoned(),
        options=CPU_EAGER,
    ),
    Case("bag/results-sum", ATEN, lambda w, i, o: aten.embedding_bag(w, i, o)[:3], bags(RAGGED), 1e-6, sum_results),
]
