"""The built-in penalties and the simplex constraint."""

from typing import ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ..data import (
    Matrix,
    Stored,
    bind,
    check_symmetric,
    non_negative_matrix,
    read_adjacency,
    reordered,
    split_like,
    split_of,
)
from ..inputs import MatrixLike, Names, all_non_negative, non_negative, scalar
from ..numerics import Factor, Flag, at_least, dot, epsilon, gram, is_traced, quotient
from .losses import frobenius
from .naming import Labelled, with_names
from .quadratic import Quadratic
from .sides import NAMES, W_SIDE, Pair, Shapes, check_broadcast, side_of, turned
from .terms import Objective, PenaltyTerm, Simplex, Term


class OneSided(PenaltyTerm):
    """A built-in penalty. Its `quadratic` is written out, and takes the factor as components x rows."""

    majorises: ClassVar[bool] = True
    separable: ClassVar[bool] = True
    holds_scale: ClassVar[bool] = False
    traps: ClassVar[bool] = False

    def __check_init__(self) -> None:
        side_of(self.on)

    def valid(self) -> Flag:
        return all_non_negative(self)


class Entrywise(Labelled, OneSided):
    """A penalty whose strength may differ from entry to entry, and so has a `value` for each."""

    strength: Array = eqx.field(converter=lambda s: non_negative(s, "strength"), kw_only=True)

    holds_scale: ClassVar[bool] = True
    is_power: ClassVar[bool] = True

    @property
    def tied_to_rows(self) -> bool:
        return self.on == "W" and self.strength.ndim == 2 and len(self.strength) > 1

    @classmethod
    def of(cls, strength: MatrixLike, on: str) -> Self:
        table = with_names(strength)
        return cls(strength=table.X, on=on).named(table.names)

    @property
    def length(self) -> int | None:
        count = self.strengths().shape[-1]
        return count if count > 1 else None

    def taken(self, places: np.ndarray) -> Self:
        return self.but(strength=self.strength[places] if self.on == "W" else self.strength[..., places])

    @property
    def ignores_dead_components(self) -> bool:
        return self.strength.ndim == 0

    def fitted_to(self, shapes: Shapes) -> Term:
        check_broadcast(self.strength.shape, shapes, self.sides[0], f"strength of {self.name}")
        return super().fitted_to(shapes)


class L1(Entrywise):
    linear: ClassVar[bool] = True

    def value(self, F: Array) -> Array:
        return F

    def quadratic(self, pair: Pair, side: int) -> Quadratic:
        return Quadratic(self.strengths())


class L2(Entrywise):
    def value(self, F: Array) -> Array:
        return F**2 / 2

    def quadratic(self, pair: Pair, side: int) -> Quadratic:
        return Quadratic(self.strengths() * pair[side], diagonal=self.strengths())

    def constant_when_pinned(self) -> bool:
        return self.on == "H" and self.strength.shape[-1:] in ((), (1,))


class LogSparsity(OneSided):
    """It is concave, so its tangent lies above it."""

    linear: ClassVar[bool] = True
    holds_scale: ClassVar[bool] = True
    traps: ClassVar[bool] = True

    def value(self, F: Array) -> Array:
        return jnp.log1p(F).sum()

    def quadratic(self, pair: Pair, side: int) -> Quadratic:
        return Quadratic(self.strength / (1 + pair[side]))


class Overlap(OneSided):
    def value(self, F: Array) -> Array:
        products = gram(turned(F, self.on))
        return jnp.where(jnp.eye(len(products), dtype=bool), 0, products).sum() / 2

    def quadratic(self, pair: Pair, side: int) -> Quadratic:
        coupling = self.strength * (1 - jnp.eye(len(pair[side]), dtype=pair[side].dtype))
        return Quadratic(dot("kl,ln->kn", coupling, pair[side]), gram=coupling)


class KLSparsity(OneSided):
    target: Array

    majorises: ClassVar[bool] = False
    separable: ClassVar[bool] = False

    def _ratio(self, F: Factor) -> Array:
        """Each component's mean over the target, with a floor that keeps a dead one finite."""
        means = F.mean(axis=1, keepdims=True)
        return at_least(quotient(means, jnp.broadcast_to(self.target, means.shape)), epsilon(F))

    def value(self, F: Array) -> Array:
        ratio = self._ratio(turned(F, self.on))
        return self.target * (ratio - 1 - jnp.log(ratio)).sum()

    def quadratic(self, pair: Pair, side: int) -> Quadratic:
        ratio, each = self._ratio(pair[side]), self.strength / pair[side].shape[1]
        return Quadratic(each * (1 - 1 / ratio), each / ratio, each / (ratio**2 * self.target))

    def valid(self) -> Flag:
        return super().valid() & (self.target > 0)


class Graph(Labelled, OneSided):
    adjacency: Stored
    symmetric: bool = eqx.field(static=True)

    separable: ClassVar[bool] = False

    @property
    def tied_to_rows(self) -> bool:
        return self.on == "W"

    @property
    def length(self) -> int:
        return self.adjacency.shape[0]

    def taken(self, places: np.ndarray) -> Self:
        return self.but(adjacency=reordered(self.adjacency, places, places))

    def _parts(self, F: Factor) -> tuple[Array, Factor]:
        """`D` and `A F`."""
        A: Matrix = bind(self.adjacency)
        halves = [A] if self.symmetric else [A, A.T]
        share = 1 / len(halves)
        degree = sum(half.row_sums(lambda a: a) for half in halves)
        return share * jnp.asarray(degree)[None], share * jnp.asarray(sum(half.project(F) for half in halves))

    def value(self, F: Array) -> Array:
        F = turned(F, self.on)
        degree, pull = self._parts(F)
        return (F * (degree * F - pull)).sum() / 2

    def quadratic(self, pair: Pair, side: int) -> Quadratic:
        degree, pull = (self.strength * part for part in self._parts(pair[side]))
        return Quadratic(degree * pair[side] - pull, pull, 2 * degree)  # since L ⪯ 2D

    def fitted_to(self, shapes: Shapes) -> Term:
        side = self.sides[0]
        if self.adjacency.shape[0] != shapes[side]:
            raise ValueError(
                f'A graph on="{NAMES[side]}" needs one node for each of the {shapes[side]} '
                f"{shapes._fields[side]}, but the adjacency has shape {self.adjacency.shape}."
            )
        adjacency = split_like(self.adjacency, shapes.split if side == W_SIDE else None, "adjacency")
        return Term.fitted_to(self.but(adjacency=adjacency), shapes)


def l1(strength: MatrixLike, on: str) -> Objective:
    """The L1 (lasso) penalty, which makes a factor sparse.

        strength · Σ F

    Under a squared loss it sets entries exactly to zero. Under `kl` it only shrinks them, so use
    `log_sparsity` there.

    Args:
        strength: A non-negative number, or an array that broadcasts to the factor and so gives each entry its
            own strength.
        on: The factor `F` that is penalised, `"W"` or `"H"`.

    Returns:
        An `Objective` that holds this penalty, to be added to a loss.

    Example:
        ```python
        objective = jnmf.frobenius() + jnmf.l1(0.1, on="W")
        ```
    """
    return Objective((L1.of(strength, on),))


def l2(strength: MatrixLike, on: str) -> Objective:
    """The L2 (ridge) penalty, which keeps the entries of a factor small and so limits overfitting.

        strength/2 · Σ F²

    It is usually put on both factors. With one strength on `H` alone it would do nothing, because the rows of
    `H` are then held at unit length, and `factorize` refuses that.

    Args:
        strength: A non-negative number, or an array that broadcasts to the factor and so gives each entry its
            own strength.
        on: The factor `F` that is penalised, `"W"` or `"H"`.

    Returns:
        An `Objective` that holds this penalty, to be added to a loss.

    Example:
        ```python
        objective = jnmf.frobenius() + jnmf.l2(0.1, on="W") + jnmf.l2(0.1, on="H")
        ```
    """
    return Objective((L2.of(strength, on),))


def log_sparsity(strength: ArrayLike, on: str = "W") -> Objective:
    """A logarithmic penalty that gives exact zeros under `kl`, where `l1` only shrinks.

        strength · Σ log(1 + F)

    For counts and on `W`, each component that a sample uses costs it about `strength` counts. Components that
    would explain fewer of its counts are therefore dropped from that sample.

    Args:
        strength: A non-negative number that multiplies the penalty.
        on: The factor `F` that is penalised, `"W"` or `"H"`.

    Returns:
        An `Objective` that holds this penalty, to be added to a loss.

    Example:
        ```python
        objective = jnmf.kl() + jnmf.log_sparsity(2.0)
        ```
    """
    return Objective((LogSparsity(strength=strength, on=on),))


def overlap(strength: ArrayLike, on: str) -> Objective:
    """A penalty on the overlap between components, which pushes them towards being orthogonal.

        strength/2 · Σ fₖ · fₗ   over all k ≠ l

    Here `fₖ` is row `k` of `H`, or column `k` of `W`.

    Args:
        strength: A non-negative number that multiplies the penalty.
        on: `"H"` to make the components use different features, or `"W"` to make them occur in different
            samples.

    Returns:
        An `Objective` that holds this penalty, to be added to a loss.

    Example:
        ```python
        objective = jnmf.frobenius() + jnmf.overlap(10.0, on="H")
        ```
    """
    return Objective((Overlap(strength=strength, on=on),))


def kl_sparsity(strength: ArrayLike, on: str, target: ArrayLike = 0.05) -> Objective:
    """A penalty that draws the mean of each component towards a small target.

        strength · Σₖ (ρ log(ρ/mₖ) − ρ + mₖ)

    Here `mₖ` is the mean of row `k` of `H`, or of column `k` of `W`.

    Args:
        strength: A non-negative number that multiplies the penalty.
        on: The factor that is penalised, `"W"` or `"H"`.
        target: The positive target `ρ`, in the units of that factor.

    Returns:
        An `Objective` that holds this penalty, to be added to a loss.

    Example:
        ```python
        objective = jnmf.frobenius() + jnmf.kl_sparsity(1.0, on="W", target=0.5)
        ```
    """
    target = scalar(target, "target")
    if not is_traced(target) and target == 0:
        raise ValueError("target must be positive. For a target of zero, use jnmf.l1.")
    return Objective((KLSparsity(target, strength=strength, on=on),))


def graph(adjacency: MatrixLike, strength: ArrayLike, on: str) -> Objective:
    """A penalty that makes the neighbours in a graph alike, as in graph-regularised NMF.

        strength/2 · Σ aᵢⱼ ‖fᵢ − fⱼ‖²   over all pairs i < j

    Here `aᵢⱼ` is the weight of an edge, and `fᵢ` is row `i` of `W` or column `i` of `H`. On `W` this equals
    `strength/2 · tr(Wᵀ L W)`, where `L` is the Laplacian of the graph.

    Args:
        adjacency: The symmetric, non-negative matrix of edge weights, dense or sparse, such as a result of
            `jnmf.graphs.knn`. A traced or sharded one is not checked for symmetry, and its symmetric part is
            used.
        strength: A non-negative number that multiplies the penalty.
        on: `"W"` for a graph over the samples, or `"H"` for one over the features.

    Returns:
        An `Objective` that holds this penalty, to be added to a loss.

    Example:
        ```python
        objective = jnmf.frobenius() + jnmf.graph(jnmf.graphs.knn(X), 0.1, on="W")
        ```
    """
    adjacency, nodes = read_adjacency(adjacency)
    stored = non_negative_matrix(adjacency, "adjacency")
    check_symmetric(stored, "adjacency")
    term = Graph(stored, not (is_traced(stored) or split_of(stored)), strength=strength, on=on)
    return Objective((term.named(Names(nodes, nodes)),))


def simplex(on: str) -> Objective:
    """The constraint that each row of a factor sums to one.

    Args:
        on: With `"W"`, each sample is a mixture whose coefficients are proportions. With `"H"`, each
            component is a distribution over the features.

    Returns:
        An `Objective` that holds this constraint, to be added to a loss.

    Example:
        ```python
        objective = jnmf.frobenius() + jnmf.simplex(on="W")
        ```
    """
    return Objective((Simplex(side_of(on)),))


def pe_nmf(alpha: ArrayLike, beta: ArrayLike) -> Objective:
    """Pattern-expression NMF (Zhang et al. 2008), which seeks distinct components and sparse coefficients.

    It is short for `frobenius() + overlap(alpha, on="H") + l1(beta, on="W")`.

    Args:
        alpha: The strength of the penalty on the overlap between components.
        beta: The strength of the L1 penalty on the coefficients.

    Returns:
        An `Objective` that holds the loss and both penalties.

    Example:
        ```python
        objective = jnmf.pe_nmf(alpha=10.0, beta=0.1)
        ```
    """
    return frobenius() + overlap(alpha, on="H") + l1(beta, on="W")


def weighted_graph(weights: MatrixLike, adjacency: MatrixLike, lam: ArrayLike) -> Objective:
    """Weighted NMF with a graph over the samples.

    It is short for `frobenius(weights) + graph(adjacency, lam, on="W")`.

    Args:
        weights: The weights of the entries, as for `frobenius`.
        adjacency: The symmetric matrix of edge weights between the samples, as for `graph`.
        lam: The strength of the graph penalty.

    Returns:
        An `Objective` that holds the loss and the penalty.

    Example:
        ```python
        objective = jnmf.weighted_graph(jnmf.weights.variance(X), jnmf.graphs.knn(X), lam=0.01)
        ```
    """
    return frobenius(weights) + graph(adjacency, lam, on="W")
