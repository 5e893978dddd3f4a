"""Each layer imports only from those above it, and only by their faces. Nothing imports itself."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import numpy as np

import jnmf

PACKAGE = Path(__file__).parent.parent / "jnmf"
LAYERS = [
    "files",
    "numerics",
    "programs",
    "inputs",
    "data",
    "objectives",
    "solvers",
    "fit",
    "weights",
    "graphs",
    "workflows",
]
MODULES = {path.relative_to(PACKAGE).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}


def level(name):
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def imports(module):
    """The modules that it imports anywhere, with the names that it takes from each."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = (*module[: -node.level], *(node.module.split(".") if node.module else ()))
            for name in (alias.name for alias in node.names):
                choices = (*base, name), (*base, name, "__init__"), base, (*base, "__init__")
                yield next(choice for choice in choices if choice in MODULES), name
        elif isinstance(node, ast.Import | ast.ImportFrom):
            assert "jnmf." not in ast.unparse(node), f"{module} imports a module by its full name"


def test_no_layer_imports_from_below():
    for module in MODULES:
        for other, _ in imports(module):
            assert level(other[0]) <= level(module[0]), f"{module} imports {other}"


def test_no_layer_imports_what_is_private_to_another():
    for module in MODULES:
        for other, name in imports(module):
            assert other[0] == module[0] or other[1:] in ((), ("__init__",)), f"{module} imports {other}"
            assert not name.startswith("_"), f"{module} imports {name}"


def test_there_is_no_cycle_of_imports():
    graph = {module: {other for other, _ in imports(module)} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_only_the_data_layer_knows_the_platform():
    for module, path in MODULES.items():
        assert module[0] == "data" or not any(
            word in path.read_text() for word in ("on_cpu", "default_backend")
        )


def test_the_sweep_is_few_calls_away_from_factorize():
    depths = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_qualname == "descend.<locals>.component":
            files = []
            while frame := frame.f_back:
                files.append(frame.f_code.co_filename)
            depths.append(1 + sum(name.startswith(jnmf.__path__[0]) for name in files))

    sys.setprofile(note)
    try:
        jnmf.factorize(np.ones((5, 5)), 23, tol=0, max_steps=1)  # a rank that no other test has compiled
    finally:
        sys.setprofile(None)
    assert depths and max(depths) <= 12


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
