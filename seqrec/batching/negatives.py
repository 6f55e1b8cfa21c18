"""Negatives for training, drawn on the device."""

import numpy as np
import torch
from torch import Tensor

from ..data.histories import Histories, compute_offsets


class UniformSampler:
    log_q: Tensor | None = None

    def __init__(self, item_count: int) -> None:
        self.item_count = item_count

    def __call__(self, users: Tensor, k: int) -> Tensor:
        """Return [len(users), k] item indices."""
        return torch.randint(self.item_count, (users.shape[0], k), device=users.device)


class PopularitySampler(UniformSampler):
    """Draws half by popularity and half uniformly, so that rare items also occur as negatives."""

    def __init__(self, item_count: int, train: Histories, device: torch.device) -> None:
        super().__init__(item_count)
        events, _ = train.pack()
        self.events = torch.from_numpy(events).to(device, torch.int32)
        probability = (np.bincount(events, minlength=item_count) / len(events) + 1 / item_count) / 2
        self.log_q = torch.from_numpy(np.log(probability)).to(device, torch.float32)

    def __call__(self, users: Tensor, k: int) -> Tensor:
        uniform = super().__call__(users, k)
        popular = self.events[torch.randint_like(uniform, self.events.shape[0])]
        return torch.where(torch.randint_like(uniform, 2) == 0, uniform, popular)


class UnseenSampler(UniformSampler):
    """Uniform over the items outside the user's training events, without rejection sampling."""

    def __init__(self, item_count: int, train: Histories, device: torch.device) -> None:
        super().__init__(item_count)
        keys = train.compute_item_keys(item_count)
        seen_counts = np.bincount(keys // item_count, minlength=len(train.lengths))
        # A user who has seen every item draws from all items.
        keys = keys[(seen_counts < item_count)[keys // item_count]]
        seen_counts = seen_counts % item_count
        offsets = compute_offsets(seen_counts)
        # For each seen item: user * item_count + the number of unseen items below it.
        gaps = keys - (np.arange(len(keys)) - offsets[keys // item_count])
        self.gaps = torch.from_numpy(gaps).to(device)
        self.offsets = torch.from_numpy(offsets).to(device)
        self.unseen_counts = torch.from_numpy(item_count - seen_counts).to(device)

    def __call__(self, users: Tensor, k: int) -> Tensor:
        users = users.unsqueeze(1)
        unseen_ranks = torch.randint(2**62, (users.shape[0], k), device=users.device) % self.unseen_counts[users]
        gap_indices = torch.searchsorted(self.gaps, users * self.item_count + unseen_ranks, right=True)
        return unseen_ranks + gap_indices - self.offsets[users]


def make_sampler(name: str, item_count: int, train: Histories, device: torch.device) -> UniformSampler:
    if name == "uniform":
        return UniformSampler(item_count)
    return (PopularitySampler if name == "popularity" else UnseenSampler)(item_count, train, device)
