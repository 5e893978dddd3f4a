"""The `jnmf` command. This file only declares it, so that help does not wait for JAX."""

import codecs
import importlib
import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click


class Numbers(click.ParamType):
    """A list such as `0,0.1,1`, or for whole numbers also a range such as `2-10`."""

    name = "list"

    def __init__(self, whole: bool) -> None:
        self.whole = whole

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        try:
            if not self.whole:
                return [float(part) for part in value.split(",")]
            ends = [[int(end) for end in part.split("-", 1)] for part in value.split(",")]
            return [rank for end in ends for rank in range(end[0], min(end[-1], end[0] + 10_000) + 1)]
        except ValueError:
            self.fail(f"{value!r} is not like {'2-10 or 2,4,8' if self.whole else '0,0.1,1'}.")


def options(*decorators: Any) -> Callable[[Any], Any]:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


EXISTING = click.Path(exists=True, path_type=Path)
DATA = options(
    click.argument("file", type=EXISTING),
    click.option(
        "--out",
        required=True,
        type=click.Path(file_okay=False, path_type=Path),
        help="The folder for the results.",
    ),
    click.option("--force", is_flag=True, help="Replace earlier results there."),
    click.option("--transpose", is_flag=True, help="The file's columns are the samples."),
    click.option("--weights", type=EXISTING, help="A table of weights, laid out like FILE."),
    click.option("--uncertainty", type=EXISTING, help="A table of uncertainties u, for weights 1/u²."),
    click.option("--allow-negative", is_flag=True, help="Accept negative measurements."),
    click.option("--header/--no-header", default=None, help="Whether the first row names the columns."),
    click.option(
        "--labels",
        metavar="COUNT|NAME",
        multiple=True,
        help="How many of the first columns name the rows, or one such column. Repeat it for more.",
    ),
    click.option("--drop", metavar="NAME", multiple=True, help="A column to leave out. Repeat it for more."),
    click.option(
        "--skip", type=click.IntRange(0), default=0, help="How many of the first lines to leave out."
    ),
    click.option(
        "--skip-line", type=click.IntRange(1), multiple=True, help="A line to leave out. Repeat it for more."
    ),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark."),
    click.option("--encoding", default="utf-8-sig", help="Of a text file.  [default: UTF-8]"),
    click.option("--sheet", help="Of a workbook."),
    click.option("--layer", help="Of an h5ad file, or 'raw'."),
    click.option("--genome", help="The one to keep, of a 10x h5 file."),
    click.option("--gex-only/--no-gex-only", default=True, help="Keep only the genes of 10x output, or all."),
    click.option(
        "--feature-type",
        metavar="TYPE",
        multiple=True,
        help="Keep these instead, such as 'Antibody Capture'.",
    ),
    click.option(
        "--var-names",
        type=click.Choice(["gene_symbols", "gene_ids"]),
        default="gene_symbols",
        help="What names the features of 10x output.",
    ),
    click.option(
        "--make-unique/--no-make-unique", default=True, help="Add the gene's id to a symbol that repeats."
    ),
    click.option("--prefix", help="What precedes matrix.mtx, in a 10x folder of several samples."),
)


def model(strength: Any, restarts: int) -> Callable[[Any], Any]:
    return options(
        click.option(
            "--loss",
            default="frobenius",
            show_default=True,
            help="frobenius, kl, itakura-saito, huber:DELTA or beta:BETA.",
        ),
        click.option("--alpha", type=strength, help="α: pushes the components apart."),
        click.option("--beta", type=strength, help="β: makes the coefficients sparse."),
        click.option("--lam", type=strength, help="λ: draws neighbouring samples together."),
        click.option("--neighbours", type=click.IntRange(1), default=5, show_default=True, help="For --lam."),
        click.option("--restarts", type=click.IntRange(1), default=restarts, show_default=True),
        click.option("--seed", type=click.IntRange(0, 2**31 - 1), default=0, show_default=True),
        click.option("--tol", type=float, help="The stationarity residual to stop at."),
        click.option("--max-steps", type=click.IntRange(0)),
    )


RANK = click.option("--rank", required=True, type=click.IntRange(1), help="The number of components.")
RANKS = click.option("--ranks", required=True, type=Numbers(whole=True), help="Such as 2-10 or 2,4,8.")
HOLDOUT = click.option(
    "--holdout", default=0.1, show_default=True, help="The fraction of entries to score on."
)
CHECKPOINT = click.option(
    "--checkpoint", type=click.Path(file_okay=False), help="A folder from which a killed run resumes."
)


def run(name: str, arguments: dict[str, Any]) -> None:
    try:
        importlib.import_module("jnmf.cli.commands").run(name, arguments)
    except (ValueError, OSError, MemoryError, LookupError) as error:
        raise click.ClickException(" ".join(str(error).split())) from None


class Command(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        # Redirected output on Windows has an encoding that lacks these signs.
        plain = {"α": "alpha", "β": "beta", "λ": "lambda", "≈": "~", "²": "^2"}

        def spell(error: Any) -> tuple[str, int]:
            sign = error.object[error.start]
            return plain.get(sign, ascii(sign)[1:-1]), error.start + 1

        codecs.register_error("jnmf-spell", spell)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="jnmf-spell")
        return super().main(*arguments, **options)


@click.group(cls=Command)
@click.version_option(package_name="jnmf")
def main() -> None:
    """Non-negative matrix factorization: FILE ≈ W H, with one row per sample.

    FILE is CSV, TSV or GCT (also gzipped), xlsx, npy, npz, Matrix Market, h5ad, or 10x output.
    """


@main.command()
@options(
    RANK,
    DATA,
    model(float, 1),
    click.option("--stream", is_flag=True, help="Read FILE (npy, h5ad or 10x h5) a block at a time."),
    click.option("--block-rows", type=click.IntRange(1), help="For --stream."),
    CHECKPOINT,
)
def fit(**arguments: Any) -> None:
    """Factorize FILE."""
    run("fit", arguments)


@main.command()
@options(click.option("--model", required=True, type=EXISTING, help="A model.jnmf, or its folder."), DATA)
def transform(**arguments: Any) -> None:
    """Find the coefficients of new samples."""
    run("transform", arguments)


@main.command()
@options(RANKS, DATA, model(Numbers(whole=False), 1), HOLDOUT, CHECKPOINT)
def sweep(**arguments: Any) -> None:
    """Try ranks and strengths, and keep the best."""
    run("sweep", arguments)


@main.command()
@options(RANKS, DATA, model(float, 5), HOLDOUT, CHECKPOINT)
def rank(**arguments: Any) -> None:
    """Choose a rank, and factorize FILE at it."""
    run("rank", arguments)


@main.command()
@options(
    RANK,
    DATA,
    model(float, 50),
    click.option("--resample", type=click.Choice(["rows", "counts"])),
    CHECKPOINT,
)
def consensus(**arguments: Any) -> None:
    """Find the components that many runs agree on."""
    run("consensus", arguments)
