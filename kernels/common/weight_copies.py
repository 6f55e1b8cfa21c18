"""16-bit copies of float32 weights, for the matmuls. An optimizer that keeps such copies saves the casts."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


class _ActiveCopies(threading.local):
    def __init__(self) -> None:
        # By the id of a weight: the weight, its version on entering the context, and its copy.
        self.entries: dict[int, tuple[Tensor, int, Tensor]] = {}


_active = _ActiveCopies()


@contextmanager
def use_weight_copies(pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Let this thread's ops read the copy of each (weight, copy) pair, until an in-place op changes the weight."""
    previous = _active.entries
    _active.entries = {id(weight): (weight, weight._version, copy) for weight, copy in pairs}
    try:
        yield
    finally:
        _active.entries = previous


def find_weight_copy(weight: Tensor, dtype: torch.dtype) -> Tensor | None:
    entry = None if torch.compiler.is_compiling() else _active.entries.get(id(weight))
    if entry is None:
        return None
    _, version, copy = entry
    return copy if version == weight._version and copy.dtype == dtype else None


def cast_weights(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The weights in `dtype`, contiguous and detached, in at most one launch."""
    if torch.compiler.is_compiling():
        return [weight.detach().to(dtype).contiguous() for weight in weights]
    copies = []
    sources = []
    destinations = []
    for weight in weights:
        copy = weight.detach() if weight.dtype == dtype and weight.is_contiguous() else find_weight_copy(weight, dtype)
        if copy is None:
            copy = weight.new_empty(weight.shape, dtype=dtype)
            sources.append(weight.detach())
            destinations.append(copy)
        copies.append(copy)
    if sources:
        torch._foreach_copy_(destinations, sources)
    return copies
