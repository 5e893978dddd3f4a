"""Terms that hold something for each sample or feature, and so go by their names."""

import abc
from typing import Self

import equinox as eqx
import numpy as np

from ..data import index_of
from ..inputs import NO_NAMES, MatrixLike, Names, Table, places
from .sides import Shapes, side_of
from .terms import Term


def with_names(values: MatrixLike) -> Table:
    """An array that broadcasts to a factor, with the names that it has."""
    return Table(values, None, index_of(values)) if np.ndim(values) == 1 else Table.of(values)


class Labelled(Term):
    """A term that may hold something for each sample, on `W`, or for each feature, on `H`."""

    on: str | None = eqx.field(static=True, kw_only=True)
    names: Names = eqx.field(static=True, default=NO_NAMES, kw_only=True)

    @property
    @abc.abstractmethod
    def length(self) -> int | None:
        """For how many it holds something, if it does."""

    @abc.abstractmethod
    def taken(self, places: np.ndarray) -> Self: ...

    def named(self, names: Names) -> Self:
        shape = (self.length, None) if self.on == "W" else (None, self.length)
        return self.but(names=self.names.or_else(names, shape))

    def in_order(self, names: Names) -> Self:
        if not self.names:
            return self
        own, wanted = (n.rows if self.on == "W" else n.columns for n in (self.names, names))
        found = places(own, wanted, f"{Shapes._fields[side_of(self.on)]} of {self.name}")
        return (self if found is None else self.taken(found)).but(names=NO_NAMES)
