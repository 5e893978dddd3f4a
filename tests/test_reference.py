"""The reference covers every public name and every result, and its examples run."""

import dataclasses
import inspect
import pkgutil
import re
import textwrap
import typing
from pathlib import Path

import jax
import pytest

import jnmf

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "docs" / "reference"
INDEX = (REFERENCE / "index.md").read_text()
MODULES = ["jnmf", "jnmf.datasets", "jnmf.graphs", "jnmf.io", "jnmf.nn", "jnmf.plot", "jnmf.weights"]
PUBLIC = [
    f"{module}.{name}"
    for module in MODULES
    for name in pkgutil.resolve_name(module).__all__
    if not inspect.ismodule(getattr(pkgutil.resolve_name(module), name))
]
# The name of each entry on the pages, with those of the members that it shows.
ENTRIES = {
    name: [member for listed in re.findall(r"members: \[(.*)\]", options) for member in listed.split(", ")]
    for page in sorted(REFERENCE.glob("*.md"))
    for name, options in re.findall(r"^::: (\S+)\n((?: .*\n)*)", page.read_text(), re.MULTILINE)
}
DOCUMENTED = [name for name in ENTRIES if not inspect.ismodule(pkgutil.resolve_name(name))]
# Only jnmf builds these, and their fields are its own business.
OPAQUE = {"jnmf.Subproblem", "jnmf.data.SparseMatrix"}
# An example of an error must meet that error, unless that takes a huge file.
NOT_PROVOKED = {"jnmf.io.FileTooLargeError"}


def blocks(text):
    return [textwrap.dedent(block) for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL)]


def own_doc(thing):
    return inspect.cleandoc(thing.__doc__ or "")


def described(thing, *headings):
    """The names that its docstring lists under these headings."""
    sections = re.findall(rf"^(?:{'|'.join(headings)}):\n((?: .*\n?)*)", own_doc(thing), re.MULTILINE)
    return [name for section in sections for name in re.findall(r"^    \**(\w+):", section, re.MULTILINE)]


def parameters(function):
    return [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]


def classes_in(annotation):
    if isinstance(annotation, type) and annotation.__module__.startswith("jnmf."):
        return {annotation}
    return {found for part in typing.get_args(annotation) for found in classes_in(part)}


def test_every_public_name_has_an_entry():
    assert not set(PUBLIC) - set(ENTRIES)


def test_the_index_links_to_every_entry():
    assert not [name for name in DOCUMENTED if f"][{name}]" not in INDEX]


def test_every_class_that_is_returned_has_an_entry():
    things = [pkgutil.resolve_name(name) for name in ENTRIES]
    members = [
        getattr(thing, name) for thing, names in zip(things, ENTRIES.values(), strict=True) for name in names
    ]
    functions = [getattr(one, "fget", getattr(one, "func", one)) for one in things + members]
    returned = {
        found
        for function in filter(inspect.isroutine, functions)
        for found in classes_in(inspect.signature(function).return_annotation)
    }
    assert {jnmf.Fit, jnmf.io.Table, jnmf.Status} < returned
    assert not returned - set(things)


@pytest.mark.parametrize("name", DOCUMENTED)
def test_an_entry_is_complete(name):
    thing = pkgutil.resolve_name(name)
    assert "\nExample:\n    ```python\n" in own_doc(thing)
    if not inspect.isclass(thing):
        assert described(thing, "Args") == parameters(thing)
        assert "\nReturns:\n" in own_doc(thing) or inspect.signature(thing).return_annotation is None
        return
    if name == "jnmf.Status":
        assert ENTRIES[name] == [status.name for status in thing]
        return
    built_by_hand = inspect.isfunction(inspect.unwrap(thing.__init__)) or dataclasses.is_dataclass(thing)
    fields = parameters(thing.__init__) if built_by_hand else list(getattr(thing, "_fields", ()))
    if name not in OPAQUE:
        known = {name for kind in thing.__mro__ for name in described(kind, "Args", "Attributes")}
        assert {field for field in fields if not field.startswith("_")} <= known
    assert set(described(thing, "Args")) <= set(fields)
    for member in (getattr(thing, member) for member in ENTRIES[name]):
        assert own_doc(member), member
        if inspect.isroutine(member) and callable(member):
            quoted = re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", own_doc(member))))
            listed = described(member, "Args")
            assert listed == parameters(member) if listed else set(parameters(member)) <= set(quoted), member


def test_no_example_lies_outside_the_entries():
    in_source = sum(len(blocks(path.read_text())) for path in ROOT.glob("jnmf/**/*.py"))
    assert in_source == sum(len(blocks(own_doc(pkgutil.resolve_name(name)))) for name in ENTRIES)


@pytest.fixture(scope="module")
def set_up():
    (block,) = blocks(INDEX)
    names = {"__name__": "__main__"}
    with jax.numpy_rank_promotion("allow"):
        exec(compile(block, "index.md", "exec"), names)
    return names


@pytest.mark.parametrize("name", ENTRIES)
def test_the_example_runs(name, set_up, as_a_user_has_it, monkeypatch, capsys):
    monkeypatch.delenv("JNMF_DATA", raising=False)
    thing = pkgutil.resolve_name(name)
    if thing is jnmf.cache_compilations:  # it would change every later compilation in this process
        for effect in ("jax.config.update", "jnmf.cache.reset_cache", "atexit.register"):
            monkeypatch.setattr(effect, lambda *_: None)
    for block in blocks(own_doc(thing)):
        exec(compile(block, name, "exec"), dict(set_up))
    if inspect.isclass(thing) and issubclass(thing, Exception) and name not in NOT_PROVOKED:
        assert capsys.readouterr().out
