"""Learned biases over the distance and the time between two tokens."""

import math
from dataclasses import dataclass
from decimal import Context, Decimal
from functools import cache

import torch
from torch import Tensor

from ..common.validation import FLOATS, check_range, check_tensor

# A bucket's width in ln(gap), as in HSTU.
_BUCKET_WIDTH = 0.301
# The smallest absolute gap of each bucket, ceil(exp(0.301 * bucket)), as far as int64 reaches.
BUCKET_STARTS = (0, *(math.ceil(Context(prec=30).exp(Decimal(f"{_BUCKET_WIDTH * i:.3f}"))) for i in range(1, 146)))
MAX_RADIUS = 2**16


@dataclass(frozen=True)
class RelativeBias:
    """A learned bias on the score of query `i` and key `j`, passed as `bias` to the attention ops.

    The kernels read the tables directly, so no length x length tensor exists. Both tables get gradients, and may be
    float32 when the queries are 16-bit.

    Args:
        by_distance: `[heads or 1, 2r + 1]`, indexed by `clamp(i - j, -r, r) + r`, where `i` and `j` count real
            tokens. The radius `r` is at most 65,536. Default: no distance bias.
        by_gap: `[heads or 1, n]`, indexed by
            `min(floor(ln(max(abs(query_times[i] - key_times[j]), 1)) / 0.301), n - 1)`. Default: no time bias.
        query_times: int64 timestamps for `by_gap`, `[batch, q_length]` or `[tokens]`, in any order and unit (HSTU
            uses seconds). Default: `key_times`, in self-attention only.
        key_times: int64, `[batch, k_length]` or `[tokens]`. Default: `query_times`, in self-attention only.
    """

    by_distance: Tensor | None = None
    by_gap: Tensor | None = None
    query_times: Tensor | None = None
    key_times: Tensor | None = None


@cache
def get_bucket_starts(device: torch.device) -> Tensor:
    """`BUCKET_STARTS` as a tensor. It is cached, because a CUDA graph cannot capture the copy from the host."""
    return torch.tensor(BUCKET_STARTS, device=device)


def compute_gap_buckets(gaps: Tensor, bucket_count: int, starts: Tensor) -> Tensor:
    """Return the exact bucket of each int64 gap, without float64. `starts` is `BUCKET_STARTS` on their device.

    A float32 logarithm finds the nearest bucket start, and an integer comparison the side on which the gap lies.
    """
    nearest = gaps.float().abs_().clamp_(min=1).log_().div_(_BUCKET_WIDTH).round_().long()
    nearest_starts = starts.index_select(0, nearest.flatten()).view_as(nearest)
    # The subtraction also undoes the overflow of abs(-2**63).
    is_below = gaps.abs().sub_(nearest_starts) < 0
    return nearest.sub_(is_below.long()).clamp_(max=bucket_count - 1)


def validate_relative_bias(bias: RelativeBias, q: Tensor, k: Tensor, shared_layout: bool) -> RelativeBias:
    """Return `bias` with contiguous tensors, and with both `query_times` and `key_times` if it has `by_gap`."""
    for name, table in (("by_distance", bias.by_distance), ("by_gap", bias.by_gap)):
        if table is not None:
            check_tensor(name, table, FLOATS, q.device)
            if table.dim() != 2 or table.shape[0] not in (1, q.shape[1]) or table.shape[1] == 0:
                raise ValueError(f"{name} must have shape [{q.shape[1]} heads or 1, entries], not {list(table.shape)}")
    by_distance = None if bias.by_distance is None else bias.by_distance.contiguous()
    if by_distance is not None:
        check_range("the radius of by_distance", by_distance.shape[1] // 2, 0, MAX_RADIUS)
        if by_distance.shape[1] % 2 == 0:
            raise ValueError(f"by_distance must have 2r + 1 entries, for -r to r, not {by_distance.shape[1]}")
    query_times = bias.key_times if bias.query_times is None else bias.query_times
    key_times = query_times if bias.key_times is None else bias.key_times
    if bias.by_gap is None and key_times is None:
        return RelativeBias(by_distance)
    if bias.by_gap is None or query_times is None or key_times is None:
        missing = "by_gap is" if bias.by_gap is None else "query_times and key_times are"
        raise ValueError(f"by_gap and the timestamps need each other, but {missing} None")
    if not shared_layout and (bias.query_times is None or bias.key_times is None):
        missing = "query_times" if bias.query_times is None else "key_times"
        raise ValueError(
            f"{missing} is None, but q and k have their own padding, offsets or lengths, and each needs times"
        )
    for name, times, tensor in (("query_times", query_times, q), ("key_times", key_times, k)):
        check_tensor(
            name,
            times,
            (torch.int64,),
            q.device,
            (tensor.shape[0],) if tensor.dim() == 3 else (tensor.shape[0], tensor.shape[2]),
        )
    return RelativeBias(by_distance, bias.by_gap.contiguous(), query_times.contiguous(), key_times.contiguous())
