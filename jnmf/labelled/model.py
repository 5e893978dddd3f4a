"""A fit with its labels, in the units of its data."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from .. import subsets
from ..channels import respelled
from ..fit import Fit, start_in_order
from ..inputs import (
    AbsentFeaturesWarning,
    MatrixLike,
    Names,
    Table,
    anndata_table,
    as_real,
    is_anndata,
    listed,
)
from ..objectives import FROBENIUS, Objective, Term, as_objective
from ..workflows import fit_once, fit_with_batches, transform_once
from .absent import MAX_ABSENT, absent_features, describe, with_columns, without_absent
from .batches import batch_columns, numbered, read_batch
from .distinctive import shares, top_features
from .preparation import Preparation, Prepared, prepare_input


def _whole_factors(fixed: MatrixLike, rank: int) -> tuple[np.ndarray | None, np.ndarray | None] | None:
    """`fixed` may be `H` alone, and may hold only the first components."""

    def padded(known: MatrixLike) -> np.ndarray:
        known = np.asarray(as_real(known, "fixed"), float)
        return np.pad(known, ((0, rank - len(known)), (0, 0)), constant_values=np.nan)

    W, H = fixed if isinstance(fixed, tuple) else (None, fixed)
    if W is None and H is None:
        return None
    return None if W is None else padded(np.transpose(W)).T, None if H is None else padded(H)


def _with_spelling(objective: Objective, features: pd.Index | None) -> Objective:
    """With its weights' mutation channels spelled as these `features` are."""
    if (weights := objective.loss.weights) is None:
        return objective
    names = Names(weights.names.rows, respelled(weights.names.columns, features))
    return objective.with_weights(weights.but(names=names))


@dataclass(frozen=True, repr=False)
class Model:
    """A fit together with its objective and the names of its samples, features and components.

    It gives the factors as pandas tables and in the units of the data, and it transforms new samples. You get
    one from `Model.from_data`, `refit` or `load`, or as the `model` of a result. To label a fit that you
    already have, call `Model(fit, objective, samples, features)`.

    Attributes:
        fit: The `Fit`, with the factors as bare arrays.
        objective: The `Objective` that was minimised.
        samples: The names of the samples, or `None`.
        features: The names of the features, or `None`.
        layer: The layer of an AnnData that was fitted, which `transform` takes from new data too.
        names: The names of the components, or `None`.
        quality: For a model from `refit`, a table of how well each sample is fitted. Otherwise `None`.
        preparation: What was done to the data before the fit. Its `chosen` marks the features that were used,
            and its `scales` holds what each was divided by. Either is `None` if that was not done.
        fixed: The entries that were held fixed, or `None`. It is a pair of arrays shaped like `W` and `H`,
            with NaN in the entries that were learnt. Either of the two may be `None`.
        sparsity: For a model from `refit`, the `sparsity` that was used. `transform` applies it too.
        batch: The batch of each sample, if the model was fitted with `batch=`.
        batch_factors: For such a model, a table of batches x features, with the number by which the
            prediction `W @ H` is multiplied for that feature in that batch.

    Example:
        ```python
        model = jnmf.Model.from_data(table, 3)
        markers = model.top_features(5)
        shares = model.proportions()
        new_shares = model.proportions(model.transform(table))
        ```
    """

    fit: Fit
    objective: Objective
    samples: pd.Index | None = None
    features: pd.Index | None = None
    layer: str | None = None
    names: pd.Index | None = None
    quality: pd.DataFrame | None = field(default=None, compare=False)
    preparation: Preparation = Preparation()  # noqa: RUF009 (it is immutable)
    fixed: tuple[np.ndarray | None, np.ndarray | None] | None = field(default=None, compare=False)
    sparsity: float | None = None
    batch: pd.Index | None = field(default=None, compare=False)
    batch_factors: pd.DataFrame | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if np.ndim(self.fit.W) != 2:
            raise ValueError("A model holds one fit, and not a batch of them.")
        samples, (rank, features) = len(self.fit.W), self.fit.H.shape
        for name, what, size in [
            ("samples", "samples", samples),
            ("features", "features", features),
            ("names", "components", rank),
        ]:
            if (labels := getattr(self, name)) is not None:
                if len(labels) != size:
                    raise ValueError(f"The fit has {size} {what}, but {len(labels)} names were given.")
                object.__setattr__(self, name, labels if isinstance(labels, pd.Index) else pd.Index(labels))
        if self.names is not None and self.names.has_duplicates:
            raise ValueError(
                f"Two components have the same name: {listed(self.names[self.names.duplicated()])}."
            )
        if self.quality is not None and len(self.quality) != samples:
            raise ValueError(f"The fit has {samples} samples, but quality has {len(self.quality)} rows.")
        if (self.batch is None) != (self.batch_factors is None):
            raise ValueError("A model has both batch and batch_factors, or neither.")
        if self.batch is not None:
            batches = self.batch[~self.batch.astype(str).duplicated()]
            object.__setattr__(
                self, "batch_factors", pd.DataFrame(np.asarray(self.batch_factors), batches, self.features)
            )
        self.preparation.check(features)
        object.__setattr__(self, "fixed", _whole_factors(self.fixed, rank))
        names = Names(self.samples, self.features)
        object.__setattr__(self, "objective", as_objective(self.objective).in_order(names).named(names))

    @classmethod
    def from_data(
        cls,
        data: MatrixLike,
        rank: int,
        objective: Objective | Term = FROBENIUS,
        *,
        layer: str | None = None,
        mask_var: MatrixLike = None,
        variable_genes: int | None = None,
        unit_variance: bool = False,
        batch: MatrixLike = None,
        **options: Any,
    ) -> Self:
        """Factorize labelled data, and return the `Model`. It warns if the fit did not converge.

        Args:
            data: The data, samples x features: a pandas, Polars or Arrow table, an AnnData, a result of
                `jnmf.io.read`, or a dense or sparse matrix. NaN marks a missing entry.
            rank: The number of components.
            objective: What to minimise, as for `factorize`.
            layer: For an AnnData, the name of a layer to use in place of its `X`, or `"raw"`.
            mask_var: Which features to use, as a boolean array or the name of a column of an AnnData's `var`.
            variable_genes: How many of those features to keep. The ones kept are those whose counts vary most
                beyond Poisson noise.
            unit_variance: Whether to divide each feature by its standard deviation before fitting.
            batch: The batch of each sample, as a sequence of labels, or as the name of a column of an
                AnnData's `obs` or of a level of a table's index. The batches share the components, and each
                batch gets its own multiplier for each feature.
            **options: Further arguments for `factorize`. Also `restarts`, the number of starts to keep the
                best of, and `progress`, for a progress bar.
        """
        prepared = prepare_input(data, objective, layer, mask_var, variable_genes, unit_variance)
        labels = None if batch is None else read_batch(batch, data, prepared.table)
        return cls.from_prepared(prepared, rank, labels, **options)

    @classmethod
    def from_prepared(
        cls, prepared: Prepared, rank: int, batch: pd.Index | None = None, **options: Any
    ) -> Self:
        table, objective, factors = prepared.table, prepared.objective, None
        if batch is None:
            fit = fit_once(table, rank, objective, **options)
        else:
            fit, factors = fit_with_batches(table, rank, objective, numbered(batch, batch[:0]), **options)
        if not fit.converged and options.get("tol") != 0:
            warnings.warn(f"The fit ended as {fit.status.name}.", RuntimeWarning, stacklevel=3)
        return replace(cls.of(fit, prepared, options.get("fixed")), batch=batch, batch_factors=factors)

    @classmethod
    def of(cls, fit: Fit, prepared: Prepared, fixed: MatrixLike = None) -> Self:
        """For a `fit` that was made of the `prepared` input, with this argument `fixed`."""
        table, objective, layer, preparation = prepared
        fixed = start_in_order(fixed, table.names, "fixed")
        return cls(fit, objective, table.samples, table.features, layer, preparation=preparation, fixed=fixed)

    @property
    def components(self) -> pd.Index:
        """The names of the components. They are `nmf0`, `nmf1` and so on, unless the model has `names`."""
        return pd.Index([f"nmf{k}" for k in range(len(self.fit.H))]) if self.names is None else self.names

    @property
    def W(self) -> pd.DataFrame:
        """The coefficients as they were fitted, in a DataFrame of samples x components."""
        return pd.DataFrame(np.asarray(self.fit.W), self.samples, self.components)

    @property
    def H(self) -> pd.DataFrame:
        """The components as they were fitted, in a DataFrame of components x features."""
        return pd.DataFrame(np.asarray(self.fit.H), self.components, self.features)

    def _unscaled_H(self) -> np.ndarray:
        scales = self.preparation.scales
        return np.asarray(self.fit.H, float) * (1 if scales is None else scales[None])

    def amounts(self, W: pd.DataFrame | None = None) -> pd.DataFrame:
        """Return how much of each sample's total each component accounts for, in the units of the data.

        For counts, this is the number of counts that are attributed to the component.
        `amounts() @ profiles()` predicts the data, without any batch effect.

        Args:
            W: The coefficients of new samples, from `transform`. The default is the model's own.

        Returns:
            A DataFrame of samples x components.
        """
        table = Table.of(self.W if W is None else W)
        coefficients = np.asarray(table.in_order(Names(None, self.components), "W"), float)
        if coefficients.shape[1:] != self.components.shape:
            raise ValueError(
                f"W needs a column for each of {len(self.components)} components, but has shape "
                f"{coefficients.shape}. Pass the result of transform."
            )
        return pd.DataFrame(coefficients * self._unscaled_H().sum(axis=1), table.samples, self.components)

    def proportions(self, W: pd.DataFrame | None = None) -> pd.DataFrame:
        """Return each sample's `amounts` as shares, which sum to one unless they are all zero.

        Args:
            W: The coefficients of new samples, from `transform`. The default is the model's own.

        Returns:
            A DataFrame of samples x components.
        """
        amounts = self.amounts(W)
        return pd.DataFrame(shares(amounts.to_numpy()), amounts.index, amounts.columns)

    def profiles(self) -> pd.DataFrame:
        """Return each component as shares of the features that sum to one, with any scaling undone.

        Returns:
            A DataFrame of components x features.
        """
        return pd.DataFrame(shares(self._unscaled_H()), self.components, self.features)

    def top_features(self, n: int = 10) -> pd.DataFrame:
        """Return the features that most set each component apart from the others.

        A feature's score is `log₂((p + 1/m) / (q + 1/m))`. Here `p` is its share of that row of `H`, `q` is
        its mean share of the other rows, and `m` is the number of features. Under a weighted squared or Huber
        loss, each feature is first divided by its typical uncertainty.

        Args:
            n: The most features to list for each component.

        Returns:
            A DataFrame with a row for each listed feature. Its columns are the `component`, the feature's
            `rank` in that component's list (1 is the highest score), the `feature`, its `score`, and its
            `share` in `profiles()`.
        """
        return top_features(np.asarray(self.fit.H), self.objective.loss, self.profiles(), n)

    def _prepared(
        self, data: MatrixLike, layer: str | None, max_absent: float, gap: float
    ) -> tuple[Table, Names, np.ndarray | None]:
        """The table with `gap` for absent features, the names that it came with, and which those are."""
        table = anndata_table(data, layer or self.layer) if is_anndata(data) else Table.of(data)
        table = table._replace(features=respelled(table.features, self.features))
        given, table = table.names, self.preparation.selected(table, self.features)
        if (absent := absent_features(table, self.features, max_absent)) is not None:
            present, lacking = self.H.columns[~absent], self.H.columns[absent]
            table = with_columns(table.aligned(present), lacking, gap)
            table = table._replace(notes=(*table.notes, describe(absent, self.profiles())))
        table = table.aligned(self.features)
        if (shape := np.shape(table.X))[1:] not in ((), self.fit.H.shape[1:]):
            raise ValueError(f"The model has {self.fit.H.shape[1]} features, but the data has {shape[1]}.")
        table = table if self.features is None else table._replace(features=self.features)
        return self.preparation.scaled(table), given, absent

    def prepared(
        self, data: MatrixLike, *, layer: str | None = None, max_absent: float = MAX_ABSENT
    ) -> Table:
        """Return `data` as the model sees it, with the model's layer, order of features and scaling.

        Args:
            data: Samples x features, in any form that `from_data` takes.
            layer: For an AnnData, the layer to use, as for `transform`.
            max_absent: The largest share of the model's features that `data` may lack.

        Returns:
            A `jnmf.io.Table`. Features that `data` lacks are NaN, and are named in its `notes`.
        """
        return self._prepared(data, layer, max_absent, np.nan)[0]

    def transform(
        self,
        data: MatrixLike,
        objective: Objective | None = None,
        *,
        layer: str | None = None,
        max_absent: float = MAX_ABSENT,
        batch: MatrixLike = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Find the coefficients of new samples, which are prepared as the model's own samples were.

        Features are matched by name, and those that the model does not have are ignored.

        Args:
            data: The new samples x features, in any form that `from_data` takes.
            objective: An objective to use in place of the model's, such as one with weights for these
                samples. Those also need `same_rows=True`.
            layer: For an AnnData, the layer to use, or `"X"`. The default is the layer that was fitted.
            max_absent: The largest share of the model's features that `data` may lack, a quarter by default.
                They count as missing, with an `AbsentFeaturesWarning`. More raise a `NameMatchError`.
            batch: For a model with batches, those of the new samples, as for `from_data`. The default is the
                column that the model was fitted with. A new batch gets multipliers of its own.
            **options: Further arguments for `jnmf.transform`.

        Returns:
            The coefficients, in a DataFrame of samples x components.
        """
        table, given, absent = self._prepared(data, layer, max_absent, 0)
        objective = as_objective(self.objective if objective is None else objective).named(given)
        objective = _with_spelling(objective, self.features).given(self.fit.dispersion)
        options |= self._batches_of(batch, data, table)
        if absent is not None:
            warnings.warn(AbsentFeaturesWarning(self.H.columns[absent], table.notes[-1]), stacklevel=2)
            # Otherwise the objective is refused below, for holding weights of other rows.
            if options.get("same_rows") or not any(term.tied_to_rows for term in objective.terms):
                objective, options["same_rows"] = without_absent(objective, table, absent), True
        if self.sparsity is None:
            options.setdefault("typical", np.asarray(self.fit.W).mean(axis=0))
            W = transform_once(table, Table(self.fit.H, None, self.features), objective, **options)
        else:
            W = subsets.fit_subsets(table, np.asarray(self.fit.H), objective, self.sparsity, **options).W
        return pd.DataFrame(W, table.samples, self.components)

    def _batches_of(self, batch: MatrixLike, data: MatrixLike, table: Table) -> dict[str, Any]:
        if self.batch is None or self.batch_factors is None:
            if batch is not None:
                raise ValueError("This model was fitted without batches, so transform takes no batch.")
            return {}
        if batch is None and not (
            isinstance(self.batch.name, str) and self.batch.name in batch_columns(data, table)
        ):
            raise ValueError(
                f"This model was fitted with the batches {listed(self.batch_factors.index)}. Pass batch= "
                "with those of the new samples, which may be others."
            )
        labels = read_batch(self.batch.name if batch is None else batch, data, table)
        return {
            "batches": (self.fit, numbered(labels, self.batch_factors.index), self.batch_factors.to_numpy())
        }

    @property
    def batch_numbers(self) -> np.ndarray:
        """Each sample's row of `batch_factors`."""
        return np.zeros(len(self.fit.W), int) if self.batch is None else numbered(self.batch, self.batch[:0])

    def prediction(self) -> pd.DataFrame:
        """Return `W @ H`, times any `batch_factors`, in a DataFrame of samples x features.

        It predicts the model's own samples as they were fitted, so any scaling is not undone.
        """
        if self.batch_factors is None:
            return self.W @ self.H
        return self.W @ self.H * self.batch_factors.to_numpy()[self.batch_numbers]

    def __repr__(self) -> str:
        return f"Model({self.fit!r}, {' + '.join(term.name for term in self.objective.terms)})"
