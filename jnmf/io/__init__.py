"""Reading data files."""

from ..labelled import Table
from .formats import read

__all__ = ["Table", "read"]
