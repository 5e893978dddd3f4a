"""From a model to what the user reads: the tables, and the sections of the report."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import jnmf

from ..analysis import Bootstrap
from ..inputs import HostMatrix, Table
from ..labelled import Model
from .goodness import q_by_feature, q_in_all
from .inputs import say
from .outputs import Results, number

# The report draws this many components, the largest, and fewer of a catalogue. The tables have them all.
SHOWN_LEARNT, SHOWN_KNOWN = 32, 12
# How many of each component's top features are drawn, and how many are written.
DRAWN_FEATURES, WRITTEN_FEATURES = 10, 50
# Up to this many features, a component is drawn as a whole.
PROFILE_FEATURES = 500
# The report lists this many samples: those that a refit explains least well.
WORST_SAMPLES = 10


def add_samples(results: Results, model: Model, W: pd.DataFrame) -> None:
    results.tables |= {"W.csv": W, "amounts.csv": model.amounts(W), "proportions.csv": model.proportions(W)}


def add_q(results: Results, table: Table, fitted: pd.DataFrame, weights: HostMatrix, parameters: int) -> None:
    by_feature = results.keep("Q.csv", q_by_feature(table, fitted.to_numpy(), weights, parameters))
    sums = q_in_all(by_feature)
    say(", ".join(f"{name} = {number(sums[name].item())}" for name in sums.columns[:3]) + ".")
    note = (
        "Q(true) sums the squared residuals, in units of their uncertainties. In Q(robust), an outlier of "
        "more than 4 such units adds only 4 times its size. Q(expected) is what Q would be if the model "
        "and the uncertainties were right."
    )
    results.add("Goodness of fit", note, sums, by_feature)


def _tidy(rows: str, columns: str, **tables: pd.DataFrame) -> pd.DataFrame:
    """Tables of one shape as one, with a row for each of their cells."""
    first = next(iter(tables.values()))
    labels = {rows: first.index.repeat(first.shape[1]), columns: np.tile(first.columns, len(first))}
    return pd.DataFrame(labels | {name: table.to_numpy().ravel() for name, table in tables.items()})


@dataclass
class Answer:
    """A model, with its `matches` and the `resamples` for its intervals if they were asked for."""

    model: Model
    matches: pd.DataFrame | None
    resamples: Bootstrap | None
    level: float = 0.9

    def add_tables(self, results: Results) -> None:
        model, results.model = self.model, self.model
        add_samples(results, model, model.W)
        results.tables |= {"H.csv": model.H, "profiles.csv": model.profiles()}
        results.keep("components.csv", self.summary())
        results.keep("top_features.csv", model.top_features(WRITTEN_FEATURES))
        if self.matches is not None:
            results.keep("matches.csv", self.matches)
        if model.quality is not None:
            results.tables["quality.csv"] = model.quality
        if self.resamples is None:
            return
        low, high = self.resamples.interval("amounts", self.level)
        cells = {"amount": model.amounts(), "low": low, "high": high, "present": self.resamples.present}
        results.keep("amount_intervals.csv", _tidy("sample", "component", **cells))
        if self.profiles_are_learnt:
            low, high = self.resamples.interval("profiles", self.level)
            table = _tidy("component", "feature", share=model.profiles(), low=low, high=high)
            results.keep("profile_intervals.csv", table)

    @property
    def profiles_are_learnt(self) -> bool:
        return self.model.sparsity is None

    def summary(self) -> pd.DataFrame:
        """A row for each component that any sample holds. Of a catalogue, the largest come first."""
        amounts = self.model.amounts()
        table = pd.DataFrame({"amount": amounts.sum(), "samples": (amounts > 0).sum()})
        table.insert(1, "share", table["amount"] / table["amount"].sum())
        if self.matches is not None:
            table = table.join(self.matches.set_index("component")[["match", "cosine"]])
        if self.resamples is not None:
            table["found"] = self.resamples.found
        if not self.profiles_are_learnt:
            table = table.sort_values("amount", ascending=False)
        return table[table["samples"] > 0].rename_axis("component").reset_index()

    def add_sections(self, results: Results) -> None:
        model, summary, resamples, learnt = (
            self.model,
            self.summary(),
            self.resamples,
            self.profiles_are_learnt,
        )
        shown = summary.nlargest(SHOWN_LEARNT if learnt else SHOWN_KNOWN, "amount").sort_index()["component"]
        note = "Each one's amount over all samples, its share of the whole, and how many samples hold it."
        ends = ""
        if resamples is not None:
            again = "in which it turned up again" if learnt else "in which such a sample still holds it"
            note += f" Found is the share of the {resamples.repeats} resamples {again}."
            ends = f" Thin lines or pale bands show the {100 * self.level:g}% intervals."
        if len(shown) < len(summary):
            note += f" The pictures show the {len(shown)} largest."
        results.add("Components", note, summary)
        which = {"matches": self.matches, "only": shown}
        picture = jnmf.plot.amounts(model, intervals=resamples, level=self.level, **which)
        results.add(
            "Amounts", f"What each component adds to a sample, in the units of the data.{ends}", picture
        )
        if model.features is None or len(model.features) <= PROFILE_FEATURES:
            picture = jnmf.plot.profiles(
                model, intervals=resamples if learnt else None, level=self.level, **which
            )
            results.add("Profiles", f"Each component as shares of the features.{ends * learnt}", picture)
        if model.features is not None and learnt and len(summary) > 1:
            note = "The features that most set each component apart from the others, with their scores."
            results.add("Top features", note, jnmf.plot.top_features(model, DRAWN_FEATURES, **which))
        if model.quality is not None:
            worst = model.quality.nsmallest(WORST_SAMPLES, "cosine").rename_axis("sample").reset_index()
            results.add("Quality", "The samples that are explained least well. quality.csv has all.", worst)
