"""Measures the hit rate on cold-start items, which have features and no events.

python -m benchmarks.accuracy.new_items EVENTS ITEMS

All events of a tenth of the items are held out. Each is then predicted from the user's earlier events that are not
held out, ranking only the held-out items.
"""

import argparse

import numpy as np
import pyarrow as pa

from seqrec import Interactions, Recommender, read_interactions
from seqrec.data.histories import Histories

from .datasets import select_events


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events")
    parser.add_argument("items")
    arguments = parser.parse_args()
    log = read_interactions(arguments.events)
    is_new_item = np.random.default_rng(0).permutation(log.num_items) < log.num_items // 10
    is_held_out = is_new_item[log.items]
    train = select_events(log, ~is_held_out)
    train = Interactions(train.user_ids, train.item_ids, train.items, train.offsets, train.times)
    model = Recommender(split="leave_one_out").fit(train, items=arguments.items, refit=False, progress=True)

    targets = np.flatnonzero(is_held_out)
    starts = np.repeat(log.offsets[:-1], log.lengths)[targets]
    histories = Histories(log.items, starts, targets - starts, log.fields).filter_events(~is_held_out)
    targets = targets[histories.lengths > 0]
    histories = histories.take(histories.lengths > 0).compact()
    offsets = np.append(0, histories.lengths.cumsum())
    request_ids = pa.array(np.arange(len(targets)))
    requests = Interactions(request_ids, log.item_ids, histories.events, offsets, **histories.fields)
    top = model.recommend(requests, allow=log.item_ids.filter(is_new_item))
    expected_ids = log.item_ids.take(log.items[targets[top["user_id"].to_numpy()]])
    hit_rate = np.sum(top["item_id"].to_numpy() == expected_ids.to_numpy(zero_copy_only=False)) / len(targets)
    new_item_count = is_new_item.sum()
    lift = hit_rate / (10 / new_item_count)
    print(f"{len(targets):,} events of {new_item_count:,} items: HR@10 {hit_rate:.4f}, {lift:.1f} times chance")


if __name__ == "__main__":
    main()
