"""Small calls of the kernels that contain matmuls. They are compiled, not timed."""

from collections.abc import Callable

import torch
from torch import Tensor

from seqrec import kernels
from seqrec.check.workloads import WorkloadFactory, WorkloadSizes
from seqrec.kernels.losses.triton_impl.negatives import MIN_ITEMS_FOR_RARE_TARGETS


def _make_floats(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape).to(dtype).requires_grad_()


def _make_ids(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.int64)


def run_packed_attention(dim: int, dtype: torch.dtype, row_count: int = 300) -> None:
    q = _make_floats(row_count, 2, dim, dtype=dtype)
    output = kernels.flash_packed_attn(q, q, q, torch.tensor([0, row_count]), causal=True, dropout_p=0.2)
    output.backward(torch.ones_like(output))


def run_padded_attention(dim: int, dtype: torch.dtype, row_count: int = 300) -> None:
    q = _make_floats(1, 2, row_count, dim, dtype=dtype)
    padding = torch.zeros(1, row_count, dtype=torch.bool)
    output = kernels.flash_bidirectional_attn(q, q, q, key_padding_mask=padding, dropout_p=0.2)
    output.backward(torch.ones_like(output))


def run_full_attention(dim: int, dtype: torch.dtype, row_count: int = 600) -> None:
    q = _make_floats(1, 2, row_count, dim, dtype=dtype)
    output = kernels.flash_causal_attn(q, q, q)
    output.backward(torch.ones_like(output))


def run_biased_attention(dim: int, dtype: torch.dtype, row_count: int = 300) -> None:
    q = _make_floats(row_count, 2, dim, dtype=dtype)
    tables = (_make_floats(1, size, dtype=torch.float32) for size in (401, 129))
    bias = kernels.RelativeBias(*tables, _make_ids(row_count))
    output = kernels.flash_packed_attn(q, q, q, torch.tensor([0, row_count]), causal=True, dropout_p=0.2, bias=bias)
    output.backward(torch.ones_like(output))


def run_short_attention(dim: int, dtype: torch.dtype, row_count: int = 50) -> None:
    run_padded_attention(dim, dtype, row_count)


def _make_loss_inputs(dim: int, dtype: torch.dtype, row_count: int) -> tuple[Tensor, Tensor, Tensor]:
    return _make_floats(row_count, dim, dtype=dtype), _make_floats(row_count, dim, dtype=dtype), _make_ids(row_count)


def run_full_softmax(dim: int, dtype: torch.dtype, row_count: int = 300) -> None:
    kernels.chunked_cross_entropy(*_make_loss_inputs(dim, dtype, row_count)).backward()


def run_large_softmax(dim: int, dtype: torch.dtype, row_count: int = 300) -> None:
    """Uses enough items that few loop iterations contain a target."""
    table = _make_floats(MIN_ITEMS_FOR_RARE_TARGETS, dim, dtype=dtype)
    kernels.chunked_cross_entropy(_make_floats(row_count, dim, dtype=dtype), table, _make_ids(row_count)).backward()


def run_biased_softmax(dim: int, dtype: torch.dtype, row_count: int = 300) -> None:
    kernels.chunked_cross_entropy(
        *_make_loss_inputs(dim, dtype, row_count), bias=_make_floats(row_count, dtype=dtype)
    ).backward()


def run_masked_softmax(dim: int, dtype: torch.dtype, row_count: int = 300) -> None:
    bits = _make_ids(-(-row_count // 32), row_count).int().T
    bias = _make_floats(row_count, dtype=dtype)
    kernels.chunked_cross_entropy(*_make_loss_inputs(dim, dtype, row_count), bias=bias, exclude_bits=bits).backward()


def run_excluding_softmax(dim: int, dtype: torch.dtype, row_count: int = 300) -> None:
    bits = _make_ids(-(-row_count // 32), row_count).int().T
    kernels.chunked_cross_entropy(*_make_loss_inputs(dim, dtype, row_count), exclude_bits=bits).backward()


def run_shared_negatives(dim: int, dtype: torch.dtype, row_count: int = 300) -> None:
    kernels.sampled_bce(*_make_loss_inputs(dim, dtype, row_count), _make_ids(1, row_count)).backward()
    kernels.sampled_softmax(
        *_make_loss_inputs(dim, dtype, row_count), _make_ids(1, row_count), log_q=torch.zeros(row_count)
    ).backward()


def run_ranking(dim: int, dtype: torch.dtype, row_count: int = 300) -> None:
    hidden, table, targets = _make_loss_inputs(dim, dtype, row_count)
    kernels.top_k_items(hidden, table, row_count, exclude=_make_ids(row_count, 1))
    kernels.target_ranks(hidden, table, targets, bias=torch.zeros(row_count), exclude=_make_ids(row_count, 1))


def run_linear(dim: int, dtype: torch.dtype, row_count: int = 300) -> None:
    """A feed-forward layer under autocast."""
    expand, contract = (torch.nn.Linear(*sizes) for sizes in ((dim, 4 * dim), (4 * dim, dim)))
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        expanded = kernels.fused_linear(_make_floats(row_count, dim, dtype=torch.float32), expand.weight, expand.bias)
        output = kernels.fused_linear(expanded, contract.weight, contract.bias, activation="gelu")
    output.backward(torch.ones_like(output))


def run_block(dim: int, dtype: torch.dtype, row_count: int = 300) -> None:
    """A middle block under autocast, with rotary positions."""
    workload = WorkloadFactory(WorkloadSizes(1, row_count, dim, 2, 0, 0), torch.device("cpu"), dtype).make_block(0.2)
    workload.run(workload.op)


ATTENTION_CALLS: list[Callable[..., None]] = [
    run_packed_attention,
    run_padded_attention,
    run_full_attention,
    run_short_attention,
    run_biased_attention,
]
_SOFTMAX_CALLS = [run_large_softmax, run_full_softmax, run_biased_softmax, run_excluding_softmax, run_masked_softmax]
MATMUL_CALLS = [*ATTENTION_CALLS, *_SOFTMAX_CALLS, run_shared_negatives, run_ranking, run_linear, run_block]
