"""Compares `partial_fit` with training from scratch, on the period that follows both.

python -m benchmarks.accuracy.updates NAME FILE OLD_UNTIL NEW_UNTIL TEST_UNTIL [--one-user-in N] [--validation]

NAME selects the read options in datasets.py, and the last three arguments are dates. Both models train on all events
before NEW_UNTIL. Training from scratch is timed on its refit alone, when the best epoch is already known. Half of the
users are scored. --validation scores the other half, on which the update's constants are chosen.
"""

import argparse
import time
from datetime import datetime
from pathlib import Path

import numpy as np

from seqrec import Interactions, Recommender
from seqrec.data.unix_time import detect_unix_resolution, to_unix_microseconds
from seqrec.runtime.output import show_table
from seqrec.storage.run_directory import RunDirectory

from .datasets import read_dataset, select_events


def select_period(log: Interactions, *, start: str = "1970-01-01", end: str) -> Interactions:
    unit = detect_unix_resolution(float(log.times[0]))
    start_time, end_time = (to_unix_microseconds(datetime.fromisoformat(date)) * unit // 10**6 for date in (start, end))
    return select_events(log, (log.times >= start_time) & (log.times < end_time))


def select_users(log: Interactions, user_mask: np.ndarray) -> Interactions:
    return select_events(log, np.repeat(user_mask, log.lengths))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("name", "file", "old_until", "new_until", "test_until"):
        parser.add_argument(name)
    parser.add_argument("--out", type=Path, default=Path("runs/updates"))
    parser.add_argument("--one-user-in", type=int, default=1, metavar="N")
    parser.add_argument("--validation", action="store_true")
    arguments = parser.parse_args()
    log = read_dataset(arguments.name, arguments.file)
    log = select_users(log, log.user_hashes // 2 % arguments.one_user_in == 0)
    old_log = select_period(log, end=arguments.old_until)
    new_log = select_period(log, end=arguments.new_until)
    old_directory = arguments.out / f"{arguments.name}-{arguments.old_until}"
    new_directory = arguments.out / f"{arguments.name}-{arguments.new_until}"

    Recommender().fit(old_log, out=old_directory, resume=True, progress=True)
    scratch_model = Recommender().fit(new_log, out=new_directory, resume=True, progress=True)
    scratch_seconds = sum(
        epoch["train_seconds"] for epoch in RunDirectory(new_directory).read_record()["refit_history"]
    )
    results = [("from scratch", scratch_model, scratch_seconds), ("no update", Recommender.load(old_directory), 0.0)]
    for name, update_log in (
        ("whole log", new_log),
        ("new events only", select_period(log, start=arguments.old_until, end=arguments.new_until)),
    ):
        model = Recommender.load(old_directory)
        start_time = time.perf_counter()
        results.append((f"partial_fit, {name}", model.partial_fit(update_log), time.perf_counter() - start_time))

    test_log = select_period(log, end=arguments.test_until)
    test_log = select_users(test_log, test_log.user_hashes % 2 == arguments.validation)
    ndcgs = [model.evaluate(test_log, test_from=arguments.new_until)["test"]["ndcg@10"] for _, model, _ in results]
    show_table(
        [
            {
                "model": name,
                "ndcg@10": ndcg,
                "relative ndcg@10": ndcg / ndcgs[0],
                "seconds": seconds,
                "relative time": seconds / scratch_seconds,
            }
            for (name, _, seconds), ndcg in zip(results, ndcgs, strict=True)
        ]
    )


if __name__ == "__main__":
    main()
