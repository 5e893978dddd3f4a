"""Each layer imports only from those above it."""

import ast
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "jnmf"
LAYERS = [{"files", "data"}, {"objectives"}, {"solvers"}, {"fit"}, {"weights", "graphs"}, {"workflows"}]


def level(name):
    return next((i for i, layer in enumerate(LAYERS) if name in layer), len(LAYERS))


def test_no_layer_imports_from_below():
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                for name in [node.module.split(".")[0]] if node.module else [a.name for a in node.names]:
                    assert level(name) <= level(parts[0]), f"{path} imports {name}"


def loaded_by(code):
    program = f"import sys\ntry: {code}\nfinally: print(*sys.modules)"
    return set(
        subprocess.run(
            [sys.executable, "-c", program], capture_output=True, text=True, check=True
        ).stdout.split()
    )


def test_the_core_does_not_import_the_edges():
    loaded = loaded_by("import jnmf; jnmf.factorize, jnmf.sweep, jnmf.weights")
    assert "jax" in loaded and not loaded & {"sklearn", "pandas", "matplotlib", "optax", "click", "jnmf.io"}


def test_help_does_not_import_jax():
    loaded = loaded_by("from jnmf.cli import main; main(['fit', '--help'])")
    assert "--transpose" in loaded and not loaded & {"jax", "numpy"}
