"""A model's labels as JSON, and back."""

import contextlib
import datetime
import re
from collections.abc import Sequence
from typing import TypedDict

import numpy as np
import pandas as pd


class StoredLevel(TypedDict):
    name: str | None
    type: str | None
    freq: str | None
    values: Sequence[str | float | None]


def store_labels(labels: pd.Index | None) -> list[StoredLevel] | None:
    """Numbers, dates and text keep their type, level by level. Anything else becomes text."""
    if labels is None:
        return None
    return [_store_level(labels.get_level_values(i)) for i in range(labels.nlevels)]


def _store_level(level: pd.Index) -> StoredLevel:
    items = (v.item() if isinstance(v, np.number | np.bool_) else v for v in level.tolist())
    plain = (v if isinstance(v, str | int | float) else str(v) for v in items)
    stored: StoredLevel = {
        "name": None if level.name is None else str(level.name),
        "type": str(level.dtype) if level.dtype.kind in "iufbmM" or level.dtype.name == "string" else None,
        "freq": level.freqstr if isinstance(level, pd.DatetimeIndex) else None,
        "values": [None if absent else v for v, absent in zip(plain, level.isna(), strict=True)],
    }
    try:
        _restore_level(stored)
    except (TypeError, ValueError):  # pandas cannot build every type from its name
        stored |= {"type": None, "freq": None}
    return stored


def restore_labels(levels: list[StoredLevel] | None) -> pd.Index | None:
    if levels is None:
        return None
    parts = [_restore_level(level) for level in levels]
    return parts[0] if len(parts) == 1 else pd.MultiIndex.from_arrays(parts)


def _restore_level(stored: StoredLevel) -> pd.Index:
    if zoned := re.fullmatch(r"datetime64\[(\w+), (.*)\]", stored["type"] or ""):
        level = _zoned_times(stored["values"], *zoned.groups()).rename(stored["name"])
    else:
        level = pd.Index(stored["values"], stored["type"], name=stored["name"])
    if stored["freq"] is not None:
        with contextlib.suppress(ValueError):  # a custom calendar's name does not define it
            level = pd.DatetimeIndex(level, freq=stored["freq"])
    return level


def _zoned_times(texts: Sequence[object], unit: str, zone: str) -> pd.Index:
    """Each text has its offset from UTC, so the instants are right even if the zone's name says nothing."""
    instants = pd.DatetimeIndex(texts, dtype=f"datetime64[{unit}, UTC]")
    known = [text for text in texts if text is not None]
    offset = pd.Timestamp(known[0]).utcoffset() if known else datetime.timedelta()
    file = re.fullmatch(r"tzfile\('(?:.*zoneinfo[/\\]+)?([\w/+-]+)'\)", zone)
    names = [f"dateutil/{file[1]}", file[1]] if file and not file[1].startswith("/") else [zone]
    for candidate in (*names, datetime.timezone(offset)):
        # pandas 2 raises AttributeError on the zones of dateutil 4.
        with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError, OSError):
            times = instants.tz_convert(candidate)
            if [str(time) for time in times.dropna()] == known:
                return times
    return instants
