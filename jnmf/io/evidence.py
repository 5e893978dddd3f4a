"""Whether numbers measure something, or only name a row or a column.

Each test compares a row or column with the rest of its own table, and gives its finding in words.
"""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

from .margins import label_pattern

# A row or column is compared with this much of the rest.
SAMPLED_ROWS, SAMPLED_COLUMNS = 500, 100
# So many measurements in a row seldom rise or fall throughout by chance; and seldom in equal steps.
LONG_ROW, LONG_COLUMN, EVEN_RUN = 5, 7, 4
# Measurements of one kind are within this factor of some other; codes often dwarf all of them.
SIMILAR_SIZE, DWARFING = 5, 20
# The share of a column of codes that is distinct: a few may repeat.
DISTINCT = 0.9
# More headings than this outside a series are just other names, as in any list of genes.
FEW_HEADINGS = 3
# A heading that declares its column to be labels. Under any other, the numbers are judged.
ID = re.compile(r"(?i:(.*[\s_.])?id|index|sample)|.*[a-z]I[Dd]")


class Finding(NamedTuple):
    """Why numbers may be labels, and whether that is `sure` enough to act on without asking."""

    reason: str
    sure: bool = False


def is_whole(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    return ((values == np.rint(values)) | np.isnan(values)).all(axis=axis)


def _distinct(columns: np.ndarray) -> np.ndarray:
    return 1 + (np.diff(np.sort(columns, axis=0), axis=0) > 0).sum(axis=0)


def _size(columns: np.ndarray) -> np.ndarray:
    return np.nansum(np.abs(columns), axis=0) / np.maximum(np.isfinite(columns).sum(axis=0), 1)


def _scatter(columns: np.ndarray) -> np.ndarray:
    return _size(np.abs(columns) - _size(columns))


def _order(line: np.ndarray, others: np.ndarray) -> tuple[bool, bool]:
    """Whether `line` rises or falls throughout, and whether it does so by equal steps or equal factors.

    Either counts only if most rows of `others` do not, as they would in a table of growth curves.
    """
    if len(line) < 3:
        return False, False

    def even(lines: np.ndarray) -> np.ndarray:
        steps = np.diff([lines, np.log(lines)])
        return (np.ptp(steps, axis=-1) < 0.01 * np.abs(steps).min(axis=-1)).any(axis=0)

    def ordered(lines: np.ndarray) -> np.ndarray:
        return (np.diff(lines) * np.sign(line[-1] - line[0]) > 0).all(axis=-1)

    in_order, evenly = (
        bool(test(line) and 2 * test(others).sum() <= len(others)) for test in (ordered, even)
    )
    return in_order, evenly


def header_finding(
    top: np.ndarray, body: np.ndarray, corner: str | None, labels: list[str]
) -> Finding | None:
    """Whether the numbers `top` name the columns of `body`.

    `corner` is the cell before them if that holds no number, and `labels` are the words below it.
    """
    complete = len(top) > 1 and bool(np.isfinite(top).all())
    codes = complete and bool(is_whole(top)) and len(set(top)) == len(top)
    ordered, even = _order(top, body) if complete else (False, False)
    counting = codes and len(top) > 2 and top[0] in (0, 1) and even and top[1] == top[0] + 1
    in_order = counting or (ordered and len(top) >= LONG_ROW) or (even and len(top) >= EVEN_RUN)
    whole_rows = is_whole(body, axis=1).mean()
    signs = {
        "its numbers are in order": in_order,
        "its numbers are whole, unlike the rest": codes and whole_rows <= (0.5 if corner else 0.2),
        "its numbers dwarf the rest": complete and top.min() > 10 * np.nanmax(body, initial=0) > 0,
    }
    found = [sign for sign, holds in signs.items() if holds]
    if corner == "":
        return Finding("its first cell is empty", sure=complete and (bool(labels) or in_order))
    if corner and labels and ID.fullmatch(corner):
        return Finding(f"it starts with {corner!r}", sure=True)
    like_labels = corner is not None and label_pattern(corner) in map(label_pattern, labels)
    if corner is None or (like_labels and "0" in label_pattern(corner)):  # as s1 is like s2
        return Finding(found[0]) if found else None
    if found:
        return Finding(found[0], sure=len(found) + (not like_labels) > 1)
    if not complete and len(top) > 1:
        return None
    if not like_labels:
        return Finding(f"{corner!r} is unlike the labels below it")
    steps = np.diff(top)
    return Finding("its numbers are in order") if (steps >= 0).all() or (steps <= 0).all() else None


def odd_headings(names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Which of the headings form numbered series, such as s1, s2, s3; and which few stand out from them."""
    stems = [re.sub(r"[+-]?\d+([.,]\d+)?", "0", name) for name in names]
    counts = Counter(stems)
    series = np.array(["0" in stem and counts[stem] > 1 for stem in stems])
    others = ~series & np.array([stem != "" for stem in stems])
    if counts["0"] > 1 and counts["0"] >= len(names) / 2:  # among bare numbers, any word stands out
        return series, others
    few = series.any() and others.sum() <= np.clip(series.sum() // 2, 1, FEW_HEADINGS)
    return series, others & few & np.array(["0" not in stem for stem in stems])


def _has_peer(column: np.ndarray, others: np.ndarray, factor: float) -> bool:
    """Whether some other column holds the same kind of number: as whole, as varied and about as large."""
    alike = is_whole(others, axis=0) == is_whole(column)
    alike &= _distinct(others) >= 0.8 * _distinct(column) - 3
    for measure in (_size, _scatter):
        own, theirs = measure(column), measure(others)
        alike &= (theirs <= factor * (own + 1)) & (own <= factor * (theirs + 1))
    return bool(alike.any())


def _never_repeats(whole: np.ndarray) -> bool:
    """Whether so many counts in so narrow a range would almost surely have had a repeat."""
    expected_repeats = len(whole) * (len(whole) - 1) / (2 * np.ptp(whole) + 2)
    numbering = whole.min() in (0, 1) and np.ptp(whole) == len(whole) - 1 and len(whole) > EVEN_RUN
    return bool((expected_repeats > 3 or numbering) and len(np.unique(whole)) == len(whole))


def _follows_another(column: np.ndarray, others: np.ndarray) -> bool:
    """Whether it rises and falls with some other column beyond chance, as codes do not."""
    ranks = pd.DataFrame(np.column_stack([column, others])).rank().to_numpy()
    ranks = np.nan_to_num(ranks - np.nansum(ranks, axis=0) / np.isfinite(ranks).sum(axis=0))
    lengths = np.linalg.norm(ranks, axis=0)
    correlations = np.nan_to_num(ranks[:, 0] @ ranks[:, 1:] / (lengths[0] * lengths[1:]))
    chance = (1.3 + np.sqrt(2 * np.log(1 + len(correlations)))) / np.sqrt(len(ranks))  # about 1 in 200
    return bool(correlations.max() > max(0.5, chance))


def order_finding(column: np.ndarray, others: np.ndarray) -> Finding | None:
    """Whether a column runs as row numbers, times and wavelengths do. `others` are sampled."""
    known = column[np.isfinite(column)]
    if len(known) < max(3, len(column) / 2):
        return None
    ordered, even = _order(known, others.T)
    steps = np.diff(known)
    if is_whole(known) and even and steps[0] == 1 and (known[0] in (0, 1) or len(known) >= EVEN_RUN):
        return Finding("it counts the rows", sure=len(known) > EVEN_RUN)
    if (ordered and len(known) >= LONG_COLUMN) or (even and len(known) >= EVEN_RUN):
        return Finding("its numbers are in order")
    grouped = len(known) > LONG_COLUMN and is_whole(known) and (steps >= 0).all()
    if grouped and 3 * np.unique(known, return_counts=True)[1].max() <= 2 * len(known):
        sorted_too = (np.diff(others, axis=0) >= 0).all(axis=0)
        return Finding("its numbers are in order") if sorted_too.mean() <= 0.5 else None
    return None


def code_finding(column: np.ndarray, others: np.ndarray, odd_heading: bool, likely: bool) -> Finding | None:
    """Whether a column holds codes, in any order. Both it and `others` are sampled.

    Less evidence is needed where labels are `likely`: in the first column of a table with a header.
    """
    known = column[np.isfinite(column)]
    if len(known) < max(2, len(column) / 2) or not others.size:
        return None
    whole = bool(is_whole(known))
    codes = whole and _distinct(known) >= DISTINCT * len(known)
    ranking = np.median(np.ptp(others, axis=0)) == np.ptp(known)  # where every column ranks the rows
    if codes and _never_repeats(known) and not ranking:
        return Finding("like codes, its whole numbers never repeat")
    peer = _has_peer(column, others, SIMILAR_SIZE if likely or odd_heading else DWARFING)
    if (peer or not odd_heading) and _follows_another(column, others):
        return None
    if whole and np.median(known) > DWARFING * max(_size(others).max(), 1):
        return Finding("its whole numbers dwarf the rest", sure=bool(codes and odd_heading))
    if codes and (odd_heading or (not peer and len(known) > (2 if likely else 3))):
        return Finding("it alone holds distinct whole numbers of that size")
    if odd_heading and not peer and (whole or others.shape[1] > 2):
        return Finding("both its heading and its numbers are unlike the rest")
    return None


def year_columns(sample: np.ndarray) -> np.ndarray:
    """Which columns hold years, where the others hold nothing near them."""
    years = is_whole(sample, axis=0) & ((sample >= 1900) & (sample <= 2100)).all(axis=0)
    return years & (2 * years.sum() <= len(years)) & (_size(sample)[~years] < 1900 / 2).all()


def is_total(line: np.ndarray, sums: np.ndarray) -> bool:
    """Whether `line` holds these sums, as far as rounding allows."""
    known = np.isfinite(line)
    return bool(line[known].any() and np.allclose(line[known], sums[known], rtol=0.01, atol=0))
