"""The sums of ragged bags, for a target on which a branch or a Loop is cheap.

The file takes the cheapest way for the sizes that it is given: one short bag is one ReduceSum, a few are padded to one
length, and the others are summed in passes.
"""

import onnx_ir as ir

from faithful_ops.ops.building.control_flow import choose, iterate
from faithful_ops.ops.building.graph import INT64, Size, arange, cast, const, ints, op, reshape, scalar, size
from faithful_ops.ops.building.products import product
from faithful_ops.ops.embedding_bag.bags import (
    MEAN,
    NO_PADDING,
    OFFSETS_RULE,
    RUN,
    Bags,
    Request,
    divided,
    longest,
    spread,
    without_padding,
)
from faithful_ops.ops.embedding_bag.runs import SHORT_RUN, Gathered, Pool

_STAGE = RUN // 2
_MANY = 64
"""With fewer results than threads, a ReduceSum over a middle axis may add in another order."""


def _only_bag(gathered: Gathered) -> ir.Value:
    request = gathered.request
    total = op.ReduceSum(gathered.weighted(), [0])
    if request.mode == MEAN:
        total = divided(total, ints(request.total), request.table.compute_type)
    # There is one offset or none. Picking the row by it gives that many results, and fails unless it is 0.
    result = op.Gather(total, op.Abs(cast(request.offsets, INT64)))
    result.producer().name = OFFSETS_RULE
    return result


def _padded(bags: Bags, width: ir.Value) -> ir.Value:
    """[width, bags]: the positions of each bag's first items. A slot that it does not need reads the row of zeros."""
    slots = op.Unsqueeze(arange(width), [1])
    return op.Where(op.Less(slots, bags.lengths), op.Add(bags.starts, slots), const(-1))


def _sums_of_few(pool: Pool, positions: ir.Value) -> ir.Value:
    """Over the first axis ReduceSum is slower, but the order of its terms never depends on the threads."""
    return op.ReduceSum(pool.at(positions), [0], keepdims=0)


def _column_sums(pool: Pool, positions: ir.Value, dtype: ir.DataType) -> ir.Value:
    def of_many() -> ir.Value:
        return op.ReduceSum(pool.at(op.Transpose(positions, perm=[1, 0])), [1], keepdims=0)

    are_few = op.Less(size(positions, 1), const([_MANY]))
    return choose("bag_many", are_few, lambda: _sums_of_few(pool, positions), of_many, dtype)


def _parts_of(count: ir.Value) -> ir.Value:
    return op.Div(op.Add(count, const([_STAGE - 1])), const([_STAGE]))


def _sums_from(
    firsts: ir.Value, most: ir.Value, pool: Pool, dim: Size, dtype: ir.DataType
) -> tuple[ir.Value, ir.Value]:
    """The sums of `width` items from each of `firsts`, and that width, which is `most` or up to 1% less.

    The items are taken as groups x runs x run, so that no one sum has more than about 128 terms.
    """
    groups = _parts_of(all_runs := _parts_of(most))
    runs = op.Div(op.Add(all_runs, op.Sub(groups, const([1]))), groups)
    run = op.Div(most, all_runs := op.Mul(groups, runs))
    starts = op.Reshape(op.Add(op.Unsqueeze(op.Mul(arange(all_runs), run), [1]), firsts), [-1])
    parts, count = _column_sums(pool, op.Add(op.Unsqueeze(arange(run), [1]), starts), dtype), size(firsts, 0)

    def add_up_runs() -> ir.Value:
        by_group = op.ReduceSum(reshape(parts, runs, groups, count, dim), [0], keepdims=0)
        return op.ReduceSum(by_group, [0], keepdims=0)

    sums = choose("bag_long", op.Greater(all_runs, const([1])), add_up_runs, lambda: op.Identity(parts), dtype)
    return sums, op.Mul(all_runs, run)


def _in_passes(pool: Pool, dim: Size, dtype: ir.DataType) -> ir.Value:
    """All bags are padded to one width first. That covers the longest, unless it is far above the mean length.

    Then each pass takes the bags with over half as many items left as the longest, and the same number from each.
    That number is the least that any of them has. So no slot is unused, and the longest remainder halves.
    """

    def one_pass(_: ir.Value, left: ir.Value, most: ir.Value, sums: ir.Value) -> list[ir.Value]:
        is_long = op.Greater(left, op.Div(most, const([2])))
        firsts = op.Compress(op.Sub(ends, left), is_long, axis=0)
        parts, width = _sums_from(firsts, op.ReduceMin(op.Where(is_long, left, most)), pool, dim, dtype)
        sums = op.Add(sums, spread(parts, is_long, dim, dtype))
        left = op.Sub(left, op.Mul(cast(is_long, INT64), width))
        most = op.ReduceMax(left)
        return [op.Squeeze(op.Greater(most, const(0))), left, most, sums]

    lengths = pool.bags.lengths
    ends, most = op.Add(pool.bags.starts, lengths), longest(lengths, 1)
    mean = op.Div(size(pool.rows, 0), op.Max(size(lengths, 0), const([1])))
    is_even = op.LessOrEqual(most, op.Mul(mean, const([3])))
    width = op.Min(op.Where(is_even, most, op.Max(mean, const([1]))), const([_STAGE]))
    sums, left = _column_sums(pool, _padded(pool.bags, width), dtype), op.Max(op.Sub(lengths, width), const(0))
    most = op.Sub(op.Max(most, width), width)
    return iterate(pool.name, scalar(most), one_pass, (left, INT64), (most, INT64), (sums, dtype))[2]


def _several_bags(gathered: Gathered) -> ir.Value:
    request, bags = gathered.request, gathered.bags()
    dtype, width = request.table.compute_type, longest(bags.lengths, 1)

    def of_runs(runs: ir.Value) -> ir.Value:
        if gathered.weights is None:
            return op.ReduceSum(runs, [1], keepdims=0)
        # A Mul in its place would pass over all the rows once more.
        return op.Squeeze(product(op.Reshape(gathered.weights, [-1, 1, SHORT_RUN]), runs, dtype), [1])

    def in_passes() -> ir.Value:
        return gathered.reduced("bag_runs", of_runs, lambda pool: _in_passes(pool, request.dim, dtype), bags)

    # So few rows are never in runs.
    are_few = op.LessOrEqual(op.Max(op.Mul(size(bags.lengths, 0), width), gathered.total), const([RUN]))
    sums = choose("bag_few", are_few, lambda: _sums_of_few(gathered.pool(bags), _padded(bags, width)), in_passes, dtype)
    return divided(sums, bags.lengths, dtype) if request.mode == MEAN else sums


def bag_sums(request: Request) -> ir.Value:
    """[bags, dim]: the sums, or the means."""
    if request.padding_idx != NO_PADDING or request.include_last_offset:
        ids, weights, bags = without_padding(request)
        return _several_bags(Gathered(request, ids, weights, lambda: bags))
    gathered = Gathered(request, request.ids, request.weights, lambda: Bags.between(request.bounds()))
    count, total = size(request.offsets, 0), request.total
    if isinstance(count, int) and (count > 1 or isinstance(total, int)):
        return (
            _only_bag(gathered) if count <= 1 and isinstance(total, int) and total <= RUN else _several_bags(gathered)
        )
    # True for one bag of at most RUN rows, and for no bag with few enough indices.
    is_one = op.Less(op.Add(op.Mul(ints(count), const([RUN + 1])), ints(total)), const([2 * RUN + 2]))
    dtype = request.table.compute_type
    return choose("bag_one", is_one, lambda: _only_bag(gathered), lambda: _several_bags(gathered), dtype)
