"""Fits the features' weights by maximum likelihood, with a softmax over each visit's candidates.

The candidates are the network's top items, and the top items of each feature group. No other can reach a short list.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.common.arithmetic import add_by_index_
from ..kernels.ranking.boosts import search_rows, sum_by_item
from .features import POPULARITY_FLOOR, SparseFeatures

_CANDIDATES_PER_GROUP = 32
# A Gaussian prior with variance 1: around 1 for the network's weight, and around 0 for the others.
_L2_PENALTY = 0.5
_FLOOR_QUANTILE = 0.02  # of the targets' popularity
_MIN_NETWORK_WEIGHT = 0.02
_MAX_NEWTON_STEPS = 30
_CONVERGENCE_TOLERANCE = 0.01


class CandidateBatch(NamedTuple):
    features: Tensor  # [visits, candidates, features]: the network's score, the log popularity, then the groups
    is_valid: Tensor  # [visits, candidates]
    target_weights: Tensor  # [visits, candidates]: a target's weight in the loss, and 0 elsewhere


def select_candidates(network_items: Tensor, groups: list[SparseFeatures]) -> Tensor:
    """Return [visits, candidates], ascending, with duplicates and -1 for padding."""
    candidates = [network_items]
    for group in groups:
        unweighted = group.compute_weighted_sum(dict.fromkeys(group.names, 1.0))
        items, sums = sum_by_item(group.items, unweighted.unsqueeze(2))
        top = sums.squeeze(2).masked_fill(items < 0, -torch.inf).topk(min(_CANDIDATES_PER_GROUP, items.shape[1]))
        candidates.append(items.gather(1, top.indices))
    return torch.cat(candidates, 1).sort(1).values


def gather_features(
    candidates: Tensor,
    network_scores: Tensor,
    log_popularity: Tensor,
    groups: list[SparseFeatures],
    seen: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return `features` and `is_valid` of a `CandidateBatch`."""
    is_valid = ~F.pad(candidates.diff(dim=1) == 0, (1, 0)) & (candidates >= 0)
    if seen is not None:
        is_valid &= ~search_rows(seen.sort(1).values, candidates)[1]
    features = [network_scores.unsqueeze(2), log_popularity[candidates.clamp(min=0), None]]
    for group in groups:
        indices, is_match = search_rows(candidates, group.items)
        values = group.expand_values() * is_match.unsqueeze(2)
        features.append(add_by_index_(values.new_zeros(*candidates.shape, values.shape[2]), indices, values))
    return torch.cat(features, 2).nan_to_num_(0, 0, 0), is_valid


def fit_weights(batches: list[CandidateBatch], group_names: list[str]) -> list[dict[str, float]]:
    """Return two sets of weights relative to the network's: the optimum, and the optimum at half the network's weight.

    The list is empty unless the features improve Akaike's information criterion.
    """
    if not any(len(batch.features) for batch in batches):
        return []
    names = ["popularity", *group_names]
    prior = F.pad(batches[0].features.new_ones(1), (0, len(names)))
    optimum, loss = _minimize_loss(batches, prior, slice(None))
    network_only = [batch._replace(features=batch.features[..., :1]) for batch in batches]
    if _minimize_loss(network_only, prior[:1], slice(None))[1] < loss + len(prior):
        return []
    halved, _ = _minimize_loss(batches, optimum * (1 - prior / 2), slice(1, None))
    target_popularity = torch.cat([batch.features[..., 1][batch.target_weights > 0] for batch in batches])
    floor = {POPULARITY_FLOOR: target_popularity.quantile(_FLOOR_QUANTILE).item()}
    relative = ((weights[1:] / weights[0].clamp(min=_MIN_NETWORK_WEIGHT)).tolist() for weights in (optimum, halved))
    return [dict(zip(names, values, strict=True)) | floor for values in relative]


def _minimize_loss(batches: list[CandidateBatch], weights: Tensor, free: slice) -> tuple[Tensor, float]:
    """Run Newton's method on `weights[free]`. The loss is convex, and a step that does not lower it is halved."""
    prior = F.pad(weights.new_ones(1), (0, len(weights) - 1))
    step = torch.zeros_like(prior)
    min_loss = torch.inf
    for _ in range(_MAX_NEWTON_STEPS):
        trial = weights - step
        loss = _L2_PENALTY * (trial - prior).square().sum()
        gradient = 2 * _L2_PENALTY * (trial - prior)
        hessian = 2 * _L2_PENALTY * torch.eye(len(prior), device=prior.device)
        for features, is_valid, target_weights in batches:
            log_p = (features @ trial).masked_fill(~is_valid, -torch.inf).log_softmax(1)
            centred = (features - log_p.exp().unsqueeze(1) @ features).flatten(0, 1)
            loss -= (log_p.masked_fill(~is_valid, 0) * target_weights).sum()
            gradient -= target_weights.flatten() @ centred
            hessian += centred.T @ (centred * (log_p.exp() * target_weights.sum(1, keepdim=True)).view(-1, 1))
        if loss < min_loss:
            weights = trial
            min_loss = float(loss)
            step[free] = torch.linalg.solve(hessian[free, free], gradient[free])
            if step @ gradient < _CONVERGENCE_TOLERANCE:
                break
        else:
            step = step / 2
    return weights, min_loss
