"""Atomic file writes: a reader sees the old file or the new one, never a part."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ..errors import SeqrecError


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` when the block ends.

    It has a directory to itself, which also catches the temporary files of the library that writes it.
    """
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial") / path.name
    try:
        temporary.parent.mkdir(parents=True)
        try:
            temporary.touch()
            default_mode = temporary.stat().st_mode
            yield temporary
            # safetensors creates its files for the owner alone.
            if temporary.stat().st_mode != default_mode:
                temporary.chmod(default_mode)
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            shutil.rmtree(temporary.parent, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise SeqrecError(f"Cannot write {path}: {error}") from error


def remove_partial_writes(directory: Path) -> None:
    """Delete what killed writers left. The caller must hold the directory's lock."""
    for path in directory.glob(f".*.{'[0-9a-f]' * 8}.partial"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")
