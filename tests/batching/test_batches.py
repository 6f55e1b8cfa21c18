"""Splits, windows, negatives and seen items."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from seqrec import Interactions
from seqrec.batching import seen
from seqrec.batching.batch import Batch
from seqrec.batching.negatives import PopularitySampler, UnseenSampler
from seqrec.batching.windows import Windows
from seqrec.config.settings import Settings
from seqrec.data.filters import remove_repeats
from seqrec.data.histories import Histories
from seqrec.data.interactions import EVENT_FIELDS
from seqrec.data.splits import split_log

CPU = torch.device("cpu")


def make_histories(lists):
    lengths = np.array([len(x) for x in lists])
    return Histories(np.array([item for x in lists for item in x], np.int64), lengths.cumsum() - lengths, lengths)


@pytest.mark.parametrize("name", EVENT_FIELDS)
def test_event_fields_stay_aligned_through_filters_and_splits(name):
    log = Interactions.from_histories({1: [0, 0, 1, 2, 3], 2: [4, 5, 5, 6]})
    test_histories = split_log(remove_repeats(replace(log, **{name: 10 * log.items})), Settings()).test.histories
    recent = test_histories.filter_events(test_histories.events != 1).truncate(2).compact()
    assert (recent.events.tolist(), recent.fields[name].tolist()) == ([0, 2, 4, 5], [0, 20, 40, 50])


@settings(max_examples=60)
@given(
    lengths=st.lists(st.integers(0, 400), min_size=1, max_size=40).filter(any),
    max_len=st.integers(2, 300),
    batch_size=st.integers(1, 20),
    processes=st.integers(1, 3),
)
def test_windows_cover_each_event_exactly_once(lengths, max_len, batch_size, processes):
    histories = make_histories([[0] * length for length in lengths])
    windows = Windows(histories, max_len, batch_size)
    plan = windows.make_epoch_batches(np.random.default_rng(1), processes)
    assert plan[:, :, 1].max() <= max_len and plan[:, :, 1].sum(-1).max() <= windows.capacity
    planned_windows = plan.transpose(0, 1, 3, 2).reshape(-1, 3)
    covered = sorted((event, user) for start, length, user in planned_windows for event in range(start, start + length))
    assert covered == list(enumerate(np.repeat(np.arange(len(lengths)), lengths)))


def test_unseen_sampler_is_uniform_over_unseen_items():
    sampler = UnseenSampler(6, make_histories([[0, 2, 2, 5], [], list(range(6)), [1, 2, 3, 4, 5]]), CPU)
    frequencies = [torch.bincount(row, minlength=6) / len(row) for row in sampler(torch.arange(4), 6000)]
    expected = torch.tensor([[0, 2, 0, 2, 2, 0], [1] * 6, [1] * 6, [6, 0, 0, 0, 0, 0]]) / 6
    torch.testing.assert_close(torch.stack(frequencies), expected, rtol=0.12, atol=0)


def test_popularity_sampler_log_q_matches_frequencies():
    sampler = PopularitySampler(4, make_histories([[0, 0, 0], [1]]), CPU)
    torch.testing.assert_close(sampler.log_q.exp(), torch.tensor([4, 2, 1, 1]) / 8)
    torch.testing.assert_close(
        torch.bincount(sampler(torch.arange(1), 8000)[0]) / 8000, sampler.log_q.exp(), rtol=0.1, atol=0
    )


def test_seen_bits_contain_user_items_up_to_each_token():
    lists = np.random.default_rng(0).integers(70, size=(3, 90)).tolist()
    histories = make_histories(lists)
    users, begins, lengths = torch.tensor([[2, 0, 1, 2], [30, 0, 0, 0], [60, 45, 0, 30]])
    starts = users * 90 + begins
    batch = Batch.gather(torch.from_numpy(histories.events), starts, lengths, 140)
    bits = seen.SeenItems(histories, 70, CPU).compute_bits(batch, starts, users)
    actual = [{item for item in range(70) if row[item // 32] >> item % 32 & 1} for row in bits[:135].tolist()]
    windows = zip(users, begins, lengths, strict=True)
    assert actual == [set(lists[user][: begin + n + 1]) for user, begin, length in windows for n in range(length)]
