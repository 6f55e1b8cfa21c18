"""Readers for logs, item tables and rule files."""

from .as_trained import read_as_trained
from .files import find_files
from .id_files import read_id_file, read_pairs
from .items import Items, ItemSource, read_items
from .reader import read_interactions, read_titles
from .tables import LogSource

__all__ = [
    "ItemSource",
    "Items",
    "LogSource",
    "find_files",
    "read_as_trained",
    "read_id_file",
    "read_interactions",
    "read_items",
    "read_pairs",
    "read_titles",
]
