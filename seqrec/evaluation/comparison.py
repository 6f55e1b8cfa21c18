"""Paired differences between the test metrics of runs on one split."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..data.hashing import mix_bits
from ..data.histories import compute_owner_indices
from ..data.interactions import Interactions
from ..data.targets import Targets
from ..errors import SeqrecError
from ..storage.bundle import UserResults, load_test_results
from .intervals import compute_difference_interval, compute_mean
from .metrics import UserMetrics

_PAIRED_METRICS = ("hr", "recall", "ndcg", "mrr", "novelty", "long_tail")


def pack_user_metrics(log: Interactions, test: Targets, user_metrics: UserMetrics) -> UserResults:
    """Order the users by a key that depends on their ids, their targets and the lengths of their histories."""
    users, visit_users = np.unique(test.users, return_inverse=True)
    items, offsets = test.visits.pack()
    visits = compute_owner_indices(offsets)
    keys = log.user_hashes[users]
    np.add.at(keys, visit_users[visits], mix_bits(log.item_hashes[items] + test.histories.lengths[visits].view("u8")))
    order = np.argsort(keys)
    columns = {name: values[order].astype(np.float32) for name, values in user_metrics.items()}
    return {"key": keys[order].view(np.int64), **columns}


def compare_runs(reference: Path, others: Sequence[Path], k: int) -> tuple[list[dict[str, Any]], list[str]]:
    """Return one row for each other run and metric, and notes on differences in their protocols."""
    results = {run: _load_run(run, k) for run in (reference, *others)}
    reference_metrics, reference_users = results[reference]
    reference_protocol = reference_metrics["protocol"]
    rows = []
    notes = [f"The metrics of {run} are from before its updates." for run in results if "updates" in results[run][0]]
    for run in others:
        metrics, users = results[run]
        protocol = metrics["protocol"]
        if not np.array_equal(users["key"], reference_users["key"]):
            shared_count = len(np.intersect1d(users["key"], reference_users["key"]))
            raise SeqrecError(
                f"{reference} and {run} were not tested on the same events: of their {len(reference_users['key']):,} "
                f"and {len(users['key']):,} test users, {shared_count:,} have the same targets. Train both on one log, "
                "with the same reading options and split."
            )
        if protocol["ranking"] != reference_protocol["ranking"]:
            raise SeqrecError(
                f"{reference} has the protocol {reference_protocol['ranking']}, and {run} has {protocol['ranking']}. "
                "Their metrics are not comparable."
            )
        for name in ("remove_seen", "request_time"):
            if bool(protocol.get(name)) != bool(reference_protocol.get(name)):
                enabled, disabled = (run, reference) if protocol.get(name) else (reference, run)
                notes.append(f"{enabled} was tested with {name}, and {disabled} without it.")
        for metric in (f"{name}@{k}" for name in _PAIRED_METRICS):
            differences = users[metric].astype(np.float64) - reference_users[metric]
            low, high = compute_difference_interval(metric, differences)
            rows.append(
                {
                    "run": str(run),
                    "metric": metric,
                    "reference": compute_mean(reference_users[metric]),
                    "value": compute_mean(users[metric]),
                    "difference": compute_mean(differences),
                    "low": low,
                    "high": high,
                    "result": "higher" if low > 0 else "lower" if high < 0 else "within noise",
                }
            )
    return rows, notes


def _load_run(directory: Path, k: int) -> tuple[Mapping[str, Any], UserResults]:
    metrics, users = load_test_results(directory)
    if not metrics["test"]:
        raise SeqrecError(f"{directory} has no test metrics: its log had no events to hold out.")
    if not users:
        raise SeqrecError(
            f"{directory} was evaluated by an older seqrec, which stored no per-user metrics. Train it again."
        )
    if f"hr@{k}" not in users:
        cutoffs = ", ".join(map(str, metrics["settings"]["cutoffs"]))
        raise SeqrecError(f"{directory} has no metrics at the cutoff {k}. Its cutoffs are {cutoffs}.")
    return metrics, users
