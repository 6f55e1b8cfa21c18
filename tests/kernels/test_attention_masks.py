"""The masks that `accelerate` passes, and the skipping of the work that they hide."""

from functools import partial
from types import SimpleNamespace

import oracles
import pytest
import torch
from oracles import DEVICE, assert_accurate, compute_output_and_grads, make_seeded, randn
from torch.testing import assert_close

from seqrec.kernels import use_backend
from seqrec.kernels.attention.ops import attend_with_masks

pytestmark = pytest.mark.usefixtures("poisoned_buffers")


def to_additive(mask, value=-torch.inf):
    return torch.where(mask, value, 0.0) if mask.dtype == torch.bool else mask


def make_masks(name, length):
    """The options of a call with 2 rows and 2 heads."""
    positions = torch.arange(length, device=DEVICE)
    distances = positions[:, None] - positions
    future = (distances < 0)[None, None]
    left_padding = (positions < torch.tensor([[2], [length - 3]], device=DEVICE))[:, None, None]
    return {
        "causal": {"mask": future},
        "finite window": {"mask": to_additive(future | (distances > 3), -1e9)},
        "causal and padding": {"mask": future, "key_mask": to_additive(left_padding)},
        "causal flag and padding": {"key_mask": left_padding, "causal": True},
        "padding with diagonal": {"mask": to_additive((future | left_padding) & (distances != 0)).repeat(1, 2, 1, 1)},
        "float padding": {"key_mask": to_additive(left_padding.flip(3) | (positions == 1))},
        "key bias": {"key_mask": to_additive(left_padding) + randn(2, 1, 1, length)},
        "random": {"mask": to_additive(torch.rand(2, 2, length, length, device=DEVICE) < 0.8)},
        "rows of finite values": {"mask": to_additive(future | left_padding, torch.finfo(torch.float32).min)},
    }[name]


def attend_naively(q, k, v, *, mask=None, key_mask=None, causal=False, **options):
    bias = sum(to_additive(term) for term in (mask, key_mask) if term is not None)
    out = oracles.attention(
        *(tensor.to(torch.promote_types(q.dtype, bias.dtype)) for tensor in (q, k, v)),
        causal=causal,
        bias=bias,
        **options,
    )
    return out.to(q.dtype)


def assert_masked_attention_accurate(name, length, dtype):
    options = {"mask": None, "causal": False, "dropout_p": 0.25} | make_masks(name, length)
    keep = (
        oracles.compute_attention_dropout_mask(7, 2, 2 * length, 0.25).view(2, 2, length, 2, length).diagonal(0, 1, 3)
    )
    assert_accurate(
        make_seeded(partial(attend_with_masks, **options)),
        partial(attend_naively, keep=keep.permute(3, 0, 1, 2), **options),
        [randn(2, 2, length, 16, dtype=dtype, scale=scale) for scale in (1.5, 1.5, 1)],
        floor=0 if dtype == torch.float32 else 4,
    )


NAMES = [
    "causal", "finite window", "causal and padding", "causal flag and padding", "padding with diagonal",
    "float padding", "key bias", "random", "rows of finite values",
]  # fmt: skip


@pytest.mark.parametrize("name", NAMES)
def test_masked_attention_matches_oracle(name, backend):
    for length in (11, 300) if backend == "torch" else (37,):
        assert_masked_attention_accurate(name, length, torch.float32)


@pytest.mark.parametrize("name", NAMES)
def test_masked_attention_matches_oracle_in_bfloat16(name, simulated):
    with use_backend("triton"):
        assert_masked_attention_accurate(name, 101, torch.bfloat16)


def test_masked_attention_skips_hidden_tiles(backend):
    """A masked weight times NaN is NaN, so a result is finite only if the distant tokens were never loaded."""
    positions = torch.arange(330, device=DEVICE)
    mask = (positions[:, None] - positions).abs() > 3
    attend = partial(attend_with_masks, mask=mask, causal=False, dropout_p=0.0)
    inputs = [randn(1, 1, 330, 16, dtype=torch.float16) for _ in range(3)]
    expected = compute_output_and_grads(attend, inputs)
    for tensor in inputs:
        tensor[:, :, 0] = torch.nan
    assert_close(
        *(
            [tensor[:, :, 290:] for tensor in results]
            for results in (compute_output_and_grads(attend, inputs), expected)
        )
    )


def test_mask_ranges_bound_visible_tokens():
    """Each range is (first, end, whether the masks must be read)."""
    mask_ranges = pytest.importorskip("seqrec.kernels.attention.triton_impl.mask_ranges")
    rows = [[0, -torch.inf, -1e9, -1e9], [-1e9, 0, 0, -1e9], [-1e9, -1e9, 0.5, 0]]
    mask = torch.tensor([[rows]], dtype=torch.bfloat16, device=DEVICE)
    args = SimpleNamespace(q=randn(1, 1, 3, 8), k=randn(1, 1, 4, 8), mask=mask, key_mask=None, causal=False)
    key_ranges = mask.new_empty(1, 1, 3, 3, dtype=torch.int32)
    mask_ranges.fill_key_ranges(args, key_ranges)
    assert key_ranges[0, 0].tolist() == [[0, 1, 0], [1, 3, 0], [2, 4, 1]]
    assert mask_ranges.compute_query_ranges(args, key_ranges)[0, 0].tolist() == [
        [0, 1, 0],
        [1, 2, 0],
        [1, 3, 1],
        [2, 3, 1],
    ]
