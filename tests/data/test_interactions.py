import numpy as np
import pyarrow as pa
import pytest

from seqrec.data.hashing import hash_ids, mix_bits
from seqrec.data.interactions import Interactions
from seqrec.data.reading import read_interactions
from seqrec.data.statistics import compute_repeat_rate, describe
from seqrec.errors import SeqrecError


def test_from_histories_packs_and_round_trips():
    histories = {"b": ["10", "9", "007"], "c": [], "a": ["9"]}
    log = Interactions.from_histories(histories)
    assert log.user_ids.to_pylist() == ["a", "b", "c"]
    assert log.item_ids.to_pylist() == ["9", "10", "007"]
    assert log.items.tolist() == [0, 1, 0, 2]
    assert log.offsets.tolist() == [0, 1, 4, 4]
    assert (log.items.dtype, log.offsets.dtype) == (np.int64, np.int64)
    assert (log.num_users, log.num_items, log.num_events, log.lengths.tolist()) == (3, 3, 4, [1, 3, 0])
    assert log.histories() == histories


@pytest.mark.parametrize("histories", [{}, {"new": []}, {1: [2**63 + 1, 5]}, {1: [-1, 2**62 + 1]}])
def test_from_histories_round_trips_edge_cases(histories):
    assert Interactions.from_histories(histories).histories() == histories


def test_item_indices_depend_only_on_id_set():
    numbers = Interactions.from_histories({1: np.array([30, 4, 100])})
    text = Interactions.from_histories({1: ["100", 30, "4"]})
    assert numbers.item_ids.to_pylist() == [4, 30, 100]
    assert text.item_ids.to_pylist() == ["4", "30", "100"]


@pytest.mark.parametrize(
    ("histories", "message"),
    [
        ({"a": "xyz"}, "list of item ids"),
        ({"a": {1, 2}}, "list of item ids"),
        ({"a": [1, None]}, "item id must be text or an integer, not None"),
        ({1.5: [1]}, "user id must be text or an integer, not 1.5"),
        ({1: [1], "1": [2]}, "one user twice"),
    ],
)
def test_from_histories_rejects_invalid_input(histories, message):
    with pytest.raises(SeqrecError, match=message):
        Interactions.from_histories(histories)


def test_hashes_match_stored_values():
    # The first output of SplitMix64 from seed 0.
    assert mix_bits(np.zeros(1, np.uint64)).tolist() == [0xE220A8397B1DCDAF]
    expected = [18271196115513208279, 7903880384405870806]
    assert hash_ids(pa.array([7, 12])).tolist() == expected
    assert hash_ids(pa.array(["x", "7", "12"])[1:]).tolist() == expected


def test_hash_ids_distinguishes_similar_ids():
    ids = [*map(str, range(20_000)), "007", "", "ab", "ba", "é"]
    assert len(set(hash_ids(pa.array(ids)).tolist())) == len(ids)


def test_repeat_rate_counts_within_user():
    assert compute_repeat_rate(np.array([0, 1, 0, 0, 1]), np.array([0, 4, 5])) == 2 / 5
    assert compute_repeat_rate(np.zeros(0, np.int64), np.array([0, 0])) == 0


def test_describe_returns_statistics():
    log = read_interactions(pa.table({"user": [1, 1, 1, 2], "item": [5, 6, 5, 5], "time": [1, 2, 2, 2]}))
    assert describe(log) == {
        "users": 2,
        "items": 2,
        "events": 4,
        "length_min": 1,
        "length_median": 1,
        "length_p90": 3,
        "length_p99": 3,
        "length_max": 3,
        "length_mean": 2.0,
        "tie_share": 0.5,
        "repeat_share": 0.25,
    }
    assert describe(Interactions.from_histories({}))["tie_share"] is None
