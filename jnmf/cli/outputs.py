"""The results folder: tables, the model and the report."""

import base64
import html
import io
import re
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

import jnmf

from ..inputs import HostMatrix
from ..labelled import Model
from .inputs import say

NAMES = ("W.csv", "H.csv", "model.jnmf", "report.html", "sweep.csv", "ranks.csv", "stability.csv")
# The report draws this many components and lists this many rows; the tables have them all.
SHOWN_COMPONENTS, SHOWN_ROWS = 32, 100
# Up to this many features, a component is also drawn as a whole.
PROFILE_FEATURES = 500

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin-top: 2rem }
img { max-width: 100% } table { border-collapse: collapse; border: 0; font-variant-numeric: tabular-nums }
th, td { border: 0; border-bottom: 1px solid #ddd; padding: .2rem .8rem; text-align: right }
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


@dataclass
class Results:
    title: str
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    sections: list[str] = field(default_factory=list)
    model: Model | None = None

    def add(
        self, heading: str, figure: Figure | None, name: str | None = None, table: pd.DataFrame | None = None
    ) -> None:
        section = f"<h2>{html.escape(heading)}</h2>\n"
        if figure is not None:
            picture = io.BytesIO()
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables have such labels whole
                figure.savefig(picture, format="png", dpi=90)
            plt.close(figure)
            data = base64.b64encode(picture.getvalue()).decode()
            section += f'<img alt="{html.escape(heading)}" src="data:image/png;base64,{data}">\n'
        if table is not None:
            section += table.to_html(index=False, max_rows=SHOWN_ROWS, float_format="{:.5g}".format)
            if name is not None:
                self.tables[name] = table.set_index(table.columns[0])
        self.sections.append(section)

    def add_model(self, model: Model, X: HostMatrix | None, settings: dict[str, object]) -> None:
        fit, self.model = model.fit, model
        self.tables |= {"W.csv": model.W, "H.csv": model.H}
        facts = {"rank": len(fit.H), **settings, "status": fit.status.name, "steps": int(fit.steps)}
        facts |= {"objective": float(fit.value), "loss": float(fit.loss)}
        self.add("Fit", None, table=pd.DataFrame([facts]))
        self.sections.insert(0, self.sections.pop())
        shown = SimpleNamespace(H=fit.H[:SHOWN_COMPONENTS])
        more = f" (the first {SHOWN_COMPONENTS})" if len(fit.H) > SHOWN_COMPONENTS else ""
        if model.features is not None:
            self.add(f"Leading features{more}", jnmf.plot.components(shown, names=model.features))
        if model.features is None or fit.H.shape[1] <= PROFILE_FEATURES:
            self.add(f"Components over all features{more}", jnmf.plot.components(shown))
        if X is not None:
            self.add("Residual", jnmf.plot.error_map(X, fit))
        self.add("Convergence", jnmf.plot.convergence(fit))

    def write(self, out: Path, force: bool) -> list[str]:
        """Everything is written beside its place first, and only then moved there."""
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".jnmf-", dir=out if out.exists() else out.parent) as scratch:
            draft = Path(scratch, "results")
            draft.mkdir()
            for name, table in self.tables.items():
                safe = table.rename(index=as_text, columns=as_text)
                safe.rename_axis(index=as_text(table.index.name)).to_csv(draft / name)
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
