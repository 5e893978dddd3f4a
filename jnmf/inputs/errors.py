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
    """An entry of an array cannot be used, for example because it is negative. It is a `ValueError`.

    Attributes:
        array: The name of the argument that holds the entry, such as `"X"`.
        index: The position of the entry, counting from 0.
        fault: What is wrong with it, such as `"negative"` or `"NaN"`.
        template: The message, with the placeholders `{entry}` and `{allow_negative}` still to be filled in.

    Example:
        ```python
        try:
            jnmf.factorize(X - 1, 3)
        except jnmf.EntryError as error:
            print(error.array, error.index, error.fault)
        ```
    """

    def __init__(self, array: str, index: Iterable[int], fault: str, template: str) -> None:
        self.array, self.index, self.fault, self.template = array, tuple(map(int, index)), fault, template
        super().__init__(self.array, self.index, fault, template)

    def worded(self, entry: str, allow_negative: str = "allow_negative=True") -> str:
        return self.template.replace("{allow_negative}", allow_negative).replace("{entry}", entry)

    def __str__(self) -> str:
        return self.worded(self.array + (f"[{', '.join(map(str, self.index))}]" if self.index else ""))


class NameMatchError(ValueError):
    """The rows or columns of two arguments cannot be matched by name. It is a `ValueError`.

    Attributes:
        what: What was to be matched, such as `"features"`.
        fault: `"absent"` if some names were not found, or `"repeated"` if some appear more than once.
        names: Those names.
        advice: Any further explanation that the message gives.

    Example:
        ```python
        try:
            model.transform(table.iloc[:, :5])
        except jnmf.NameMatchError as error:
            print(error.fault, error.names)
        ```
    """

    def __init__(self, what: str, fault: str, names: Collection[object], advice: str = "") -> None:
        super().__init__(what, fault, names, advice)
        self.what, self.fault, self.names, self.advice = what, fault, names, advice

    def __str__(self) -> str:
        fault = "are absent" if self.fault == "absent" else "appear more than once"
        found = f"{len(self.names)} {fault}: {listed(self.names)}"
        return f"The {self.what} cannot be matched by name: {found}. {self.advice}".rstrip()


class AbsentFeaturesWarning(RuntimeWarning):
    """The data lacks some features of a model or a reference, and the others are used without them.

    It is a `RuntimeWarning`.

    Attributes:
        names: The names of the absent features.
        note: The message.

    Example:
        ```python
        import warnings

        with warnings.catch_warnings(record=True, action="always") as caught:
            jnmf.match(model.profiles().drop(columns="gene0"), model)
        print(caught[0].message.names)
        ```
    """

    def __init__(self, names: Collection[object], note: str) -> None:
        super().__init__(names, note)
        self.names, self.note = names, note

    def __str__(self) -> str:
        return f"{self.note}."


class UnobservedWarning(RuntimeWarning):
    """Some rows or columns of the data have no observed entry, so nothing can be learnt about them.

    The factors hold zeros there, unless a penalty or a constraint moves them. It is a `RuntimeWarning`.

    Attributes:
        rows: The rows in which every entry is missing.
        columns: The columns in which every entry is missing.
        named: Whether they are given by name. Otherwise they are given by number, counting from 0.

    Example:
        ```python
        import warnings

        weights = np.ones_like(X)
        weights[4] = 0
        with warnings.catch_warnings(record=True, action="always") as caught:
            jnmf.factorize(X, 3, jnmf.frobenius(weights))
        print(caught[0].message.rows)
        ```
    """

    def __init__(self, rows: Collection[object], columns: Collection[object], named: bool = False) -> None:
        super().__init__(rows, columns, named)
        self.rows, self.columns, self.named = rows, columns, named

    def __str__(self) -> str:
        found = [numbered(*kind) for kind in [("row", self.rows), ("column", self.columns)] if len(kind[1])]
        return (
            f"X has no observed cell in {' or in '.join(found)}{'' if self.named else ', counting from 0'}. "
            "Nothing can be learnt there, so the factors hold zeros unless another term moves them."
        )
