"""Recommending, evaluating, start-up and loading a log."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from ..case import SEQREC, Case, Measurement, Options, Run
from .adapters import make_untrained_recommender
from .logs import generate_log, load_log, write_event_csv
from .rectools_baseline import RECTOOLS, time_rectools

_REPOSITORY_ROOT = Path(__file__).parents[2]
_STARTUP_ARGUMENTS = {
    "seqrec --help": ["-m", "seqrec", "--help"],
    "import seqrec.kernels": ["-c", "import seqrec.kernels"],
    "import torch": ["-c", "import torch"],
}


def generate_cases(options: Options) -> Iterator[Case]:
    log = load_log(options, "ml-1m")
    make_recommender = partial(make_untrained_recommender, options, log)

    implementations: dict[str, Callable[[], Run]] = {SEQREC: lambda: partial(make_recommender().recommend, log)}
    if options.rectools_python:
        implementations[RECTOOLS] = lambda: partial(
            time_rectools, options, "recommend", "sasrec", log, make_recommender().settings
        )
    yield Case("recommend", "top 10 for all ML-1M users", log.num_users, "users", implementations, rounds=3)

    visitor = {"visitor": log.item_ids.take(np.resize(log.items, 200)).to_pylist()}
    implementations = {SEQREC: lambda: partial(make_recommender().recommend, visitor)}
    yield Case("recommend", "one visitor with 200 events", 1, "users", implementations)

    implementations = {SEQREC: lambda: partial(make_recommender().evaluate, log, split="leave_one_out")}
    yield Case("evaluate", "ML-1M, with baselines", log.num_users, "users", implementations, rounds=1)

    for shape, arguments in _STARTUP_ARGUMENTS.items():
        yield Case("start-up", shape, 1, "runs", {SEQREC: partial(partial, _time_python, arguments)}, rounds=3)

    if not (options.full or options.tiny):
        return
    user_count, item_count = (5, 1000) if options.tiny else (10_000, 10**6)
    implementations = {SEQREC: partial(_make_large_catalogue_run, options, user_count, item_count)}
    shape = f"{user_count:,} users x {item_count:,} items"
    yield Case("recommend", shape, user_count, "users", implementations, rounds=1)

    for event_count in [2000] if options.tiny else [2_000_000, 20_000_000]:
        implementations = {SEQREC: partial(partial, _time_loading, event_count)}
        shape = f"{event_count:,} events"
        yield Case("CSV to ready for training", shape, event_count, "events", implementations, rounds=1)


def _make_large_catalogue_run(options: Options, user_count: int, item_count: int) -> Run:
    log = generate_log("beauty", user_count, item_count, 50)
    return partial(make_untrained_recommender(options, log).recommend, log)


def _time_python(arguments: list[str]) -> Measurement:
    start_time = time.perf_counter()
    subprocess.check_output([sys.executable, *arguments])
    return Measurement(time.perf_counter() - start_time)


def _time_loading(event_count: int) -> Measurement:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "events.csv")
        write_event_csv(path, event_count)
        command = [sys.executable, "-m", f"{__package__}.loading_worker", str(path)]
        seconds, peak_bytes = subprocess.check_output(command, text=True, cwd=_REPOSITORY_ROOT).split()
    return Measurement(float(seconds), int(peak_bytes) or None)
