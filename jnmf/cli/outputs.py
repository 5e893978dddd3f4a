"""The results folder: tables, the model and the report."""

import base64
import html
import io
import re
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import jnmf

from ..labelled import Model
from .inputs import say

NAMES = (
    "W.csv",
    "H.csv",
    "amounts.csv",
    "proportions.csv",
    "profiles.csv",
    "top_features.csv",
    "components.csv",
    "matches.csv",
    "amount_intervals.csv",
    "profile_intervals.csv",
    "quality.csv",
    "Q.csv",
    "batch_factors.csv",
    "model.jnmf",
    "report.html",
    "sweep.csv",
    "ranks.csv",
    "stability.csv",
)
# The report lists this many rows of a table, of which so many are in view at once. The files have them all.
SHOWN_ROWS, VISIBLE_ROWS = 100, 14

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin-top: 2rem }
img { max-width: 100% } table { border-collapse: collapse; border: 0; font-variant-numeric: tabular-nums }
th, td { border: 0; border-bottom: 1px solid #ddd; padding: .2rem .8rem; text-align: right }
.table { overflow: auto; margin: 1rem 0 } img { display: block }
thead { position: sticky; top: 0; background: #fff }
@media screen { .table { max-height: 29rem } }
"""


def check_folder(out: Path, force: bool, inputs: list[Path | None]) -> None:
    present = [out / name for name in NAMES if (out / name).exists()]
    for path in filter(None, inputs):
        if any(path.samefile(other) for other in present) or (
            present and path.samefile(out) and (path / "model.jnmf").exists()
        ):
            raise ValueError(f"Writing to {out} would replace {path}, which is an input. Use another --out.")
    if present and not force:
        raise ValueError(
            f"{out} already holds {present[0].name}. Use another --out, or --force to replace it."
        )


def as_text(label: object) -> object:
    """A spreadsheet would run a label that starts like a formula, unless an apostrophe leads."""
    if not isinstance(label, str) or re.fullmatch(r"-\d+(\.\d+)?", label):
        return label
    return f"'{label}" if re.match(r"\s*[=+\-@]|[\t\r]", label) else label


def _with_text(table: pd.DataFrame) -> pd.DataFrame:
    """With every label safe for a spreadsheet, in the margins and in the cells."""
    table = table.rename(index=as_text, columns=as_text).rename_axis(index=as_text(table.index.name))
    for place in np.flatnonzero([kind.kind not in "biuf" for kind in table.dtypes]):
        table.isetitem(place, table.iloc[:, place].map(as_text))
    return table


def _as_html(part: str | Figure | pd.DataFrame, heading: str) -> str:
    if isinstance(part, str):
        return f"<p>{html.escape(part)}</p>"
    if isinstance(part, pd.DataFrame):
        table = part.head(SHOWN_ROWS).to_html(index=False, na_rep="", float_format=number)
        some = f"the first {SHOWN_ROWS} of " if len(part) > SHOWN_ROWS else ""
        more = (
            f"<p>The table scrolls through {some}{len(part):,} rows.</p>" if len(part) > VISIBLE_ROWS else ""
        )
        return f'<div class="table">{table}</div>{more}'
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables have such labels whole
        part.savefig(picture, format="png", dpi=90)
    plt.close(part)
    data = base64.b64encode(picture.getvalue()).decode()
    return f'<img alt="{html.escape(heading)}" src="data:image/png;base64,{data}">'


def number(value: float) -> str:
    """Four digits, and all those of a count or a sum of squares."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e10 else f"{value:.4g}"


@dataclass
class Results:
    title: str
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    sections: list[str] = field(default_factory=list)
    model: Model | None = None

    def add(self, heading: str, *parts: str | Figure | pd.DataFrame | None, first: bool = False) -> None:
        """A section of the report, made of paragraphs, pictures and tables."""
        section = [f"<h2>{html.escape(heading)}</h2>"]
        section += [_as_html(part, heading) for part in parts if part is not None]
        self.sections.insert(0 if first else len(self.sections), "\n".join(section))

    def keep(self, name: str, table: pd.DataFrame) -> pd.DataFrame:
        """Write a table that has its labels in columns, and no index."""
        self.tables[name] = table.set_index(table.columns[0])
        return table

    def write(self, out: Path, force: bool) -> list[str]:
        """Everything is written beside its place first, and only then moved there."""
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".jnmf-", dir=out if out.exists() else out.parent) as scratch:
            draft = Path(scratch, "results")
            draft.mkdir()
            for name, table in self.tables.items():
                _with_text(table).to_csv(draft / name)
            if self.model is not None:
                jnmf.save(draft / "model.jnmf", self.model)
                title = html.escape(self.title)
                head = f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><style>{STYLE}</style>'
                page = [head, f"<title>{title}</title><h1>{title}</h1>", *self.sections, "</html>\n"]
                (draft / "report.html").write_text("\n".join(page), "utf-8")
            written = [name for name in NAMES if (draft / name).exists()]
            check_folder(out, force, [])
            if not out.exists():
                draft.rename(out)
                return written
            for name in written:
                (draft / name).replace(out / name)
        if earlier := [name for name in NAMES if name not in written and (out / name).exists()]:
            say(f"Warning: {out} keeps {', '.join(earlier)} from an earlier run, not of these results.")
        return written
