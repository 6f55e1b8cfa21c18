"""Read a rule file: item ids for all users, or per user."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ...errors import SeqrecError
from ..interactions import Interactions
from .as_trained import ITEM_SYNTAX_KEYS, read_as_trained
from .cells import get_separators
from .columns import RoleColumns, count_matching_roles, find_columns
from .files import SourceFile
from .items import read_items
from .sources import open_file
from .tables import LogSource, wrap_read_errors
from .typed import parse_literal

_HEADER_HINT = "Write one id per line under the header item_id, or pairs under the header user_id,item_id."


def read_id_file(path: str, trained: Mapping[str, Any]) -> list[Any] | dict[Any, list[Any]]:
    """Read a list of ids, a table with an item column, or one with a user column too. `trained` is a `reading`."""
    roles = {role: trained.get(f"{role}_column") for role in ("user", "item")}
    roles = {role: None if str(name).isdigit() else name for role, name in roles.items()}
    with wrap_read_errors(path):
        if (ids := _read_id_list(SourceFile(path), roles, trained)) is not None:
            return ids
        table = open_file(path, roles, None, None)
    names = table.head.column_names if table else []
    users, items = ({*find_columns(names, role, None), *find_columns(names, role, roles[role])} for role in roles)
    if table is None or (items and not len(table.head)):
        return []
    if users:
        return read_pairs(path, trained).histories()
    if not items and not find_columns(names, "item", "id"):
        raise SeqrecError(f"{path} has no item column: its columns are {names[:9]}. {_HEADER_HINT}")
    return read_items(path, item_column=names[min(items)] if len(items) == 1 else None).ids.to_pylist()


def read_pairs(source: LogSource, trained: Mapping[str, Any]) -> Interactions:
    """Read users and items from the training log's columns, or else from columns with recognised names."""
    columns = {name: trained[name] for name in ("user_column", "item_column", *ITEM_SYNTAX_KEYS) if name in trained}
    return read_as_trained(source, columns, time_column="none")


def _read_id_list(file: SourceFile, roles: RoleColumns, trained: Mapping[str, Any]) -> list[Any] | None:
    """Return None for a table. A header or title line stays in the list, where it matches no item."""
    if file.start == b"PAR1" or file.start[:2] == b"PK":
        return None
    text = b"".join(block for _, block in file.iter_blocks(file.detect_encoding())).decode().strip()
    with suppress(ValueError):
        if text.startswith("[") and isinstance(ids := parse_literal(text.encode()), list):
            return [str(value) if isinstance(value, float) else value for value in ids]
    if not (lines := [line for line in (line.strip(' \t,;|"') for line in text.splitlines()) if line]):
        return []
    header = re.split(r"[,;|\t]|::", lines[0])
    has_header = count_matching_roles(header, roles) or count_matching_roles(header, {"item": "id"})
    if lines[0][0] == "{" or (has_header and len(header) > 1) or count_matching_roles(header, {"user": None}):
        return None
    # A character that ids or a title line may contain is a separator only if most lines have it.
    known = get_separators(trained) if "id_characters" in trained else ""
    counts = {x: sum(x in line for line in lines) for x in ("\t", "::", ",", ";", "|")}
    separators = [x for x, count in counts.items() if count > (0 if x in f"\t::{known}" else len(lines) // 2)]
    if not has_header and " " in lines[-1] and 2 * sum(" " in line for line in lines) > len(lines):
        if " " in known or count_matching_roles(lines[0].split(), roles) == 2:
            separators.append(" ")
        elif all(re.fullmatch(r"\S*\d\S* +\S*\d\S*", line) for line in lines):
            raise SeqrecError(f"{file.origin}: {lines[0]!r} could be one id, or a user and an item. {_HEADER_HINT}")
    if not separators or len(lines) > 1:
        return None if separators else lines
    if separators[0] in trained.get("id_characters", "") or len(lines[0].split(separators[0])) == 2:
        raise SeqrecError(f"{file.origin}: it is ambiguous how many items {lines[0][:80]!r} names. {_HEADER_HINT}")
    return [entry.strip(" '\"[]") for entry in lines[0].split(separators[0]) if entry.strip()]
