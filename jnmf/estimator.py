"""The scikit-learn estimator."""

import warnings
from collections.abc import Callable
from numbers import Integral, Real
from typing import ClassVar

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted, validate_data

from .data import as_matrix
from .fit import Status
from .inputs import EntryError, MatrixLike, Table, is_anndata
from .objectives import Objective, Term, as_objective, beta_divergence, l1, l2
from .solvers import HALS, MultiplicativeUpdates, Solver
from .workflows import Learnt, Options, fit_once, learn, transform_once

BETAS = {"frobenius": 2, "kullback-leibler": 1, "itakura-saito": 0}
SOLVERS = {"auto": None, "cd": HALS(), "mu": MultiplicativeUpdates()}
STARTS = {
    None: "auto",
    "nndsvd": "nndsvd",
    "nndsvda": "auto",
    "nndsvdar": "auto",
    "random": "random",
    "spa": "spa",
}
# scikit-learn's defaults, from which `tol` is read and which `tol=0` falls back on.
USUAL_TOL, USUAL_STEPS = 1e-4, 200


class NMF(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A scikit-learn estimator that can replace `sklearn.decomposition.NMF`.

    It takes the same parameters and minimises the same objective:

        loss(X, WH) + n_features · alpha_W · net(W) + n_samples · alpha_H · net(H)
        net(F) = l1_ratio · ‖F‖₁ + (1 − l1_ratio)/2 · ‖F‖²

    It also treats NaN in `X` as a missing entry, and has the further parameters `objective` and `restarts`.

    Args:
        n_components: The rank. `None` and `"auto"` give as many components as there are features, except that
            with `init="custom"`, `"auto"` takes the rank of the start.
        init: The start. `None`, `"nndsvda"` and `"nndsvdar"` all give the default start of `factorize`.
            `"nndsvd"`, `"random"` and `"spa"` are as in `factorize`. `"custom"` starts from the `W` and `H`
            that are passed to `fit`.
        solver: `"auto"` for the fastest solver that takes the objective, `"cd"` for `HALS`, `"mu"` for
            `MultiplicativeUpdates`, or any jnmf solver.
        beta_loss: The loss: `"frobenius"`, `"kullback-leibler"`, `"itakura-saito"`, or the β of a
            β-divergence.
        tol: The tolerance, on scikit-learn's scale. `1e-4` gives the default tolerance of `factorize`.
            Another value multiplies that by `(tol / 1e-4) ** 0.25`, but by no less than 0.1 and no more than
            3. With `0`, exactly `max_iter` steps are taken, or 200 if that is `None`.
        max_iter: The most steps to take. `None` is the solver's own limit.
        random_state: The seed for random starts.
        alpha_W: The strength of the penalty on `W`.
        alpha_H: The strength of the penalty on `H`. `"same"` makes it equal to `alpha_W`.
        l1_ratio: The share of each penalty that is L1 rather than L2, from 0 to 1.
        verbose: Any value but 0 shows a progress bar.
        shuffle: It is accepted and ignored. Coordinates are always shuffled, in the same way each time.
        objective: A jnmf objective, to use in place of `beta_loss`, `alpha_W`, `alpha_H` and `l1_ratio`.
        restarts: The number of starts to keep the best of. All but the first are random.

    Attributes:
        components_: The components `H`, rank x features.
        n_components_: The rank.
        reconstruction_err_: The square root of twice the loss, which for the squared loss is `‖X − WH‖`.
        n_iter_: The number of steps that were taken.
        n_features_in_: The number of features that were fitted.
        feature_names_in_: Their names, if `X` had names that are all strings.
        objective_: The `Objective` that was minimised.
        dispersion_: The estimated dispersion under `negative_binomial("estimate")`, and otherwise `None`.
        status_: How the fit ended, as a `Status`.

    Example:
        ```python
        nmf = jnmf.NMF(n_components=3)
        W = nmf.fit_transform(X)
        approximation = nmf.inverse_transform(W)
        ```
    """

    _parameter_constraints: ClassVar[dict[str, list[object]]] = {
        "n_components": [Interval(Integral, 1, None, closed="left"), None, StrOptions({"auto"})],
        "init": [StrOptions({"custom", *filter(None, STARTS)}), None],
        "solver": [StrOptions(set(SOLVERS)), Solver],
        "beta_loss": [StrOptions(set(BETAS)), Real],
        "tol": [Interval(Real, 0, None, closed="left")],
        "max_iter": [Interval(Integral, 1, None, closed="left"), None],
        "random_state": ["random_state"],
        "alpha_W": [Interval(Real, 0, None, closed="left")],
        "alpha_H": [Interval(Real, 0, None, closed="left"), StrOptions({"same"})],
        "l1_ratio": [Interval(Real, 0, 1, closed="both")],
        "verbose": ["verbose"],
        "shuffle": ["boolean"],
        "objective": [Objective, Term, None],
        "restarts": [Interval(Integral, 1, None, closed="left")],
    }

    def __init__(
        self,
        n_components: int | str | None = "auto",
        *,
        init: str | None = None,
        solver: str | Solver = "auto",
        beta_loss: float | str = "frobenius",
        tol: float = USUAL_TOL,
        max_iter: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        alpha_W: float = 0.0,
        alpha_H: float | str = "same",
        l1_ratio: float = 0.0,
        verbose: int = 0,
        shuffle: bool = False,
        objective: Objective | None = None,
        restarts: int = 1,
    ) -> None:
        self.n_components = n_components
        self.init = init
        self.solver = solver
        self.beta_loss = beta_loss
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.alpha_W = alpha_W
        self.alpha_H = alpha_H
        self.l1_ratio = l1_ratio
        self.verbose = verbose
        self.shuffle = shuffle
        self.objective = objective
        self.restarts = restarts

    def fit(self, X: MatrixLike, y: object = None, **params: MatrixLike) -> "NMF":
        """Learn `components_`, and return the estimator.

        Args:
            X: The data, samples x features.
            y: It is ignored.
            **params: `W` and `H`, as for `fit_transform`.
        """
        self.fit_transform(X, **params)
        return self

    def fit_transform(
        self, X: MatrixLike, y: object = None, W: MatrixLike = None, H: MatrixLike = None
    ) -> np.ndarray:
        """Learn `components_`, and return the coefficients `W` of the samples in `X`.

        Args:
            X: The data, samples x features.
            y: It is ignored.
            W: With `init="custom"`, the coefficients to start from, samples x rank.
            H: With `init="custom"`, the components to start from, rank x features.
        """
        self._validate_params()
        table = self._read(X, reset=True)
        X = table.X
        rank, start = self._start(X, W, H)
        with jax.enable_x64(X.dtype == np.float64):
            objective = self._objective(X.shape)
            # scikit-learn's penalties act on the factors as they stand, with no scale pinned.
            own_penalties = self.objective is None and bool(objective.penalties)
            fit = _worded_as_scikit_learn(
                fit_once,
                table,
                rank,
                objective,
                self.restarts,
                bool(self.verbose),
                **start,
                solver=SOLVERS[self.solver] if isinstance(self.solver, str) else self.solver,
                normalize=None if own_penalties else "auto",
                tol=objective.loss.tol * np.clip((self.tol / USUAL_TOL) ** 0.25, 0.1, 3) if self.tol else 0,
                max_steps=self.max_iter or (None if self.tol else USUAL_STEPS),
            )
        if fit.status in (Status.DIVERGED, Status.INVALID_INPUT):
            raise ValueError("The objective stopped being finite. Check it, or use a smaller learning rate.")
        if fit.status is Status.MAX_STEPS and self.tol:
            message = f"Maximum number of iterations {fit.steps} reached. Increase it to improve convergence."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        if fit.status is Status.COLLAPSED:
            warnings.warn("Every component is zero. Use a weaker penalty.", ConvergenceWarning, stacklevel=2)
        W, H = fit.W, fit.H
        if self.objective is None and not own_penalties:  # share the scale, as scikit-learn's start does
            share = np.sqrt(np.linalg.norm(W, axis=0))
            share[share == 0] = 1
            W, H = W / share, H * share[:, None]
        self.components_, self.n_components_, self.n_iter_ = H, rank, max(int(fit.steps), 1)
        self.reconstruction_err_ = np.sqrt(2 * max(float(fit.loss), 0))
        self.objective_, self.status_ = objective, fit.status
        self.dispersion_ = fit.dispersion
        self._learnt, self._typical = Learnt.of(W, objective), W.mean(axis=0)
        return W

    def partial_fit(
        self, X: MatrixLike, y: object = None, W: MatrixLike = None, H: MatrixLike = None
    ) -> "NMF":
        """Update `components_` with more samples, as `MiniBatchNMF` does, and return the estimator.

        The first call is the same as `fit`, and it alone sets `reconstruction_err_` and `status_`.

        Args:
            X: The further samples x features.
            y: It is ignored.
            W: In the first call, as for `fit_transform`. Later calls ignore it.
            H: In the first call, as for `fit_transform`. Later calls ignore it.
        """
        if not hasattr(self, "components_"):
            return self.fit(X, W=W, H=H)
        X, H = self._read(X, reset=False).X, self.components_
        with jax.enable_x64(H.dtype == np.float64):
            learnt = getattr(self, "_learnt", None) or Learnt.of(
                np.eye(len(H), dtype=H.dtype), self.objective_
            )
            objective = self._objective((learnt.rows + X.shape[0], X.shape[1]))
            same_loss = type(objective.loss) is type(self.objective_.loss)
            if not same_loss or self.n_components not in (None, "auto", len(H)):
                raise ValueError(
                    "The loss and n_components cannot change between batches. Call fit to start anew."
                )
            normalize = None if self.objective is None else "auto"
            self.components_, self._learnt = _worded_as_scikit_learn(
                learn, X, H, learnt, objective, normalize
            )
        self.objective_, self.n_iter_ = objective, self.n_iter_ + 1
        return self

    def transform(self, X: MatrixLike) -> np.ndarray:
        """Return the coefficients `W`, samples x rank, that best fit `X` with `components_`.

        Args:
            X: The new samples x features.
        """
        check_is_fitted(self)
        table, H = self._read(X, reset=False), np.asarray(self.components_)
        with jax.enable_x64(table.X.dtype == np.float64):
            # As in scikit-learn, the parameters count as they are now, and `components_` can be assigned.
            objective = self._objective(table.X.shape).given(getattr(self, "dispersion_", None))
            fitted = getattr(self, "_typical", ())
            typical = fitted if len(fitted) == len(H) else None
            return _worded_as_scikit_learn(
                transform_once,
                table,
                H,
                objective,
                typical=typical,
                solver=None if isinstance(self.solver, str) else self.solver,
            )

    def inverse_transform(self, X: MatrixLike) -> np.ndarray:
        """Return the data that some coefficients predict, which is their product with `components_`.

        Args:
            X: The coefficients, samples x rank.
        """
        check_is_fitted(self)
        return check_array(X, accept_sparse=True, ensure_2d=False) @ self.components_

    def _read(self, X: MatrixLike, reset: bool) -> Table:
        """scikit-learn rules on the columns of `X`. Its names only align what the objective holds."""
        table = Table.of(X)
        if isinstance(X, Table | np.ma.MaskedArray) or is_anndata(X):
            X = as_matrix(table, "X")
        elif hasattr(X, "schema"):  # its text and dates are labels
            X = table.labelling(table.X)
        # The engine checks the entries, and says where a bad one is.
        X = validate_data(
            self,
            X,
            accept_sparse=("csr", "csc"),
            dtype=[np.float64, np.float32],
            ensure_all_finite=False,
            reset=reset,
        )
        return table._replace(X=X)

    def _start(self, X: MatrixLike, W: MatrixLike, H: MatrixLike) -> tuple[int, Options]:
        rank = X.shape[1] if self.n_components in (None, "auto") else self.n_components
        if self.init != "custom":
            if W is not None or H is not None:
                warnings.warn(
                    "When init!='custom', provided W or H are ignored.", RuntimeWarning, stacklevel=3
                )
            random = self.init == "random" or self.restarts > 1
            key = check_random_state(self.random_state).randint(2**31 - 1) if random else None
            return int(rank), {"init": STARTS[self.init], "key": key}
        if W is None or H is None or self.restarts > 1:
            raise ValueError("init='custom' needs both W and H passed to fit, and takes no restarts.")
        return len(H) if self.n_components == "auto" else int(rank), {"init": (W, H)}

    def _objective(self, shape: tuple[int, int]) -> Objective:
        alpha_H = self.alpha_W if isinstance(self.alpha_H, str) else self.alpha_H
        beta = BETAS[self.beta_loss] if isinstance(self.beta_loss, str) else self.beta_loss
        if self.objective is not None:
            if beta != 2 or self.alpha_W or alpha_H:
                raise ValueError(
                    "With objective=, put the loss and penalties in it, and not in beta_loss or alpha_W."
                )
            return as_objective(self.objective)
        objective = beta_divergence(beta)
        for on, strength in [("W", shape[1] * self.alpha_W), ("H", shape[0] * alpha_H)]:
            for term, share in [(l1, self.l1_ratio), (l2, 1 - self.l1_ratio)]:
                if strength * share:
                    objective += term(strength * share, on)
        return objective

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = tags.input_tags.sparse = tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _worded_as_scikit_learn[Result](
    call: Callable[..., Result], *arguments: object, **options: object
) -> Result:
    """Its checks, and programs written for it, look for this phrase."""
    try:
        return call(*arguments, **options)
    except EntryError as error:
        if error.fault != "negative":
            raise
        message = "Negative values in data passed to NMF: {entry} is negative."
        raise EntryError(error.array, error.index, error.fault, message) from None
