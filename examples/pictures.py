"""Make the tutorials' pictures, by running the code on their pages with the real data in JNMF_DATA.

python examples/pictures.py              # all of them
python examples/pictures.py spectra jax  # those of some tutorials
"""

import argparse
import contextlib
import os
import re
import tempfile
import time
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

DOCS = Path(__file__).resolve().parent.parent / "docs"
PAGES = {page.stem: page for page in sorted(DOCS.glob("tutorials/*.md"))}


def code(name):
    """A page's Python blocks. Its other lines are left blank, so that errors give the page's line numbers."""
    parts = re.split(r"(?ms)^```python$(.*?)^```$", PAGES[name].read_text(encoding="utf-8"))
    return "".join(part if i % 2 else "\n" * part.count("\n") for i, part in enumerate(parts))


def shown(name):
    """The names of the pictures that a page shows."""
    return re.findall(r"\]\(\.\./images/(.+?)\)", PAGES[name].read_text(encoding="utf-8"))


def run(name, source=None):
    """Run a tutorial in the current folder, and return its variables."""
    variables = {}
    exec(compile(source or code(name), PAGES[name], "exec"), variables)
    plt.close("all")
    return variables


def make(name, folder):
    """Write the pictures that a page shows to a folder. A palette of colours keeps the files small."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        with plt.rc_context({"savefig.dpi": 130}):
            run(name)
        for picture in shown(name):
            with Image.open(picture) as image:
                small = image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1)
            small.save(folder / picture, optimize=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tutorials", nargs="*", help=f"some of: {', '.join(PAGES)}")
    names = parser.parse_args().tutorials or list(PAGES)
    if unknown := [name for name in names if name not in PAGES]:
        parser.error(f"There is no tutorial {unknown[0]!r}. The choices are: {', '.join(PAGES)}.")
    if not os.environ.get("JNMF_DATA"):
        parser.error("The manual's pictures show the real data. Set JNMF_DATA to the folder that holds it.")
    plt.switch_backend("Agg")
    for name in names:
        start = time.perf_counter()
        make(name, DOCS / "images")
        print(f"{name} took {time.perf_counter() - start:.0f} s, and made {', '.join(shown(name))}\n")
