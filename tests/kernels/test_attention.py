from functools import partial

import oracles
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import DEVICE, assert_accurate, compute_output_and_grads, make_seeded, randn

from seqrec.kernels import compute_token_bounds, flash_bidirectional_attn, flash_causal_attn, flash_packed_attn, unpack
from seqrec.kernels.common.dropout import compute_keep_mask, draw_dropout_seeds, dropout

pytestmark = pytest.mark.usefixtures("poisoned_buffers")
both_directions = pytest.mark.parametrize("causal", [True, False], ids=["causal", "bidirectional"])


def attend_padded(q, k, v, *, causal, padding=None, **options):
    """With two lengths, it passes the query padding that `oracles.attention` assumes."""
    if padding is not None and q.shape[2] != k.shape[2]:
        uses_positions = (
            causal or options.get("window") or getattr(options.get("bias"), "by_distance", None) is not None
        )
        options["query_padding_mask"] = padding[:, k.shape[2] - q.shape[2] :] if uses_positions else None
    return (flash_causal_attn if causal else flash_bidirectional_attn)(q, k, v, key_padding_mask=padding, **options)


def make_qkv(*shape, dtype=torch.float32, scale=1.0):
    return [randn(*shape, dtype=dtype, scale=size) for size in (scale, scale, 1.0)]


def make_offsets(lengths, dtype=torch.int64):
    return torch.tensor([0, *lengths], device=DEVICE).cumsum(0).to(dtype)


def check_padded(inputs, *, grad=None, floor=0.0, **options):
    assert_accurate(
        partial(attend_padded, **options), partial(oracles.attention, **options), inputs, grad=grad, floor=floor
    )


def check_packed(inputs, offsets, *, floor=0.0, **options):
    implementation, oracle = (
        partial(f, offsets=offsets, **options) for f in (flash_packed_attn, oracles.packed_attention)
    )
    assert_accurate(implementation, oracle, inputs, floor=floor)


@both_directions
@pytest.mark.parametrize("input_scale", [0.3, 3.0], ids=["flat", "peaked"])
def test_attention_matches_oracle_on_full_rows(causal, input_scale, dtype):
    check_padded(make_qkv(2, 2, 150, 32, dtype=dtype, scale=input_scale), causal=causal)


@both_directions
def test_padding_anywhere_holds_nan_and_gives_zero(causal, dtype):
    padding = torch.rand(5, 170, device=DEVICE) < 0.3
    padding[0] = False
    padding[1] = True
    padding[2] = True
    padding[3] = True
    padding[2, :21] = False
    padding[3, -1:] = False
    *inputs, grad = (
        randn(5, 2, 170, 16, dtype=dtype).masked_fill(padding[:, None, :, None], torch.nan) for _ in range(4)
    )
    check_padded(inputs, causal=causal, padding=padding, grad=grad)
    for result in compute_output_and_grads(partial(attend_padded, causal=causal, padding=padding), inputs, grad):
        assert not result.transpose(1, 2)[padding].any()


@both_directions
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_packed_attention_handles_empty_sequences_and_padding_rows(causal, index_dtype, dtype):
    offsets = make_offsets([0, 3, 1, 0, 0, 200, 7, 64, 2, 0], index_dtype)
    inputs = make_qkv(277 + 70, 2, 16, dtype=dtype, scale=1.5)
    for x in inputs:
        x[277:] = torch.nan
    check_packed(inputs, offsets, causal=causal)


@pytest.mark.parametrize("head_dim", [1, 8, 50, 64, 96, 128, 256])
def test_head_sizes(head_dim, dtype):
    check_packed(make_qkv(75, 1, head_dim, dtype=dtype), make_offsets([70, 5]), causal=True)


@both_directions
def test_packed_attention_takes_precomputed_token_bounds(causal, backend):
    inputs = make_qkv(150, 2, 16)
    offsets = make_offsets([0, 70, 1, 0, 66])
    bounds = compute_token_bounds(offsets, 150)
    assert bounds.T.tolist() == [[0, 70]] * 70 + [[70, 71]] + [[71, 137]] * 66 + [[0, 0]] * 13
    attend = partial(flash_packed_attn, offsets=offsets, causal=causal)
    actual, expected = (compute_output_and_grads(partial(attend, token_bounds=x), inputs) for x in (bounds, None))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@both_directions
@pytest.mark.parametrize("length", [31, 33, 63, 64, 65, 127, 129])
def test_attention_handles_lengths_near_tile_sizes(causal, length, backend):
    check_padded(make_qkv(2, 1, length, 16, dtype=torch.float16), causal=causal)


def test_attention_handles_length_above_512(backend):
    check_padded(make_qkv(1, 1, 513, 32, dtype=torch.float16, scale=2), causal=True)


@both_directions
def test_attention_returns_values_at_length_one(causal, backend):
    inputs = make_qkv(3, 2, 1, 8)
    out, dq, dk, dv = compute_output_and_grads(partial(attend_padded, causal=causal), inputs)
    torch.testing.assert_close([out, dq, dk, dv], [inputs[2], 0 * dq, 0 * dk, torch.ones_like(dv)])


@pytest.mark.parametrize("shape", [(0, 2, 5, 8), (2, 0, 5, 8), (2, 2, 0, 8)])
def test_attention_handles_empty_input(shape, backend):
    results = compute_output_and_grads(partial(flash_causal_attn, dropout_p=0.1), make_qkv(*shape))
    assert [x.shape for x in results] == [shape] * 4


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_packed_attention_returns_zero_without_real_tokens(lengths, backend):
    results = compute_output_and_grads(
        partial(flash_packed_attn, offsets=make_offsets(lengths), causal=True), make_qkv(9, 2, 8)
    )
    assert not any(x.any() for x in results)


@pytest.mark.parametrize("scale", [0.0, -0.5, 1.0])
def test_attention_accepts_scale_of_any_sign(scale, backend):
    check_padded(make_qkv(2, 1, 40, 16), causal=True, scale=scale)


def test_attention_handles_scores_of_ten_thousand(backend):
    check_padded(make_qkv(2, 1, 70, 16, scale=60), causal=True, floor=1e3)


@pytest.mark.parametrize("size", [30, 3e4], ids=["scores of 1e3", "scores of 1e9"])
def test_attention_handles_huge_and_ordinary_scores_in_one_tile(size, dtype):
    """Every weight but one is 0, so the result is exact."""
    offsets = make_offsets([20, 50, 30])
    (q, k, v) = make_qkv(100, 1, 16, dtype=dtype)
    q[20:70], k[20:70] = (size * x[20:70].clamp(-2, 2) for x in (q, k))
    implementation, oracle = (
        partial(f, offsets=offsets, causal=False) for f in (flash_packed_attn, oracles.packed_attention)
    )
    grad = randn(100, 1, 16, dtype=dtype)
    actual = compute_output_and_grads(implementation, [q, k, v], grad)
    expected = compute_output_and_grads(oracle, [x.double() for x in (q, k, v)], grad)
    assert all(x.isfinite().all() for x in actual)
    for index in (0, 3):
        tolerance = max(1e-4, 4 * torch.finfo(dtype).eps)
        torch.testing.assert_close(actual[index].double(), expected[index], rtol=tolerance, atol=tolerance)


@both_directions
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("poisoned", range(4), ids=["q", "k", "v", "grad"])
def test_attention_nan_stays_within_sequence(causal, poison, poisoned, dtype):
    tensors = [randn(8, 1, 5, 16, dtype=dtype) for _ in range(4)]
    other_indices = [0, 1, 2, 4, 5, 6, 7]
    clean = compute_output_and_grads(partial(attend_padded, causal=causal), tensors[:3], tensors[3])
    tensors[poisoned][3, 0, 2, 7] = poison
    actual = compute_output_and_grads(partial(attend_padded, causal=causal), tensors[:3], tensors[3])
    tolerance = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(
        [x[other_indices] for x in actual], [x[other_indices] for x in clean], rtol=tolerance, atol=tolerance
    )
    assert not all(x[3].isfinite().all() for x in actual)


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_attention_nan_stays_within_sequence_with_dropout(layout, backend):
    lengths = torch.tensor([150, 3, 0, 90, 1], device=DEVICE)
    padding = torch.arange(150, device=DEVICE) >= lengths[:, None]
    offsets = make_offsets(lengths)

    @make_seeded
    def attend(*tokens):
        if layout == "packed":
            return flash_packed_attn(*tokens, offsets, causal=True, dropout_p=0.2)
        padded = (unpack(x, padding).transpose(1, 2) for x in tokens)
        return flash_causal_attn(*padded, key_padding_mask=padding, dropout_p=0.2).transpose(1, 2)[~padding]

    inputs = make_qkv(244, 2, 16)
    other_indices = [*range(150), *range(153, 244)]
    clean = compute_output_and_grads(attend, inputs)
    for x in inputs:
        x[151] = torch.nan
    torch.testing.assert_close(
        [x[other_indices] for x in compute_output_and_grads(attend, inputs)], [x[other_indices] for x in clean]
    )


LAYOUTS = {
    "contiguous": lambda b, h, n, d: randn(b, h, n, d),
    "fused": lambda b, h, n, d: randn(b, n, 3, h, d)[:, :, 1].transpose(1, 2),
    "sequence first": lambda b, h, n, d: randn(n, b, h, d).permute(1, 2, 0, 3),
    "dim first": lambda b, h, n, d: randn(b, h, d, n).mT,
    "shared by heads": lambda b, h, n, d: randn(b, 1, n, d).expand(b, h, n, d),
    "every other": lambda b, h, n, d: randn(b, h, n, 2 * d + 1)[..., 1::2],
    "constant": lambda b, h, n, d: randn().expand(b, h, n, d),
}


@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(1, 70), st.integers(2, 40)),
    layouts=st.lists(st.sampled_from(sorted(LAYOUTS)), min_size=4, max_size=4),
    padding_fraction=st.sampled_from([None, 0.1, 0.5, 0.95]),
    causal=st.booleans(),
)
def test_attention_matches_oracle_for_random_shapes_strides_and_masks(
    backend, shape, layouts, padding_fraction, causal
):
    torch.manual_seed(sum(shape))
    *inputs, grad = (LAYOUTS[name](*shape) for name in layouts)
    padding = None if padding_fraction is None else (torch.rand(shape[2], shape[0], device=DEVICE) < padding_fraction).T
    check_padded(inputs, causal=causal, padding=padding, grad=grad, floor=shape[3])


@settings(max_examples=10)
@given(lengths=st.lists(st.integers(0, 50), max_size=8), padding_rows=st.integers(0, 40), causal=st.booleans())
def test_packed_attention_matches_oracle_for_random_offsets(backend, lengths, padding_rows, causal):
    torch.manual_seed(padding_rows)
    inputs = randn(sum(lengths) + padding_rows, 3, 1, 8).unbind(1)
    check_packed(inputs, make_offsets(lengths).repeat_interleave(2)[::2], causal=causal, floor=8)


@pytest.mark.parametrize("input_index", [0, 1, 2], ids=["q", "k", "v"])
def test_attention_computes_single_gradient(input_index, backend):
    inputs = make_qkv(2, 2, 40, 8)
    expected = compute_output_and_grads(flash_causal_attn, inputs)[1 + input_index]
    inputs[input_index].requires_grad_()
    flash_causal_attn(*inputs).sum().backward()
    torch.testing.assert_close(inputs[input_index].grad, expected)


@both_directions
def test_dropout_on_packed_input(causal, dtype):
    options = {"offsets": make_offsets([5, 150, 20]), "causal": causal, "dropout_p": 0.3}
    oracle = partial(oracles.packed_attention, keep=oracles.compute_attention_dropout_mask(7, 2, 180, 0.3), **options)
    assert_accurate(make_seeded(partial(flash_packed_attn, **options)), oracle, make_qkv(180, 2, 16, dtype=dtype))


@both_directions
def test_dropout_on_padded_input(causal, backend):
    padding = torch.rand(3, 90, device=DEVICE) < 0.2
    token_indices = ((~padding).flatten().cumsum(0) - 1).view(3, 90)
    keep = oracles.compute_attention_dropout_mask(7, 2, 270, 0.2)[
        :, token_indices[:, :, None], token_indices[:, None, :]
    ].transpose(0, 1)
    options = {"padding": padding, "causal": causal, "dropout_p": 0.2}
    assert_accurate(
        make_seeded(partial(attend_padded, **options)),
        partial(oracles.attention, keep=keep, **options),
        make_qkv(3, 2, 90, 16),
    )


def test_dropout_masks_differ_between_heads_rows_and_calls(backend):
    q = torch.zeros(2, 2, 64, 64, device=DEVICE)
    v = torch.eye(64, device=DEVICE).expand(2, 2, 64, 64)
    masks = torch.stack([flash_bidirectional_attn(q, q, v, dropout_p=0.25) > 0 for _ in range(2)])
    assert len(masks.view(-1, 64).unique(dim=0)) == 2 * 2 * 2 * 64
    assert masks.float().mean().item() == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize("probability", [0.01, 0.2, 0.5])
def test_dropout_decisions_are_uncorrelated(probability):
    size = 1024
    mask = compute_keep_mask(*draw_dropout_seeds((2, size), DEVICE), probability, torch.float64)
    unit = (mask - (1 - probability)) / (probability * (1 - probability)) ** 0.5
    assert abs(unit.mean()) < 4 / size
    for lines in (unit, unit.T):
        assert lines.sum(1).var().item() / size == pytest.approx(1, abs=0.2)
        correlations = (lines @ lines.T / size)[~torch.eye(size, dtype=torch.bool, device=DEVICE)]
        assert correlations.var().item() * size == pytest.approx(1, abs=0.1)
    # Independent decisions put the largest singular value at 2 * sqrt(size). Structure would raise it.
    assert torch.linalg.matrix_norm(unit, 2) < 2.2 * size**0.5


def test_dropout_preserves_matrix_mean():
    out = dropout(torch.ones(4000, 64, device=DEVICE), 0.2)
    assert out.unique().tolist() == [0, 1.25]
    assert out.mean().item() == pytest.approx(1, abs=0.01)
