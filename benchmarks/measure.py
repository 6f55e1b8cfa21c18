"""Measures the time and peak memory of one implementation."""

import statistics
import time
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from .case import Case, Measurement, Options, Run


def read_clock() -> float:
    """Synchronize the GPU, if one is in use, and return the time in seconds.

    Short calls are timed many in a row between two readings, as a training loop makes them.
    """
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_peak_bytes(options: Options, run: Run) -> int:
    """Return the peak tensor memory of `run`, excluding its inputs."""
    if options.is_gpu:
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - initial_bytes
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        run()
    events = trace.profiler.kineto_results.events()
    allocations = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return int(torch.tensor([0, *(byte_count for _, byte_count in allocations)]).cumsum(0).max())


def measure_run(benchmark: Any, options: Options, case: Case, run: Run, with_memory: bool) -> Measurement:
    """Return the median time of `run`: by the pytest-benchmark fixture, unless `run` returns a `Measurement`.

    `run` may have two attributes: `uses_cuda_graph`, and `run_first_steps`, a shorter run on which memory is measured.
    """
    self_measurements: list[Measurement] = []

    def run_and_record() -> None:
        result = run()
        if isinstance(result, Measurement):
            self_measurements.append(result)

    if case.rounds:
        benchmark.pedantic(run_and_record, rounds=case.rounds)
    elif options.tiny:
        benchmark.pedantic(run_and_record, warmup_rounds=1)
    else:
        run_and_record()
        benchmark(run_and_record)
    round_seconds = [measurement.seconds for measurement in self_measurements] or benchmark.stats["data"]
    median = statistics.median(round_seconds)
    spread = (max(round_seconds) - min(round_seconds)) / median if (case.rounds or 0) > 1 else None
    if self_measurements:
        return Measurement(median, self_measurements[0].peak_bytes, spread)
    # A graph replay allocates nothing: the graph holds the memory.
    if not with_memory or getattr(run, "uses_cuda_graph", False):
        return Measurement(median, None, spread)
    return Measurement(median, measure_peak_bytes(options, getattr(run, "run_first_steps", run)), spread)
