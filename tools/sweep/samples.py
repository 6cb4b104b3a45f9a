"""The OpInfo entries that suit inference, and their samples."""

import fnmatch
import functools
import random
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

# fmt: off
LEFT_OUT = {
    "random": (
        "bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal", "normal.*", "rand*",
        "uniform", "*_lowrank",
    ),
    "uninitialised": ("empty*", "new_empty*"),
    "sparse": ("sparse.*", "to_sparse"),
    "storage-level": ("as_strided.partial_views", "resize_", "resize_as_"),
    "for CUDA only": ("jiterator_*", "*.triton_optimized"),
    "backward": ("*_backward", "*_backward_data"),
}
LEFT_OUT_FOR_COMPLEX = {
    "storage-level": ("as_strided*",),
}
# fmt: on


@functools.cache
def _database() -> Any:
    # Importing it freezes torch.backends' flags for the whole process, unless told otherwise.
    with mock.patch("torch.backends.disable_global_flags"):
        from torch.testing._internal import common_methods_invocations as database
    # It hides an op's use of random numbers, which is how random samples are told from the others.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {".".join(filter(None, (info.name, info.variant_test_name))): info for info in database.op_db}


def named_like(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def entries(patterns: Iterable[str], dtype: torch.dtype) -> list[str]:
    groups = [*LEFT_OUT.values(), *(LEFT_OUT_FOR_COMPLEX.values() if dtype.is_complex else ())]
    return sorted(
        name
        for name, info in _database().items()
        if named_like(name, patterns)
        and dtype in info.supported_dtypes("cpu")
        and not any(named_like(name, group) for group in groups)
    )


@dataclass(eq=False)
class Sample:
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]

    @property
    def tensors(self) -> list[torch.Tensor]:
        """Fresh copies, laid out as a file's inputs are: dense, and with no lazy conjugate."""
        found = (leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, torch.Tensor))
        return [t.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format) for t in found]

    def call(self, tensors: Iterable[torch.Tensor], types: dict[torch.dtype, torch.dtype] | None = None) -> list[Any]:
        """The flat results for these tensors, with each `dtype` argument replaced as `types` says."""
        given, types = iter(tensors), types or {}

        def replaced(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return next(given)
            return types.get(leaf, leaf) if isinstance(leaf, torch.dtype) else leaf

        args, kwargs = tree_map(replaced, self.arguments, is_leaf=lambda x: isinstance(x, torch.Size))
        return [leaf for leaf in tree_leaves(self.function(*args, **kwargs)) if leaf is not None]

    def __str__(self) -> str:
        args, kwargs = tree_map_only(torch.Tensor, lambda t: f"{str(t.dtype)[6:]}{list(t.shape)}", self.arguments)
        return f"({', '.join([*map(str, args), *(f'{key}={value}' for key, value in kwargs.items())])})"


@functools.lru_cache(maxsize=64)
def samples_of(name: str, dtype: torch.dtype) -> list[Sample]:
    info = _database()[name]
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        random.seed(0)
        found = info.sample_inputs_func(info, "cpu", dtype, False)
        return [Sample(info.op, ((sample.input, *sample.args), dict(sample.kwargs))) for sample in found]


class Key(NamedTuple):
    """Which sample. Unlike the sample, it can be sent to another process."""

    name: str
    dtype: torch.dtype
    number: int

    @property
    def sample(self) -> Sample:
        return samples_of(self.name, self.dtype)[self.number]

    def __str__(self) -> str:
        return f"{str(self.dtype)[6:]} {self.name}[{self.number}] {self.sample}"


def spread(count: int) -> list[int]:
    """Sample numbers in a fixed shuffled order, so that the first few are unlike each other."""
    return random.Random(0).sample(range(count), count)
