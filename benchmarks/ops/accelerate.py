"""`accelerate` against the native layer, called as other libraries' SASRec models call it."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from seqrec import kernels

from ..case import SEQREC, Case, Options, Run, assert_matches_reference, sample_history_lengths

_NATIVE = "native PyTorch"
_DROPOUT = 0.2


class CallingConvention(NamedTuple):
    """How a library calls `nn.MultiheadAttention`. Each passes a causal `attn_mask`, and none `is_causal`."""

    dim: int
    head_count: int
    batch_first: bool = True
    need_weights: bool = False
    has_separate_query: bool = False  # the query is another tensor than the key and the value
    masks_padding: bool = False  # the mask is float, per row and head, and also hides padded keys off the diagonal


_CONVENTIONS = {
    "SASRec.pytorch": CallingConvention(50, 1, batch_first=False, need_weights=True),
    "RecTools": CallingConvention(256, 4, has_separate_query=True),
    "RecTools with a padding mask": CallingConvention(256, 4, masks_padding=True),
    "RePlay": CallingConvention(64, 2, has_separate_query=True),
}


def generate_cases(options: Options) -> Iterator[Case]:
    batch_size, length = options.select_size(cpu=(32, 200), gpu=(128, 200), tiny=(2, 20))
    for name in _CONVENTIONS:
        yield make_convention_case(options, name, batch_size, length)
    for length in options.select_size(cpu=[50, 200], gpu=[50, 200], tiny=[20]):
        for causal in (False, True):
            yield make_encoder_case(options, length, causal)


def _make_causal_mask(length: int, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).triu(1)


def make_convention_case(options: Options, name: str, batch_size: int, length: int) -> Case:
    """One attention layer with its projections, forward and backward, on left-padded histories."""
    convention = _CONVENTIONS[name]
    lengths = torch.from_numpy(sample_history_lengths("ml-1m", batch_size, length)).to(options.device)

    def make_mask(dtype: torch.dtype) -> Tensor:
        mask = _make_causal_mask(length, options.device)
        if not convention.masks_padding:
            return mask
        padding = torch.arange(length, device=options.device) < length - lengths[:, None]
        mask = (mask | padding[:, None]) & ~torch.eye(length, dtype=torch.bool, device=options.device)
        return torch.where(mask, -torch.inf, 0.0).to(dtype).repeat_interleave(convention.head_count, 0)

    def make_run(implementation: str, dropout: float = _DROPOUT, dtype: torch.dtype = options.dtype) -> Run:
        torch.manual_seed(0)
        layer = nn.MultiheadAttention(
            convention.dim, convention.head_count, dropout, batch_first=convention.batch_first
        ).to(options.device, dtype)
        if implementation == SEQREC:
            kernels.accelerate(layer)
        shape = (batch_size, length) if convention.batch_first else (length, batch_size)
        query, keys, grad = (options.sample_normal(*shape, convention.dim).to(dtype) for _ in range(3))
        inputs = [query, keys] if convention.has_separate_query else [keys]
        mask = make_mask(dtype)

        def run() -> tuple[Tensor, ...]:
            output, _ = layer(inputs[0], keys, keys, attn_mask=mask, need_weights=convention.need_weights)
            return output, *torch.autograd.grad(output, [*inputs, *layer.parameters()], grad)

        return run

    def verify(implementation: str) -> None:
        reference = make_run(_NATIVE, 0.0, torch.float64)()
        for actual, expected in zip(make_run(implementation, 0.0)(), reference, strict=True):
            assert_matches_reference(actual.detach(), expected.detach(), options.dtype)

    return Case(
        f"accelerate, as in {name}, dropout {_DROPOUT}",
        f"{batch_size} x {length} (ml-1m), width {convention.dim}, heads: {convention.head_count}",
        int(lengths.sum()),
        "tokens",
        {implementation: partial(make_run, implementation) for implementation in (SEQREC, _NATIVE)},
        verify,
        graphable=True,
    )


def make_encoder_case(options: Options, length: int, causal: bool) -> Case:
    """Inference on one history, where the native layer has a fused path."""

    def make_run(implementation: str, dtype: torch.dtype = options.dtype) -> Run:
        torch.manual_seed(0)
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 256, batch_first=True), 2)
        encoder.to(options.device, dtype).eval()
        if implementation == SEQREC:
            kernels.accelerate(encoder)
        tokens = options.sample_normal(1, length, 64).detach().to(dtype)
        mask = _make_causal_mask(length, options.device) if causal else None
        return torch.no_grad()(partial(encoder, tokens, mask))

    def verify(implementation: str) -> None:
        assert_matches_reference(make_run(implementation)(), make_run(_NATIVE, torch.float64)(), options.dtype)

    return Case(
        f"accelerate, TransformerEncoder inference, {'causal' if causal else 'no'} mask",
        f"1 x {length}, width 64, 2 layers",
        length,
        "tokens",
        {implementation: partial(make_run, implementation) for implementation in (SEQREC, _NATIVE)},
        verify,
    )
