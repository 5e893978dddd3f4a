"""The `jnmf` command. This file only declares it, so that help does not wait for JAX."""

import codecs
import io
import sys
from functools import partial
from pathlib import Path

import click
from click import Choice, IntRange, Option


class Numbers(click.ParamType):
    """A list such as `0,0.1,1`, or for whole numbers also a range such as `2-10`."""

    name = "list"

    def __init__(self, whole: bool) -> None:
        self.whole = whole

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> list[float]:
        try:
            if not self.whole:
                return [float(part) for part in value.split(",")]
            ends = [[int(end) for end in part.split("-", 1)] for part in value.split(",")]
            return [rank for end in ends for rank in range(end[0], min(end[-1], end[0] + 10_000) + 1)]
        except ValueError:
            self.fail(f"{value!r} is not like {'2-10 or 2,4,8' if self.whole else '0,0.1,1'}.")


EXISTING = click.Path(exists=True, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
DATA = (
    click.Argument(["file"], type=EXISTING),
    Option(["--out"], required=True, type=FOLDER, help="The folder for the results."),
    Option(["--force"], is_flag=True, help="Replace earlier results there."),
    Option(["--transpose"], is_flag=True, help="The file's columns are the samples."),
    Option(["--weights"], type=EXISTING, help="A table of weights, laid out like FILE."),
    Option(["--uncertainty"], type=EXISTING, help="A table of uncertainties u, for weights 1/u²."),
    Option(["--allow-negative"], is_flag=True, help="Accept negative measurements."),
    Option(["--header/--no-header"], default=None, help="Whether the first row names the columns."),
    Option(
        ["--labels"],
        metavar="COUNT|NAME",
        multiple=True,
        help="How many of the first columns name the rows, or one such column. Repeat it for more.",
    ),
    Option(["--drop"], metavar="NAME", multiple=True, help="A column to leave out. Repeat it for more."),
    Option(["--skip"], type=IntRange(0), default=0, help="How many of the first lines to leave out."),
    Option(["--skip-line"], type=IntRange(1), multiple=True, help="A line to leave out. Repeat it for more."),
    Option(["--decimal"], type=Choice([".", ","]), help="The decimal mark."),
    Option(["--encoding"], default="utf-8-sig", help="Of a text file.  [default: UTF-8]"),
    Option(["--sheet"], help="Of a workbook."),
    Option(["--layer"], help="Of an h5ad file, or 'raw'."),
    Option(["--genome"], help="The one to keep, of a 10x h5 file."),
    Option(["--gex-only/--no-gex-only"], default=True, help="Keep only the genes of 10x output, or all."),
    Option(
        ["--feature-type", "feature_types"],
        metavar="TYPE",
        multiple=True,
        help="Keep these instead, such as 'Antibody Capture'.",
    ),
    Option(
        ["--var-names"],
        type=Choice(["gene_symbols", "gene_ids"]),
        default="gene_symbols",
        help="What names the features of 10x output.",
    ),
    Option(
        ["--make-unique/--no-make-unique"], default=True, help="Add the gene's id to a symbol that repeats."
    ),
    Option(["--prefix"], help="What precedes matrix.mtx, in a 10x folder of several samples."),
)
SEED = Option(["--seed", "key"], type=IntRange(0, 2**31 - 1), default=0, show_default=True)
ONLY = Option(
    ["--only"],
    metavar="NAME",
    multiple=True,
    help="The known component to use, of --fixed or of refit's --reference. Repeat it for more.",
)
MAX_ABSENT = Option(
    ["--max-absent"],
    type=click.FloatRange(0, 1, max_open=True),
    help="The share of the features of the model or the reference that FILE may lack.  [default: 0.25]",
)
INTERVALS = (
    Option(["--bootstrap"], type=IntRange(2), help="Find intervals from this many resamples, such as 100."),
    Option(
        ["--resample"],
        type=Choice(["rows", "counts"]),
        help="What --bootstrap, and the runs of consensus, draw anew.",
    ),
    Option(["--block"], type=IntRange(1), help="For --bootstrap: draw this many consecutive rows at a time."),
    Option(
        ["--level"],
        type=click.FloatRange(0, 1, min_open=True, max_open=True),
        help="Of the intervals.  [default: 0.9]",
    ),
)


TERMS = (
    "bounds:LOW,HIGH, increasing, decreasing, unimodal, simplex, top-k:K, total-variation:S[,HEIGHT,WIDTH], "
    "group-lasso:S, l1:S, l2:S, log-sparsity:S, overlap:S or kl-sparsity:S[,TARGET]"
)


def model_options(strength: Numbers | type[float], restarts: int) -> tuple[Option, ...]:
    return (
        Option(
            ["--loss"],
            default="frobenius",
            show_default=True,
            help="frobenius, kl, negative-binomial[:DISPERSION], itakura-saito, huber:DELTA, beta:BETA, or "
            "with --uncertainty, robust[:LIMIT].",
        ),
        Option(["--on-w"], metavar="TERM", multiple=True, help=f"A constraint or penalty on W: {TERMS}."),
        Option(
            ["--on-h"],
            metavar="TERM",
            multiple=True,
            help="The same on H, or min-volume[:S]. Repeat both for more.",
        ),
        Option(["--alpha"], type=strength, help="α: pushes the components apart."),
        Option(["--beta"], type=strength, help="β: makes the coefficients sparse."),
        Option(["--lam"], type=strength, help="λ: draws neighbouring samples together."),
        Option(["--neighbours"], type=IntRange(1), default=5, show_default=True, help="For --lam."),
        Option(["--restarts"], type=IntRange(1), default=restarts, show_default=True),
        SEED,
        Option(["--tol"], type=float, help="The stationarity residual to stop at."),
        Option(["--max-steps"], type=IntRange(0)),
        Option(["--variable-genes"], type=IntRange(1), help="Keep this many features: those that vary most."),
        Option(["--unit-variance"], is_flag=True, help="Divide each feature by its standard deviation."),
        Option(
            ["--fixed"], type=EXISTING, help="Known components to hold as they are. They count in the rank."
        ),
        ONLY,
        Option(["--reference"], type=EXISTING, help="Known components, with which to match those found."),
        MAX_ABSENT,
        *INTERVALS,
    )


MODEL = Option(["--model"], required=True, type=EXISTING, help="A model.jnmf, or its folder.")
STREAM = Option(["--stream"], is_flag=True, help="Read FILE (npy, h5ad or 10x h5) a block at a time.")
BLOCK_ROWS = Option(["--block-rows"], type=IntRange(1), help="For --stream.")
REFIT = (
    Option(["--reference"], required=True, type=EXISTING, help="The known components: a table, or a model."),
    ONLY,
    MAX_ABSENT,
    Option(
        ["--loss"], type=Choice(["kl", "frobenius"]), help="[default: kl, but frobenius with --uncertainty]"
    ),
    Option(["--sparsity"], type=float, help="By how much a component must improve a sample's fit to stay."),
)
BATCH = Option(
    ["--batch"],
    metavar="NAME",
    help="The column of labels, or of an h5ad file's obs, that names the batches.",
)
RANK = Option(["--rank"], required=True, type=IntRange(1), help="The number of components.")
RANKS = Option(["--ranks"], required=True, type=Numbers(whole=True), help="Such as 2-10 or 2,4,8.")
HOLDOUT = Option(["--holdout"], default=0.1, show_default=True, help="The fraction of entries to score on.")
CHECKPOINT = Option(
    ["--checkpoint"], type=click.Path(file_okay=False), help="A folder from which a killed run resumes."
)


class SpellingGroup(click.Group):
    """Spells out the signs in its help, which the encoding of redirected output on Windows lacks."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        plain = {"α": "alpha", "β": "beta", "λ": "lambda", "≈": "~", "²": "^2"}

        def spell(error: UnicodeError) -> tuple[str, int]:
            assert isinstance(error, UnicodeEncodeError)
            sign = error.object[error.start]
            return plain.get(sign, ascii(sign)[1:-1]), error.start + 1

        codecs.register_error("jnmf-spell", spell)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="jnmf-spell")
        return super().parse_args(ctx, args)


@click.group(cls=SpellingGroup)
@click.version_option(package_name="jnmf")
def main() -> None:
    """Non-negative matrix factorization: FILE ≈ W H, with one row per sample.

    FILE is CSV, TSV or GCT (also gzipped), xlsx, npy, npz, Matrix Market, h5ad, or 10x output.
    """


def run(command: str, **arguments: object) -> None:
    try:
        from . import commands

        commands.run(command, arguments)
    except (ValueError, OSError, MemoryError, LookupError) as error:
        raise click.ClickException(" ".join(str(error).split())) from None


COMMANDS = {
    "fit": (
        "Factorize FILE.",
        [RANK, *DATA, *model_options(float, 1), BATCH, STREAM, BLOCK_ROWS, CHECKPOINT],
    ),
    "transform": ("Find the coefficients of new samples.", [MODEL, *DATA, MAX_ABSENT, BATCH]),
    "refit": ("Explain each sample by a few known components.", [*REFIT, *DATA, *INTERVALS, SEED]),
    "sweep": (
        "Try ranks and strengths, and keep the best.",
        [RANKS, *DATA, *model_options(Numbers(whole=False), 1), HOLDOUT, CHECKPOINT],
    ),
    "rank": (
        "Choose a rank, and factorize FILE at it.",
        [RANKS, *DATA, *model_options(float, 5), HOLDOUT, CHECKPOINT],
    ),
    "consensus": (
        "Find the components that many runs agree on.",
        [RANK, *DATA, *model_options(float, 50), CHECKPOINT],
    ),
}
for name, (purpose, parameters) in COMMANDS.items():
    main.add_command(click.Command(name, help=purpose, params=parameters, callback=partial(run, name)))
