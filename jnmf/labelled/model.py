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
    """A fit with its objective and its labels: what `save` writes, and `load` returns.

    Attributes:
        layer: The layer of an AnnData that it was fitted to, which `transform` takes from new data too.
        names: Those of the components, if they have any.
        quality: A table with a row for each sample, on how well that is fitted. `refit` makes one.
        preparation: Which features were `chosen`, and the `scales` that they were divided by.
        fixed: What was held fixed in the fit, if anything: a pair shaped like `W` and `H`, with NaN in the
            entries that were learnt. Either may be `None`.
        sparsity: That of the `refit` that made it, which `transform` then applies to new samples.
        batch: The batch of each sample, if it was fitted with `batch=`.
        batch_factors: For each batch and feature, the factor by which `W @ H` is multiplied in that batch.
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
        """Factorize a table, an AnnData, a result of `jnmf.io.read`, or a bare matrix. NaN is missing.

        Args:
            layer: Of an AnnData: a layer to use in place of `X`, or `"raw"`.
            mask_var: The features to use: a boolean array, or a column of an AnnData's `var`.
            variable_genes: Of those, keep this many: the ones whose counts vary most beyond Poisson noise.
            unit_variance: Divide each feature by its standard deviation.
            batch: A label for each sample, or the name of a column of them: of an AnnData's `obs`, or of a
                table's index. The batches share the components, and each gets a factor for each feature.
            options: Those of `factorize`, and `restarts` and `progress` as in `sweep`.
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
        """The `names`, or else nmf0, nmf1 and so on."""
        return pd.Index([f"nmf{k}" for k in range(len(self.fit.H))]) if self.names is None else self.names

    @property
    def W(self) -> pd.DataFrame:
        return pd.DataFrame(np.asarray(self.fit.W), self.samples, self.components)

    @property
    def H(self) -> pd.DataFrame:
        return pd.DataFrame(np.asarray(self.fit.H), self.components, self.features)

    def _unscaled_H(self) -> np.ndarray:
        scales = self.preparation.scales
        return np.asarray(self.fit.H, float) * (1 if scales is None else scales[None])

    def amounts(self, W: pd.DataFrame | None = None) -> pd.DataFrame:
        """How much of each sample's total each component accounts for, in the units of the data.

        `amounts() @ profiles()` predicts the data, without any batch effect. For new samples, pass the result
        of `transform`.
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
        """The `amounts` as shares of each sample's, which sum to one unless they are all zero."""
        amounts = self.amounts(W)
        return pd.DataFrame(shares(amounts.to_numpy()), amounts.index, amounts.columns)

    def profiles(self) -> pd.DataFrame:
        """Each component as shares of the features, in the units of the data. They sum to one."""
        return pd.DataFrame(shares(self._unscaled_H()), self.components, self.features)

    def top_features(self, n: int = 10) -> pd.DataFrame:
        """Up to `n` features for each component, with those that most set it apart first.

        The `score` is `log₂((p + 1/m) / (q + 1/m))`, where `p` is the feature's share of that row of `H`,
        `q` is its mean share of the other rows, and `m` counts the features. Under a weighted squared error,
        features are measured in their typical uncertainty. The column `share` is from `profiles`.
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
        """`data` as the model was fitted to it: its layer, its features in their order, and their scaling.

        Features that it lacks are NaN, and are named in the `notes`. The arguments are those of `transform`.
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
        """Coefficients for new samples, which are prepared as the model's own were.

        Features are matched by name, and further ones ignored.

        Args:
            layer: Of an AnnData it takes the model's own layer, unless this names another, or `"X"`.
            max_absent: Features that `data` lacks count as missing, with an `AbsentFeaturesWarning`. If
                they are more than this share of the model's, that is a `NameMatchError`.
            batch: For a model with batches: those of the new samples, as for `from_data`. The default is the
                column that the model was fitted with. A batch that it does not know gets factors of its own.
            options: Those of `jnmf.transform`.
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
        """Its prediction for its own samples, as they were prepared: `W @ H`, times any batch factors."""
        if self.batch_factors is None:
            return self.W @ self.H
        return self.W @ self.H * self.batch_factors.to_numpy()[self.batch_numbers]

    def __repr__(self) -> str:
        return f"Model({self.fit!r}, {' + '.join(term.name for term in self.objective.terms)})"
