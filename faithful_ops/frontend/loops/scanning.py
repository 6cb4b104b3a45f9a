"""The calls of one pass, traced as the step of a `scan`."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef

from faithful_ops.frontend.guards.assumptions import require
from faithful_ops.frontend.loops.passes import Pass, Slot, Turn, need
from faithful_ops.frontend.lowering.sizes import SYMBOLIC
from faithful_ops.frontend.paths.log import Call, flattened


def arguments(call: Call, leaves: list[Any]) -> tuple[Any, dict[str, Any]]:
    given = iter(leaves)
    args, kwargs = torch.fx.node.map_aggregate(call.nesting, lambda _: next(given))
    return args, dict(kwargs)


def has_turn(call: Call) -> bool:
    return any(isinstance(x, Turn) for x in call.leaves)


def _rows(call: Call, count: Any) -> Tensor:
    """For `x[:, t]`: a view of what all passes pick, with the passes first."""
    (x, index, *_), _ = arguments(call, call.leaves)
    index = index if isinstance(index, tuple) else (index,)
    need(all(isinstance(i, int | torch.SymInt | slice | Turn | None) or i is ... for i in index))
    axes = [i for i in index if i is not None]
    (place,) = (k for k, i in enumerate(axes) if isinstance(i, Turn))
    dim = x.ndim - len(axes) + place if any(i is ... for i in axes[:place]) else place
    rows = x if statically_known_true(x.shape[dim] == count) else x.narrow(dim, 0, count)
    return rows.movedim(dim, 0)[(slice(None), *(i for i in index if not isinstance(i, Turn)))]


def _fresh(x: Tensor) -> Tensor:
    """`scan` takes no view, and needs the same strides in each pass."""
    return x.detach().clone(memory_format=torch.contiguous_format)


def _storage(x: Tensor) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())


def scan(first: Pass, body: Pass, starts: dict[Slot, Tensor], kept: list[Slot], count: Any) -> list[Tensor]:
    """The last value of each of `starts`, and then all values of each of `kept`. Writes to `x[:, t]` follow it."""
    picks = {k: call for k, call in enumerate(body.calls) if has_turn(call)}
    writes = {k: call for k, call in picks.items() if call.func is Tensor.__setitem__}
    reads = {k: call for k, call in picks.items() if call.func is Tensor.__getitem__}
    need(len(reads) + len(writes) == len(picks) and all(isinstance(x.leaves[-1], Tensor) for x in writes.values()))
    need(not any(first.slot_of(x.leaves[0]) or body.slot_of(x.leaves[0]) for x in picks.values()))
    used = [x for k, call in enumerate(body.calls) if k not in picks for x in call.leaves]
    used += [call.leaves[-1] for call in writes.values()]
    shared = {
        id(x): x for x in used if isinstance(x, (Tensor, *SYMBOLIC)) and not (first.slot_of(x) or body.slot_of(x))
    }
    # A tensor that the passes write to must have no other part in them.
    outer = (*shared.values(), *starts.values(), *(call.leaves[0] for call in picks.values()))
    storages = [_storage(x) for x in outer if isinstance(x, Tensor)]
    need(all(storages.count(_storage(call.leaves[0])) == 1 for call in writes.values()))

    def step(*given: Any) -> list[Tensor]:
        ports = iter(given)
        known = {id(first.tensors[slot]): next(ports) for slot in starts}
        nothing, _ = next(ports), next(ports)
        made = {(k, 0): next(ports).clone() for k in reads}
        known |= {key: next(ports) for key in shared}
        written = []
        for k, call in enumerate(body.calls):
            leaves = [made[slot] if (slot := body.slot_of(x)) else known.get(id(x), x) for x in call.leaves]
            if k in writes:
                written.append(_fresh(leaves[-1]))
            elif k not in reads:
                args, kwargs = arguments(call, leaves)
                made |= {(k, item): x for item, x in enumerate(flattened(call.func(*args, **kwargs))[1])}
        return [*(_fresh(made[slot]) for slot in starts), nothing.clone(), *(_fresh(made[x]) for x in kept), *written]

    require(count > 0)
    turns = torch.arange(count, device=next(x.device for x in body.tensors.values()))
    states = [*map(_fresh, starts.values()), turns.new_zeros(())]  # `scan` needs a state and an input.
    rows = [turns, *(_rows(call, count).detach() for call in reads.values())]
    extra = tuple(x.detach() if isinstance(x, Tensor) else x for x in shared.values())
    results = list(torch.ops.higher_order.scan(step, states, rows, extra))
    for call, values in zip(writes.values(), results[len(states) + len(kept) :], strict=True):
        target = _rows(call, count)
        target.copy_(values[(slice(None), *[None] * (target.ndim - values.ndim))])
    return results[: len(starts)] + results[len(states) :][: len(kept)]
