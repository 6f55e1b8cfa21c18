"""HR@10 on each user's first event in the hours after a fit, beside the top 10 of the hours before it.

python -m benchmarks.accuracy.freshness DATASET PATH --one-user-in 8 --fit-until 2017-10-03T18:00 ...

The default model is fitted on all events before each time. Users are new if they have no earlier event.
"""

import argparse
from datetime import datetime

import numpy as np

from seqrec import Interactions, Recommender
from seqrec.data.unix_time import detect_unix_resolution, to_unix_microseconds
from seqrec.runtime.output import show_table

from .datasets import read_dataset, select_events

_HORIZON_SECONDS = 2 * 3600


def measure_hit_rates(model: Recommender, log: Interactions, cut: int, horizon: int) -> dict[str, object]:
    """Score the first event of each user from the time `cut` up to `cut + horizon`."""
    assert log.times is not None
    recent_items = log.items[(log.times >= cut - horizon) & (log.times < cut)]
    trending = set(log.item_ids.take(np.argsort(-np.bincount(recent_items))[:10]).to_pylist())
    future = select_events(log, (log.times >= cut) & (log.times < cut + horizon)).histories()
    past = select_events(log, log.times < cut)
    known_users = set(past.user_ids.to_pylist())
    lists: dict[object, set[object]] = {}
    for request in (past, {user: [] for user in future.keys() - known_users}):
        table = model.recommend(request)
        for user, item in zip(table["user_id"].to_pylist(), table["item_id"].to_pylist(), strict=True):
            lists.setdefault(user, set()).add(item)
    row: dict[str, object] = {}
    for group, users in (("new", future.keys() - known_users), ("returning", future.keys() & known_users)):
        row[f"{group} users"] = len(users)
        row[f"{group}: seqrec"] = float(np.mean([future[user][0] in lists[user] for user in users]))
        row[f"{group}: top 10"] = float(np.mean([future[user][0] in trending for user in users]))
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("dataset")
    parser.add_argument("path")
    parser.add_argument("--one-user-in", type=int, default=1, metavar="N", help="use a fixed sample of the users")
    parser.add_argument("--fit-until", type=datetime.fromisoformat, nargs="+", required=True, metavar="TIME")
    arguments = parser.parse_args()
    log = read_dataset(arguments.dataset, arguments.path)
    log = select_events(log, np.repeat(log.user_hashes % arguments.one_user_in == 0, log.lengths))
    assert log.times is not None
    resolution = detect_unix_resolution(float(np.median(log.times)))
    assert resolution is not None
    rows = []
    for time in arguments.fit_until:
        cut = to_unix_microseconds(time) * resolution // 10**6
        model = Recommender().fit(select_events(log, log.times < cut))
        rows.append({"fit until": str(time)} | measure_hit_rates(model, log, cut, _HORIZON_SECONDS * resolution))
    show_table(rows)


if __name__ == "__main__":
    main()
