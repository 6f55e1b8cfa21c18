"""Queries and keys with their own padding or packing, candidates, and values of another head size."""

from functools import partial

import oracles
import pytest
import torch
from attention_oracles import attend_packed, attend_real_tokens
from oracles import DEVICE, assert_accurate, compute_output_and_grads, make_seeded, randint, randn
from test_attention import check_padded, make_offsets
from torch.testing import assert_close

from seqrec.kernels import RelativeBias, flash_bidirectional_attn, flash_causal_attn, flash_packed_attn, use_backend

pytestmark = pytest.mark.usefixtures("poisoned_buffers")


def make_right_padding(lengths, width):
    return torch.arange(width, device=DEVICE) >= torch.tensor(lengths, device=DEVICE)[:, None]


def make_tokens(padding, batch, length):
    """Peaked, with NaN at padding."""
    tokens = randn(batch, 1, length, 16, scale=2)
    return tokens if padding is None else tokens.masked_fill(padding[:, None, :, None], torch.nan)


@pytest.mark.parametrize("length", [37, 38], ids=["equal lengths", "other lengths"])
def test_cross_attention_keeps_every_query(length, backend):
    padding = make_right_padding([37, 5, 0], 37)
    masks = {"key_padding_mask": padding, "query_padding_mask": None}
    inputs = [make_tokens(None, 3, length), make_tokens(padding, 3, 37), make_tokens(padding, 3, 37)]
    assert_accurate(
        partial(flash_bidirectional_attn, **masks), partial(attend_real_tokens, causal=False, **masks), inputs
    )


def test_single_query_attends_to_right_padded_cache(backend):
    padding = make_right_padding([70, 5, 1], 70)
    masks = {"key_padding_mask": padding, "query_padding_mask": None}
    inputs = [make_tokens(None, 3, 1), make_tokens(padding, 3, 70), make_tokens(padding, 3, 70)]
    assert_accurate(partial(flash_causal_attn, **masks), partial(attend_real_tokens, causal=False, **masks), inputs)


@pytest.mark.parametrize(
    "causal, padded_sides", [(True, "both"), (True, "queries"), (True, "keys"), (False, "both")], ids=str
)
def test_real_queries_align_with_last_real_keys(causal, padded_sides, backend):
    """The last row has more real queries than real keys."""
    query_padding = None if padded_sides == "keys" else torch.rand(2, 75, device=DEVICE) < 0.1
    key_padding = None if padded_sides == "queries" else make_right_padding([75, 3], 75)
    options = {"key_padding_mask": key_padding, "query_padding_mask": query_padding, "window": 40}
    attend = flash_causal_attn if causal else flash_bidirectional_attn
    assert_accurate(
        lambda q, k, v, table: attend(q, k, v, bias=RelativeBias(table), **options),
        lambda q, k, v, table: attend_real_tokens(q, k, v, by_distance=table, causal=causal, **options),
        [*(make_tokens(padding, 2, 75) for padding in (query_padding, key_padding, key_padding)), randn(1, 21)],
    )


@pytest.mark.parametrize(
    "query_padding, error, message",
    [
        ("keys", ValueError, r"query_padding_mask=None .* or a bool tensor of shape \[2, 3\]"),
        ("queries", ValueError, "not 'queries'"),
        (make_right_padding([1, 2], 5), ValueError, "query_padding_mask must have shape"),
        (randn(2, 3), TypeError, "query_padding_mask must have dtype"),
    ],
)
def test_query_padding_mask_rejects_invalid_values(query_padding, error, message):
    keys = randn(2, 1, 5, 8)
    masks = {"key_padding_mask": make_right_padding([5, 2], 5), "query_padding_mask": query_padding}
    with pytest.raises(error, match=message):
        flash_causal_attn(randn(2, 1, 3, 8), keys, keys, **masks)


@pytest.mark.parametrize("head_dim, value_dim", [(16, 40), (50, 16), (128, 256)])
def test_values_may_have_another_head_size(head_dim, value_dim, dtype):
    inputs = [randn(2, 19, 1, dim, dtype=dtype, scale=1.5).transpose(1, 2) for dim in (head_dim, head_dim, value_dim)]
    check_padded(inputs, causal=True, padding=make_right_padding([19, 7], 19))


# (query lengths, key lengths or None, candidate counts or None, options)
PACKINGS = {
    "decoding": ([1, 1, 1, 1], [70, 1, 0, 33], None, {}),
    "cache": ([40, 0, 5, 3], [75, 9, 2, 3], None, {"window": 20}),
    "cross-attention": ([9, 30], [35, 4], None, {"causal": False}),
    "candidates": ([5, 0, 90, 4, 3], None, [2, 0, 37, 4, 0], {"weights": "silu"}),
    "candidates in a window": ([41, 6], None, [9, 1], {"window": 7}),
    "candidates with a cache": ([7, 5, 4], [77, 9, 2], [7, 2, 3], {}),
}


def assert_packing_accurate(lengths, key_lengths, counts, options, dtype):
    """With both bias tables, dropout, a shared key head, wider values, and NaN in the rows past the last sequence."""
    token_count = sum(lengths) + 3
    key_count = sum(key_lengths or lengths) + 3
    options = {"causal": True, "dropout_p": 0.2, "offsets": make_offsets(lengths)} | options
    if key_lengths is not None:
        options["key_offsets"] = make_offsets(key_lengths, torch.int32)
    if counts is not None:
        options["candidate_counts"] = torch.tensor(counts, device=DEVICE)
    times = (randint(10**4, token_count), randint(10**4, key_count))
    keep = oracles.compute_attention_dropout_mask(7, 2, token_count, 0.2, key_count)
    shapes = ((token_count, 2, 16), (key_count, 1, 16), (key_count, 1, 24))
    inputs = [randn(*shape, dtype=dtype, scale=1.5) for shape in shapes]
    for tensor in inputs:
        tensor[-3:] = torch.nan
    assert_accurate(
        make_seeded(lambda q, k, v, *tables: flash_packed_attn(q, k, v, bias=RelativeBias(*tables, *times), **options)),
        lambda q, k, v, *tables: attend_packed(q, k, v, bias=RelativeBias(*tables, *times), keep=keep, **options),
        [*inputs, randn(2, 31, dtype=dtype), randn(1, 33, dtype=dtype)],
    )


@pytest.mark.parametrize("name", PACKINGS)
def test_packed_attention_matches_separate_passes(name, backend):
    assert_packing_accurate(*PACKINGS[name], torch.float32)


@pytest.mark.parametrize("name", PACKINGS)
def test_packed_attention_matches_separate_passes_in_bfloat16(name, simulated):
    with use_backend("triton"):
        assert_packing_accurate(*PACKINGS[name], torch.bfloat16)


def attend_with_cache(q, k, v, offsets, key_offsets, counts):
    return flash_packed_attn(q, k, v, offsets, causal=True, key_offsets=key_offsets, candidate_counts=counts)


def make_cache_inputs(size):
    tokens = [randn(size + 3, 2, 8), randn(2 * size + 6, 2, 8), randn(2 * size + 6, 2, 12)]
    return tokens, [make_offsets([3, size]), make_offsets([6, 2 * size]), torch.tensor([2, 3], device=DEVICE)]


def test_cache_and_candidates_keep_nan_within_sequence(backend):
    tokens, packing = make_cache_inputs(4)
    expected = compute_output_and_grads(lambda *tokens: attend_with_cache(*tokens, *packing), tokens)
    for tensor in tokens:
        tensor[0] = torch.nan
    actual = compute_output_and_grads(lambda *tokens: attend_with_cache(*tokens, *packing), tokens)
    for result, clean_result, start in zip(actual, expected, (3, 3, 6, 6), strict=True):
        assert_close(result[start:], clean_result[start:])


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a device-side assertion would end the process's GPU context")
@pytest.mark.parametrize(
    "name, values, message",
    [
        ("key_offsets", [0, 5, 99], "key_offsets must start at 0"),
        ("key_offsets", [0, 5, 4], "key_offsets must start at 0"),
        ("key_offsets", [0, 5], "key_offsets must have shape"),
        ("candidate_counts", [4, 0], "candidate_counts must be from 0"),
        ("candidate_counts", [0, -1], "candidate_counts must be from 0"),
        ("candidate_counts", [1], "candidate_counts must have shape"),
    ],
)
def test_packed_attention_rejects_invalid_cache_and_candidates(name, values, message, backend):
    tokens = randn(7, 1, 8)
    with pytest.raises(ValueError, match=message):
        flash_packed_attn(tokens, tokens, tokens, make_offsets([3, 4]), causal=True, **{name: torch.tensor(values)})


def test_packed_attention_rejects_inconsistent_options():
    tokens = randn(7, 1, 8)
    offsets = make_offsets([3, 4])
    attend = partial(flash_packed_attn, tokens, tokens, offsets=offsets, causal=False)
    with pytest.raises(ValueError, match="requires causal=True"):
        attend(tokens, candidate_counts=offsets[1:])
    with pytest.raises(ValueError, match="key_times is None"):
        attend(tokens, key_offsets=offsets, bias=RelativeBias(None, randn(1, 4), randint(9, 7)))
    with pytest.raises(ValueError, match="v must have shape"):
        attend(tokens[:5])
    with pytest.raises(ValueError, match="head size of v must be from 1 to 256"):
        attend(randn(7, 1, 257))
