"""The real and generated logs on which training and serving are timed."""

from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch

from seqrec import Interactions, read_interactions

from ..case import Options, sample_history_lengths, sample_item_ids

USER_COUNTS = {"ml-1m": 6040, "beauty": 22_363}
ITEM_COUNTS = {"ml-1m": 3416, "beauty": 12_101}
_MAX_LENGTHS = {"ml-1m": 2277, "beauty": 204}

_CSV_EVENTS_PER_USER = 50
_CSV_EVENTS_PER_ITEM = 100
_CSV_EVENTS_PER_BLOCK = 1_000_000
_CSV_START_TIME = 1_600_000_000
_CSV_DURATION_SECONDS = 2 * 365 * 86_400


def generate_log(dataset: str, user_count: int, item_count: int, max_length: int) -> Interactions:
    """Return a log without times, with Zipf items and the history lengths of `dataset`: "ml-1m" or "beauty"."""
    torch.manual_seed(0)
    offsets = np.append(0, sample_history_lengths(dataset, user_count, max_length).cumsum())
    events = torch.randperm(item_count)[sample_item_ids("zipf", item_count, int(offsets[-1]))].numpy()
    return Interactions(pa.array(np.arange(user_count)), pa.array(np.arange(item_count)), events, offsets)


@cache
def load_log(options: Options, dataset: str) -> Interactions:
    """Read `dataset` if `options` has its path, and otherwise generate a log of its shape."""
    path = options.ml1m if dataset == "ml-1m" else options.beauty
    if path:
        return read_interactions(path)
    if options.tiny:
        return generate_log(dataset, 8, 50, 60)
    return generate_log(dataset, USER_COUNTS[dataset], ITEM_COUNTS[dataset], _MAX_LENGTHS[dataset])


def write_event_csv(path: Path, event_count: int, seed: int = 0) -> None:
    """Write unsorted `user_id,item_id,rating,timestamp` rows: log-normal user activity, Zipf items, Unix seconds."""
    rng = np.random.default_rng(seed)
    user_count = max(event_count // _CSV_EVENTS_PER_USER, 1)
    item_count = max(event_count // _CSV_EVENTS_PER_ITEM, 10)
    activity = rng.lognormal(0.0, 1.0, user_count)
    popularity = rng.permutation(1.0 / np.arange(1, item_count + 1))
    schema = pa.schema(dict.fromkeys(["user_id", "item_id", "rating", "timestamp"], pa.int64()))

    def sample_ids(weights: np.ndarray, count: int) -> np.ndarray:
        counts = rng.multinomial(count, weights / weights.sum())
        return rng.permutation(np.repeat(np.arange(1, len(weights) + 1), counts))

    with pyarrow.csv.CSVWriter(str(path), schema) as writer:
        for start in range(0, event_count, _CSV_EVENTS_PER_BLOCK):
            count = min(_CSV_EVENTS_PER_BLOCK, event_count - start)
            times = _CSV_START_TIME + rng.integers(0, _CSV_DURATION_SECONDS, count)
            columns = [sample_ids(activity, count), sample_ids(popularity, count), rng.integers(1, 6, count), times]
            writer.write(pa.table(columns, schema=schema))
