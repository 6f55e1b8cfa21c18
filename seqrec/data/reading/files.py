"""Find a source's files, and read one as blocks of UTF-8 lines."""

import glob
import hashlib
import io
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import pyarrow as pa
from charset_normalizer import from_bytes

from ...errors import SeqrecError
from .datasets import DATASETS, locate_source
from .tables import Paths, format_option, make_line_error, wrap_read_errors

BLOCK_BYTES = 2 << 20
MAX_LINE_BYTES = 32 << 20
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5": "zstd"}
_BYTE_ORDER_MARKS = {b"\xef\xbb": "utf-8", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}
# The directories of these formats keep deleted rows, so only their own libraries can read them.
_TABLE_FORMATS = {"_delta_log": "deltalake", ".hoodie": "hudi", "metadata/*.metadata.json": "pyiceberg"}

LineBlock = tuple[int, bytes]  # the first line's number, and complete lines
BlockReader = Callable[[], Iterator[LineBlock]]  # each call restarts at the first line


def find_files(source: Paths) -> list[str]:
    """Expand a list, a directory or a glob. Names that start with `.` or `_`, such as Spark's markers, are skipped."""
    if not isinstance(source, str | os.PathLike):
        return list({os.path.realpath(path): path for entry in source for path in find_files(entry)}.values())
    is_directory = os.path.isdir(path := os.path.expanduser(source)) and path.lower() not in DATASETS
    matches = glob.glob(os.path.join(glob.escape(path), "*") if is_directory else path, recursive=True)
    if not is_directory and (os.path.exists(path) or not matches):
        return [path]
    for directory in {parent for name in matches for parent in Path(name).resolve().parents}:
        for marker, library in _TABLE_FORMATS.items():
            if glob.glob(marker, root_dir=directory):
                problem = f"{directory} has {marker}, so its files may hold deleted rows"
                raise SeqrecError(f"{problem}. Load it with the {library} package, and pass the Arrow table.")
    matches.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))  # day=2 before day=10
    return find_files([name for name in matches if _count_hidden_parts(name) <= _count_hidden_parts(path)])


def _count_hidden_parts(path: str) -> int:
    return sum(part.startswith("_") for part in Path(path).parts)


def parse_partitions(path: str) -> dict[str, str | None]:
    """Return the values of the `key=value` directories in `path`."""
    pairs = re.findall(r"([^/\\=]+)=([^/\\]*)[/\\]", path)
    return {key: None if text == "__HIVE_DEFAULT_PARTITION__" else unquote(text) for key, text in pairs}


def skip_copies(paths: list[str], notes: list[str]) -> Iterator[str]:
    """Yield the paths, except for files that are identical to an earlier one in the same partition."""
    sizes = {path: os.path.getsize(path) for path in paths if os.path.isfile(path)}
    size_counts = Counter(size for size in sizes.values() if size)
    originals = dict[tuple[bytes, str], str]()
    for path in paths:
        if size_counts[sizes.get(path, 0)] > 1:
            with wrap_read_errors(path), open(path, "rb") as file:
                key = hashlib.file_digest(file, "sha256").digest(), str(parse_partitions(path))
            if originals.setdefault(key, path) != path:
                notes.append(f"{path} is skipped: it is identical to {originals[key]}.")
                continue
        yield path


def check_expansion(origin: str, decompressed_bytes: int, stored: int) -> None:
    if decompressed_bytes > (64 << 20) + 200 * stored:  # real logs shrink 3 to 30 times
        raise SeqrecError(f"{origin} unpacks to over 200 times its size. If that is right, store it as plain text.")


class SourceFile:
    def __init__(self, origin: str) -> None:
        self.origin = origin
        self._path = locate_source(origin)
        self._piped = None if self._path.is_file() else self._path.read_bytes()  # a pipe can be read only once
        with self.open_stored() as stored:
            self.codec = _CODECS.get(stored.read(2))
        self.start = next(self.iter_chunks(4), b"")[:4]

    def open_stored(self) -> IO[bytes]:
        return self._path.open("rb") if self._piped is None else io.BytesIO(self._piped)

    def iter_chunks(self, size: int, encoding: str | None = None) -> Iterator[Any]:
        """Yield decompressed chunks of whole lines: bytes, or with `encoding` text with universal newlines."""
        with self.open_stored() as stored:
            binary = io.BufferedReader(pa.CompressedInputStream(stored, self.codec)) if self.codec else stored
            stream: Any = io.TextIOWrapper(binary, encoding, "surrogateescape") if encoding else binary
            total = 0
            while chunk := stream.read(size) + stream.readline(MAX_LINE_BYTES):
                check_expansion(self.origin, total := total + len(chunk), stored.tell())
                yield chunk

    def detect_encoding(self) -> str:
        """Return the BOM's encoding; else cp1252 if charset-normalizer accepts the non-ASCII bytes; else UTF-8."""
        chunk = next((chunk for chunk in self.iter_chunks(BLOCK_BYTES) if not chunk.isascii()), b"")
        lines = b"\n".join([line for line in chunk.splitlines() if not line.isascii()][:1000])
        text = (sample := b" ".join(re.findall(rb"[ -~]{0,6}[\x80-\xff]+[ -~]{0,6}", lines))).decode(errors="replace")
        # It would also accept UTF-8 with one invalid byte. Real Windows-1252 has almost no valid UTF-8 sequences.
        is_cp1252 = text.count("\ufffd") > 4 * (len(sample) - len(text)) and from_bytes(sample, cp_isolation=["cp1252"])
        return _BYTE_ORDER_MARKS.get(self.start[:2], "cp1252" if is_cp1252 else "utf-8")

    def iter_blocks(self, encoding: str) -> Iterator[LineBlock]:
        line = 1
        for text in self.iter_chunks(BLOCK_BYTES, encoding):
            try:
                block = text.removeprefix("\ufeff").removesuffix("\n").encode() + b"\n"
            except UnicodeEncodeError as error:
                problem = f"this is not {encoding} text. Correct it, or name the file's {format_option('encoding')}."
                raise make_line_error(self.origin, line + error.object.count("\n", 0, error.start), problem) from None
            first = line
            line = line + block.count(b"\n")
            if len(text) - text.rfind("\n", 0, -1) > MAX_LINE_BYTES:
                raise make_line_error(self.origin, line - 1, f"a line may hold at most {MAX_LINE_BYTES >> 20} MB.")
            yield first, block
