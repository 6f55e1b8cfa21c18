"""The processes that train together under `torchrun`. With a single process, every collective is a no-op."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

if dist.is_available():
    # Its functions have the current group as a default argument, and an optimizer imports it. If that came after
    # `init_process_group`, the group would never be freed. Its threads would still be releasing tensors while Python
    # exits, and a thread that asks for the GIL then aborts the process.
    import torch.distributed.nn

T = TypeVar("T")
_group_counter = count()


class ProcessGroup(NamedTuple):
    rank: int = 0
    world_size: int = 1

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_reduce_coalesced_(self, tensors: list[Tensor]) -> None:
        """Sum each tensor over the processes, in one message."""
        if self.world_size > 1:
            flat = self.all_reduce_(torch.cat([tensor.reshape(-1) for tensor in tensors]))
            chunks = flat.split([tensor.numel() for tensor in tensors])
            torch._foreach_copy_(tensors, [chunk.view(x.shape) for chunk, x in zip(chunks, tensors, strict=True)])

    def broadcast_(self, tensors: list[Tensor]) -> None:
        """Copy rank 0's values to every process."""
        if self.world_size > 1:
            for tensor in tensors:
                dist.broadcast(tensor, 0)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Concatenate the processes' vectors, which must have equal lengths."""
        if self.world_size == 1:
            return tensor
        chunks = [torch.empty_like(tensor) for _ in range(self.world_size)]
        dist.all_gather(chunks, tensor)
        return torch.cat(chunks)

    def all_gather_object(self, value: T) -> list[T]:
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def run_on_rank_zero(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and return its result or raise its exception on every rank."""
        if self.world_size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except Exception as error:  # the others would deadlock
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]


@cache
def _get_rendezvous() -> tuple[Any, int, int]:
    return next(dist.rendezvous("env://"))  # type: ignore[attr-defined]


@contextmanager
def join_process_group(device: torch.device) -> Iterator[ProcessGroup]:
    """Use the program's process group, or start one if `torchrun` launched several processes."""
    creates_group = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized()
    if creates_group:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        # The launcher's store outlives a group. Under the same keys, the next would find the last one's addresses.
        store, rank, world_size = _get_rendezvous()
        store = dist.PrefixStore(f"seqrec/{next(_group_counter)}", store)  # type: ignore[attr-defined]
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=world_size
        )
    try:
        yield (
            ProcessGroup(dist.get_rank(), dist.get_world_size())
            if dist.is_available() and dist.is_initialized()
            else ProcessGroup()
        )
    finally:
        if creates_group:
            dist.destroy_process_group()
