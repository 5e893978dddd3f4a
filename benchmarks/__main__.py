"""Run a benchmark: `python -m benchmarks [suite]`. Nothing else should be running."""

import argparse
import importlib

from .cases import FOLDER

SUITES = ["race", "counts", "cold", "shapes", "gradients", "edges", "scale", "gpu"]
REAL_DATA_SUITES = ["text", "models", "sweeps", "quality", "settled", "missing", "stream", "width"]
REAL_DATA_SUITES += ["constraints", "fields", "signatures", "programs"]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("suite", nargs="?", default="race", choices=SUITES + REAL_DATA_SUITES)
parser.add_argument("--cases", nargs="+", help="for the suites that have cases or parts; the default is all")
parser.add_argument("--peers", nargs="+", help="for race; the default is all that are installed")
parser.add_argument("--figure", help="for race: a file in which to draw loss against time")
parser.add_argument(
    "--baseline", help="for counts: a Python that has another jnmf, or a folder that holds one"
)
arguments = parser.parse_args()
if arguments.suite in REAL_DATA_SUITES and not FOLDER:
    parser.error(f"{arguments.suite} needs JNMF_DATA to name the folder of real data")
importlib.import_module(f"benchmarks.{arguments.suite}").main(arguments)
