"""The sums of ragged bags, for a target on which a branch or a Loop is cheap.

The file takes the cheapest way for the sizes that it is given: one or two bags are summed where they lie, bags that fit
in cache are padded to one length, and the others are summed tile by tile.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx_ir as ir

from faithful_ops.onnx.checks import named
from faithful_ops.onnx.context import branches_are_cheap
from faithful_ops.onnx.control_flow import choose
from faithful_ops.onnx.graph import DOUBLE, INT32, INT64, cast, const, has_float64, op
from faithful_ops.onnx.products import product, with_products_in
from faithful_ops.onnx.sizes import arange, at_most, cut, ints, pad_end, reshape, shares, size
from faithful_ops.ops.embedding_bag.bad_indices import has_bad_index, spoiled_if
from faithful_ops.ops.embedding_bag.bags import (
    MEAN,
    NO_PADDING,
    OFFSETS_RULE,
    RUN,
    Bags,
    Request,
    divided,
    longest,
    parted,
    reduced,
)
from faithful_ops.ops.embedding_bag.fetching import in_pieces, tile_rows
from faithful_ops.ops.embedding_bag.tiles import ZERO_ROW, Gathered, Reader, by_length, in_order

Summing = Callable[[], ir.Value]

_STAGE = RUN // 2
_MANY = 64
"""With fewer results than threads, a ReduceSum over a middle axis may add in another order."""
_IN_RUNS = _MANY * _STAGE
"""So many rows can be summed as _MANY runs. That takes far fewer nodes than sorted tiles."""
_PADDED_ROWS_OF_TWO = 96
"""With more rows, padding two bags would take longer than a Loop over them."""
_STRANDS, _ROWS_OF_TWO = 8, 1792
"""Each of two bags is then summed as so many interleaved runs, which keeps the bound up to so many rows."""
_ABREAST = 8
"""ReduceSum pays for each index of its first axis, so a tile of very many bags has at least this many side by side."""


def _total(request: Request, rows: ir.Value, weights: ir.Value | None, is_short: bool) -> ir.Value:
    if weights is not None and is_short and has_float64():
        # It is quicker than a Mul and a ReduceSum, and in float64 it needs no probe.
        factors, dtype = op.Unsqueeze(weights, [0]), request.table.compute_type
        return with_products_in(DOUBLE, lambda: [product(factors, rows, dtype)])()[0]
    terms = rows if weights is None else op.Mul(rows, op.Unsqueeze(weights, [1]))
    if not is_short:
        # There is one more row than there are indices: that of zeros.
        slots = op.Add(ints(request.total), const([_MANY]))
        missing = op.Sub(const([_MANY - 1]), op.Mod(slots, const([_MANY])))
        runs = reshape(pad_end(terms, 0, missing), _MANY, op.Div(slots, const([_MANY])), request.dim)
        terms = reduced(op.ReduceSum, runs, 1)
    return op.ReduceSum(terms, [0])


def _only_bag(request: Request, gathered: Gathered, is_short: bool) -> ir.Value:
    """[1, dim]: the sum of all the rows."""
    assert gathered.rows is not None
    total = _total(request, gathered.rows, gathered.weights() if gathered.weights else None, is_short)
    # A size of 0 keeps the axis as it is, so this fails unless the one offset is 0.
    return named(op.Reshape(total, op.Mul(op.Gather(cast(request.offsets, INT64), [0]), const([2, 0]))), OFFSETS_RULE)


def _two_bags(request: Request, gathered: Gathered) -> ir.Value:
    """[bags, dim], for one or two. Each is split off as whole groups of _STRANDS rows, and the rows left over.

    The first two parts come to the row of zeros and twice the first offset. So unless the offsets keep their rule, the
    parts add up to too many rows, and the run fails.
    """
    assert gathered.rows is not None
    # Without the Clip, huge offsets could add up to the right number by overflow.
    offsets = op.Clip(cast(request.offsets, INT64), const(-1), const(_ROWS_OF_TWO + 1))
    edges = op.Concat(const([-1, 0]), offsets, ints(request.total), ints(request.total), axis=0)
    lengths = op.Abs(op.Sub(*(op.Gather(edges, at) for at in ([2, 2, 3, 3, 4, 4], [0, 1, 2, 2, 3, 3]))))
    # Modulo `whole` a length stays as it is, and modulo 1 it is 0.
    whole, group = 2 * _ROWS_OF_TWO, _STRANDS
    moduli = [whole, whole, whole, group, whole, group], [1, 1, group, 1, group, 1]
    sizes = op.Sub(*(op.Mod(lengths, const(each)) for each in moduli))
    terms = gathered.rows
    terms = terms if gathered.weights is None else op.Mul(terms, op.Unsqueeze(gathered.weights(), [1]))
    # Not every runtime's Split checks its sizes. A size of 0 keeps the axis as it is.
    terms = named(op.Reshape(terms, op.Mul(op.ReduceSum(sizes), const([1, 0]))), OFFSETS_RULE)
    _, _, *parts = parted(terms, sizes, 6)

    def summed(groups: ir.Value, rest: ir.Value) -> ir.Value:
        strands = op.ReduceSum(op.Reshape(groups, ints(-1, _STRANDS, request.dim)), [0], keepdims=0)
        return op.ReduceSum(op.Concat(strands, rest, axis=0), [0])

    sums = op.Concat(summed(*parts[:2]), summed(*parts[2:]), axis=0)
    sums = divided(sums, op.Gather(lengths, [2, 4]), gathered.dtype) if request.mode == MEAN else sums
    return cut(sums, 0, 0, ints(gathered.count))


def _positions(bags: Bags, slots: ir.Value, dtype: ir.DataType = INT64) -> ir.Value:
    """Where each bag's item in each slot is. A slot that a bag does not need reads the row of zeros."""
    # This is several times quicker than a Where.
    return op.Mul(op.Add(bags.starts, slots), op.Cast(op.Less(slots, bags.lengths), to=dtype))


@dataclass(frozen=True)
class _Adder:
    """The ways to sum some bags that are padded to `width`."""

    gathered: Gathered
    read: Reader
    weights: ir.Value | None
    by_products: bool
    """A MatMul weighs many rows in half the time of a Mul, but needs a probe, and so twice the nodes."""

    def sums(self, positions: ir.Value, axis: int) -> ir.Value:
        terms = self.read(positions)
        if self.weights is not None:
            terms = op.Mul(terms, op.Unsqueeze(op.Gather(self.weights, positions), [-1]))
        return reduced(op.ReduceSum, terms, axis)

    def _products(self, positions: ir.Value, shape: ir.Value) -> ir.Value:
        """[bags, 1, dim]: the weighted sums, for positions of [bags, width]. `shape` is [-1, 1, width]."""
        # Gather makes a call for each item that it copies, which GatherElements does not.
        factors = op.Reshape(op.GatherElements(self.weights, op.Reshape(positions, [-1])), shape)
        return product(factors, self.read(positions), self.gathered.dtype)

    def of_few(self, bags: Bags, width: ir.Value) -> ir.Value:
        """Over the first axis ReduceSum is slower, but the order of its terms never depends on the threads."""
        slots = op.Unsqueeze(arange(width), [1])
        # For so few slots, a Where is one node less than `_positions`.
        return self.sums(op.Where(op.Less(slots, bags.lengths), op.Add(bags.starts, slots), const(ZERO_ROW)), 0)

    def of_few_long(self, bags: Bags, width: ir.Value) -> ir.Value:
        """`in_stages` in half the nodes, for bags that _MANY runs can hold."""
        run = shares(width, const([_MANY]))
        slots = op.Reshape(arange(op.Mul(run, const([_MANY]))), [_MANY, 1, -1])
        return reduced(op.ReduceSum, self.sums(_positions(bags.shaped(const([-1, 1])), slots), 2), 0)

    def of_many(self, bags: Bags, width: ir.Value, by_product: bool = False) -> ir.Value:
        positions = _positions(bags.shaped(const([-1, 1])), arange(width))
        if not (self.by_products and by_product):
            return self.sums(positions, 1)
        return op.Squeeze(self._products(positions, ints(-1, 1, width)), [1])

    def of_even(self, bags: Bags, width: ir.Value) -> ir.Value:
        each = self.gathered.bags_per_tile(bags, width, _MANY)
        # In int32, the positions take half the time.
        starts, lengths, slots = (op.Cast(x, to=INT32) for x in (bags.starts, bags.lengths, arange(width)))
        bags = Bags(starts, lengths)
        if self.by_products:
            layout, shape = const([-1, 1]), ints(-1, 1, width)
            return in_order(
                self.gathered, bags, each, layout, lambda x: self._products(_positions(x, slots, INT32), shape)
            )
        abreast = op.Where(op.Less(each, const([_MANY * _ABREAST])), const([1]), op.Div(each, const([_MANY])))
        each, layout, column = op.Mul(shares(each, abreast), abreast), ints(-1, 1, abreast), op.Unsqueeze(slots, [1])
        return in_order(self.gathered, bags, each, layout, lambda x: self.sums(_positions(x, column, INT32), 1))

    def in_stages(self, bags: Bags, width: ir.Value) -> ir.Value:
        """Few or long bags are cut into many runs, as groups x runs, so that no one sum has over 128 terms or so."""
        count, stage = ints(size(bags.starts, 0)), const([_STAGE])
        all_runs = op.Max(shares(width, stage), shares(const([_MANY]), count))
        runs = shares(all_runs, groups := shares(all_runs, stage))
        run = shares(width, all_runs := op.Mul(groups, runs))
        before = op.Unsqueeze(op.Mul(arange(all_runs), run), [1])
        starts, lengths = (op.Reshape(x, [-1]) for x in (op.Add(bags.starts, before), op.Sub(bags.lengths, before)))
        parts = reshape(
            self.of_many(Bags(starts, lengths), run, by_product=True), runs, groups, count, self.gathered.dim
        )
        return reduced(op.ReduceSum, reduced(op.ReduceSum, parts, 0), 0)

    def of_tile(self, bags: Bags, width: ir.Value) -> ir.Value:
        is_plain = op.And(op.GreaterOrEqual(size(bags.starts, 0), const([_MANY])), op.LessOrEqual(width, const([RUN])))

        def piece(first: ir.Value, count: ir.Value) -> ir.Value:
            return self.in_stages(Bags(op.Add(bags.starts, first), op.Min(op.Sub(bags.lengths, first), count)), count)

        def staged() -> ir.Value:
            return in_pieces(width, self.gathered.total, self.gathered.dim, piece, self.gathered.dtype, op.Add, 0)

        def plain() -> ir.Value:
            return self.of_many(bags, width, by_product=True)

        return choose("bag_plain", is_plain, plain, staged, self.gathered.dtype)


def several_bags(gathered: Gathered, bags: Bags, unless_few: Callable[[Summing], ir.Value] | None = None) -> ir.Value:
    """[bags, dim]: the sums. `unless_few` may take the bags that are not few and short, or hand them to the way given.

    Without it, the form is a lean one: it leaves out the ways that gain least for their nodes.
    """
    count, dtype, width = gathered.count, gathered.dtype, longest(bags.lengths, 1)
    weights = None if gathered.weights is None else gathered.weights()
    adder = _Adder(gathered, gathered.near, weights, weights is not None and unless_few is not None)

    def of_more() -> ir.Value:
        # The bags are not few, so if all are short there are at least _MANY.
        are_short = op.LessOrEqual(width, const([RUN]))

        def in_far_tiles(are_even: ir.Value) -> ir.Value:
            far = replace(adder, read=gathered.far())
            even, uneven = lambda: far.of_even(bags, width), lambda: by_length(gathered, bags, far.of_tile)
            return choose("bag_even", are_even, even, uneven, dtype)

        def in_tiles() -> ir.Value:
            are_even = op.And(are_short, op.And(gathered.are_even(bags, width), gathered.fits_in_cache(_MANY, width)))
            if gathered.is_near is None or unless_few is None:
                return in_far_tiles(are_even)
            # The commonest large batch is spared the look-up of each slot's place.
            is_direct = op.And(are_even, gathered.is_near())
            return choose(
                "bag_near", is_direct, lambda: adder.of_even(bags, width), lambda: in_far_tiles(are_even), dtype
            )

        # So many bags that they can go abreast are quicker in tiles, even if they fit in one.
        is_small = op.And(gathered.fits_in_cache(count, width), op.Less(ints(count), const([_MANY * _ABREAST])))
        return choose("bag_tiles", op.And(are_short, is_small), lambda: adder.of_many(bags, width), in_tiles, dtype)

    def of_long_or_more() -> ir.Value:
        most = op.Min(op.Mul(ints(tile_rows(gathered.dim)), const([2])), const([_IN_RUNS]))
        are_few = op.And(op.Greater(width, const([RUN])), op.LessOrEqual(op.Mul(ints(count), width), most))
        return choose("bag_few_long", are_few, lambda: adder.of_few_long(bags, width), of_more, dtype)

    # True for at most _MANY offsets, and bags of at most RUN rows.
    are_few = op.LessOrEqual(op.Max(op.Mul(ints(count), const([RUN // _MANY])), width), const([RUN]))
    others = of_more if unless_few is None else lambda: unless_few(of_long_or_more)
    return choose("bag_few", are_few, lambda: adder.of_few(bags, width), others, dtype)


def _small_bags(request: Request, gathered: Gathered) -> ir.Value:
    """[bags, dim], for 1 to _MANY bags of at most RUN rows. Each node counts here, so it is `of_few` in fewer."""
    lengths, disorder = request.lengths_and_disorder()
    offsets = named(op.Reshape(cast(request.offsets, INT64), op.Add(ints(gathered.count), disorder)), OFFSETS_RULE)
    slots = cut(const([[slot + 1] for slot in range(RUN)]), 0, 0, longest(lengths, 1))
    positions = op.Where(op.LessOrEqual(slots, lengths), op.Add(offsets, slots), const(ZERO_ROW))
    adder = _Adder(gathered, gathered.near, None if gathered.weights is None else gathered.weights(), False)
    sums = adder.sums(positions, 0)
    return divided(sums, lengths, gathered.dtype) if request.mode == MEAN else sums


def bag_sums(request: Request, gathered: Gathered) -> ir.Value:
    """[bags, dim]: the sums, or the means."""
    count, total, dtype = gathered.count, request.total, gathered.dtype
    is_bad = has_bad_index(request, gathered)

    def several(unless: Callable[[Summing], ir.Value] = lambda way: way()) -> ir.Value:
        sums = several_bags(gathered, bags := gathered.bags(), unless_few=unless)
        means = divided(sums, bags.lengths, dtype) if request.mode == MEAN else sums
        return spoiled_if(is_bad, request, means)

    def only(is_short: bool) -> ir.Value:
        sums = _only_bag(request, gathered, is_short)
        return divided(sums, ints(total), dtype) if request.mode == MEAN else sums

    if request.padding_idx != NO_PADDING or request.include_last_offset:
        return several()
    if isinstance(count, int) and (count != 1 or isinstance(total, int)):
        fits = count == 1 and at_most(total, _IN_RUNS)
        return spoiled_if(is_bad, request, only(at_most(total, RUN))) if fits else several()

    # The smallest requests are told by their sizes alone, and do not pay for the Loop that deals with bad indices.
    bag_count = op.Min(ints(count), const([_MANY + 1]))

    def up_to(name: str, most_rows: dict[int, int], way: Summing, otherwise: Summing) -> ir.Value:
        """`most_rows` has the limit for each number of bags that the way takes."""
        limits = const([most_rows.get(bags, -1) for bags in range(_MANY + 2)])
        is_more = op.Greater(ints(total), op.Gather(limits, bag_count))
        return choose(name, is_more if is_bad is None else op.Or(is_more, is_bad), otherwise, way, dtype)

    def unless_one(way: Summing) -> ir.Value:
        return up_to("bag_long", {1: _IN_RUNS}, lambda: _only_bag(request, gathered, False), way)

    def of_more() -> ir.Value:
        return several(unless_one)

    def of_two_or_more() -> ir.Value:
        return up_to("bag_two", dict.fromkeys((1, 2), _ROWS_OF_TWO), lambda: _two_bags(request, gathered), of_more)

    def of_small_or_more() -> ir.Value:
        limits = dict.fromkeys(range(3, _MANY + 1), RUN) | {2: _PADDED_ROWS_OF_TWO}
        return up_to("bag_small", limits, lambda: _small_bags(request, gathered), of_two_or_more)

    has_small_ways = branches_are_cheap() and isinstance(request.dim, int) and request.dim > 0
    return up_to("bag_one", {1: RUN}, lambda: only(True), of_small_or_more if has_small_ways else of_more)
