"""What the resamples of a fit say about it."""

from dataclasses import dataclass
from numbers import Real

import numpy as np
import pandas as pd

from ..inputs import listed
from ..labelled import Model, shares

QUANTITIES = ("H", "W", "amounts", "proportions", "profiles")


@dataclass(frozen=True, repr=False, eq=False)
class Bootstrap:
    """The result of `bootstrap`: the factors of every resample, and the intervals that follow from them.

    Attributes:
        model: The `Model` that was resampled.
        W: The coefficients of each resample, repeats x samples x rank, in the model's order of components.
        H: The components of each resample, repeats x rank x features.
        matched: Whether each resample found each component again, repeats x rank.

    Example:
        ```python
        resamples = jnmf.bootstrap(table, model, repeats=20)
        low, high = resamples.interval("profiles", level=0.8)
        print(resamples.found)
        ```
    """

    model: Model
    W: np.ndarray
    H: np.ndarray
    matched: np.ndarray

    @property
    def repeats(self) -> int:
        """The number of resamples."""
        return len(self.W)

    @property
    def present(self) -> pd.DataFrame:
        """For each sample and component, the share of resamples in which the coefficient is above zero."""
        return pd.DataFrame((self.W > 0).mean(axis=0), self.model.samples, self.model.components)

    @property
    def found(self) -> pd.Series:
        """For each component, the share of resamples that found it again.

        A resample finds a component if its own version has a cosine of at least 0.9 with it, and lies within
        half the angle to the model's nearest other component. For a model from `refit`, this is instead the
        mean of `present` over the samples that use the component. It is NaN for a component that the model
        does not use.
        """
        if self.model.sparsity is None:
            share = self.matched.mean(axis=0)
        else:
            share = self.present.where(np.asarray(self.model.fit.W) > 0).mean().to_numpy()
        return pd.Series(np.where(self.model.fit.dead, np.nan, share), self.model.components, name="found")

    def _values(self, what: str) -> np.ndarray:
        """For every resample, as the model's attribute or method of this name gives it."""
        if what in ("W", "H"):
            return getattr(self, what)
        scales = self.model.preparation.scales
        if what == "profiles":
            return np.array([shares(H if scales is None else H * scales) for H in self.H])
        totals = self.H.sum(axis=2) if scales is None else self.H @ scales
        amounts = self.W * totals[:, None]
        return amounts if what == "amounts" else np.array([shares(one) for one in amounts])

    def interval(self, what: str, level: float = 0.9) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return a confidence interval for each entry of one of the model's tables.

        Args:
            what: Which table of the `Model`: `"H"`, `"W"`, `"amounts"`, `"proportions"` or `"profiles"`.
            level: The confidence level, which is how often such an interval should hold the true value.

        Returns:
            Two DataFrames shaped like that table, with the low and the high ends. They always enclose the
            model's own values.
        """
        if not isinstance(what, str) or what not in QUANTITIES:
            raise ValueError(f"There are intervals for {listed(QUANTITIES)}, but not for {what!r}.")
        if not (isinstance(level, Real) and 0 < float(level) < 1):
            raise ValueError(f"level must lie between 0 and 1, such as 0.9, but is {level!r}.")
        own = getattr(self.model, what)
        own = own if what in ("W", "H") else own()
        # Unlike the default, these quantiles hold a further draw as often as stated, however few there are.
        low, high = np.quantile(self._values(what), [(1 - level) / 2, (1 + level) / 2], 0, method="weibull")
        return own.clip(upper=low), own.clip(lower=high)

    def __repr__(self) -> str:
        return f"Bootstrap({self.repeats} resamples, least found {self.found.min():.0%})"
