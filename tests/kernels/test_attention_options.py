"""Biases, SiLU, windows, other lengths and fewer key heads."""

import math
from decimal import Decimal
from functools import partial

import oracles
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import DEVICE, assert_accurate, compute_output_and_grads, make_seeded, randint, randn
from test_attention import attend_padded, both_directions, check_packed, check_padded, make_offsets, make_qkv
from torch.testing import assert_close

from seqrec.kernels import RelativeBias, flash_causal_attn, flash_packed_attn

pytestmark = pytest.mark.usefixtures("poisoned_buffers")
both_weights = pytest.mark.parametrize("weights", ["softmax", "silu"])


def make_timestamps(*shape):
    """In seconds, with ties, bursts and long pauses."""
    return 1_700_000_000 + (torch.rand(shape, device=DEVICE) * 16 - 2).exp().long().cumsum(-1)


def bind_relative_bias(function, query_times, key_times, **options):
    return lambda q, k, v, by_distance, by_gap: function(
        q, k, v, bias=RelativeBias(by_distance, by_gap, query_times, key_times), **options
    )


def bind_dense_bias(function, **options):
    return lambda q, k, v, bias: function(q, k, v, bias=bias, **options)


@both_directions
@both_weights
def test_relative_bias_on_packed_input(causal, weights, dtype):
    times = make_timestamps(190)
    options = {"offsets": make_offsets([3, 0, 140, 1, 40]), "causal": causal, "weights": weights}
    functions = (
        bind_relative_bias(f, times + 7, times, **options) for f in (flash_packed_attn, oracles.packed_attention)
    )
    tables = [randn(2, 101, dtype=dtype), randn(1, 45, dtype=dtype)]
    assert_accurate(*functions, [*make_qkv(190, 2, 16, dtype=dtype, scale=1.5), *tables])


@both_directions
@pytest.mark.parametrize("radius, buckets", [(0, 1), (200, 200)])
def test_relative_bias_counts_real_tokens_and_accepts_unsorted_times(causal, radius, buckets, backend):
    padding = torch.rand(3, 70, device=DEVICE) < 0.3
    times = randint(2**62, 2, 3, 70) >> randint(62, 2, 3, 70)
    functions = (
        bind_relative_bias(f, *times, causal=causal, padding=padding) for f in (attend_padded, oracles.attention)
    )
    # A table of one entry shifts all scores alike, so its gradient is a sum that cancels.
    floor = 0 if radius else 100
    assert_accurate(*functions, [*make_qkv(3, 2, 70, 16), randn(1, 2 * radius + 1), randn(2, buckets)], floor=floor)


def test_gap_buckets_are_exact_at_boundaries(backend):
    """With SiLU, no scores and values of 1, the output is the SiLU of the entry read."""
    starts = [math.ceil((Decimal("0.301") * bucket).exp()) for bucket in range(146)]
    sizes = [*range(40), *(start + step for start in starts for step in (-1, 0)), 2**63 - 1]
    gaps = torch.tensor([*sizes, *(-size for size in sizes), -(2**63)], device=DEVICE)
    table = 20 + torch.arange(150.0, device=DEVICE)[None]
    zeros = torch.zeros(len(gaps), 1, 1, 16, device=DEVICE)
    bias = RelativeBias(None, table, gaps[:, None], 0 * gaps[:, None])
    buckets = flash_causal_attn(zeros, zeros, zeros + 1, bias=bias, weights="silu")[:, 0, 0, 0].round() - 20
    assert buckets.tolist() == [int(Decimal(max(abs(gap), 1)).ln() / Decimal("0.301")) for gap in gaps.tolist()]


@both_weights
@pytest.mark.parametrize("shape", [(2, 2, 75, 75), (75, 75), (2, 1, 1, 75)], ids=str)
def test_dense_bias_handles_fully_masked_rows(shape, weights, dtype):
    padding = torch.rand(2, 75, device=DEVICE) < 0.2
    bias = randn(*shape, dtype=dtype, scale=2)
    bias[torch.rand(shape, device=DEVICE) < 0.3] = -torch.inf
    bias[..., :9] = -torch.inf
    functions = [
        bind_dense_bias(f, causal=True, padding=padding, weights=weights) for f in (attend_padded, oracles.attention)
    ]
    inputs = [*make_qkv(2, 2, 75, 16, dtype=dtype), bias]
    assert_accurate(*functions, inputs)
    assert not functions[0](*inputs)[:, :, :9].any()


def test_dense_bias_may_hold_nan_at_padding(backend):
    padding = torch.arange(40, device=DEVICE) >= randint(40, 4, 1)
    (*inputs, bias) = [*make_qkv(4, 1, 40, 16), randn(4, 1, 40, 40)]
    poisoned = bias.masked_fill((padding[:, None] | padding[:, :, None])[:, None], torch.nan)
    attend = bind_dense_bias(attend_padded, causal=False, padding=padding)
    assert_close(*(compute_output_and_grads(attend, [*inputs, x]) for x in (poisoned, bias)))


@both_directions
@pytest.mark.parametrize("window", [1, 20, 150, 2**40])
def test_window_matches_oracle(causal, window, backend):
    inputs = make_qkv(330, 1, 16, dtype=torch.float16)
    check_packed(inputs, make_offsets([300, 7, 23]), causal=causal, window=window, floor=window == 1)


def test_window_skips_keys_outside_it(backend):
    q, k, v = make_qkv(1, 1, 600, 16, dtype=torch.float16)
    expected = flash_causal_attn(q, k, v, window=30)
    v[:, :, :100] = torch.nan
    assert torch.equal(flash_causal_attn(q, k, v, window=30)[:, :, 300:], expected[:, :, 300:])


@both_directions
@pytest.mark.parametrize("length", [1, 70])
def test_shorter_queries_align_with_last_keys(causal, length, dtype):
    padding = torch.rand(4, 150, device=DEVICE) < 0.3
    times = make_timestamps(4, 150)
    padding[0] = False
    padding[1] = True
    padding[2, :-1] = True
    options = {"causal": causal, "padding": padding, "window": 100}
    functions = (
        bind_relative_bias(f, times[:, -length:], times, **options) for f in (attend_padded, oracles.attention)
    )
    shapes = [(4, 2, length, 16), (4, 2, 150, 16), (4, 2, 150, 16), (1, 61), (2, 50)]
    assert_accurate(*functions, [randn(*shape, dtype=dtype) for shape in shapes])


@pytest.mark.parametrize("length, key_length", [(90, 20), (20, 90), (5, 0), (0, 5)])
def test_cross_attention_masks_only_keys(length, key_length, backend):
    padding = torch.rand(3, key_length, device=DEVICE) < 0.3
    padding[1] = True
    check_padded([randn(3, 2, size, 8) for size in (length, key_length, key_length)], causal=False, padding=padding)


@both_weights
def test_fewer_key_heads_with_dropout(weights, dtype):
    keep = (
        oracles.compute_attention_dropout_mask(7, 4, 2 * 40, 0.25, 2 * 70)
        .view(4, 2, 40, 2, 70)
        .diagonal(0, 1, 3)
        .permute(3, 0, 1, 2)
    )
    options = {"causal": True, "dropout_p": 0.25, "weights": weights}
    inputs = [randn(2, heads, length, 16, dtype=dtype) for heads, length in ((4, 40), (2, 70), (2, 70))]
    assert_accurate(
        make_seeded(partial(attend_padded, **options)), partial(oracles.attention, keep=keep, **options), inputs
    )


def test_scale_tensor_gets_gradient(backend):
    padding = torch.rand(2, 30, device=DEVICE) < 0.3
    inputs = [x.masked_fill(padding[:, None, :, None], torch.nan) for x in make_qkv(2, 2, 30, 16)]
    functions = (
        lambda *x, f=f: f(*x[:3], scale=x[3], causal=True, padding=padding) for f in (attend_padded, oracles.attention)
    )
    assert_accurate(*functions, [*inputs, randn().abs()], floor=100)


@pytest.mark.parametrize("input_index", [3, 4], ids=["by_distance", "by_gap"])
def test_relative_bias_computes_single_table_gradient(input_index, backend):
    times = make_timestamps(2, 40)
    inputs = [*make_qkv(2, 2, 40, 16), randn(2, 21), randn(2, 30)]
    attend = bind_relative_bias(flash_causal_attn, times, None)
    expected = compute_output_and_grads(attend, inputs)[1 + input_index]
    inputs[input_index].requires_grad_()
    attend(*inputs).sum().backward()
    assert_close(inputs[input_index].grad, expected, rtol=0, atol=0)


def test_fallback_pass_counts_table_gradients_once(backend):
    """One sequence's scores are huge, which sends its tile to the fallback pass."""
    inputs = [*make_qkv(50, 1, 16, dtype=torch.float16), randn(1, 41), randn(1, 40)]
    times = make_timestamps(50)
    inputs[0][20] = 100
    inputs[1][20] = 100
    options = {"offsets": make_offsets([20, 1, 29]), "causal": True}
    implementation, oracle = (
        bind_relative_bias(f, times, times, **options) for f in (flash_packed_attn, oracles.packed_attention)
    )
    actual = compute_output_and_grads(implementation, inputs)
    expected = compute_output_and_grads(oracle, [x.double() for x in inputs])
    assert_close([x.double() for x in actual[4:]], list(expected[4:]), rtol=0, atol=0.02)


@settings(max_examples=25)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(1, 2), st.integers(1, 70), st.integers(0, 40)),
    padding_fraction=st.sampled_from([None, 0.2, 0.9]),
    causal=st.booleans(),
    window=st.none() | st.integers(1, 80),
    weights=st.sampled_from(["softmax", "silu"]),
    dense=st.booleans(),
)
def test_attention_matches_oracle_for_random_options(backend, sizes, padding_fraction, causal, window, weights, dense):
    torch.manual_seed(sum(sizes))
    batch, key_heads, group, length, prefix_length = sizes
    heads = key_heads * group
    key_length = length + prefix_length
    padding = None if padding_fraction is None else torch.rand(batch, key_length, device=DEVICE) < padding_fraction
    options = {"causal": causal, "padding": padding, "window": window, "weights": weights}
    times = make_timestamps(batch, key_length)
    inputs = [randn(batch, heads, length, 8), *(randn(batch, key_heads, key_length, 8) for _ in range(2))]
    if dense:
        bind = partial(bind_dense_bias, **options)
        biases = [randn(key_length, length, heads).permute(2, 1, 0)]
    else:
        bind = partial(bind_relative_bias, query_times=times[:, prefix_length:], key_times=times, **options)
        biases = [randn(heads, 19), randn(1, 40)]
    assert_accurate(bind(attend_padded), bind(oracles.attention), [*inputs, *biases], floor=16)
