"""Top-k and ranks, with 100 excluded items per user, in float32 as `recommend` and `evaluate` call them."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from seqrec import kernels
from seqrec.kernels.common.arithmetic import matmul_rows
from tests import oracles

from ..case import SEQREC, Case, Options, Run, assert_matches_reference, compute_h100_floor


def generate_cases(options: Options) -> Iterator[Case]:
    for item_count in options.select_size(cpu=[3416, 100_000, 10**6], gpu=[100_000, 10**6, 10**7, 234_567], tiny=[300]):
        user_count = options.select_size(cpu=256 if item_count > 10**5 else 1024, gpu=1024, tiny=2)
        for k in (10, 100, None):
            yield make_ranking_case(options, user_count, item_count, k)


def make_ranking_case(options: Options, user_count: int, item_count: int, k: int | None, dim: int = 64) -> Case:
    """The top `k` items, or the targets' ranks if `k` is None."""

    def make_inputs() -> list[Tensor]:
        torch.manual_seed(0)
        ids = torch.randint(item_count // 2, (user_count, 101), device=options.device)
        hidden = torch.randn(user_count, dim, device=options.device)
        table = torch.randn(item_count, dim, device=options.device)
        return [hidden, table, ids[:, 0] + item_count // 2, ids[:, 1:]]

    def rank_seqrec(hidden: Tensor, table: Tensor, targets: Tensor, exclude: Tensor) -> Tensor:
        if k is None:
            return kernels.target_ranks(hidden, table, targets, exclude=exclude)
        return kernels.top_k_items(hidden, table, k, exclude=exclude)[0]

    def rank_in_chunks(matmul: Callable, hidden: Tensor, table: Tensor, targets: Tensor, exclude: Tensor) -> Tensor:
        chunk_size = max(64, options.select_size(cpu=2**22, gpu=2**31 - 1, tiny=1) // item_count)
        results = []
        chunks = zip(*(x.split(chunk_size) for x in (hidden, targets, exclude)), strict=True)
        for chunk_hidden, chunk_targets, chunk_exclude in chunks:
            scores = matmul(chunk_hidden, table).scatter_(1, chunk_exclude, -torch.inf)
            if k is None:
                results.append((scores >= scores.gather(1, chunk_targets[:, None])).sum(1, dtype=torch.int32))
            else:
                results.append(scores.topk(k).values)
        return torch.cat(results)

    functions = {SEQREC: rank_seqrec, "PyTorch, chunked": partial(rank_in_chunks, F.linear)}
    if not options.is_gpu:
        functions["PyTorch on oneDNN, chunked"] = partial(rank_in_chunks, matmul_rows)

    def make_run(name: str) -> Run:
        return partial(functions[name], *make_inputs())

    def verify(name: str) -> None:
        hidden, table, targets, exclude = make_inputs()
        scores = oracles.compute_item_scores(hidden[:2], table, exclude=exclude[:2])
        expected = scores.topk(k).values if k else oracles.ranks(scores, targets[:2], kernels.MISS).double()
        assert_matches_reference(make_run(name)()[:2], expected, torch.float32)

    return Case(
        "top-k" if k else "ranks",
        f"{user_count:,} x {item_count:,}" + (f", k {k}" if k else ""),
        user_count,
        "users",
        {name: partial(make_run, name) for name in functions},
        verify,
        floor_seconds=compute_h100_floor(flops=2 * user_count * item_count * dim, memory_bytes=4 * item_count * dim),
        graphable=True,
    )
