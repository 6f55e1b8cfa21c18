"""The command-line spelling of an option, for the parser and for error messages."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_table_prefix: ContextVar[str | None] = ContextVar("table_prefix", default=None)
_TABLE_OPTIONS = {"item_column": "id_column", "encoding": "encoding"}


def get_flag(name: str) -> str:
    prefix = _table_prefix.get()
    if prefix and name in _TABLE_OPTIONS:
        name = f"{prefix}_{_TABLE_OPTIONS[name]}"
    return "--" + name.replace("_", "-")


@contextmanager
def use_table_flags(prefix: str) -> Iterator[None]:
    """Name --PREFIX-id-column and --PREFIX-encoding in errors, since --item-column and --encoding belong to the log."""
    token = _table_prefix.set(prefix)
    try:
        yield
    finally:
        _table_prefix.reset(token)
