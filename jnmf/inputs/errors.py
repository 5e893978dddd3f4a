"""Errors and warnings that other layers react to. They carry what they are about as fields."""

import itertools
from collections.abc import Collection, Iterable


def listed(names: Collection[object], limit: int = 5) -> str:
    shown = (name.item() if hasattr(name, "item") else name for name in itertools.islice(names, limit))
    return ", ".join(map(repr, shown)) + (", ..." if len(names) > limit else "")


def numbered(what: str, names: Collection[object]) -> str:
    """Such as "row 3" or "7 rows (1, 2, 3, 5, 8, ...)"."""
    return f"{what} {listed(names)}" if len(names) == 1 else f"{len(names):,} {what}s ({listed(names)})"


class EntryError(ValueError):
    """The entry at `index` of the argument named `array` cannot be used.

    `fault` says what it is, such as "negative" or "NaN". `template` is the message, with gaps for the
    `{entry}` and for the way to `{allow_negative}` values, which other layers may word differently.
    """

    def __init__(self, array: str, index: Iterable[int], fault: str, template: str) -> None:
        self.array, self.index, self.fault, self.template = array, tuple(map(int, index)), fault, template
        super().__init__(self.array, self.index, fault, template)

    def worded(self, entry: str, allow_negative: str = "allow_negative=True") -> str:
        return self.template.replace("{allow_negative}", allow_negative).replace("{entry}", entry)

    def __str__(self) -> str:
        return self.worded(self.array + (f"[{', '.join(map(str, self.index))}]" if self.index else ""))


class NameMatchError(ValueError):
    """Two arguments cannot be aligned, since these `names` of `what` are "absent" or "repeated"."""

    def __init__(self, what: str, fault: str, names: Collection[object], advice: str = "") -> None:
        super().__init__(what, fault, names, advice)
        self.what, self.fault, self.names, self.advice = what, fault, names, advice

    def __str__(self) -> str:
        fault = "are absent" if self.fault == "absent" else "appear more than once"
        found = f"{len(self.names)} {fault}: {listed(self.names)}"
        return f"The {self.what} cannot be matched by name: {found}. {self.advice}".rstrip()


class AbsentFeaturesWarning(RuntimeWarning):
    """New data lacks these `names` of a model's features, which count as missing."""

    def __init__(self, names: Collection[object], note: str) -> None:
        super().__init__(names, note)
        self.names, self.note = names, note

    def __str__(self) -> str:
        return f"{self.note}."


class UnobservedWarning(RuntimeWarning):
    """These `rows` and `columns` of `X` have no observed cell. They are given by name, or else by number."""

    def __init__(self, rows: Collection[object], columns: Collection[object], named: bool = False) -> None:
        super().__init__(rows, columns, named)
        self.rows, self.columns, self.named = rows, columns, named

    def __str__(self) -> str:
        found = [numbered(*kind) for kind in [("row", self.rows), ("column", self.columns)] if len(kind[1])]
        return (
            f"X has no observed cell in {' or in '.join(found)}{'' if self.named else ', counting from 0'}. "
            "Nothing can be learnt there, so the factors hold zeros unless another term moves them."
        )
