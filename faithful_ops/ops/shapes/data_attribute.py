"""`x.data`, which torch.export does not see. To a file it is `x.detach()`."""

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from faithful_ops.onnx.context import RefusedError
from faithful_ops.ops.tensors import same_shape
from faithful_ops.registry import traced_as

_DATA = vars(Tensor.__mro__[1])["data"]


@traced_as(_DATA.__get__, family="missing")
def _read(x: Tensor) -> Tensor:
    return x.detach()


def _layout(x: Tensor) -> tuple[StorageWeakRef, str]:
    return StorageWeakRef(x.untyped_storage()), f"{x.dtype}{x.shape}{x.stride()}{x.storage_offset()}"


@traced_as(_DATA.__set__, family="missing")
def _assign(x: Tensor, value: Tensor) -> None:
    if _layout(x) == _layout(value):  # `x.data *= 2` ends so.
        return
    if x.dtype != value.dtype or (isinstance(x, torch.nn.Parameter) and not same_shape(x, value)):
        raise RefusedError("it gives a tensor another type, or a weight another shape", "use a new variable").at(
            "an assignment to `.data`", None
        )
    if isinstance(x, torch.nn.Parameter):
        x.detach().copy_(value.detach())
    else:
        with torch.no_grad():
            x.set_(value.detach())  # type: ignore[call-overload]
