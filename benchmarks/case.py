"""The definition of a benchmark case, and the helpers that cases share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

SEQREC = "seqrec"  # Implementations whose name starts with this are seqrec's. The others are baselines.
Run = Callable[[], Any]
Size = TypeVar("Size")

# The mean and standard deviation of log(history length), and the minimum length, measured on each dataset.
_LENGTH_DISTRIBUTIONS = {"ml-1m": (4.6, 0.99, 16), "beauty": (2.02, 0.49, 5)}


class Options(NamedTuple):
    """The device, and the command-line options that conftest.py declares under the same names."""

    device: torch.device
    tiny: bool
    full: bool
    rectools_python: str | None = None
    ml1m: str | None = None
    beauty: str | None = None

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.is_gpu else torch.float32

    def select_size(self, *, cpu: Size, gpu: Size, tiny: Size) -> Size:
        if self.tiny:
            return tiny
        return gpu if self.is_gpu else cpu

    def compile_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        torch.compiler.config.recompile_limit = 1024
        torch.compiler.config.accumulated_recompile_limit = 1024
        return torch.compile(function, dynamic=False, backend="aot_eager" if self.tiny else "inductor")

    def sample_normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype).mul_(scale).requires_grad_()


class Measurement(NamedTuple):
    """The time and memory of a run. A run that times itself returns one."""

    seconds: float
    peak_bytes: int | None = None
    spread: float | None = None  # (slowest round - fastest round) / median, for cases with several `rounds`


@dataclass
class Case:
    """One workload and its implementations.

    Attributes:
        group: The workload's name.
        shape: Its size, as the report prints it.
        work: The number of `unit`s that one run processes.
        unit: The unit of throughput, such as "tokens".
        implementations: By name, a function that builds the inputs and returns the run to time.
        verify: Takes an implementation's name, and raises if its result is wrong. Called before timing.
        floor_seconds: The lower bound on the time on an H100.
        curve: The x-axis label of the plot that includes this case, and the case's x value.
        rounds: A fixed number of timed rounds, for long runs that do their own warm-up.
        graphable: Whether a CUDA graph can capture the run.
    """

    group: str
    shape: str
    work: float
    unit: str
    implementations: dict[str, Callable[[], Run]]
    verify: Callable[[str], None] | None = None
    floor_seconds: float | None = None
    curve: tuple[str, int] | None = None
    rounds: int | None = None
    graphable: bool = False


def compute_h100_floor(*, flops: float = 0, exp_count: float = 0, memory_bytes: float = 0) -> float:
    """Return the minimum seconds at an H100's peak rates: 798 TFLOP/s in bfloat16, 3.9 T exp/s and 3.0 TB/s."""
    return max(flops / 798e12, exp_count / 3.9e12, memory_bytes / 3.0e12)


def sample_history_lengths(distribution: str, user_count: int, max_length: int) -> np.ndarray:
    """Return lengths that are log-normal as in "ml-1m" or "beauty", or all `max_length` for "full".

    The first is always `max_length`, because a real batch is padded only to its longest history.
    """
    if distribution == "full":
        return np.full(user_count, max_length)
    mean, deviation, min_length = _LENGTH_DISTRIBUTIONS[distribution]
    lengths = np.random.default_rng(0).lognormal(mean, deviation, user_count - 1).round().astype(np.int64)
    return np.append(max_length, lengths.clip(min(min_length, max_length), max_length))


def sample_item_ids(distribution: str, item_count: int, *shape: int) -> Tensor:
    """`distribution` is "uniform", or "zipf" with exponent 1."""
    if distribution == "uniform":
        return torch.randint(item_count, shape)
    log_ranks = torch.rand(shape, dtype=torch.float64) * math.log(item_count + 1)
    return log_ranks.exp().long().clamp(max=item_count) - 1


def assert_matches_reference(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Compare `actual`, computed in `dtype`, with the float64 `expected` by the relative L2 error."""
    error = float((actual.double() - expected).norm() / expected.norm())
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    assert error < tolerance, f"relative error against float64 is {error:.2g}, expected below {tolerance:g}"
