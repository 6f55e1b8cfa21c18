"""seqrec train"""

import os
import re
import shutil
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from pathlib import Path

from ..config.flags import get_flag, use_table_flags
from ..data.reading import Items, read_id_file, read_interactions, read_items
from ..errors import SeqrecError
from ..models import find_model
from ..recommender import Recommender
from ..runtime.output import show_table
from ..runtime.phases import record_phases, time_phase
from ..storage.run_directory import RunDirectory
from ..storage.run_record import RunRecord
from .report import show_metrics
from .serving import load_recommender

_REFIT_HINT = (
    "This model has not seen the newest events, which were held out to measure it. To learn them before you use it, "
    "run the same command with --resume --refit."
)


def run(arguments: Namespace) -> None:
    with record_phases() as seconds:
        seconds["import"] = time.perf_counter() - arguments.start_time
        (_update_model if arguments.warm_start else _train_model)(arguments)


def _is_rank_zero() -> bool:
    """Under torchrun, only rank 0 uses the directory and the terminal."""
    return os.environ.get("RANK", "0") == "0"


def _train_model(arguments: Namespace) -> None:
    if arguments.remove_items:
        raise SeqrecError(f"--remove-items {arguments.remove_items} would do nothing: there is no --warm-start.")
    model = arguments.model
    base = Path("runs", f"{_get_dataset_name(arguments.data)}-{find_model(model).name}")
    out = arguments.out or (_find_newest_directory(base) if arguments.resume or arguments.overwrite else None)
    if arguments.resume and model is None and out is not None and (stored := RunDirectory(out).read_record()):
        model = RunRecord.from_stored(stored, None).model_class
    recommender = Recommender(model, preset=arguments.preset, config=arguments.config, **arguments.settings)
    with time_phase("read"):
        log = read_interactions(arguments.data, **arguments.reading)
        items = _read_item_table(arguments)
    options = {name: getattr(arguments, name) for name in ("refit", "resume", "overwrite")}
    with _create_directory(base) if out is None and _is_rank_zero() else nullcontext(out or base) as out:
        recommender.fit(log, items=items, out=out, progress=True, **options)
    if _is_rank_zero():
        metrics = recommender.metrics
        show_metrics(metrics)
        show_table([], f"Kept epoch {metrics['best_epoch']}. The run is in {out}.")
        if not metrics["refit"] and (metrics["validation"] or metrics["test"]):
            show_table([], _REFIT_HINT)


def _update_model(arguments: Namespace) -> None:
    for name in ("preset", "config", "refit", "resume"):
        if getattr(arguments, name):
            raise SeqrecError(f"--{name} cannot go with --warm-start, which fine-tunes a model as it was trained.")
    recommender = load_recommender(arguments, arguments.warm_start)
    removed_ids = arguments.remove_items and read_id_file(str(arguments.remove_items), recommender.reading)
    log = recommender.read(arguments.data, **arguments.reading)
    items = _read_item_table(arguments)
    base = Path("runs", f"{_get_dataset_name(arguments.data)}-{recommender.model_name}")
    out = arguments.out
    with _create_directory(base) if out is None and _is_rank_zero() else nullcontext(out or base) as out:
        options = {"remove_items": removed_ids, "out": out, "overwrite": arguments.overwrite}
        recommender.partial_fit(log, items, progress=True, **options, **arguments.settings)
    if _is_rank_zero():
        if before := recommender.metrics["updates"][-1]["before"]:
            show_table([], "The model on the new events, before it learned them:")
            show_metrics(before)
        show_table([], f"The updated model is in {out}.")


def _read_item_table(arguments: Namespace) -> Items | None:
    if arguments.items is None:
        for name in ("items_id_column", "items_encoding", "items_column"):
            if getattr(arguments, name):
                raise SeqrecError(f"{get_flag(name)} would do nothing: there is no --items.")
        return None
    columns = dict(choice.rpartition("=")[::2] for choice in arguments.items_column or ())
    with use_table_flags("items"):
        return read_items(
            arguments.items, item_column=arguments.items_id_column, columns=columns, encoding=arguments.items_encoding
        )


def _get_dataset_name(sources: list[str]) -> str:
    """Return the source's name or, for a glob or several sources, the name of their common directory."""
    paths = [os.path.abspath(source) for source in sources]
    if len(paths) == 1 and (os.path.exists(paths[0]) or not re.search(r"[*?[]", sources[0])):
        return Path(paths[0]).stem
    return Path(os.path.commonpath([os.path.dirname(re.split(r"[*?[]", path)[0]) for path in paths])).name or "log"


def _list_numbered_directories(base: Path) -> dict[int, Path]:
    """Return those of base, base-2, base-3, ... that exist."""
    names = (re.fullmatch(re.escape(base.name) + r"(?:-([0-9]+))?", path.name) for path in base.parent.glob("*"))
    return {int(name[1] or 1): base.with_name(name[0]) for name in names if name}


def _find_newest_directory(base: Path) -> Path | None:
    return max(_list_numbered_directories(base).items(), default=(0, None))[1]


@contextmanager
def _create_directory(base: Path) -> Iterator[Path]:
    """Create the next numbered directory. mkdir is atomic, so concurrent runs get different ones."""
    for number in count(max(_list_numbered_directories(base), default=0) + 1):
        directory = base.with_name(f"{base.name}-{number}") if number > 1 else base
        try:
            directory.mkdir(parents=True)
            break
        except OSError as error:
            if not os.path.lexists(directory):
                raise SeqrecError(f"Cannot write to {directory}: {error}") from error
    try:
        yield directory
    except SeqrecError:
        if not RunDirectory(directory).has_run():
            shutil.rmtree(directory, ignore_errors=True)
        raise
