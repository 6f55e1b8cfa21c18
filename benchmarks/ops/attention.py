"""Attention, forward and backward."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from seqrec import kernels
from tests import oracles

from ..case import SEQREC, Case, Options, Run, assert_matches_reference, compute_h100_floor, sample_history_lengths

_HEAD_COUNT = 2
_SDPA_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


def generate_cases(options: Options) -> Iterator[Case]:
    batch_size_by_length = options.select_size(
        cpu={50: 128, 200: 32, 512: 16, 2048: 4}, gpu={50: 512, 200: 128, 512: 128, 2048: 64}, tiny={50: 3}
    )
    for length, batch_size in batch_size_by_length.items():
        make_case = partial(make_attention_case, options, "beauty" if length == 50 else "ml-1m", batch_size, length)
        for head_dim in options.select_size(cpu=[32], gpu=[32, 64], tiny=[32]):
            yield make_case(head_dim, "padded", dropout_p=0.2)
            yield make_case(head_dim, "padded", dropout_p=0.2, causal=False)
            yield make_case(head_dim, "packed", dropout_p=0.2)
        yield make_case(32, "padded", dropout_p=0.0)
    for length in options.select_size(cpu=[512, 4096], gpu=[512, 1024, 2048, 4096], tiny=[70]):
        batch_size = max(1, options.select_size(cpu=4096, gpu=65536, tiny=1) // length)
        yield make_attention_case(options, "full", batch_size, length, 64, "full rows", dropout_p=0.0)
    # No tiles were tuned for these shapes.
    for length, head_dim in options.select_size(cpu=[(333, 50)], gpu=[(333, 50), (777, 96)], tiny=[(33, 50)]):
        batch_size = options.select_size(cpu=16, gpu=100, tiny=2)
        yield make_attention_case(options, "ml-1m", batch_size, length, head_dim, "padded", dropout_p=0.2)


def make_attention_case(
    options: Options,
    distribution: str,
    batch_size: int,
    length: int,
    head_dim: int,
    layout: str,
    *,
    dropout_p: float,
    causal: bool = True,
) -> Case:
    """`distribution` is that of the history lengths. `layout` is "padded", "packed" or "full rows"."""
    lengths = torch.from_numpy(sample_history_lengths(distribution, batch_size, length)).to(options.device)
    padding = torch.arange(length, device=options.device) >= lengths[:, None]
    offsets = F.pad(lengths.cumsum(0), (1, 0)).int()
    max_length = int(lengths.max())

    def attend_seqrec(q: Tensor, k: Tensor, v: Tensor, dropout_p: float) -> Tensor:
        if layout == "packed":
            return kernels.flash_packed_attn(q, k, v, offsets, causal=causal, dropout_p=dropout_p)
        attend = kernels.flash_causal_attn if causal else kernels.flash_bidirectional_attn
        return attend(q, k, v, key_padding_mask=padding if layout == "padded" else None, dropout_p=dropout_p)

    def attend_varlen(q: Tensor, k: Tensor, v: Tensor, dropout_p: float) -> Tensor:
        flash_attention = torch.ops.aten._flash_attention_forward
        return flash_attention(q, k, v, offsets, offsets, max_length, max_length, dropout_p, causal, False)[0]

    def make_sdpa(backend: SDPBackend) -> Callable[..., Tensor]:
        # Rows are padded on the right, so causal attention needs no mask.
        mask = None if causal else ~padding[:, None, None, :]
        return sdpa_kernel(backend)(partial(F.scaled_dot_product_attention, attn_mask=mask, is_causal=causal))

    def make_flex_attention() -> Callable[..., Tensor]:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        block_mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, options.device)
        compiled = options.compile_function(flex_attention)
        return lambda q, k, v, dropout_p: compiled(q, k, v, block_mask=block_mask)

    factories: dict[str, Callable[[], Callable[..., Tensor]]] = {SEQREC: lambda: attend_seqrec}
    if options.is_gpu and layout == "packed":
        factories["FlashAttention-2 varlen"] = lambda: attend_varlen
    else:
        cpu_backend = "math" if dropout_p else "flash"
        for backend in _SDPA_BACKENDS if options.is_gpu else [cpu_backend]:
            if backend != "math" or layout != "full rows":
                factories[f"SDPA {backend}"] = partial(make_sdpa, _SDPA_BACKENDS[backend])
    if options.is_gpu and layout == "full rows":
        factories["FlexAttention"] = make_flex_attention

    def remove_padding(x: Tensor) -> Tensor:
        return x if x.dim() == 3 else x.transpose(1, 2)[~padding[: len(x)]]

    def make_inputs() -> list[Tensor]:
        """Return q, k, v and the output's gradient, padded with zeros."""
        torch.manual_seed(0)
        shape = (batch_size, length, _HEAD_COUNT, head_dim)
        return [(options.sample_normal(*shape).detach() * ~padding[..., None, None]).transpose(1, 2) for _ in range(4)]

    def make_run(name: str, dropout_p: float = dropout_p) -> Run:
        is_packed = layout == "packed" and not name.startswith("SDPA")
        *qkv, grad = (remove_padding(x) if is_packed else x for x in make_inputs())
        qkv = [x.requires_grad_() for x in qkv]
        attend = factories[name]()

        def run() -> tuple[Tensor, ...]:
            output = attend(*qkv, dropout_p=dropout_p)
            return output, *torch.autograd.grad(output, qkv, grad)

        return run

    def verify(name: str) -> None:
        *qkv, grad = (x[:2].double() for x in make_inputs())
        reference = oracles.compute_output_and_grads(
            partial(oracles.attention, causal=causal, padding=padding[:2]), qkv, grad
        )
        for actual, expected in zip(make_run(name, 0.0)(), map(remove_padding, reference), strict=True):
            assert_matches_reference(remove_padding(actual.detach())[: len(expected)], expected, options.dtype)

    token_count = int(lengths.sum())
    score_count = _HEAD_COUNT * int((lengths * (lengths + 1) // 2 if causal else lengths**2).sum())
    return Case(
        f"{'causal' if causal else 'bidirectional'} attention, {layout}, dropout {dropout_p}",
        f"{batch_size} x {length} ({distribution}), head {head_dim}",
        token_count,
        "tokens",
        {name: partial(make_run, name) for name in factories},
        verify,
        floor_seconds=compute_h100_floor(
            flops=14 * head_dim * score_count,
            exp_count=2 * score_count,
            memory_bytes=24 * token_count * _HEAD_COUNT * head_dim,
        ),
        curve=("length", length) if (layout, causal, head_dim, dropout_p) == ("padded", True, 32, 0.2) else None,
        graphable=True,
    )
