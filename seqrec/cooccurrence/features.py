"""Co-occurrence, repeat and popularity features, whose weighted sum is added to the network's scores."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config.settings import Settings
from ..data.histories import Histories
from ..data.inputs import NO_TIME
from ..kernels.ranking.boosts import sum_by_item
from .tables import HALF_LIFE_FACTORS, MAX_NEIGHBOURS, RELATIONS, CooccurrenceTables, add_snapshots

# How many of a user's newest events contribute neighbours, and how many count as repeats.
NEIGHBOUR_EVENT_COUNT = 10
REPEAT_EVENT_COUNT = 1000
# The features' names, and these keys beside them, are stored with a model's weights.
POPULARITY_FLOOR = "popularity_floor"
TRENDING_COLUMN = "trending_column"  # the index of the half-life for users without a history
_NEIGHBOUR_DECAYS = {"last": 0.0, "latest": 0.6, "older": 0.9}
_REPEAT_DECAYS = {"last": 0.0, "latest": 0.6, "recent": 0.95, "count": 1.0}
_VISIT_DECAY = 0.7
_RECENCY_SECONDS = 1800  # the gap at which the recent neighbour features are halved
_MAX_EVENT_TYPES = 16


class RecentEvents(NamedTuple):
    """Histories from the newest event backwards, [users, events] each."""

    items: Tensor  # padded with -1
    seconds: Tensor
    event_types: Tensor
    request_seconds: Tensor  # [users]: the time that the prediction is for


class SparseFeatures(NamedTuple):
    """Feature values of a few items per user. The entries of a repeated item add up."""

    names: list[str]
    items: Tensor  # [users, entries], padded with -1
    values: Tensor  # [users, entries, names], or [users, entries, names / d] with `decays`
    decays: Tensor | None = None  # [entries, d]: each value times each of these is a feature

    def expand_values(self) -> Tensor:
        """Return [users, entries, names]."""
        return self.values if self.decays is None else (self.values[..., None] * self.decays[:, None]).flatten(2)

    def compute_weighted_sum(self, weights: Mapping[str, float]) -> Tensor:
        """Return [users, entries]."""
        factors = self.values.new_tensor([weights.get(name, 0.0) for name in self.names])
        if self.decays is None:
            return self.values @ factors
        return (self.values * (self.decays @ factors.view(-1, self.decays.shape[1]).T)).sum(2)


@dataclass(frozen=True, eq=False)
class Cooccurrence:
    """Computes the features from `tables`. `weights` are by feature name, and are empty until they are fitted."""

    tables: CooccurrenceTables
    event_types: tuple[str, ...]  # those that the model tells apart
    weights: Mapping[str, float] = field(default_factory=dict)
    trained_totals: Tensor | None = None  # [items]: the counts that the network was trained on, if `tables` has more

    @property
    def network_totals(self) -> Tensor:
        return self.tables.totals if self.trained_totals is None else self.trained_totals

    @property
    def log_popularity(self) -> Tensor:
        """[items]: the only feature that all users share. It corrects the popularity that the network learned."""
        return self.network_totals.log1p()

    @cached_property
    def bias(self) -> Tensor:
        # Without the floor, a negative weight would rank new items first, although it was fitted on none so rare.
        weight = self.weights["popularity"]
        return weight * self.log_popularity.clamp(min=self.weights.get(POPULARITY_FLOOR, 0.0) * (weight < 0))

    def to(self, device: torch.device | str) -> "Cooccurrence":
        trained_totals = None if self.trained_totals is None else self.trained_totals.to(device)
        return replace(self, tables=self.tables.to(device), trained_totals=trained_totals)

    def extend_popularity(self, histories: Histories, settings: Settings) -> "Cooccurrence":
        """Under the time split, add the later events `histories` to the popularity, each from its time on."""
        return (
            replace(self, tables=add_snapshots(self.tables, histories, settings)) if settings.split == "time" else self
        )

    def compute_boosts(self, recent: RecentEvents) -> tuple[Tensor, Tensor]:
        """Return the `boost` argument of `top_k_items`."""
        groups = self.compute_features(
            recent, with_repeats="own/count" in self.weights, with_recency="recent_next/last" in self.weights
        )
        amounts = [group.compute_weighted_sum(self.weights) for group in groups]
        return torch.cat([group.items for group in groups], 1), torch.cat(amounts, 1)

    def compute_features(self, recent: RecentEvents, *, with_repeats: bool, with_recency: bool) -> list[SparseFeatures]:
        """`with_recency` adds neighbour features that fade with the time from the last event to the request."""
        recency = None
        if with_recency:
            has_times = torch.minimum(recent.request_seconds, recent.seconds[:, 0]) != NO_TIME
            gaps = torch.where(has_times, recent.request_seconds - recent.seconds[:, 0], 0).clamp(min=0)
            recency = _RECENCY_SECONDS / (_RECENCY_SECONDS + gaps.float())
        groups = [self._compute_neighbour_features(recent.items[:, :NEIGHBOUR_EVENT_COUNT], recency)]
        if with_repeats:
            groups.append(self._compute_repeat_features(*(tensor[:, :REPEAT_EVENT_COUNT] for tensor in recent[:3])))
        if self.tables.timestamps.shape[0]:
            groups.append(self._compute_popularity_features(recent.request_seconds))
        return groups

    def _compute_neighbour_features(self, items: Tensor, recency: Tensor | None) -> SparseFeatures:
        tables = self.tables
        rows = items.clamp(min=0)
        indices = tables.offsets[rows].unsqueeze(2) + torch.arange(MAX_NEIGHBOURS, device=items.device)
        is_valid = (indices < tables.offsets[rows + 1].unsqueeze(2)) & (items >= 0).unsqueeze(2)
        indices = torch.where(is_valid, indices, tables.neighbours.shape[0] - 1)  # [users, events, MAX_NEIGHBOURS]
        strengths = F.embedding(indices, tables.strengths)
        neighbours = tables.neighbours[indices].long()
        undirected = strengths[..., 1] + strengths[..., 2]
        # A co-occurrence is more informative for a rare item.
        totals = tables.totals[rows].unsqueeze(2), tables.totals[neighbours]
        log_counts = torch.stack([*strengths.unbind(3), *(10 * undirected / (total + 10) for total in totals)]).log1p()
        others = [undirected.log1p().square() / 3, torch.ones_like(undirected), (strengths[..., 0] > 0).float()]
        names: tuple[str, ...] = (*RELATIONS, "share", "own_share", "square", "near", "adjacent")
        if recency is not None:
            others += [values * recency[:, None, None] for values in (log_counts[0], *log_counts[3:], others[1])]
            names += ("recent_next", "recent_share", "recent_own_share", "recent_near")
        ages = torch.arange(items.shape[1], device=items.device).unsqueeze(1).expand(-1, MAX_NEIGHBOURS).flatten()
        return SparseFeatures(
            [f"{name}/{decay}" for name in names for decay in _NEIGHBOUR_DECAYS],
            torch.where(is_valid, neighbours, -1).flatten(1),
            torch.cat([log_counts, torch.stack(others)]).flatten(2).permute(1, 2, 0),
            _compute_decays(_NEIGHBOUR_DECAYS, ages),
        )

    def _compute_repeat_features(self, items: Tensor, seconds: Tensor, event_types: Tensor) -> SparseFeatures:
        type_names = self.event_types if len(self.event_types) <= _MAX_EVENT_TYPES else ()
        ages = torch.arange(items.shape[1], device=items.device).expand_as(items)
        starts_visit = (seconds != torch.cat([seconds[:, :1] + 1, seconds[:, :-1]], 1)) | (seconds == NO_TIME)
        visit_counts = (starts_visit & (items >= 0)).float().cumsum(1).unsqueeze(2)
        one_hot = (event_types.unsqueeze(2) == torch.arange(len(type_names), device=items.device)).float()
        values = torch.cat([_compute_decays(_REPEAT_DECAYS, ages), _VISIT_DECAY ** (visit_counts - 1), one_hot], 2)
        items, sums = sum_by_item(items, values)
        ones = torch.ones_like(sums[..., :1])
        names = (*_REPEAT_DECAYS, "visits", *(f"as {name}" for name in type_names), "had", "regular")
        values = torch.cat([sums.log1p(), ones, ones * visit_counts[:, -1:].log1p()], 2)
        return SparseFeatures([f"own/{name}" for name in names], items, values)

    def _compute_popularity_features(self, seconds: Tensor) -> SparseFeatures:
        items, counts = self._get_snapshots(seconds)
        names = list(HALF_LIFE_FACTORS)[: items.shape[1]]
        # Relative to the last listed item, so that the feature is continuous at the end of the list.
        margins = (counts.log1p() - counts[..., -1:].log1p()).unsqueeze(3)
        margins = (margins * torch.eye(len(names), device=seconds.device).unsqueeze(1)).flatten(1, 2)
        return SparseFeatures([f"popular/{name}" for name in names], items.flatten(1), margins)

    def compute_trending_boosts(self, seconds: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return the decayed counts for users without a history, or None if all-time popularity serves them better."""
        column = self.weights.get(TRENDING_COLUMN)
        if column is None:
            return None
        items, counts = self._get_snapshots(seconds)
        return items[:, int(column)], counts[:, int(column)]

    def find_snapshot_indices(self, seconds: Tensor) -> Tensor:
        """Return the last snapshot up to each of `seconds`, or the newest one for NO_TIME."""
        timestamps = self.tables.timestamps
        indices = (timestamps <= seconds.unsqueeze(1)).sum(1).clamp(min=1) - 1
        return torch.where(seconds == NO_TIME, timestamps.shape[0] - 1, indices)

    def _get_snapshots(self, seconds: Tensor) -> tuple[Tensor, Tensor]:
        """Return the popular items and their decayed counts, [users, half-lives, items] each."""
        indices = self.find_snapshot_indices(seconds)
        return self.tables.popular_items[indices].long(), self.tables.decayed_counts[indices]


def _compute_decays(rates: Mapping[str, float], ages: Tensor) -> Tensor:
    return torch.tensor(list(rates.values()), device=ages.device) ** ages.unsqueeze(-1).float()
