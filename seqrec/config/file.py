"""Reads settings from a TOML file."""

import tomllib
from pathlib import Path
from typing import Any

from ..errors import SeqrecError

_MAX_CHARACTERS = 20_000


def read_config(path: str | Path | None) -> dict[str, Any]:
    """Return the file's keys and values, unvalidated. Keys may use - for _, as on the command line."""
    if path is None:
        return {}
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
        if len(text) > _MAX_CHARACTERS:
            raise ValueError(f"the file has over {_MAX_CHARACTERS:,} characters.")
        values = tomllib.loads(text)
        repr(values)  # raises now for deep nesting or huge integers, which would break a later error message
    except RecursionError as error:
        raise SeqrecError(f"Cannot read the settings in {path}: values are nested too deep.") from error
    except (OSError, ValueError) as error:
        raise SeqrecError(f"Cannot read the settings in {path}: {error}") from error
    return {name.replace("-", "_").lower(): value for name, value in values.items()}
