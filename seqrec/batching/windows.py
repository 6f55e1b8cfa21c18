"""Splits histories into windows, and groups the windows into an epoch's batches."""

import math

import numpy as np

from ..data.histories import Histories, IndexArray, compute_offsets, compute_owner_indices

_MIN_TOKEN_MULTIPLE = 128


class Windows:
    """Covers each history with the minimum number of windows, at boundaries that are resampled every epoch."""

    def __init__(self, histories: Histories, max_len: int, batch_size: int) -> None:
        self.histories = histories
        self.max_len = max_len
        self.window_counts = -(-histories.lengths // max_len)
        offsets = compute_offsets(self.window_counts)
        self.users = compute_owner_indices(offsets)
        self.ordinals = np.arange(len(self.users)) - offsets[self.users]
        self.batch_size = min(batch_size, len(self.users))
        self.longest = min(max_len, int(histories.lengths.max()))
        _, lengths = self._sample_windows(np.random.default_rng(0))
        # Mean plus two standard deviations: nearly every batch fits, and the others get one or two windows fewer.
        typical_token_count = self.batch_size * lengths.mean() + 2 * lengths.std() * math.sqrt(self.batch_size)
        self.capacity = round_token_count(max(math.ceil(typical_token_count), self.longest))

    def __len__(self) -> int:
        return len(self.users)

    def _sample_windows(self, rng: np.random.Generator) -> tuple[IndexArray, IndexArray]:
        shifts = rng.integers(self.window_counts * self.max_len - self.histories.lengths + 1)
        begin = self.ordinals * self.max_len - shifts[self.users]
        end = np.minimum(begin + self.max_len, self.histories.lengths[self.users])
        begin = np.maximum(begin, 0)
        return self.histories.starts[self.users] + begin, end - begin

    def make_epoch_batches(self, rng: np.random.Generator, processes: int = 1) -> IndexArray:
        """Return [steps, processes, 3, batch_size]: each window's start, length and user. Padding has length 0."""
        windows = np.stack([*self._sample_windows(rng), self.users])[:, rng.permutation(len(self))]
        token_offsets = compute_offsets(windows[1])
        bounds = [0]
        while (first := bounds[-1]) < len(self):
            capacity_end = int(np.searchsorted(token_offsets, token_offsets[first] + self.capacity, "right")) - 1
            bounds.append(min(first + self.batch_size, capacity_end))
        batch_indices = compute_owner_indices(np.array(bounds))
        plan = np.zeros((-(-(len(bounds) - 1) // processes) * processes, 3, self.batch_size), np.int64)
        plan[batch_indices, :, np.arange(len(self)) - np.array(bounds)[batch_indices]] = windows.T
        return plan.reshape(-1, processes, 3, self.batch_size)


def round_token_count(tokens: int) -> int:
    """Round up to a multiple of 128, or of about tokens / 20: a CPU compiles and caches a matmul for each shape."""
    multiple = max(_MIN_TOKEN_MULTIPLE, 2 ** (tokens.bit_length() - 5))
    return max(1, -(-tokens // multiple)) * multiple
