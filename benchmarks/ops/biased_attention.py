"""Attention with HSTU's distance and time biases, and with a window, forward and backward."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from seqrec import kernels
from tests import oracles

from ..case import SEQREC, Case, Options, Run, assert_matches_reference, sample_history_lengths

_BUCKET_COUNT = 129


def generate_cases(options: Options) -> Iterator[Case]:
    # No tiles were tuned for the last length.
    batch_size_by_length = options.select_size(cpu={512: 16, 333: 16}, gpu={512: 128, 2048: 32, 333: 100}, tiny={40: 2})
    for length, batch_size in batch_size_by_length.items():
        for weights in ("softmax", "silu"):
            yield make_biased_case(options, batch_size, length, weights, ("by_distance", "by_gap"))
    batch_size, length, window = options.select_size(cpu=(4, 2048, 128), gpu=(32, 2048, 128), tiny=(2, 40, 8))
    yield make_biased_case(options, batch_size, length, "softmax", (), distribution="full", window=window)
    # The shapes for which NVIDIA has published the times of its CUTLASS kernel.
    batch_size = 2 if options.tiny else 128
    for length in options.select_size(cpu=[], gpu=[256, 512, 1024], tiny=[20]):
        for table_names in ((), ("by_gap",)):
            yield make_biased_case(
                options, batch_size, length, "silu", table_names, distribution="full", head_count=4, head_dim=64
            )


def _compute_buckets(gaps: Tensor) -> Tensor:
    return (gaps.abs().clamp(min=1).float().log() / 0.301).long().clamp(max=_BUCKET_COUNT - 1)


def make_biased_case(
    options: Options,
    batch_size: int,
    length: int,
    weights: str,
    table_names: tuple[str, ...],
    *,
    distribution: str = "ml-1m",
    window: int | None = None,
    head_count: int = 2,
    head_dim: int = 32,
) -> Case:
    """`table_names` are the fields of `RelativeBias` that the case has."""
    positions = torch.arange(length, device=options.device)
    lengths = torch.from_numpy(sample_history_lengths(distribution, batch_size, length)).to(options.device)
    padding = positions >= lengths[:, None]
    distances = positions[:, None] - positions
    # Rows are padded on the right, so this causal mask also excludes the padded keys.
    is_masked = (distances < 0) | (distances >= (window or length))
    generator = torch.Generator().manual_seed(0)
    times = (torch.rand(batch_size, length, generator=generator) * 14 - 4).exp().long().cumsum(1).to(options.device)

    def make_bias(tables: tuple[Tensor, ...], times: Tensor) -> kernels.RelativeBias | None:
        by_name = dict(zip(table_names, tables, strict=True))
        return kernels.RelativeBias(**by_name, query_times=times, key_times=times) if tables else None

    def attend_seqrec(q: Tensor, k: Tensor, v: Tensor, *tables: Tensor) -> Tensor:
        mask = None if distribution == "full" else padding
        bias = make_bias(tables, times)
        return kernels.flash_causal_attn(q, k, v, key_padding_mask=mask, bias=bias, weights=weights, window=window)

    def compute_dense_bias(*tables: Tensor) -> Tensor:
        # The backward pass of index_select is much faster than that of advanced indexing.
        by_time = tables[-1][0].index_select(0, _compute_buckets(times[:, :, None] - times[:, None]).flatten())
        bias = by_time.view(batch_size, 1, length, length)
        if "by_distance" in table_names:
            bias = bias + tables[0][0].index_select(0, (distances + length - 1).flatten()).view(length, length)
        return bias

    def attend_sdpa(q: Tensor, k: Tensor, v: Tensor, *tables: Tensor) -> Tensor:
        mask = compute_dense_bias(*tables).masked_fill(is_masked, -torch.inf).to(q.dtype) if tables else ~is_masked
        return F.scaled_dot_product_attention(q, k, v, mask)

    def attend_hstu(q: Tensor, k: Tensor, v: Tensor, *tables: Tensor) -> Tensor:
        scores = q * head_dim**-0.5 @ k.mT
        if tables:
            scores = scores + compute_dense_bias(*tables).to(q.dtype)
        return F.silu(scores).masked_fill(is_masked, 0) @ v

    def make_flex_attention() -> Callable[..., Tensor]:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        def is_visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (i >= j) & (i - j < (window or length)) & (i < lengths[b])

        block_mask = create_block_mask(is_visible, batch_size, None, length, length, options.device)
        compiled = options.compile_function(flex_attention)
        key_times = times.clone()  # A score function may index a tensor only once.

        def attend(q: Tensor, k: Tensor, v: Tensor, *tables: Tensor) -> Tensor:
            def add_bias(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
                return score + by_distance[i - j + length - 1] + by_gap[_compute_buckets(times[b, i] - key_times[b, j])]

            by_distance, by_gap = (table[0] for table in tables) if tables else (None, None)
            return compiled(q, k, v, add_bias if tables else None, block_mask)

        return attend

    baseline_name = "SDPA, materialised" if weights == "softmax" else "padded HSTU"
    baseline = attend_sdpa if weights == "softmax" else attend_hstu
    factories: dict[str, Callable[[], Callable[..., Tensor]]] = {
        SEQREC: lambda: attend_seqrec,
        baseline_name: lambda: baseline,
    }
    if options.is_gpu or options.full:
        factories[f"{baseline_name}, compiled"] = lambda: options.compile_function(baseline)
    # FlexAttention has no backward pass on a CPU.
    if options.is_gpu and weights == "softmax":
        factories["FlexAttention"] = make_flex_attention

    def make_inputs() -> list[Tensor]:
        """Return the output's gradient, q, k, v and the bias tables."""
        torch.manual_seed(0)
        shape = (batch_size, head_count, length, head_dim)
        tensors = [options.sample_normal(*shape).detach() * ~padding[:, None, :, None] for _ in range(4)]
        table_sizes = {"by_distance": 2 * length - 1, "by_gap": _BUCKET_COUNT}
        return tensors + [torch.randn(1, table_sizes[name], device=options.device) for name in table_names]

    def make_run(name: str) -> Run:
        grad, *inputs = make_inputs()
        attend = factories[name]()
        inputs = [x.requires_grad_() for x in inputs]

        def run() -> tuple[Tensor, ...]:
            output = attend(*inputs)
            return output, *torch.autograd.grad(output, inputs, grad)

        return run

    def attend_reference(q: Tensor, k: Tensor, v: Tensor, *tables: Tensor) -> Tensor:
        bias = make_bias(tables, times[:2])
        return oracles.attention(q, k, v, causal=True, padding=padding[:2], bias=bias, weights=weights, window=window)

    def verify(name: str) -> None:
        grad, *inputs = (x[:2].double() for x in make_inputs())
        reference = oracles.compute_output_and_grads(attend_reference, inputs, grad)
        # The tables' gradients sum over the whole batch, so two rows cannot verify them.
        for actual, expected in zip(make_run(name)()[:4], reference, strict=False):
            assert_matches_reference(actual[:2].detach() * ~padding[:2, None, :, None], expected, options.dtype)

    bias_name = ("no bias", "time bias", "relative bias")[len(table_names)]
    return Case(
        f"causal attention, window {window}" if window else f"causal {weights} attention, {bias_name}",
        f"{batch_size} x {length} ({distribution}), {head_count} heads of {head_dim}",
        int(lengths.sum()),
        "tokens",
        {name: partial(make_run, name) for name in factories},
        verify,
        graphable=True,
    )
