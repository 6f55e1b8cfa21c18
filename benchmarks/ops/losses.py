"""The loss ops, forward and backward."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqrec import kernels
from seqrec.check.workloads import compute_baseline_sampled_loss

from ..case import SEQREC, Case, Options, Run, assert_matches_reference, compute_h100_floor, sample_item_ids
from . import onednn

Step = Callable[..., tuple[Tensor, ...]]  # (hidden, table, *ids) -> (loss, hidden's gradient, table's gradient)

_VERIFIED_ELEMENT_COUNT = 2**16


def generate_cases(options: Options) -> Iterator[Case]:
    row_count = options.select_size(cpu=4096, gpu=25_600, tiny=40)
    # No tiles were tuned for the last shapes of each list.
    for item_count, dim in options.select_size(
        cpu=[(3416, 64), (12_101, 64), (50_000, 64), (3416, 256), (23_715, 50), (3416, 768)],
        gpu=[
            (100_000, 64),
            *((count, dim) for dim in (64, 128, 256) for count in (3416, 10**6)),
            (23_715, 50),
            (54_321, 96),
            (54_321, 768),
        ],
        tiny=[(100, 64), (150, 64), (77, 50)],
    ):
        yield make_full_softmax_case(options, row_count, item_count, dim)

    def limit_negatives(negative_count: int) -> int:
        return min(negative_count, 9) if options.tiny else negative_count

    item_count = 100 if options.tiny else 100_000
    for is_softmax, negative_count, is_shared, distribution in (
        (False, 1, False, "zipf"),
        (False, 256, False, "uniform"),
        (False, 256, False, "zipf"),
        (False, 256, True, "uniform"),
        (True, 32, False, "zipf"),
        (True, options.select_size(cpu=256, gpu=1024, tiny=256), False, "uniform"),
        (True, 1024, True, "zipf"),
    ):
        yield make_sampled_case(
            options, row_count, item_count, limit_negatives(negative_count), is_softmax, is_shared, distribution
        )
    item_count = 100 if options.tiny else 10**6
    for negative_count, is_shared in ((1, False), (64, False), (1024, True)):
        yield make_sparse_case(options, row_count, item_count, limit_negatives(negative_count), is_shared)


def make_step(compute_loss: Callable[..., Tensor]) -> Step:
    def step(hidden: Tensor, table: Tensor, *ids: Tensor) -> tuple[Tensor, ...]:
        loss = compute_loss(hidden, table, *ids)
        return loss, *torch.autograd.grad(loss, (hidden, table))

    return step


def make_chunked_step(compute_loss: Callable[..., Tensor], chunk_size: int) -> Step:
    """Return a step of a mean loss that differentiates each chunk of rows before it scores the next."""

    def step(hidden: Tensor, table: Tensor, *ids: Tensor) -> tuple[Tensor, ...]:
        compute_total_loss = 0
        table_grad = None
        hidden_grads = []
        for start in range(0, len(hidden), chunk_size):
            rows = hidden[start : start + chunk_size].detach().requires_grad_()
            chunk_ids = (x if len(x) == 1 else x[start : start + chunk_size] for x in ids)
            loss = compute_loss(rows, table, *chunk_ids) * (len(rows) / len(hidden))
            rows_grad, chunk_table_grad = torch.autograd.grad(loss, (rows, table))
            if table_grad is None:
                table_grad = chunk_table_grad.to(torch.promote_types(chunk_table_grad.dtype, torch.float32))
            else:
                table_grad.add_(chunk_table_grad)
            compute_total_loss = compute_total_loss + loss.detach()
            hidden_grads.append(rows_grad)
        return compute_total_loss, torch.cat(hidden_grads), table_grad

    return step


def _make_deterministic_step(step: Step) -> Step:
    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            return step(*inputs)
        finally:
            torch.use_deterministic_algorithms(False)

    return run


def _get_last_elements(x: Tensor) -> Tensor:
    return x.detach().reshape(-1)[-_VERIFIED_ELEMENT_COUNT:].clone()


def _make_loss_case(
    options: Options,
    factories: dict[str, Callable[[], Step]],
    reference_loss: Callable[..., Tensor],
    sizes: tuple[int, int, int],
    sample_ids: Callable[[], list[Tensor]],
    **case_fields: Any,
) -> Case:
    row_count, item_count, dim = sizes

    def make_inputs() -> list[Tensor]:
        torch.manual_seed(0)
        return [
            options.sample_normal(row_count, dim),
            options.sample_normal(item_count, dim, scale=dim**-0.5),
            *(x.to(options.device) for x in sample_ids()),
        ]

    @cache
    def compute_reference() -> list[Tensor]:
        hidden, table, *ids = make_inputs()
        step = make_chunked_step(reference_loss, max(512, 2**22 // item_count))
        return [_get_last_elements(x) for x in step(hidden.double(), table.double(), *ids)]

    def make_run(name: str) -> Run:
        return partial(factories[name](), *make_inputs())

    def verify(name: str) -> None:
        for actual, expected in zip(make_run(name)(), compute_reference(), strict=True):
            assert_matches_reference(_get_last_elements(actual), expected, options.dtype)

    implementations = {name: partial(make_run, name) for name in factories}
    return Case(
        work=row_count, unit="tokens", implementations=implementations, verify=verify, graphable=True, **case_fields
    )


def _compute_cross_entropy(hidden: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy((hidden @ table.T).to(torch.promote_types(hidden.dtype, torch.float32)), targets)


def _compute_cross_entropy_on_onednn(hidden: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(onednn.linear(hidden, table), targets)


def make_full_softmax_case(options: Options, row_count: int, item_count: int, dim: int) -> Case:
    is_compiled = options.is_gpu or options.tiny
    label = "compiled PyTorch" if is_compiled else "PyTorch"

    def make_baseline() -> Callable[..., Tensor]:
        return options.compile_function(_compute_cross_entropy) if is_compiled else _compute_cross_entropy

    logits_per_chunk = options.select_size(cpu=2**21, gpu=2**30, tiny=1)
    chunk_size = 2 ** max(7, (logits_per_chunk // item_count).bit_length() - 1)
    factories: dict[str, Callable[[], Step]] = {SEQREC: lambda: make_step(kernels.chunked_cross_entropy)}
    if row_count * item_count <= options.select_size(cpu=2**28, gpu=2**32, tiny=2**32):
        factories[label] = lambda: make_step(make_baseline())
    if chunk_size < row_count:
        factories[f"{label}, chunked"] = lambda: make_chunked_step(make_baseline(), chunk_size)
    if chunk_size < row_count and not options.is_gpu:
        factories[f"{label} on oneDNN, chunked"] = lambda: make_chunked_step(
            _compute_cross_entropy_on_onednn, chunk_size
        )
    if hasattr(F, "linear_cross_entropy"):
        factories["F.linear_cross_entropy"] = lambda: make_step(
            partial(F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())
        )
    if options.is_gpu:
        import_liger = partial(import_module, "liger_kernel.transformers.functional")
        import_cce = partial(import_module, "cut_cross_entropy")
        # Liger's default chunk has row_count * dim / item_count rows: two at a million items. Give it chunk_size.
        memory_factor = max(1, chunk_size * item_count // (row_count * dim))
        factories["Liger"] = lambda: make_step(
            partial(import_liger().liger_fused_linear_cross_entropy, chunk_mem_const=memory_factor)
        )
        factories["Cut Cross-Entropy"] = lambda: make_step(partial(import_cce().linear_cross_entropy, filter_eps=None))
        factories["Cut Cross-Entropy, filtering"] = lambda: make_step(import_cce().linear_cross_entropy)
    return _make_loss_case(
        options,
        factories,
        _compute_cross_entropy,
        (row_count, item_count, dim),
        lambda: [sample_item_ids("zipf", item_count, row_count)],
        group="full softmax",
        shape=f"{row_count:,} x {item_count:,} x {dim}",
        floor_seconds=compute_h100_floor(flops=8 * row_count * item_count * dim, exp_count=2 * row_count * item_count),
        curve=("items", item_count) if dim == 64 else None,
    )


def make_sampled_case(
    options: Options,
    row_count: int,
    item_count: int,
    negative_count: int,
    is_softmax: bool,
    is_shared: bool,
    distribution: str,
) -> Case:
    """Sampled softmax or BCE. With `is_shared`, all rows have the same negatives."""
    dim = 64
    baseline = partial(compute_baseline_sampled_loss, softmax=is_softmax)
    seqrec_step = make_step(kernels.sampled_softmax if is_softmax else kernels.sampled_bce)
    factories: dict[str, Callable[[], Step]] = {SEQREC: lambda: seqrec_step, "PyTorch": lambda: make_step(baseline)}
    if options.is_gpu or options.tiny or options.full:
        factories["compiled PyTorch"] = lambda: make_step(options.compile_function(baseline))
    if options.is_gpu and not is_shared:
        factories[f"{SEQREC}, sorted scatter"] = lambda: _make_deterministic_step(seqrec_step)
    negative_row_count = 1 if is_shared else row_count
    # Each row is read once in 16 bits and accumulated once in 32 bits, and the table's gradient is written.
    memory_bytes = 6 * dim * (2 * row_count + negative_row_count * negative_count) + 2 * item_count * dim
    score_count = row_count * negative_count
    return _make_loss_case(
        options,
        factories,
        baseline,
        (row_count, item_count, dim),
        lambda: [
            sample_item_ids(distribution, item_count, row_count),
            sample_item_ids(distribution, item_count, negative_row_count, negative_count),
        ],
        group="sampled softmax" if is_softmax else "sampled BCE",
        shape=f"{_format_negatives(row_count, negative_count, is_shared)}, {distribution} of {item_count:,}",
        floor_seconds=compute_h100_floor(
            flops=8 * score_count * dim if is_shared else 0, exp_count=score_count, memory_bytes=memory_bytes
        ),
    )


def _format_negatives(row_count: int, negative_count: int, is_shared: bool) -> str:
    return f"{row_count:,} x {negative_count} {'shared' if is_shared else 'per row'}"


def make_sparse_case(options: Options, row_count: int, item_count: int, negative_count: int, is_shared: bool) -> Case:
    """Sampled BCE with a sparse gradient, and the SparseAdam step that follows it."""
    loss_functions = {
        SEQREC: partial(kernels.sampled_bce, sparse_grad=True),
        "PyTorch": partial(compute_baseline_sampled_loss, softmax=False, sparse=True),
    }

    def make_run(name: str) -> Run:
        torch.manual_seed(0)
        device = options.device
        hidden = torch.randn(row_count, 64, device=device).requires_grad_()
        table = (torch.randn(item_count, 64, device=device) / 8).requires_grad_()
        targets = sample_item_ids("zipf", item_count, row_count).to(device)
        negatives = sample_item_ids("uniform", item_count, 1 if is_shared else row_count, negative_count).to(device)
        optimizer = torch.optim.SparseAdam([table])

        def run() -> Tensor:
            hidden.grad = None
            table.grad = None
            loss_functions[name](hidden, table, targets, negatives).backward()
            optimizer.step()
            return table.grad

        return run

    def verify(name: str) -> None:
        actual = make_run(name)().coalesce().values()
        expected = make_run("PyTorch")().coalesce().values()
        assert_matches_reference(actual, expected.double(), torch.float32)

    return Case(
        "sampled BCE with SparseAdam",
        f"{_format_negatives(row_count, negative_count, is_shared)} of {item_count:,}",
        row_count,
        "tokens",
        {name: partial(make_run, name) for name in loss_functions},
        verify,
    )
