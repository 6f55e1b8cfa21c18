"""Naive PyTorch versions of the ops, and the accuracy rule."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
ULPS = 4


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(DEVICE, dtype)


def randint(high, *shape):
    return torch.randint(high, shape).to(DEVICE)


MATRICES = {
    "contiguous": randn,
    "transposed": lambda rows, dim: randn(dim, rows).T,
    "sliced": lambda rows, dim: randn(2 * rows + 1, 2 * dim + 3)[1::2, 3::2],
    "expanded": lambda rows, dim: randn(1, dim).expand(rows, dim),
}


def make_seeded(function):
    def call(*inputs):
        torch.manual_seed(7)
        return function(*inputs)

    return call


def _compute_relative_bias(bias, distances):
    """[batch, heads or 1, q_length, k_length]"""
    total = 0
    if bias.by_distance is not None:
        radius = bias.by_distance.shape[1] // 2
        total = total + bias.by_distance[:, distances.clamp(-radius, radius) + radius].transpose(0, 1)
    if bias.by_gap is not None:
        gaps = bias.query_times[:, :, None] - bias.key_times[:, None, :]
        buckets = (gaps.abs().clamp(min=1).double().log() / 0.301).long().clamp(max=bias.by_gap.shape[1] - 1)
        total = total + bias.by_gap[:, buckets].transpose(0, 1)
    return total


def attention(
    q, k, v, *, causal, padding=None, keep=None, dropout_p=0.0, scale=None, bias=None, window=None, weights="softmax"
):
    batch, heads, length, dim = q.shape
    key_length = k.shape[2]
    padding = q.new_zeros(batch, key_length, dtype=torch.bool) if padding is None else padding
    counts = (~padding).cumsum(1)
    if causal or window or getattr(bias, "by_distance", None) is not None or length == key_length:
        query_padding = padding[:, key_length - length :]
        distances = counts[:, key_length - length :, None] - counts[:, None, :]
    else:
        query_padding = padding.new_zeros(batch, length)
        distances = None
    q = q.masked_fill(query_padding[:, None, :, None], 0)
    k, v = (
        x.masked_fill(padding[:, None, :, None], 0).repeat_interleave(heads // max(x.shape[1], 1), 1) for x in (k, v)
    )
    masked = padding[:, None, :] | query_padding[:, :, None]
    if causal:
        masked = masked | (distances < 0)
    if window:
        masked = masked | (distances.abs() >= window)
    scores = q @ k.mT * (dim**-0.5 if scale is None else scale)
    if bias is not None:
        scores = scores + (bias if torch.is_tensor(bias) else _compute_relative_bias(bias, distances))
    masked = masked[:, None] | (scores == -torch.inf)
    if weights == "silu":
        attention_weights = F.silu(scores.masked_fill(masked, 0))
    else:
        is_fully_masked = masked.all(-1, keepdim=True)
        attention_weights = (
            scores.masked_fill(masked, -torch.inf)
            .masked_fill(is_fully_masked, 0)
            .softmax(-1)
            .masked_fill(is_fully_masked, 0)
        )
    if keep is not None:
        attention_weights = attention_weights * keep / (1 - dropout_p)
    return (attention_weights @ v).masked_fill(query_padding[:, None, :, None], 0)


def packed_attention(q, k, v, offsets, *, keep=None, bias=None, **options):
    """keep: [heads, tokens, tokens]."""
    parts = []
    bounds = offsets.tolist()
    for start, end in pairwise(bounds):
        sequence_keep = None if keep is None else keep[:, start:end, start:end]
        sequence_bias = bias
        if bias is not None and bias.by_gap is not None:
            sequence_bias = replace(
                bias, query_times=bias.query_times[None, start:end], key_times=bias.key_times[None, start:end]
            )
        qkv = (x[start:end].transpose(0, 1)[None] for x in (q, k, v))
        parts.append(attention(*qkv, keep=sequence_keep, bias=sequence_bias, **options)[0].transpose(0, 1))
    return torch.cat(
        [
            *parts,
            sum(x[bounds[-1] :].nan_to_num().sum(1, keepdim=True) * 0 for x in (q, k, v)).expand(-1, q.shape[1], -1),
        ]
    )


def compute_attention_dropout_mask(seed, heads, token_count, dropout_p, key_count=None):
    """[heads, token_count, key_count]: the mask of the first attention call after `torch.manual_seed(seed)`."""
    torch.manual_seed(seed)
    count = heads * (token_count + (key_count or token_count))
    seeds = torch.randint(-(2**31), 2**31 - 1, (count,), dtype=torch.int32, device=DEVICE).long()
    products = (seeds[: heads * token_count].view(heads, -1, 1) | 1) * seeds[heads * token_count :].view(heads, 1, -1)
    return (products + 2**31) % 2**32 >= int(dropout_p * 2**32)


def linear(x, weight, bias=None, *, activation="none"):
    return F.linear(x if activation == "none" else getattr(F, activation)(x), weight, bias)


def add_layer_norm(x, residual, weight=None, bias=None, *, keep=None, dropout_p=0.0, eps=1e-5):
    total = x if keep is None else x * keep / (1 - dropout_p)
    total = total if residual is None else residual + total
    return total, F.layer_norm(total, x.shape[-1:], weight, bias, eps)


def compute_row_dropout_mask(seed, rows, dim, dropout_p):
    """[rows, dim]: the mask of the first `add_layer_norm` after `torch.manual_seed(seed)`."""
    torch.manual_seed(seed)
    seeds = torch.randint(-(2**31), 2**31 - 1, (rows + dim,), dtype=torch.int32, device=DEVICE).long()
    return ((seeds[:rows, None] | 1) * seeds[rows:] + 2**31) % 2**32 >= int(dropout_p * 2**32)


def rotary(q, k, cos, sin):
    """By a rotation matrix for each token."""
    tokens, _, dim = q.shape
    low = torch.arange(dim // 2, device=q.device)
    high = low + (dim + 1) // 2
    rotation = torch.eye(dim, dtype=q.dtype, device=q.device).repeat(tokens, 1, 1)
    cos = cos.to(q.dtype)
    sin = sin.to(q.dtype)
    rotation[:, low, low] = cos
    rotation[:, high, high] = cos
    rotation[:, low, high] = sin
    rotation[:, high, low] = -sin
    return q @ rotation, k @ rotation


def _reduce_losses(losses, is_active, reduction):
    losses = torch.where(is_active, losses, 0)
    return (
        losses if reduction == "none" else losses.sum() / (is_active.sum().clamp(min=1) if reduction == "mean" else 1)
    )


def _prepare_vectors(hidden, table, is_active, normalize):
    hidden = hidden.masked_fill(~is_active[..., None], 0)
    if not normalize:
        return hidden, table
    # Float16 would round F.normalize's eps to 0.
    return (F.normalize(x.to(torch.promote_types(x.dtype, torch.float32)), dim=-1).to(x.dtype) for x in (hidden, table))


def cross_entropy(
    hidden, table, targets, *, bias=None, normalize=False, temperature=1.0, ignore_index=-100, label_smoothing=0.0,
    reduction="mean", exclude_bits=None,
):  # fmt: skip
    is_active = targets != ignore_index
    hidden, table = _prepare_vectors(hidden, table, is_active, normalize)
    scores = hidden @ table.T / temperature
    if exclude_bits is not None:
        items = torch.arange(len(table), device=table.device)
        excluded = (exclude_bits[..., items // 32] >> items % 32) & 1 == 1
        scores = scores.masked_fill(excluded & (items != torch.where(is_active, targets, 0)[..., None]), -torch.inf)
    scores = (scores if bias is None else scores + bias).reshape(-1, len(table))
    losses = F.cross_entropy(
        scores, targets.reshape(-1).long(), ignore_index=ignore_index, label_smoothing=label_smoothing, reduction="none"
    )
    return _reduce_losses(losses.view(targets.shape), is_active, reduction)


def _score_candidates(
    hidden, table, targets, negatives, *, normalize=False, temperature=1.0, ignore_index=-100, by_lookup=False
):
    """Returns the scores and ids of each row's target and negatives, and the active rows. Padding scores -inf."""
    is_active = targets != ignore_index
    hidden, table = _prepare_vectors(hidden, table, is_active, normalize)
    ids = torch.cat([targets[..., None], negatives.expand(*targets.shape, -1)], -1).long()
    is_padding = (ids == ignore_index) & is_active[..., None]
    ids = ids.masked_fill(is_padding | ~is_active[..., None], 0)
    if by_lookup:
        scores = (F.embedding(ids, table) * hidden[..., None, :]).sum(-1)
    else:
        scores = (hidden @ table.T).gather(-1, ids)
    return (scores / temperature).masked_fill(is_padding, -torch.inf), ids, is_active


def sampled_bce(hidden, table, targets, negatives, *, positive_weight=1.0, reduction="mean", **options):
    scores, _, is_active = _score_candidates(hidden, table, targets, negatives, **options)
    losses = -positive_weight * F.logsigmoid(scores[..., 0]) - F.logsigmoid(-scores[..., 1:]).sum(-1)
    return _reduce_losses(losses, is_active, reduction)


def sampled_softmax(hidden, table, targets, negatives, *, log_q=None, reduction="mean", **options):
    scores, ids, is_active = _score_candidates(hidden, table, targets, negatives, **options)
    scores = scores if log_q is None else scores - log_q.to(scores.dtype)[ids]
    hits = ids == ids[..., :1]
    hits[..., 0] = False
    return _reduce_losses(-scores.masked_fill(hits, -torch.inf).log_softmax(-1)[..., 0], is_active, reduction)


def compute_item_scores(hidden, table, bias=None, exclude=None, allow=None, boost=None):
    scores = hidden.double() @ table.double().T + (0 if bias is None else bias.double())
    for user, column in [] if boost is None else (boost[0] >= 0).nonzero():
        scores[user, boost[0][user, column]] += boost[1][user, column]
    for user, items in enumerate([] if exclude is None else exclude):
        scores[user, items[items >= 0].long()] = -torch.inf
    return scores if allow is None else scores.masked_fill(~allow, -torch.inf)


def top_k(scores, k):
    scores = F.pad(torch.where(scores.isnan(), -torch.inf, scores), (0, k), value=-torch.inf)
    best, items = (x[:, :k] for x in scores.sort(descending=True, stable=True))
    return best, items.masked_fill(best == -torch.inf, -1)


def ranks(scores, targets, miss):
    target_scores = scores.gather(1, targets[:, None].long())
    return torch.where(target_scores[:, 0] > -torch.inf, (~(scores < target_scores)).sum(1), miss)


def compute_output_and_grads(function, inputs, grad=None):
    """The output and each input's gradient. The inputs keep their strides, and must not be modified."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    before = [x.clone() for x in inputs]
    out = function(*leaves)
    grads = torch.autograd.grad(out, leaves, torch.ones_like(out) if grad is None else grad.to(out.dtype))
    torch.testing.assert_close(list(inputs), before, rtol=0, atol=0, equal_nan=True)
    return out.detach(), *grads


def assert_accurate(op, oracle, inputs, *, grad=None, floor=0.0, extra_baselines=()):
    """The error of `op` against float64 is at most twice that of `oracle` in the same dtype, plus a few ulps.

    The ulps are of the largest expected value, or of `floor` where terms of that size cancel. `extra_baselines` are
    equivalent oracles that sum in other orders: the largest of their errors counts.
    """
    if grad is None:
        with torch.no_grad():
            grad = randn(*oracle(*inputs).shape, dtype=inputs[0].dtype)
    expected_results = compute_output_and_grads(oracle, [x.double() for x in inputs], grad)
    baseline_results = map(
        torch.stack, zip(*(compute_output_and_grads(x, inputs, grad) for x in (oracle, *extra_baselines)), strict=True)
    )
    actual_results = compute_output_and_grads(op, inputs, grad)
    assert [x.dtype for x in actual_results[1:]] == [x.dtype for x in inputs]
    precision = torch.finfo(inputs[0].dtype)
    for index, (actual, baseline, expected) in enumerate(
        zip(actual_results, baseline_results, expected_results, strict=True)
    ):
        assert actual.shape == expected.shape
        if expected.numel():
            error = (actual - expected).abs().max()
            baseline_error = (baseline - expected).abs().nan_to_num(0, 0, 0).max()
            tolerance = 2 * baseline_error + ULPS * precision.eps * max(expected.abs().max(), floor, precision.tiny)
            assert error <= tolerance, f"result {index} is off by {error:.3g}; native PyTorch by {baseline_error:.3g}"
