"""Running totals for any associative op, by doubling. Kernels use it on ONNX values, and decompositions on tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Items = TypeVar("Items")


@dataclass(frozen=True)
class Scan(ABC, Generic[Items]):
    """In each pass, every item takes in the one that lies a distance before it, and then the distance doubles.

    After ceil(log2(n)) passes, each item is the total of its whole prefix.
    """

    combine: Callable[[Items, Items], Items]
    """Takes the earlier items and then the later ones."""
    axis: int

    @abstractmethod
    def split(self, x: Items, distance: Any) -> tuple[Items, Items, Items]:
        """The first `distance` items, all but the last `distance`, and all but the first `distance`."""

    @abstractmethod
    def join(self, head: Items, tail: Items) -> Items:
        """The two, one after the other along the axis."""

    def take_in(self, totals: Items, distance: Any) -> Items:
        head, earlier, later = self.split(totals, distance)
        return self.join(head, self.combine(earlier, later))

    def unrolled(self, x: Items, length: int) -> Items:
        for turn in range(max(length - 1, 0).bit_length()):
            x = self.take_in(x, 2**turn)
        return x
