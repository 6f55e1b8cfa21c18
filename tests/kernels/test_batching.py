"""The batching ops against pure Python."""

import os
from itertools import accumulate

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from oracles import DEVICE, randint

from seqrec.kernels import compute_token_bounds
from seqrec.kernels.batching.ops import choose_tokens, gather_windows, seen_bits

pytestmark = pytest.mark.usefixtures("poisoned_buffers")
LENGTHS = st.lists(st.integers(0, 150), min_size=1, max_size=6)


def make_ids(values):
    return torch.tensor(values, dtype=torch.int64, device=DEVICE)


@settings(max_examples=12)
@given(lengths=LENGTHS, padding=st.integers(0, 300))
@example(lengths=[0, 300, 0, 1, 0], padding=0)
def test_gather_windows_matches_python(backend, lengths, padding):
    check_windows(lengths, padding)


def check_windows(lengths, padding):
    events = randint(1000, 500)
    starts = randint(199, len(lengths))
    actual = gather_windows(events, starts, make_ids(lengths), sum(lengths) + padding, with_next=True)
    expected = [
        (int(events[start + n]), owner, length - 1 - n, True, start + n, int(events[start + n + 1]))
        for owner, (start, length) in enumerate(zip(starts.tolist(), lengths, strict=True))
        for n in range(length)
    ]
    columns = (actual.items, actual.owners, actual.ages, actual.real, actual.indices, actual.next_items)
    assert (
        list(zip(*(x.tolist() for x in columns), strict=True))
        == expected + [(0, len(lengths) - 1, 0, False, 0, -100)] * padding
    )
    assert actual.offsets.tolist() == [0, *accumulate(lengths)]
    if actual.bounds is not None:
        assert torch.equal(actual.bounds, compute_token_bounds(actual.offsets, len(actual.items)))


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="slow: test_compiled.py runs it")
def test_gather_windows_takes_many_windows(backend):
    check_windows([3, 0, 1] * 700, 5)


@pytest.mark.parametrize("lookback", [1000, 20])
def test_seen_bits_match_python(lookback, backend):
    histories = randint(600, 3, 330).tolist()
    first_items = [item if history.index(item) == n else -1 for history in histories for n, item in enumerate(history)]
    users = [2, 0, 1, 2]
    begins = [190, 0, 0, 5]
    lengths = [140, 45, 0, 30]
    starts = make_ids(users) * 330 + make_ids(begins)
    offsets = make_ids([0, *accumulate(lengths)])
    bits = seen_bits(
        make_ids(first_items).int(), make_ids([0, 330, 660]), make_ids(users), starts, offsets, 220, 600, lookback
    )
    actual = [{item for item in range(608) if row[item // 32] >> item % 32 & 1} for row in bits.tolist()]
    assert (
        actual
        == [
            set(histories[user][: begin + n + 1]) - set(histories[user][: max(0, begin - lookback)])
            for user, begin, length in zip(users, begins, lengths, strict=True)
            for n in range(length)
        ]
        + [set()] * 5
    )


@settings(max_examples=12)
@given(lengths=LENGTHS, padding=st.integers(1, 70), percent=st.sampled_from([0, 10, 30, 50, 100]))
@example(lengths=[5, 0, 15, 150, 1], padding=1, percent=30)
def test_choose_tokens_matches_python(backend, lengths, padding, percent):
    check_selected_tokens(lengths, padding, percent)


def check_selected_tokens(lengths, padding, percent):
    tokens = sum(lengths) + padding
    offsets = [0, *accumulate(lengths)]
    keys = (randint(20, tokens) - 2).int()
    owners = [owner for owner, length in enumerate(lengths) for _ in range(length)] + [len(lengths) - 1] * padding
    actual = choose_tokens(keys, make_ids(offsets), make_ids(owners), percent / 100)
    expected = []
    for first, length in zip(offsets, lengths, strict=False):
        ranked = sorted((token for token in range(first, first + length) if keys[token] >= 0), key=keys.__getitem__)
        expected += ranked[: max(1, (length * percent + 50) // 100)]
    assert actual.rows[actual.used].tolist() == expected
    assert (
        actual.mask.nonzero().flatten().tolist()
        == actual.rows[actual.list_indices[actual.mask]].tolist()
        == sorted(expected)
    )
    assert not actual.rows[~actual.used].any() and not actual.list_indices[~actual.mask].any()
