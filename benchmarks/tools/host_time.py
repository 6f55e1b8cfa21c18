"""Measures the host time of an eager call, forward plus backward, against the native PyTorch call. Needs no GPU.

The tensors are so small that PyTorch's arithmetic takes negligible time. seqrec's ops do everything that they do on a
GPU, up to the driver's launch call, which is a no-op. test_counts.py reports the results.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from seqrec.check.workloads import WorkloadSizes, generate_workloads

from .machine_code import compile_only

_TINY_SIZES = WorkloadSizes(history_count=2, max_length=8, dim=32, head_count=2, item_count=16, negative_count=4)


def _measure_min_seconds(runs: list[Callable[[], object]]) -> list[float]:
    """Interleave the runs, so that noise affects all of them equally."""
    min_seconds = [float("inf")] * len(runs)
    for _ in range(60):
        for index, run in enumerate(runs):
            start_time = time.thread_time()
            for _ in range(10):
                run()
            min_seconds[index] = min(min_seconds[index], (time.thread_time() - start_time) / 10)
    return min_seconds


def measure_host_times() -> Iterator[tuple[str, float, float]]:
    """Yield each op's name, seqrec's seconds and native PyTorch's seconds."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        # In float32 the block is composed of the other ops.
        all_workloads = generate_workloads(_TINY_SIZES, torch.device("cpu"), torch.float32, dropout_p=0.0)
        measured = [workload for workload in all_workloads if workload.grads and workload.composed is None]
        for workload in measured:
            # Every layout is compared with the cheapest native attention: one call, with no padding or mask.
            baseline = measured[0] if "attention" in workload.name else workload
            runs = [partial(workload.run, workload.op), partial(baseline.run, baseline.baseline)]
            with compile_only("sm_90"):
                seconds, baseline_seconds = _measure_min_seconds(runs)
            yield workload.name, seconds, baseline_seconds
    finally:
        torch.set_num_threads(thread_count)
