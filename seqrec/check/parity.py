"""Measures the error of a workload's op against a reference."""

import torch
from torch import Tensor

from ..runtime.parity import compute_relative_error, run_on_backend
from .workloads import Workload, WorkloadFunction

# Relative error in norm. Rounding, including TF32, accounts for about a fifth of these values.
TOLERANCE = {torch.float32: 3e-3, torch.bfloat16: 3e-2}


def compute_results(backend: str, workload: Workload, function: WorkloadFunction) -> list[Tensor]:
    """Run with a fixed seed, so that both backends apply the same dropout."""

    def run_seeded() -> list[Tensor]:
        torch.manual_seed(0)
        return [x.detach() for x in workload.run(function)]

    return run_on_backend(backend, workload.inputs[0].device, run_seeded)


def compute_max_error(workload: Workload, backend: str, expected: list[Tensor]) -> float:
    """Return the largest relative error of the op's outputs and gradients on `backend`. NaN if any has a NaN."""
    actual = compute_results(backend, workload, workload.op)
    return float(torch.tensor([compute_relative_error(x, y) for x, y in zip(actual, expected, strict=True)]).max())
