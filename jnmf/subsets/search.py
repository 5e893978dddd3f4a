"""The stepwise search for the few components that explain one sample.

A penalty cannot trade a component for a similar one, nor judge the evidence for it against the noise. So this
search drops, adds and swaps components for as long as that lowers an information criterion. Each sample has
a few small least-squares problems of changing size, which suit SciPy better than a compiled program.
"""

import abc
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import nnls
from scipy.special import kl_div

# A solve ends once a Newton step gains this many units of log-likelihood, and a move must gain as much.
SETTLED = 1e-2
NEWTON_STEPS, HALVINGS = 100, 30
# Of the moves that a quadratic model ranks best, so many are solved exactly. More found nothing better.
MOVES_TRIED = 4
# Every prediction of a count is raised by this share of the sample's mean, so that the loss stays finite.
FLOOR = 1e-9
# Data is exact to about this share of its size, so that smaller residuals are no evidence for a component.
PRECISION = 1e-6
# The least share of a component that is taken to be independent of the others.
RIDGE = 1e-10


class Subset(NamedTuple):
    """The components that are `used`, their coefficients `w`, and the `loss`."""

    used: np.ndarray
    w: np.ndarray
    loss: float


@dataclass(frozen=True)
class Sample(abc.ABC):
    """One row `x` under its loss, with its weights folded into `x` and `H`.

    It stands for so many observed `cells`. Its dispersion, the variance of the noise over what the loss
    assumes, is taken to lie in `dispersion_range`.
    """

    x: np.ndarray
    H: np.ndarray
    cells: int
    dispersion_range: tuple[float, float]

    @abc.abstractmethod
    def loss(self, y: np.ndarray) -> float: ...

    @abc.abstractmethod
    def derivatives(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slope of the loss in each cell, and a positive curvature."""

    @abc.abstractmethod
    def redrawn(self, dispersion: float, rng: np.random.Generator) -> Self:
        """With new noise of this `dispersion`."""

    def dispersion(self, subset: Subset, fitted: int = 0) -> float:
        """The mean deviance over the cells, less those that `fitted` coefficients take up."""
        low, high = self.dispersion_range
        return min(max(2 * subset.loss / max(self.cells - fitted, 1), low), high)

    def with_dispersion(self, dispersion: float) -> Self:
        return replace(self, dispersion_range=(dispersion, dispersion))

    def criterion(self, subset: Subset, sparsity: float) -> float:
        """The negative quasi-likelihood at the best dispersion, plus `sparsity` for each component."""
        dispersion = self.dispersion(subset)
        return subset.loss / dispersion + self.cells / 2 * np.log(dispersion) + sparsity * len(subset.used)

    def solve(self, used: np.ndarray, w: np.ndarray, settled: float = SETTLED) -> Subset:
        """The best non-negative coefficients of these components, by Newton steps from `w`."""
        H = self.H[used]
        best = Subset(used, w, self.loss(w @ H))
        for _ in range(NEWTON_STEPS if len(used) else 0):
            slope, curvature = self.derivatives(y := best.w @ H)
            root = np.sqrt(curvature)
            w = nnls((H * root[None]).T, root * y - slope / root, maxiter=30 * len(H))[0]
            for _ in range(HALVINGS):
                if (loss := self.loss(w @ H)) <= best.loss:
                    break
                w = (w + best.w) / 2
            else:
                break
            gain, best = best.loss - loss, Subset(used, w, loss)
            if gain <= settled * self.dispersion(best):
                break
        return Subset(used[best.w > 0], best.w[best.w > 0], best.loss)

    def moves(self, subset: Subset, sparsity: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Starts for the most promising subsets that lack one component, have one more, or both."""
        (used, w, _), H = subset, self.H
        slope, curvature = self.derivatives(w @ H[used])
        cross, own = (H[used] * curvature) @ H.T, H**2 @ curvature
        inverse = np.linalg.inv(cross[:, used] + RIDGE * np.diag(own[used]))
        # Each component is a combination of the used ones plus a part of its own, which alone can gain.
        overlap, variance = inverse @ cross, inverse.diagonal()[:, None]
        apart, pull = np.maximum(own - (cross * overlap).sum(axis=0), RIDGE * own), -H @ slope
        # A row for each component to drop, and a column for each to add. The last of both is for none.
        apart = np.vstack([apart + overlap**2 / variance, apart])
        pull = np.vstack([pull + overlap * w[:, None] / variance, pull])
        pull[:, used] = 0
        entering = np.divide(pull, apart, out=np.zeros_like(pull), where=pull > 0)
        scale, change = 2 * self.dispersion(subset), np.zeros((len(used) + 1, len(H) + 1))
        change[:, :-1] = np.where(entering > 0, sparsity - entering * pull / scale, np.inf)
        change[:-1] += w[:, None] ** 2 / variance / scale - sparsity
        change[-1, -1] = np.inf
        for move in np.argsort(change, axis=None)[:MOVES_TRIED]:
            dropped, added = divmod(move, len(H) + 1)
            if change[dropped, added] <= sparsity / 2:  # the model is rough, so a near miss is tried too
                kept = np.arange(len(used)) != dropped
                if added < len(H):
                    yield np.append(used[kept], added), np.append(w[kept], entering[dropped, added])
                elif kept.any():
                    yield used[kept], w[kept]

    def search(self, sparsity: float, w: np.ndarray | None = None) -> Subset:
        """From the coefficients `w`, or else from all the components, which misses fewer than from none."""
        if w is None:
            w = self.H.any(axis=1) * np.abs(self.x).sum() / (np.abs(self.H).sum() or 1)
        subset = self.solve(np.flatnonzero(w), w[w > 0])
        while len(subset.used):
            needed = self.criterion(subset, sparsity) - SETTLED
            tried = (self.solve(*move) for move in self.moves(subset, sparsity))
            if (better := next((s for s in tried if self.criterion(s, sparsity) < needed), None)) is None:
                break
            subset = better
        return subset

    def residual(self, subset: Subset) -> float:
        """How far from stationary its coefficients are: the largest gradient, relative to its parts."""
        H = self.H[subset.used]
        slope, curvature = self.derivatives(y := subset.w @ H)
        return (np.abs(H @ slope) / (np.abs(H) @ np.abs(curvature * y))).max(initial=0)

    def coefficients(self, subset: Subset) -> np.ndarray:
        return np.bincount(subset.used, subset.w, len(self.H))


@dataclass(frozen=True)
class Counts(Sample):
    """Under KL, where a weight multiplies both the count and its prediction."""

    floor: float

    @classmethod
    def of(cls, x: np.ndarray, H: np.ndarray, weights: np.ndarray) -> Self:
        # Whole numbers have at least Poisson noise. Others, such as shares, have units that are unknown.
        least = weights.mean() if (x == x.round()).all() else PRECISION**2 * (weights * x).mean()
        # The loss is linear where the count is zero, so all those cells can be taken as one.
        seen = x > 0
        merged = np.column_stack([H[:, seen] * weights[seen], H @ (weights * ~seen)])
        counts = np.append(x[seen] * weights[seen], 0)
        return cls(counts, merged, len(x), (least, np.inf), FLOOR * counts.sum() / len(x))

    def loss(self, y: np.ndarray) -> float:
        return kl_div(self.x, y + self.floor).sum()

    def derivatives(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Unlike the second derivative or its mean, this curvature stays about right all the way from y to x.
        y = y + self.floor
        return 1 - self.x / y, (self.x + 2 * y) / (3 * y * y)

    def redrawn(self, dispersion: float, rng: np.random.Generator) -> Self:
        return replace(self, x=dispersion * rng.poisson(self.x / dispersion))


class Measurements(Sample):
    """Under the squared loss."""

    @classmethod
    def of(cls, x: np.ndarray, H: np.ndarray, weights: np.ndarray) -> Self:
        # A rotation keeps every loss as it is, and leaves only one cell more than there are components.
        rotated = np.transpose(np.linalg.qr((np.vstack([H, x]) * np.sqrt(weights)).T, "r"))
        return cls(rotated[-1], rotated[:-1], len(x), (PRECISION**2 * (weights * x**2).mean(), np.inf))

    def loss(self, y: np.ndarray) -> float:
        return ((y - self.x) ** 2).sum() / 2

    def derivatives(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return y - self.x, np.ones_like(y)

    def redrawn(self, dispersion: float, rng: np.random.Generator) -> Self:
        return replace(self, x=rng.normal(self.x, np.sqrt(dispersion)))
