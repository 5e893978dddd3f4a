"""Components that batches of samples share: `X ≈ (W H) ∘ B[batch]`, with a factor for each batch and feature.

For given factors `B`, that is a plain fit to `X / B` with weights: `B` for counts, and `B²` for a squared
loss.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from ..data import (
    SparseMatrix,
    Stored,
    Weights,
    as_matrix,
    as_stored,
    check_entries,
    take,
)
from ..fit import Fit, Job, Watch, read_job, run_changing, transform, without_unseen_features
from ..inputs import Table
from ..objectives import Objective, Pair, Problem, WithUnits
from ..programs import program
from .batch_factors import BatchFactors, Members, first_factors, improved
from .batches import to_host
from .members import Options

Codes = Int[np.ndarray, " samples"]


class Batches(NamedTuple):
    """The data as it was given, its objective, and each sample's batch by its number."""

    X: Stored
    objective: Objective
    codes: Codes
    members: Members

    @classmethod
    def of(
        cls, table: Table, objective: Objective, codes: Codes, count: int, allow_negative: bool
    ) -> "Batches":
        loss = objective.loss
        if not (loss.squared or loss.of_counts):
            raise ValueError(f"batch needs the loss frobenius, kl or negative_binomial, not {loss.name}.")
        X = as_stored(as_matrix(table.X, "X"))
        if loss.weights is not None:
            loss.weights.check(X.shape)
        check_entries(X, loss.weights, allow_negative)
        return cls(X, objective, codes, (codes[None] == np.arange(count)[:, None]).astype(X.dtype))  # type: ignore[arg-type]

    def corrected(self, factors: BatchFactors) -> tuple[Stored, Objective]:
        """The plain problem that has the same solution."""
        loss = self.objective.loss
        weights = (loss.weights or Weights()).by_groups(self.members, factors ** (2 if loss.squared else 1))
        loss = loss.but(weights=weights)
        if isinstance(loss, WithUnits):
            loss = loss.but(units=(loss.units or Weights()).by_groups(self.members, 1 / factors))
        return _divided(self.X, self.codes, factors), self.objective.with_loss(loss)

    def job_for(self, job: Job, factors: BatchFactors) -> Job:
        X, objective = self.corrected(factors)
        loss = objective.loss.but(missing=job.objective.loss.missing).fitted_to(job.shapes)
        return replace(job, X=X, objective=job.objective.with_loss(loss))  # type: ignore[arg-type]

    def fitted(
        self, rank: int, options: Options, trained: Pair | None, watch: Watch = None
    ) -> tuple[Fit, BatchFactors]:
        """With these `options` of `factorize`. New batches are held against a `trained` pair."""
        X, objective = self.corrected(np.ones((len(self.members), self.X.shape[1]), self.X.dtype))
        job = read_job(X, rank, objective, entries_checked=True, may_pad=False, **options)
        factors = np.asarray(first_factors(job.problem(), self.members, trained))

        def changed(problem: Problem, pair: Pair) -> Job:
            nonlocal factors
            factors = np.asarray(improved(problem, pair, self.members, factors, trained))
            return self.job_for(job, factors)

        return to_host(run_changing(self.job_for(job, factors), changed, watch)), factors


@program
def _divided(X: Stored, codes: Any, factors: Any) -> Stored:
    if isinstance(X, SparseMatrix):
        return X.with_values(X.values / factors[take(codes, X.by_row.rows)[:, None], X.by_row.columns])
    return X / take(factors, codes)  # type: ignore[operator]


def transform_batches(
    table: Table, objective: Objective, fit: Fit, codes: Codes, known: BatchFactors, **options: Any
) -> np.ndarray:
    """`W`. For the batches whose numbers come after the `known` ones, factors are learnt first."""
    count, allow_negative = max(codes.max() + 1, len(known)), options.get("allow_negative", False)
    batches = Batches.of(table, objective, codes, count, allow_negative)
    factors, H = known.astype(batches.X.dtype), fit.H.astype(batches.X.dtype)
    if count > len(known):
        on_W = without_unseen_features(objective.without_penalties(on=["H"]), H)
        weights = (on_W.loss.weights or Weights()).times(rows=(codes >= len(known)).astype(H.dtype))
        new = Batches(
            batches.X,
            on_W.with_weights(weights),
            np.maximum(codes - len(known), 0),
            batches.members[len(known) :],
        )
        given = {"fixed": H, "normalize": None, "allow_negative": allow_negative}
        factors = np.concatenate([factors, new.fitted(len(H), given, (fit.W.T.astype(H.dtype), H))[1]])
    X, objective = batches.corrected(factors)
    options["same_rows"] = True
    return np.array(transform(X, H, objective, **options))
