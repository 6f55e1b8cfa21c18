"""Sizes past 32-bit addresses and past a grid's second axis, and the memory that the ops use."""

import mmap

import oracles
import pytest
import torch
from oracles import DEVICE, assert_accurate, compute_output_and_grads, needs_gpu, randint, randn
from torch.profiler import ProfilerActivity, profile

from seqrec import kernels
from seqrec.kernels.common.backend import INTERPRETED
from seqrec.kernels.common.devices import get_device_info
from seqrec.kernels.common.tiles import Tiles, load_tile_table


def allocate_lazily(elements):
    """On a CPU only the pages that are written take memory."""
    if DEVICE.type == "cuda":
        return torch.empty(elements, dtype=torch.float16, device=DEVICE)
    return torch.frombuffer(mmap.mmap(-1, 2 * elements, mmap.MAP_PRIVATE), dtype=torch.float16)


def copy_with_large_stride(values):
    """The same values, with strides that fit in 32 bits and offsets that do not."""
    stride = 2**31 // (len(values) - 2) // 16 * 16
    return allocate_lazily(len(values) * stride).as_strided(values.shape, (stride, *values.stride()[1:])).copy_(values)


def test_ops_address_past_32_bits(backend):
    dense = randn(9, 16, dtype=torch.float16)
    targets = randint(9, 9)
    negatives = randint(9, 9, 3)
    offsets = torch.tensor([0, 2, 9], device=DEVICE)
    strided = copy_with_large_stride(dense)
    for op in (
        lambda x: kernels.flash_packed_attn(*[x[:, None]] * 3, offsets, causal=False),
        lambda x: kernels.flash_causal_attn(*[x.view(9, 1, 2, 8)] * 3),
        lambda x: kernels.flash_causal_attn(*[x.view(1, 9, 2, 8)] * 3),
        lambda x: kernels.fused_linear(x, x, activation="gelu"),
        lambda x: kernels.add_layer_norm(x, x)[1],
        lambda x: kernels.apply_rotary(x[:, None], x[:, None], *x.detach().chunk(2, 1))[0],
        lambda x: kernels.chunked_cross_entropy(x, x, targets),
        lambda x: kernels.sampled_softmax(x, x, targets, negatives),
    ):
        torch.testing.assert_close(compute_output_and_grads(op, [strided]), compute_output_and_grads(op, [dense]))
    torch.testing.assert_close(kernels.top_k_items(strided, strided, 3), kernels.top_k_items(dense, dense, 3))


def test_sampled_loss_reads_last_of_ten_million_rows(backend):
    table = allocate_lazily(10_000_000 * 256).view(-1, 256)
    hidden = randn(5, 256, dtype=torch.float16)
    table[-9:] = randn(9, 256, scale=0.1)
    targets = randint(9, 5)
    negatives = randint(9, 5, 4)
    first = len(table) - 9
    assert_accurate(
        lambda x: kernels.sampled_bce(x, table, targets + first, negatives + first),
        lambda x: oracles.sampled_bce(x, table[-9:].to(x.dtype), targets, negatives),
        [hidden],
    )


@needs_gpu
def test_loss_and_ranking_take_ten_million_items():
    if torch.cuda.mem_get_info()[0] < 48 * 2**30:
        pytest.skip("needs 48 GB")
    table = torch.zeros(10_000_000, 256, dtype=torch.bfloat16, device=DEVICE)
    hidden = torch.ones(1, 256, dtype=torch.bfloat16, device=DEVICE)
    last = torch.tensor([len(table) - 1], device=DEVICE)
    table.requires_grad_()
    loss = kernels.chunked_cross_entropy(hidden, table, last)
    loss.backward()
    assert loss.item() == pytest.approx(16.118096)
    assert table.grad[-2:, -1].tolist() == pytest.approx([1e-7, -1], rel=0.01)
    table.data[-1] = 1
    assert kernels.top_k_items(hidden, table, 1)[1].item() == last.item()
    assert kernels.target_ranks(hidden, table, last).item() == 1


def test_attention_takes_more_than_65535_sequences(backend, monkeypatch):
    if backend == "triton" and INTERPRETED:
        # The interpreter's cost is per program, so it gets few and large ones.
        for kernel in ("fwd", "dq", "dkdv"):
            monkeypatch.setitem(
                load_tile_table(get_device_info(DEVICE)), f"attention_{kernel}_short/16", Tiles(512, 512, 4, 1)
            )
    q, k, v = (randn(66_000, 1, 1, 8, dtype=torch.float16) for _ in range(3))
    assert torch.equal(kernels.flash_causal_attn(q, k, v), v)


@pytest.mark.parametrize("op", ["attention", "full", "per-row", "top-k"])
def test_torch_backend_never_allocates_all_scores(op):
    """All scores would take 256 MB."""
    hidden = torch.randn(8192, 32, requires_grad=True)
    table = torch.randn(8192, 32, requires_grad=True)
    targets = torch.randint(8192, (8192,))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        if op == "attention":
            kernels.flash_causal_attn(*[hidden[None, None]] * 3, dropout_p=0.1).sum().backward()
        elif op == "full":
            kernels.chunked_cross_entropy(hidden, table, targets).backward()
        elif op == "per-row":
            kernels.sampled_bce(hidden, table, targets, torch.randint(8192, (8192, 256))).backward()
        else:
            kernels.top_k_items(hidden, table, 10)
    assert 2**20 < max(event.self_cpu_memory_usage for event in trace.events()) < 2**25
