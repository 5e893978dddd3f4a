"""The 96 channels of single-base substitutions, which files spell in many ways."""

import itertools
import re
from collections.abc import Iterable

import pandas as pd

SUBSTITUTIONS = ("C>A", "C>G", "C>T", "T>A", "T>C", "T>G")
# In COSMIC's spelling and the customary order: by substitution, then by the base before and the base after.
CHANNELS = pd.Index([f"{b}[{s}]{a}" for s, b, a in itertools.product(SUBSTITUTIONS, "ACGT", "ACGT")])

# What each base in a name stands for: the one (b)efore, the (o)ld one, the (n)ew one, or the one (a)fter.
# In turn: A[C>T]G, ACG>T, CT A.G, C>T ACG, ACG C>T and ACG>ATG.
LAYOUTS = ("bona", "boan", "onba", "onboa", "boaon", "boabna")
COMPLEMENT = dict(zip("ACGT", "TGCA", strict=True))


def _channel(bases: str, layout: str) -> str | None:
    if len(bases) != len(layout) or not set(bases) <= set(COMPLEMENT):
        return None
    roles = dict(zip(layout, bases, strict=True))
    if "".join(roles[role] for role in layout) != bases:  # a base that is named twice must be the same
        return None
    before, old, new, after = (roles[role] for role in "bona")
    if old in "AG":  # the same mutation, read on the other strand
        before, old, new, after = (COMPLEMENT[base] for base in (after, old, new, before))
    return f"{before}[{old}>{new}]{after}"


def as_channels(names: Iterable[object] | None) -> pd.Index | None:
    """The names in COSMIC's spelling, if they are most or all of the 96 channels, and otherwise `None`."""
    names = [] if names is None else list(itertools.islice(names, len(CHANNELS) + 1))
    if not len(CHANNELS) / 2 < len(names) <= len(CHANNELS):
        return None
    bases = [re.sub(r"\W|_", "", str(name).upper()) for name in names]
    for layout in LAYOUTS:
        spelled = pd.Index([_channel(name, layout) for name in bases])
        if spelled.is_unique and spelled.isin(CHANNELS).all():
            return spelled
    return None


def respelled(names: pd.Index | None, like: pd.Index | None) -> pd.Index | None:
    """The `names` as `like` spells them, if both are mutation channels. Any others stay as they are."""
    own, other = as_channels(names), as_channels(like)
    if names is None or like is None or own is None or other is None:
        return names
    spelling = dict(zip(other, like, strict=True))
    return pd.Index([spelling.get(channel, name) for channel, name in zip(own, names, strict=True)])
