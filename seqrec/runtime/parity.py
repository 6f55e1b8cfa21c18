"""Compares the results of two backends."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ..kernels import use_backend
from .randomness import fork_random_state

_Result = TypeVar("_Result")


def run_on_backend(backend: str, device: torch.device, function: Callable[[], _Result]) -> _Result:
    """Return `function()` under `backend`. The random state is restored, so consecutive calls draw the same numbers."""
    with use_backend(backend), fork_random_state(device):
        return function()


def compute_relative_error(actual: Tensor, expected: Tensor, min_norm: float = 0.0) -> float:
    """Return norm(actual - expected) / (norm(expected) + min_norm) in at least float32. NaN if either has a NaN."""
    dtype = torch.promote_types(expected.dtype, torch.float32)
    actual, expected = (x.detach().to(dtype) for x in (actual, expected))
    return float((actual - expected).norm() / (expected.norm() + min_norm).clamp(min=1e-30))
