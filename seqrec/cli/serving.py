"""What the commands on a saved model share: loading it, reading item filters, and writing the lists."""

import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..config.flags import use_table_flags
from ..data.reading import find_files, read_id_file, read_titles
from ..errors import SeqrecError
from ..recommender import Recommender
from ..runtime.output import check_output_path, escape_text, show_table, write_table

_INPUT_OPTIONS = ("titles", "allow", "exclude", "candidates")


def load_recommender(arguments: Namespace, directory: Path) -> Recommender:
    """Remove the device and the backend from `arguments.settings`, and load the model with them."""
    options = {name: arguments.settings.pop(name, "auto") for name in ("device", "backend")}
    return Recommender.load(directory, model=arguments.model, **options)


def check_output(arguments: Namespace) -> None:
    if not arguments.out:
        return
    check_output_path(arguments.out)
    inputs = [*vars(arguments).get("data", ()), *filter(None, map(vars(arguments).get, _INPUT_OPTIONS))]
    for source in find_files(inputs) if inputs else ():
        if arguments.out.resolve() == Path(source).resolve():
            raise SeqrecError(f"--out would replace the input {source}.")


def read_item_filter(arguments: Namespace, name: str, recommender: Recommender) -> Any:
    """Return `allow` or `exclude`, from its file or from its ids."""
    path = getattr(arguments, name)
    return getattr(arguments, f"{name}_item") if path is None else read_id_file(str(path), recommender.reading)


def write_lists(table: pa.Table, arguments: Namespace, notes: Iterable[str]) -> None:
    if arguments.titles:
        columns = {"item_column": arguments.title_id_column, "title_column": arguments.title_column}
        with use_table_flags("title"):
            titles = read_titles(arguments.titles, encoding=arguments.title_encoding, **columns)
        ids = map(str, table["item_id"].to_pylist())
        names = [titles.get(item) or titles.get(item.removesuffix(".0"), "") for item in ids]
        table = table.append_column("title", pa.array(names, pa.string()))
    if arguments.out:
        write_table(table, arguments.out, escape_ids=arguments.escape_ids)
        notes = [*notes, f"Wrote {len(table):,} rows in {len(table[0].unique()):,} lists to {arguments.out}."]
    else:
        show_table(table.to_pylist())
    for note in notes:
        print(escape_text(note), file=sys.stderr)
