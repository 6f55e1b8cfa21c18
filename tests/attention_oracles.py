"""Naive attention with separate query and key lengths, one sequence at a time."""

from itertools import pairwise

import oracles
import torch


def attend_sequence(q, k, v, *, causal, window=None, by_distance=None, gap_bias=0, **options):
    """q, k, v: [heads, length, head_dim], without padding. The last query is aligned with the last key."""
    key_positions = torch.arange(k.shape[1], device=q.device)
    distances = torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=q.device)[:, None] - key_positions
    bias = q.new_zeros(distances.shape)
    if by_distance is not None:
        radius = by_distance.shape[1] // 2
        bias = by_distance[:, distances.clamp(-radius, radius) + radius]
    bias = bias + gap_bias
    if causal:
        bias = bias.masked_fill(distances < 0, -torch.inf)
    if window is not None:
        bias = bias.masked_fill(distances.abs() >= window, -torch.inf)
    return oracles.attention(q[None], k[None], v[None], causal=False, bias=bias, **options)[0]


def attend_real_tokens(q, k, v, *, query_padding_mask, key_padding_mask, **options):
    """q, k, v: [batch, heads, length, head_dim]. A mask of None means no padding."""
    out = q.new_zeros(*q.shape[:3], v.shape[3])
    for row in range(len(q)):
        queries = slice(None) if query_padding_mask is None else ~query_padding_mask[row]
        keys = slice(None) if key_padding_mask is None else ~key_padding_mask[row]
        out[row][:, queries] = attend_sequence(q[row][:, queries], k[row][:, keys], v[row][:, keys], **options)
    return out


def attend_packed(q, k, v, offsets, *, key_offsets=None, candidate_counts=None, bias=None, keep=None, **options):
    """Each candidate gets a pass of its own, appended to the history. keep: [heads, tokens, key tokens]."""
    out = q.new_zeros(*q.shape[:2], v.shape[2])
    counts = [0] * (len(offsets) - 1) if candidate_counts is None else candidate_counts.tolist()
    key_bounds = pairwise((offsets if key_offsets is None else key_offsets).tolist())
    for (start, end), (key_start, key_end), count in zip(pairwise(offsets.tolist()), key_bounds, counts, strict=True):
        history = list(range(key_start, key_end - count))
        passes = [(list(range(start, end - count)), history)]
        passes += [([end - back], [*history, key_end - back]) for back in range(1, min(count, key_end - key_start) + 1)]
        for queries, keys in passes:
            if bias is not None:
                options["by_distance"] = bias.by_distance
                gaps = (bias.query_times[queries][:, None] - bias.key_times[keys]).abs().clamp(min=1)
                buckets = (gaps.double().log() / 0.301).long().clamp(max=bias.by_gap.shape[1] - 1)
                options["gap_bias"] = bias.by_gap[:, buckets]
            if keep is not None:
                options["keep"] = keep[:, queries][:, :, keys]
            tokens = (tensor.transpose(0, 1) for tensor in (q[queries], k[keys], v[keys]))
            out[queries] = attend_sequence(*tokens, **options).transpose(0, 1)
    return out
