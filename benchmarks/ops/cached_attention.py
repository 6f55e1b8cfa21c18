"""Attention for serving, forward only: new tokens against a key-value cache, and many candidates in one pass.

The baselines are the same op without `key_offsets` or `candidate_counts`, and SDPA on a padded batch.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from seqrec import kernels

from ..case import SEQREC, Case, Options, Run, assert_matches_reference, sample_history_lengths

_HEAD_COUNT = 2
_HEAD_DIM = 32


def generate_cases(options: Options) -> Iterator[Case]:
    user_count, length, candidate_count = options.select_size(cpu=(32, 200, 100), gpu=(128, 200, 100), tiny=(2, 20, 3))
    for users in (1, user_count):
        yield make_cache_case(options, users, length)
        yield make_candidates_case(options, users, length, candidate_count)


def _compute_offsets(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0))


def _sample_qkv(options: Options, user_count: int, length: int) -> list[Tensor]:
    """Return three [users, length, heads, head_dim] tensors."""
    torch.manual_seed(0)
    return [options.sample_normal(user_count, length, _HEAD_COUNT, _HEAD_DIM).detach() for _ in range(3)]


def _make_sdpa_run(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Run:
    """`visible` is [users, queries, keys]. The run returns [users, queries, heads, head_dim]."""
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    return lambda: F.scaled_dot_product_attention(q, k, v, visible[:, None]).transpose(1, 2)


def _make_verifier(options: Options, factories: dict[str, Callable[..., Run]], reference: str) -> Callable[[str], None]:
    def verify(name: str) -> None:
        expected = factories[reference](torch.float64)()
        assert_matches_reference(factories[name]()().reshape(expected.shape), expected, options.dtype)

    return verify


def make_cache_case(options: Options, user_count: int, length: int) -> Case:
    """The output for the newest token of each history."""
    lengths = torch.from_numpy(sample_history_lengths("ml-1m", user_count, length)).to(options.device)
    is_real = torch.arange(length, device=options.device) >= length - lengths[:, None]
    offsets = _compute_offsets(lengths)

    def make_cached_run() -> Run:
        q, k, v = _sample_qkv(options, user_count, length)
        query_offsets = torch.arange(user_count + 1, device=options.device)
        return partial(
            kernels.flash_packed_attn, q[:, -1], k[is_real], v[is_real], query_offsets, key_offsets=offsets, causal=True
        )

    def make_recomputing_run() -> Run:
        qkv = [x[is_real] for x in _sample_qkv(options, user_count, length)]
        return lambda: kernels.flash_packed_attn(*qkv, offsets, causal=True)[offsets[1:] - 1]

    def make_sdpa_run(dtype: torch.dtype = options.dtype) -> Run:
        q, k, v = (x.to(dtype) for x in _sample_qkv(options, user_count, length))
        return _make_sdpa_run(q[:, -1:], k, v, is_real[:, None])

    factories = {SEQREC: make_cached_run, "recomputing": make_recomputing_run, "SDPA, padded cache": make_sdpa_run}
    return Case(
        "attention of one new token against a cache",
        f"{user_count} x {length} (ml-1m), head {_HEAD_DIM}",
        user_count,
        "users",
        factories,
        _make_verifier(options, factories, "SDPA, padded cache"),
        graphable=True,
    )


def make_candidates_case(options: Options, user_count: int, length: int, candidate_count: int) -> Case:
    """The outputs for `candidate_count` candidates after each history."""
    lengths = torch.from_numpy(sample_history_lengths("ml-1m", user_count, length)).to(options.device)
    positions = torch.arange(length + candidate_count, device=options.device)
    is_real = positions >= length - lengths[:, None]
    is_history = is_real & (positions < length)
    sample_qkv = partial(_sample_qkv, options, user_count, length + candidate_count)

    def make_single_pass_run() -> Run:
        qkv = [x[is_real] for x in sample_qkv()]
        offsets = _compute_offsets(lengths + candidate_count)
        counts = torch.full_like(lengths, candidate_count)
        rows = (~is_history)[is_real].nonzero().flatten()
        return lambda: kernels.flash_packed_attn(*qkv, offsets, candidate_counts=counts, causal=True)[rows]

    def make_separate_passes_run() -> Run:
        padded_qkv = sample_qkv()
        qkv = [x[is_history | (positions == length)] for x in padded_qkv]
        offsets = _compute_offsets(lengths + 1)
        rows = offsets[1:] - 1

        def attend_candidate(position: int) -> Tensor:
            for packed, padded in zip(qkv, padded_qkv, strict=True):
                packed[rows] = padded[:, position]
            return kernels.flash_packed_attn(*qkv, offsets, causal=True)[rows]

        return lambda: torch.stack([attend_candidate(length + index) for index in range(candidate_count)], 1)

    def make_sdpa_run(dtype: torch.dtype = options.dtype) -> Run:
        visible = (is_history[:, None] & (positions[:, None] > positions)) | (positions[:, None] == positions)
        run = _make_sdpa_run(*(x.to(dtype) for x in sample_qkv()), visible)
        return lambda: run()[:, length:]

    factories = {
        SEQREC: make_single_pass_run,
        "one pass per candidate": make_separate_passes_run,
        "SDPA, dense mask": make_sdpa_run,
    }
    return Case(
        f"attention of {candidate_count} candidates",
        f"{user_count} x {length} (ml-1m), head {_HEAD_DIM}",
        user_count * candidate_count,
        "candidates",
        factories,
        _make_verifier(options, factories, "SDPA, dense mask"),
        graphable=True,
    )
